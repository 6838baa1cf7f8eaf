"""NumPyro's NUTS on a hard problem, under the default priors, sharing no code with platewise.

It tries non-centred and centred effects, then shorter steps, until its diagnostics pass. A Gaussian
response has its effects integrated out in closed form.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from hard_problems import Problem
from numpyro.diagnostics import effective_sample_size, split_gelman_rubin
from numpyro.infer import NUTS, init_to_uniform
from nuts import half_student_t
from scipy.stats import norm, rankdata

CHAINS, WARM_UP, DRAWS = 4, 500, 1000
_LINKS = {"gaussian": jnp.asarray, "student_t": jnp.asarray, "bernoulli": jax.scipy.special.logit}


def _model(shape: tuple, y: jax.Array, x: jax.Array, groups: tuple, centred: jax.Array) -> None:
    """Centring, which is for the first factor, also folds the fixed effects into its groups'."""
    family, levels, size = shape
    unit = y.std(ddof=1) if _LINKS.get(family) is jnp.asarray else 1.0
    widths = 2.5 * unit / x.std(axis=0, ddof=1).at[0].set(1)
    raw = numpyro.sample("raw", dist.Normal(jnp.zeros(len(widths)), 1)) * widths
    beta = raw.at[0].add(_LINKS.get(family, jnp.log)(y.mean()) - x[:, 1:].mean(axis=0) @ raw[1:])
    sd = numpyro.sample("sd", half_student_t(jnp.ones(size))) * widths[:size]
    factor = numpyro.sample("factor", dist.LKJCholesky(size, 2.0)) if size > 1 else jnp.eye(1)
    roots = [sd[:, None] * factor]
    if len(levels) > 1:
        roots.append(numpyro.sample("second", half_student_t(jnp.ones((1, 1)))) * widths[0])
    if family == "gaussian":
        extras = [numpyro.sample("sigma", half_student_t(jnp.ones(()))) * widths[0]]
        columns = [
            jnp.eye(count)[group][:, :, None] * (x[:, : len(root)] @ root)[:, None]
            for count, group, root in zip(levels, groups, roots, strict=True)
        ]
        loadings = jnp.hstack([each.reshape(len(y), -1) for each in columns])
        noise = jnp.full(len(y), extras[0] ** 2)
        likelihood = dist.LowRankMultivariateNormal(x @ beta, loadings, noise)
    else:
        prior = dist.MultivariateNormal(
            centred * beta[:size], scale_tril=jnp.where(centred, roots[0], jnp.eye(size))
        )
        free = numpyro.sample("free", prior.expand([levels[0]]))
        effects = jnp.where(centred, free - beta[None, :size], free @ roots[0].T)
        eta = x @ beta + jnp.sum(x[:, :size] * effects[groups[0]], axis=1)
        if len(levels) > 1:
            others = numpyro.sample("others", dist.Normal(jnp.zeros(levels[1])))
            eta += roots[1][0] * others[groups[1]]
        likelihood, extras = _likelihood(family, eta, unit)
    scales = [sd, *(root[0] for root in roots[1:])]
    correlations = (factor @ factor.T)[np.triu_indices(size, 1)]
    numpyro.deterministic("parameters", jnp.hstack([beta, *scales, correlations, *extras]))
    numpyro.factor("y", likelihood.log_prob(y).sum())


def _likelihood(family: str, eta: jax.Array, unit: Any) -> tuple[dist.Distribution, list]:
    match family:
        case "bernoulli":
            return dist.Bernoulli(logits=eta), []
        case "poisson":
            return dist.Poisson(jnp.exp(eta)), []
        case "zero_inflated_poisson":
            gate = numpyro.sample("zi", dist.Beta(1, 1))
            return dist.ZeroInflatedPoisson(gate, jnp.exp(eta)), [gate]
        case "negative_binomial":
            shape = numpyro.sample("shape", dist.LogNormal(1, 2))
            return dist.NegativeBinomialLogits(shape, eta - jnp.log(shape)), [shape]
        case "gamma":
            shape = numpyro.sample("shape", dist.LogNormal(2, 2.5))
            return dist.Gamma(shape, shape * jnp.exp(-eta)), [shape]
    sigma = numpyro.sample("sigma", half_student_t(jnp.ones(()))) * 2.5 * unit
    nu = numpyro.sample("nu", dist.Gamma(2, 0.1))
    return dist.StudentT(nu, eta, sigma), [sigma, nu]


@functools.partial(jax.jit, static_argnums=0)
def _chain(shape: tuple, key: jax.Array, accept: jax.Array, *data: Any) -> tuple:
    """One program serves every problem of a shape."""
    kernel = NUTS(
        lambda: _model(shape, *data),
        target_accept_prob=accept,
        init_strategy=init_to_uniform(radius=0.5),
        # Some posteriors are far narrower than the usual floor of the mass matrix.
        regularize_mass_matrix=False,
        max_tree_depth=(6, 9),
    )

    def step(state: Any, _: None) -> tuple:
        state = kernel.sample(state, (), {})
        return state, (kernel.postprocess_fn((), {})(state.z)["parameters"], state.diverging)

    first = kernel.init(key, WARM_UP, model_args=(), model_kwargs={})
    return jax.tree.map(lambda x: x[WARM_UP:], jax.lax.scan(step, first, length=WARM_UP + DRAWS)[1])


def _attempt(problem: Problem, centred: bool, accept: float) -> dict[str, Any]:
    recipe = problem.recipe
    shape, data = (recipe.family, recipe.levels, recipe.effects), (*problem[1:], centred)
    with jax.enable_x64(), numpyro.validation_enabled(False):
        chains = [_chain(shape, jax.random.key(seed), accept, *data) for seed in range(CHAINS)]
    draws, diverging = map(np.array, zip(*chains, strict=True))
    flat = np.concatenate(draws)
    ranked = norm.ppf((rankdata(flat, axis=0) - 0.5) / len(flat)).reshape(draws.shape)
    r_hat, size = split_gelman_rubin(ranked).max(), effective_sample_size(ranked).min()
    return {
        "mean": [float(f"{x:.6g}") for x in flat.mean(axis=0)],
        "sd": [float(f"{x:.4g}") for x in flat.std(axis=0)],
        "centred": centred,
        "r_hat": round(float(r_hat), 3),
        "effective_draws": int(np.nan_to_num(size)),
        "divergences": int(diverging.sum()),
        "passed": bool(r_hat <= 1.01 and size >= 400 and not diverging.any()),
    }


def posterior(problem: Problem) -> dict[str, Any]:
    """Return the first attempt that passes, or else the one with the most effective draws."""
    first, attempts = problem.recipe.sd[0][0] >= 2.5, []

    def best() -> dict[str, Any]:
        return max(attempts, key=lambda each: each["effective_draws"] / (1 + each["divergences"]))

    for centred, accept in ((first, 0.9), (not first, 0.9), (None, 0.99)):
        if problem.recipe.family == "gaussian" and centred is (not first):
            continue
        attempts.append(
            _attempt(problem, best()["centred"] if centred is None else centred, accept)
        )
        if attempts[-1]["passed"]:
            return attempts[-1]
    return best()
