"""Up to 100 million rows, by one process or two, and recovery from a kill."""

TAKES = "4 minutes for the largest fit"
NEEDS = "Linux, and a folder for its tables"
