"""Imputation by deep fits against scikit-learn's imputers."""

TAKES = "10 minutes"
NEEDS = "the benchmarks group"
