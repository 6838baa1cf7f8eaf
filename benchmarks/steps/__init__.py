"""The time of a minibatch step as the groups grow to a million."""

TAKES = "minutes"
NEEDS = ""
