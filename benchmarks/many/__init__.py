"""Many responses of one design, against a loop over glmm's quadrature."""

TAKES = "a minute"
NEEDS = "glmm"
