"""Whole processes that fit a few hundred rows, beside glmm's."""

TAKES = "3 minutes"
NEEDS = "the benchmarks group, and Bambi for its column"
