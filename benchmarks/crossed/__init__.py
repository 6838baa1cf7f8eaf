"""Two large crossed factors against glmm, lme4, glmmTMB, GPBoost and NUTS."""

TAKES = "10 minutes"
NEEDS = "R and the benchmarks group"
