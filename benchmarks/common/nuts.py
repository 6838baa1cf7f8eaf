"""NumPyro's NUTS on a mixed model with platewise's default priors, written independently."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS


def _model(y: np.ndarray, x: np.ndarray, z: np.ndarray, group: np.ndarray, family: str) -> None:
    """The first column of x and of z is the intercept."""
    mean, size = y.mean(), z.shape[1]
    unit = y.std(ddof=1) if family == "gaussian" else 1.0
    link = {"gaussian": float, "poisson": np.log, "bernoulli": lambda p: np.log(p / (1 - p))}
    x_sd, z_sd = (np.r_[1, columns[:, 1:].std(axis=0, ddof=1)] for columns in (x, z))
    raw = numpyro.sample("raw", dist.Normal(jnp.zeros(len(x_sd)), 2.5)) * unit / x_sd
    beta = raw.at[0].add(link[family](mean) - x[:, 1:].mean(axis=0) @ raw[1:])
    sd = numpyro.sample("sd", half_student_t(2.5 * unit / z_sd))
    factor = numpyro.sample("factor", dist.LKJCholesky(size, 2.0)) if size > 1 else jnp.eye(1)
    standard = numpyro.sample("standard", dist.Normal(jnp.zeros((group.max() + 1, size))))
    effects = numpyro.deterministic("effects", standard @ factor.T * sd)
    eta = x @ beta + jnp.sum(z * effects[group], axis=1)
    parameters = [beta, sd, (factor @ factor.T)[np.triu_indices(size, 1)]]
    if family == "gaussian":
        sigma = numpyro.sample("sigma", half_student_t(np.array([2.5 * unit])))
        likelihood, parameters = dist.Normal(eta, sigma), [*parameters, sigma]
    else:
        likelihood = (
            dist.Poisson(jnp.exp(eta)) if family == "poisson" else dist.Bernoulli(logits=eta)
        )
    numpyro.deterministic("parameters", jnp.concatenate(parameters))
    numpyro.sample("y", likelihood, obs=y)


def half_student_t(scale: np.ndarray) -> dist.Distribution:
    return dist.FoldedDistribution(dist.StudentT(3, 0, scale))


def sample(
    *data: np.ndarray, family: str, warmup: int, draws: int, chains: int, accept: float = 0.8
) -> dict[str, np.ndarray]:
    """Return `parameters` in the order of platewise's summary, `effects` and `diverging`.

    The data are y, x, z and the group numbers. The first two axes are the chain and the draw.
    """
    kernel = NUTS(lambda: _model(*data, family), target_accept_prob=accept)
    method = "parallel" if jax.local_device_count() >= chains else "sequential"
    options = {"num_chains": chains, "chain_method": method, "progress_bar": False}
    mcmc = MCMC(kernel, num_warmup=warmup, num_samples=draws, **options)
    mcmc.run(jax.random.key(0))
    found = mcmc.get_samples(group_by_chain=True) | mcmc.get_extra_fields(group_by_chain=True)
    return {name: np.asarray(found[name]) for name in ("parameters", "effects", "diverging")}
