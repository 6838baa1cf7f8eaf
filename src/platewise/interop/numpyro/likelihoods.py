"""Log probabilities of NumPyro's distributions, in forms that are smooth and quick.

NumPyro writes log(1 + exp(x)) with a maximum and an absolute value. The derivative of that is
wrong at exactly zero, and its higher derivatives are long.
"""

from typing import Any

import numpyro.distributions as dist
from jax.scipy.special import gammaln
from jaxtyping import Array

from platewise.montecarlo.special import softplus

SAFE_IN_SINGLE = (dist.BernoulliLogits, dist.BinomialLogits, dist.CategoricalLogits, dist.Poisson)
"""For small counts, single precision is enough for these at any value of their parameters."""


def log_probability(fn: Any, value: Array) -> Array:
    """Return `fn.log_prob(value)`, up to rounding."""
    kind: Any = type(fn)
    if kind is dist.BernoulliLogits:
        return value * fn.logits - softplus(fn.logits * 1.0)
    if kind is dist.BinomialLogits:
        total = fn.total_count
        ways = gammaln(total + 1.0) - gammaln(value + 1.0) - gammaln(total - value + 1.0)
        return value * fn.logits - total * softplus(fn.logits * 1.0) + ways
    return fn.log_prob(value)
