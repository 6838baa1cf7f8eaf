"""Run one NumPyro peer on MovieLens (each user's first 20 ratings), and print one JSON object.

Arguments: nuts|semidais FOLDER

`mean` and `sd` hold mu and then psi, each in the order of `GENRES`. Both peers use the non-centred
model, a dense (users, ratings, genres) design and float32, with NumPyro's argument checks off.

nuts
    Two chains on two host devices, with a diagonal mass matrix and a target acceptance of 0.8.
    Each has 300 warm-up iterations, in trees of depth 6 at most, and then draws 100 at a time until
    every global has 400 effective draws. One compiled program serves warm-up and every segment.

semidais
    `AutoSemiDAIS` with K = 8, 128 users a step in shuffled epochs and a diagonal q(theta). It takes
    20,000 steps of Adam, on a cosine schedule from 0.005, with gradients clipped to a norm of 400.
    `eta_max` is 1, `eta_init` is 0.4, and all users share the annealing parameters. The local guide
    is diagonal and amortised, with a learned offset for each user. These gave the best bound of the
    settings tried, none of which had more steps; 10,000 steps end about 9 nats lower.

    `bound` comes from 2,000 log weights L, each on all the users; `error` is its standard error.
    Now and then the leapfrog steps diverge, and one such L can move a plain mean by hundreds of
    nats. So `bound` is E[L | A] + log P(A), where A is that L lies no more than 100 nats below the
    median. By Jensen's inequality this too is a lower bound on the log evidence, and it favours the
    peer. `diverged` is the share of draws outside A. `training_seconds` includes imports and
    compilation, and leaves out these draws.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

# Taken before the slow imports, because they count towards the training time.
STARTED = time.perf_counter()

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
import numpy as np  # noqa: E402
import numpyro  # noqa: E402
import numpyro.distributions as dist  # noqa: E402
import optax  # noqa: E402
from numpyro import handlers  # noqa: E402
from numpyro.diagnostics import effective_sample_size  # noqa: E402
from numpyro.infer import NUTS, SVI, Trace_ELBO, init_to_uniform, init_to_value  # noqa: E402
from numpyro.infer.autoguide import AutoNormal, AutoSemiDAIS  # noqa: E402

from benchmarks.common.movielens import GENRES, load  # noqa: E402

SIZE, RATINGS = len(GENRES), 20
CHAINS, WARMUP, SEGMENT, EFFECTIVE_DRAWS = 2, 300, 100, 400
K, BATCH, ETA_INIT, ETA_MAX = 8, 128, 0.4, 1.0
STEPS, LEARNING_RATE, CLIP = 20_000, 0.005, 400.0
BOUND_DRAWS, DIVERGENCE = 2000, 100.0


def global_model() -> jax.Array:
    """Return mu and psi as the two rows of one site."""
    return numpyro.sample("theta", dist.Normal(jnp.zeros((2, SIZE))).to_event(2))


def local_model(x: jax.Array, y: jax.Array, batch: int, theta: jax.Array) -> None:
    mu, psi = theta
    with numpyro.plate("users", len(y), subsample_size=batch) as users:
        standard = numpyro.sample("standard", dist.Normal(jnp.zeros(SIZE)).to_event(1))
        if batch < len(y):
            x, y = x[users], y[users]
        logits = jnp.einsum("urg,ug->ur", x, mu + jnp.exp(psi) * standard)
        numpyro.sample("y", dist.Bernoulli(logits=logits).to_event(1), obs=y)


def model(x: jax.Array, y: jax.Array, batch: int) -> None:
    local_model(x, y, batch, global_model())


def fit_nuts(x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    kernel = NUTS(
        partial(model, x, y, len(y)),
        max_tree_depth=(6, 10),
        init_strategy=init_to_uniform(radius=1.0),
    )

    def step(state: Any, _: None) -> tuple[Any, jax.Array]:
        state = kernel.sample(state, (), {})
        return state, state.z["theta"].ravel()

    # The kernel stops adapting by itself after WARMUP steps. `MCMC.run` would compile at each call.
    start = jax.pmap(lambda key: kernel.init(key, WARMUP))
    advance = jax.pmap(lambda state: jax.lax.scan(step, state, length=SEGMENT))
    state = start(jax.random.split(jax.random.key(0), CHAINS))
    for _ in range(WARMUP // SEGMENT):
        state, _ = advance(state)
    draws, effective = np.empty((CHAINS, 0, 2 * SIZE)), 0.0
    while effective < EFFECTIVE_DRAWS:
        state, segment = advance(state)
        draws = np.concatenate([draws, segment], axis=1)
        effective = float(effective_sample_size(draws).min())
    draws = draws.reshape(-1, 2 * SIZE)
    return {
        "mean": draws.mean(axis=0).tolist(),
        "sd": draws.std(axis=0, ddof=1).tolist(),
        "effective_draws": effective,
        "draws": len(draws),
    }


def local_guide(x: jax.Array, y: jax.Array, batch: int, theta: jax.Array) -> None:
    """A diagonal Gaussian, one damped Newton step from the prior mean plus a user's own offset.

    The constants are only starting values: each has a learned factor for every genre.
    """
    mu, scale = theta[0], jnp.exp(theta[1])
    # AutoSemiDAIS would take a parameter declared inside the plate at the size of a minibatch.
    damping, crowding, curvature, slope = jnp.exp(numpyro.param("factors", jnp.zeros((4, SIZE))))
    offsets = numpyro.param("offsets", jnp.zeros((len(y), SIZE)))
    counts = x.sum(axis=1)
    overlaps = (x * x.sum(axis=2, keepdims=True)).sum(axis=1) - counts
    with numpyro.plate("users", len(y), subsample_size=batch) as users:
        residuals = y[users] - jax.nn.sigmoid(x[users] @ (slope * mu))
        gradient = scale * jnp.einsum("urg,ur->ug", x[users], residuals)
        information = scale**2 * counts[users]
        loc = gradient / (1 + 0.2 * damping * information + 0.05 * crowding * overlaps[users])
        sd = jax.lax.rsqrt(1 + 0.17 * curvature * information)
        loc += 0.3 * offsets[users] * scale * sd * (counts[users] > 0)
        numpyro.sample("standard", dist.Normal(loc, sd).to_event(1))


def model_and_guide(x: jax.Array, y: jax.Array, batch: int) -> tuple[Callable[[], None], Any]:
    whole = partial(model, x, y, batch)
    start = init_to_value(values={"theta": jnp.zeros((2, SIZE))})
    return whole, AutoSemiDAIS(
        whole,
        partial(local_model, x, y, batch),
        AutoNormal(global_model, init_loc_fn=start),
        partial(local_guide, x, y, batch),
        K=K,
        eta_init=ETA_INIT,
        eta_max=ETA_MAX,
        subsample_plate="users",
        use_global_dais_params=True,
    )


@jax.jit
def train(key: jax.Array, x: jax.Array, y: jax.Array, batches: jax.Array) -> dict[str, jax.Array]:
    schedule = optax.cosine_decay_schedule(LEARNING_RATE, len(batches))
    # A rare large scale makes the leapfrog steps unstable, and its gradient would stall Adam.
    optimiser = optax.chain(optax.clip_by_global_norm(CLIP), optax.adam(schedule))
    svi = SVI(*model_and_guide(x, y, BATCH), optimiser, Trace_ELBO())

    def step(state: Any, users: jax.Array) -> tuple[Any, jax.Array]:
        with handlers.substitute(data={"users": users}):
            return svi.update(state)

    return svi.get_params(jax.lax.scan(step, svi.init(key), batches)[0])


@jax.jit
def draw_bounds(key: jax.Array, x: jax.Array, y: jax.Array, parameters: Any) -> jax.Array:
    """Return independent, unbiased estimates of the bound, each from all the users."""
    whole, guide = model_and_guide(x, y, len(y))
    # The guide inspects the model at its first call, which must lie outside the loop.
    handlers.seed(guide, 0)()
    keys = jax.random.split(key, BOUND_DRAWS)
    return jax.lax.map(lambda key: -Trace_ELBO().loss(key, parameters, whole, guide), keys)


def fit_semidais(x: np.ndarray, y: np.ndarray) -> dict[str, Any]:
    # Shuffled epochs are less noisy than the plate's own draws, which also cost a loop each step.
    epochs = np.tile(np.arange(len(y), dtype=np.int32), (STEPS * BATCH // len(y) + 1, 1))
    order = np.random.default_rng(0).permuted(epochs, axis=1).ravel()
    batches = order[: STEPS * BATCH].reshape(STEPS, BATCH)
    training_key, bound_key = jax.random.split(jax.random.key(0))
    parameters = jax.block_until_ready(train(training_key, x, y, batches))
    training_seconds = time.perf_counter() - STARTED

    bounds = np.asarray(draw_bounds(bound_key, x, y, parameters), np.float64)
    kept = bounds[bounds > np.nanmedian(bounds) - DIVERGENCE]
    return {
        "bound": kept.mean() + np.log(len(kept) / len(bounds)),
        "error": kept.std(ddof=1) / np.sqrt(len(kept)),
        "diverged": 1 - len(kept) / len(bounds),
        "training_seconds": training_seconds,
        "mean": np.ravel(parameters["theta_auto_loc"]).tolist(),
        "sd": np.ravel(parameters["theta_auto_scale"]).tolist(),
    }


if __name__ == "__main__":
    peers = {"nuts": fit_nuts, "semidais": fit_semidais}
    if len(sys.argv) != 3 or sys.argv[1] not in peers:
        raise SystemExit("Arguments: nuts|semidais FOLDER")
    peer, folder = sys.argv[1:]
    numpyro.enable_validation(False)
    if peer == "nuts":
        numpyro.set_host_device_count(CHAINS)
    ratings = load(folder, RATINGS)
    if (np.bincount(ratings.user) != RATINGS).any():
        raise SystemExit(f"The dense design needs {RATINGS} ratings from every user.")
    data = ratings.x.reshape(-1, RATINGS, SIZE), ratings.y.reshape(-1, RATINGS)
    print(json.dumps(peers[peer](*data)))
