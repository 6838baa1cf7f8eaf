"""Maximise a bound with NumPyro's SVI. Each argument is a job, as JSON.

The model is a logistic regression with group intercepts and platewise's default priors. Training is
one compiled loop in single precision. The bound is the mean over the last tenth of the steps.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optax
from numpyro.infer import SVI, RenyiELBO, Trace_ELBO, init_to_median
from numpyro.infer.autoguide import AutoDAIS, AutoNormal, AutoSemiDAIS

from benchmarks.common.nuts import half_student_t
from benchmarks.operations.peers import design, read
from benchmarks.operations.worker import Answer, Job, named, serve

LEARNING_RATE, DRAWS = 0.05, 200


def guide_and_loss(
    method: str, particles: int, of_theta: Callable[[], Any], of_z: Callable[[Any], None]
) -> tuple[Any, Any]:
    def model() -> None:
        of_z(of_theta())

    normal = functools.partial(AutoNormal, init_loc_fn=init_to_median)
    steps = {"K": particles, "eta_init": 0.1, "eta_max": 0.8}
    if method == "local-ais":
        guide = AutoSemiDAIS(model, of_z, normal(of_theta), init_scale=0.7, **steps)
    elif method == "global-ais":
        guide = AutoDAIS(model, init_loc_fn=init_to_median, **steps)
    else:
        guide = normal(model)
    return guide, RenyiELBO(num_particles=particles) if method.endswith("iw") else Trace_ELBO()


def run(job: Job) -> Answer:
    numpyro.enable_validation(False)
    table, options, steps = read(job), job["options"], job["tuning"]["steps"]
    x, y, (group, labels) = design(table)[:, 1:], table.y.to_numpy(), table.g.factorize()
    mean, unit, centre = x.mean(axis=0), x.std(axis=0, ddof=1), np.log(y.mean() / (1 - y.mean()))
    standard = np.column_stack([np.ones(len(x)), (x - mean) / unit]).astype(np.float32)

    def of_theta() -> tuple[Any, Any]:
        zeros = jnp.zeros(standard.shape[1])
        if options["ml"]:
            positive = dist.constraints.positive
            return numpyro.param("raw", zeros), numpyro.param("sd", 1.0, constraint=positive)
        raw = numpyro.sample("raw", dist.Normal(zeros, 2.5).to_event(1))
        return raw, numpyro.sample("sd", half_student_t(np.float32(2.5)))

    def of_z(theta: tuple[Any, Any]) -> None:
        with numpyro.plate("groups", len(labels)):
            z = numpyro.sample("z", dist.Normal())
            eta = centre + standard @ theta[0] + theta[1] * z[group]
            rows = dist.Bernoulli(logits=eta).log_prob(y)
            numpyro.factor("y", jax.ops.segment_sum(rows, group, len(labels)))

    guide, loss = guide_and_loss(options["method"], job["tuning"]["particles"], of_theta, of_z)
    optimiser = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, steps))
    svi = SVI(guide.model, guide, optimiser, loss)

    @jax.jit
    def train(key: jax.Array) -> tuple[Any, Any, Any]:
        start, draw = jax.random.split(key)
        step = lambda state, _: svi.stable_update(state)  # noqa: E731
        state, losses = jax.lax.scan(step, svi.init(start), length=steps)
        found = svi.get_params(state)
        if not options["ml"]:
            source = guide.global_guide if options["method"] == "local-ais" else guide
            draws = source.sample_posterior(draw, found, sample_shape=(DRAWS,))
            found = {name: draws[name].mean(axis=0) for name in ("raw", "sd")}
        return found["raw"], found["sd"], -jnp.nanmean(losses[-steps // 10 :])

    raw, sd, bound = map(np.asarray, train(jax.random.key(0)))
    slopes = raw[1:] / unit
    return named([centre + raw[0] - mean @ slopes, *slopes, sd]) | {"bound": float(bound)}


if __name__ == "__main__":
    serve(run)
