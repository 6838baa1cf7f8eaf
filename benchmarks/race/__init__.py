"""Five large panels against mixedlm, glmmTMB and NUTS, with errors by quadrature."""

TAKES = "an hour or more, or 40 minutes with --patience 12"
NEEDS = "the benchmarks group, and R for glmmTMB"
