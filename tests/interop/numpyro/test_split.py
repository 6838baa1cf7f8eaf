"""What reaches the engine is the model's own density, or the model is refused."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from numpyro import handlers, plate, sample
from numpyro.infer.reparam import LocScaleReparam, TransformReparam
from numpyro.infer.util import potential_energy

import platewise as pw
from platewise.inference import driver

RNG = np.random.default_rng(0)
SQUARE, CUBE, FOUR = RNG.normal(size=(4, 4)), RNG.normal(size=(4, 4, 4)), RNG.normal(size=4)
GROUP, X, Y = np.array([2, 0, 3, 1, 0, 2, 2, 3, 0]), RNG.normal(size=9), RNG.normal(size=9)
FLAT = {"index": "g", "rows": ["x", "y"]}
TABLE = {"g": GROUP, "x": X, "y": Y}


class Reached(Exception):
    """Carries what the engine was given."""


@pytest.fixture(autouse=True)
def stop_at_the_engine(monkeypatch):
    def run(hierarchy, groups, **_):
        raise Reached(hierarchy, groups)

    monkeypatch.setattr(driver, "run", run)


def groups_first(x, y, n, k):
    with plate("features", k):
        beta = sample("beta", dist.Normal())
    with plate("groups", n, dim=-2):
        z = sample("z", dist.Normal(0, 1 / k))
        with plate("visits", k, dim=-1):
            sample("y", dist.Normal(z + x @ beta), obs=y)


def groups_last(y, times, seen):
    rate = sample("rate", dist.Gamma(2.0, 1.0))
    with plate("groups", y.shape[1]):
        upper = sample("upper", dist.LogNormal(rate))
        share = sample("share", dist.Uniform(0, upper))
        with plate("visits", len(times)), handlers.mask(mask=seen):
            sample("y", dist.StudentT(4, share * jnp.exp(-rate * times[:, None])), obs=y)


def vectors(x, y, u, pilot):
    factor = sample("factor", dist.LKJCholesky(4))
    gamma = sample("gamma", dist.Normal(jnp.zeros(4)).to_event(1))
    sample("pilot", dist.Normal(gamma), obs=pilot)
    numpyro.factor("penalty", -jnp.sum(gamma**4))
    with plate("groups", 4) as at:
        z = sample("z", dist.MultivariateNormal(u[at, None] * gamma, scale_tril=factor))
        weights = sample("weights", dist.Dirichlet(jnp.ones(4)))
        numpyro.factor("soft", -(z[:, 0] ** 2))
        with handlers.scale(scale=0.5):
            mean = jnp.einsum("gnk,gk->gn", x, z) * weights
            sample("y", dist.Normal(mean).to_event(1), obs=y[at])


def subsampled(y, size=None):
    mu = sample("mu", dist.Normal())
    with plate("groups", len(y), subsample_size=size), handlers.scope(prefix="inner"):
        z = sample("z", dist.Normal(mu))
        sample("y", dist.Normal(z), obs=numpyro.subsample(y, event_dim=0))


@handlers.reparam(config={"a": LocScaleReparam(0), "b": TransformReparam()})
def table(g, x, y, u, n_groups, n_rows):
    mu, tau = sample("mu", dist.Normal()), sample("tau", dist.HalfNormal())
    with plate("groups", n_groups):
        a = sample("a", dist.Normal(mu * u, tau * jnp.ones(n_groups)))
        stretch = dist.transforms.AffineTransform(mu, tau)
        b = sample("b", dist.TransformedDistribution(dist.Normal(), stretch))
        sample("u", dist.Normal(b), obs=u)
    with plate("data", n_rows):
        sample("y", dist.Normal(a[g] + jnp.take(b, g) * x), obs=y)


def counts(g, x, y):
    with plate("levels", 3):
        effect = sample("effect", dist.Normal())
    with plate("groups", g.max() + 1):
        z = sample("z", dist.Normal())
    eta = z[g] + effect[y % 3] * x
    sample("count", dist.Poisson(jnp.exp(eta)), obs=y)
    sample("any", dist.Bernoulli(logits=eta), obs=y > 0)
    sample("some", dist.Binomial(9, logits=eta), obs=y)
    numpyro.factor("summed", jnp.sum(jnp.sin(eta)))


def tempered(y, weight, seen):
    with handlers.scale(scale=3.0), handlers.scope(prefix="top"):
        tau = sample("tau", dist.HalfNormal())
        sample("shares", dist.Dirichlet(jnp.ones(3)))
    with plate("features", 3), handlers.scale(scale=jnp.array([0.5, 1, 2])):
        spread = sample("spread", dist.Exponential())
        with handlers.mask(mask=jnp.array([True, False, True])):
            sample("chance", dist.Beta(2, 3))
    with handlers.mask(mask=False):
        sigma = sample("sigma", dist.LogNormal())
    # A distribution's own mask leaves the Jacobian in.
    sample("flat", dist.Beta(2, 3).mask(False))
    with plate("groups", len(y)):
        with handlers.scale(scale=0.25):
            a = sample("a", dist.Gamma(2, tau))
        with handlers.scale(scale=weight), handlers.mask(mask=seen):
            b = sample("b", dist.LogNormal(0, spread).to_event(1))
        sample("y", dist.Normal(a + b.sum(axis=-1), sigma), obs=y)


def with_sizes(group):
    rows = len(group)
    return {"g": group, "x": X[:rows], "y": Y[:rows], "u": FOUR, "n_groups": 4, "n_rows": rows}


ACCEPTED = {
    "every size the same": (groups_first, {}, {"x": CUBE, "y": SQUARE, "n": 4, "k": 4}),
    "groups last, masked": (
        groups_last,
        {},
        {"y": np.where(SQUARE > 1, np.nan, SQUARE), "times": FOUR, "seen": SQUARE <= 1},
    ),
    "vector sites": (vectors, {}, {"x": CUBE, "y": SQUARE, "u": FOUR, "pilot": X[:4]}),
    "subsampled": (subsampled, {}, {"y": Y, "size": 3}),
    "constrained latents, scaled and masked": (
        tempered,
        {},
        {"y": FOUR, "weight": np.exp(X[:4]), "seen": np.arange(4) != 2},
    ),
    "a group with no rows": (table, FLAT, with_sizes(GROUP % 3)),
    "as many rows as groups": (table, FLAT, with_sizes(GROUP[:4])),
    "counts": (counts, FLAT, TABLE | {"y": np.arange(9)}),
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_the_engine_gets_the_density_that_numpyro_computes(name, double_precision):
    model, options, data = ACCEPTED[name]
    with pytest.raises(Reached) as reached:
        pw.fit(pw.from_numpyro(model, "groups", **options), data)
    hierarchy, groups = reached.value.args
    rng, count = np.random.default_rng(1), len(groups.sizes)
    theta = jax.tree.map(lambda x: rng.normal(size=x.shape), hierarchy.global_start)
    z = jax.tree.map(lambda x: rng.normal(size=(count, *x.shape)), hierarchy.local_start)

    @jax.jit
    def both(theta, z):
        derived, by_row = hierarchy.derive(theta), jax.tree.map(lambda x: x[groups.group], z)
        priors = jax.vmap(hierarchy.local_prior, (0, None, 0))(z, derived, groups.covariates or {})
        rows = jax.vmap(hierarchy.row_likelihood, (0, 0, None))(groups.rows, by_row, derived)
        free = {site: value for (_, site), value in (theta | z).items()}
        keywords = {k: x if k == "g" or not np.ndim(x) else jnp.array(x) for k, x in data.items()}
        keywords.pop("size", None)
        with jax.numpy_rank_promotion("allow"), numpyro.validation_enabled(False):
            energy = potential_energy(model, (), keywords, free)
        return hierarchy.global_prior(theta) + priors.sum() + rows.sum(), -energy

    found, expected = map(float, both(theta, z))
    assert found == pytest.approx(expected, rel=1e-10)


def test_a_density_that_is_not_that_of_nuts_is_refused(monkeypatch):
    """With no Jacobian the pieces still add up to the whole, so only NumPyro's code can tell."""

    def model(y):
        scale = sample("scale", dist.HalfNormal())
        with plate("groups", len(y)):
            sample("y", dist.Normal(sample("z", dist.Normal(0, scale))), obs=y)

    factor, data = numpyro.factor, {"y": FOUR}
    planted = types.SimpleNamespace(**vars(numpyro) | {"factor": lambda at, x: factor(at, 0 * x)})
    monkeypatch.setattr("platewise.interop.numpyro.sites.numpyro", planted)
    with pytest.raises(pw.ModelError, match="than NumPyro's NUTS would use"):
        pw.fit(pw.from_numpyro(model, "groups"), data)


def test_many_binary_rows_reach_the_engine_in_single_precision():
    def model(g, x, y):
        slope = sample("slope", dist.Normal())
        with plate("groups", 4):
            z = sample("z", dist.Normal())
        sample("y", dist.Bernoulli(logits=z[g] + slope * x), obs=y)

    data = {name: np.resize(x, 20_000) for name, x in (TABLE | {"y": Y > 0}).items()}
    with pytest.raises(Reached) as reached:
        pw.fit(pw.from_numpyro(model, "groups", **FLAT), data)
    hierarchy, groups = reached.value.args
    with jax.enable_x64():
        theta = jax.tree.map(np.float32, hierarchy.derive({("theta", "slope"): 0.5}))
        row = jax.tree.map(lambda x: x[0], groups.rows)
        found = hierarchy.row_likelihood(row, {("z", "z"): np.float32(-1)}, theta)
    assert groups.dtype == found.dtype == np.float32
    logit = (0.5 * X[0] - 1) * np.sign(Y[0])
    assert found == pytest.approx(-np.logaddexp(0, -logit), rel=1e-5)


def test_constants_that_numpyro_rounds_do_not_refuse_a_model():
    def trials(y):
        level = sample("level", dist.Normal())
        with plate("groups", len(y)):
            sample("y", dist.Binomial(10**5, logits=sample("z", dist.Normal(level))), obs=y)

    with pytest.raises(Reached):
        pw.fit(pw.from_numpyro(trials, "groups"), {"y": np.int32([49_900, 50_020, 50_300])})


def varied(g, x, y, change):
    """A varying-intercept model, with one thing changed."""
    mu = sample("mu", dist.Normal())
    with plate("groups", 4):
        z = sample("z", dist.Normal(mu))
    mean = change(z=z, g=g, x=x)
    sample("y", dist.Normal(z[g] if mean is None else mean), obs=y)


def nothing(_):
    return None


def in_plate(name, size, site):
    with plate(name, size):
        return sample(site, dist.Normal())


REFUSED = {
    "'y' couples the groups": lambda z, g, x: (z - z.mean())[g],
    "'y' couples": lambda z, g, x: jnp.cumsum(z)[g],
    "'walk' couples": lambda z, g, x: numpyro.factor("walk", -(jnp.diff(z) ** 2)),
    "'total' couples": lambda z, g, x: numpyro.factor("total", -(z.sum() ** 2)),
    "'top' is outside the plate": lambda z, g, x: nothing(sample("top", dist.Normal(z.mean()))),
    "'y' changes .* closed over": lambda z, g, x: z[g] * FOUR[g],
    "'y' changes .* summary": lambda z, g, x: z[g] * (x - x.mean()),
    "to the site 'y' .* not closed over": lambda z, g, x: z[g] * X,
    "If 'b' has an entry for each group": lambda z, g, x: z[g] * in_plate("other", 4, "b")[g],
    "'e' is a latent for each row": lambda z, g, x: z[g] + in_plate("data", len(x), "e"),
    "'k' is a discrete latent": lambda z, g, x: z[g] * sample("k", dist.Bernoulli(0.5)),
    "'w' is a numpyro.param": lambda z, g, x: z[g] * numpyro.param("w", 1.0),
    "must use jax.numpy": lambda z, g, x: z[g] * np.exp(x),
    "observed site 'edge' depends on a latent": lambda z, g, x: nothing(
        sample("edge", dist.Uniform(-9, 9 + z[g] ** 2), obs=x)
    ),
    "'part' has an obs_mask": lambda z, g, x: sample("part", dist.Normal(), obs=x, obs_mask=x > 0),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_model_that_does_not_split_is_refused_with_its_site(message):
    model = functools.partial(varied, change=REFUSED[message])
    with pytest.raises(pw.ModelError, match=message):
        pw.fit(pw.from_numpyro(model, "groups", **FLAT), TABLE)


def test_an_index_that_is_not_declared_is_refused_even_with_a_row_for_each_group():
    model = functools.partial(varied, change=lambda z, g, x: None)
    with pytest.raises(pw.ModelError, match="'y' couples"):
        pw.fit(pw.from_numpyro(model, "groups"), {k: x[:4] for k, x in TABLE.items()})


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"plate": "group"}, {}, "Did you mean 'groups'"),
        ({"rows": ["y"]}, {}, "Should rows also name 'x'"),
        ({"rows": ["X", "y"]}, {}, "Did you mean 'x'"),
        ({"index": None}, {}, "give index too"),
        ({}, {"g": GROUP + 1}, "runs from 1 to 4"),
        ({}, {"g": GROUP * 1.0}, "vector of integers"),
        ({}, {"x": X[:5]}, r"'x' .* shape \(5,\)"),
        ({}, {"w": X}, "unexpected keyword argument 'w'"),
        ({}, {"y": np.where(GROUP == 1, np.nan, Y)}, "'y' has observations that are missing"),
        ({}, {"x": np.where(GROUP == 1, np.nan, X)}, "'y' is not finite for row 3"),
    ],
)
def test_bad_options_and_data_are_refused_by_name(options, changes, message):
    model = functools.partial(varied, change=lambda z, g, x: z[g] * x)
    with pytest.raises(pw.PlatewiseError, match=message):
        pw.fit(pw.from_numpyro(model, **{"plate": "groups"} | FLAT | options), TABLE | changes)


def test_maximum_likelihood_does_not_drop_an_observation_with_the_priors():
    def change(z, g, x):
        sample("pilot", dist.Normal(sample("bias", dist.Normal())), obs=1.0)

    model = pw.from_numpyro(functools.partial(varied, change=change), "groups", **FLAT)
    with pytest.raises(pw.ModelError, match="'pilot' is observed but belongs to no group"):
        pw.fit(model, TABLE, ml=True)


def items(person, item, y, answered):
    difficulty = numpyro.sample("difficulty", dist.Normal(0, 1).expand([3]).to_event(1))
    with numpyro.plate("persons", 4):
        ability = numpyro.sample("ability", dist.Normal(0, 1))
    with numpyro.plate("answers", len(y)), numpyro.handlers.mask(mask=answered):
        numpyro.sample("y", dist.Bernoulli(logits=ability[person] - difficulty[item]), obs=y)


def test_an_index_that_is_out_of_range_is_refused_unless_it_is_masked(monkeypatch):
    def reached(*_, **__):
        raise InterruptedError

    monkeypatch.setattr("platewise.inference.driver.run", reached)
    model = pw.from_numpyro(items, "persons", index="person", rows=["item", "y", "answered"])
    row = np.arange(12)
    data = {"person": row // 3, "item": row % 3 + 1, "y": row % 2}
    with pytest.raises(pw.ModelError, match="'y' uses an index that is out of range"):
        pw.fit(model, data | {"answered": row >= 0})
    with pytest.raises(InterruptedError):
        pw.fit(model, data | {"answered": data["item"] < 3})
