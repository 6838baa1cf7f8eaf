"""A dense Gaussian for each group, whose mean is an affine function of theta."""

import functools

from platewise.inference.stochastic.proposals import per_group

initial = functools.partial(per_group.initial, dense=True, affine=True)
