"""The five bounds' gaps to the evidence, against K and against time."""

TAKES = "hours"
NEEDS = "a MovieLens folder for two cases"
