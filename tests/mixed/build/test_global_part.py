import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from unfitted import model_of

from platewise.mixed.build import global_part, traced

pytestmark = pytest.mark.usefixtures("double_precision")

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(2, 60))
DATA = {"y": RNG.poisson(3, 60), "x": X, "w": W, "far": X + 50}
DATA |= {"g": np.arange(60) % 6, "h": np.arange(60) % 5}
WIDE, ZERO_INFLATED = "y ~ x + w + (x + w | g) + (1 | h)", "zero_inflated_negative_binomial"
GIVEN = {"slopes": "StudentT(4, 1, 2)", "sd": "Gamma(2, 3)", "zi": "Logistic(0.2, 0.3)"}


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (WIDE, {"ml": True}),
        (WIDE, {"family": ZERO_INFLATED}),
        (WIDE, {"family": ZERO_INFLATED, "priors": GIVEN}),
        ("y ~ x + w + (1 | g)", {"priors": {"slopes": dist.Gumbel(1, 2), "sd": "HalfNormal(1)"}}),
        ("y ~ far + (far | g)", {}),
        ("y ~ x", {"family": "poisson"}),
    ],
    ids=["maximum", "default", "given", "numpyro", "centred", "no groups"],
)
def test_values_and_derivatives_are_those_of_automatic_differentiation(formula, options):
    model, rng = model_of(formula, DATA, **options), np.random.default_rng(1)
    density = traced.global_density(model.parameters, model.terms)

    def flat(position):
        theta, log_prior = density(position)
        return jax.numpy.concatenate([log_prior[None], *(each.ravel() for each in theta)])

    positions = rng.normal(size=(3, len(model.names)))
    values, jacobian = jax.jit(jax.vmap(lambda x: (flat(x), jax.jacfwd(flat)(x))))(positions)
    found = global_part.derive(model.parameters, model.terms)(positions)
    scores = rng.normal(size=(3, 2, found.theta.shape[1]))
    close = {"rtol": 1e-10, "atol": 1e-11}
    np.testing.assert_allclose(np.c_[found.log_prior, found.theta], values, **close)
    np.testing.assert_allclose(found.prior_gradient(), jacobian[:, 0], **close)
    np.testing.assert_allclose(found.pull_back(scores), scores @ jacobian[:, 1:], **close)


def test_a_position_that_overflows_has_no_density_and_gives_no_warning():
    model = model_of(WIDE, DATA, family=ZERO_INFLATED)
    found = global_part.derive(model.parameters, model.terms)(np.full((1, len(model.names)), 1e3))
    value, gradient = found.log_density(np.zeros(1), np.ones(found.theta.shape))
    assert value == -np.inf
    assert not gradient.any()
