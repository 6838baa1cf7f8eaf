"""Whether `ok` can be trusted, on hard problems with independent references."""

TAKES = "tens of minutes"
NEEDS = ""
