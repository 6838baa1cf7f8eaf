"""First and repeated fits of a few hundred rows, from the command line."""

TAKES = "5 minutes"
NEEDS = "Bambi for its column"
