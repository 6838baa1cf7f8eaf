"""Coverage of a maximum's intervals with five groups."""

TAKES = "minutes"
NEEDS = ""
