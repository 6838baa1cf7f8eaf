"""A first fit's time, split into importing, compiling and fitting."""

TAKES = "2 minutes"
NEEDS = ""
