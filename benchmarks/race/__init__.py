"""Small and large panels against glmm, mixedlm, glmmTMB and NUTS, with errors by quadrature."""

TAKES = "hours, or minutes with --skip mixedlm glmmTMB NUTS"
NEEDS = "the benchmarks group, and R for glmmTMB"
