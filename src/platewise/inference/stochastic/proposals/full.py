"""A Gaussian for each group, with a dense covariance."""

import functools

from platewise.inference.stochastic.proposals import per_group

initial = functools.partial(per_group.initial, dense=True, affine=False)
