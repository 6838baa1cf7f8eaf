"""The five bounds' gaps to the evidence, against K."""

TAKES = "hours"
NEEDS = "a MovieLens folder for two cases"
