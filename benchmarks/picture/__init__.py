"""The README's picture of one posterior by four methods."""

TAKES = "minutes"
NEEDS = "R"
