"""Whether the tests catch bugs that are planted in a copy of the source."""

TAKES = "minutes"
NEEDS = ""
