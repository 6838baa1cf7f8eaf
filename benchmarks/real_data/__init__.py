"""Default posteriors of six public tables against long NUTS."""

TAKES = "minutes"
NEEDS = ""
