"""A hierarchical logistic regression against tuned NUTS and AutoSemiDAIS."""

TAKES = "3 minutes"
NEEDS = "a MovieLens folder"
