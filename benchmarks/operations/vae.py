"""Do a deep job with a plain VAE. Each argument is a job, as JSON.

The decoder is platewise's: SiLU layers, and Gaussian noise for each standardised column. A
likelihood or an imputation is by importance sampling from the encoder, which sees a gap as the
column's mean.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
lazy import optax

from benchmarks.operations.worker import Answer, Job, clocked, serve

LEARNING_RATE, IWAE_PARTICLES, PARTICLES = 0.01, 16, 500


class VAE(eqx.Module):
    encoder: eqx.nn.MLP
    decoder: eqx.nn.MLP
    log_noise: jax.Array

    def __init__(self, key: jax.Array, cells: int, latent: int, hidden: int) -> None:
        first, second = jax.random.split(key)
        self.encoder = eqx.nn.MLP(cells, 2 * latent, hidden, 1, jax.nn.silu, key=first)
        self.decoder = eqx.nn.MLP(latent, cells, hidden, 1, jax.nn.silu, key=second)
        self.log_noise = jnp.full(cells, -0.5, jnp.float32)

    def encode(self, x: jax.Array) -> jax.Array:
        return self.encoder(jnp.nan_to_num(x)).reshape(2, -1)

    def weigh(self, key: jax.Array, x: jax.Array, particles: int) -> tuple[jax.Array, jax.Array]:
        """Return one example's estimate of log p(x), and its posterior mean of the cells."""
        mean, log_sd = self.encode(x)
        noise = jax.random.normal(key, (particles, len(mean)))
        z = mean + jnp.exp(log_sd) * noise
        means = jax.vmap(self.decoder)(z)
        cells = norm.logpdf(jnp.nan_to_num(x), means, jnp.exp(self.log_noise)) * ~jnp.isnan(x)
        log_weights = cells.sum(axis=1) + jnp.sum(log_sd + (noise**2 - z**2) / 2, axis=1)
        value = jax.nn.logsumexp(log_weights) - np.log(particles)
        return value, jax.nn.softmax(log_weights) @ means


def fit(job: Job) -> Answer:
    x, size = np.load(f"{job['folder']}/data.npy"), job["batch_size"]
    units = np.stack([x.mean(axis=0), x.std(axis=0)])
    order = np.random.default_rng(0).permuted(np.indices((job["epochs"], len(x)))[1], axis=1)
    batches = order.ravel()[: order.size // size * size].reshape(-1, size)
    optimiser = optax.adam(optax.cosine_decay_schedule(LEARNING_RATE, len(batches)))
    particles = IWAE_PARTICLES if job["method"] == "iwae" else 1

    @eqx.filter_jit
    def train(x: jax.Array, batches: jax.Array) -> VAE:
        start, key = jax.random.split(jax.random.key(0))
        model = VAE(start, x.shape[1], job["latent"], job["hidden"])
        weights, rest = eqx.partition(model, eqx.is_array)

        def loss(weights: VAE, key: jax.Array, x: jax.Array) -> jax.Array:
            weigh = jax.vmap(eqx.combine(weights, rest).weigh, (0, 0, None))
            return -weigh(jax.random.split(key, size), x, particles)[0].mean()

        def step(carried: Any, inputs: Any) -> tuple[Any, None]:
            (weights, state), (key, rows) = carried, inputs
            change, state = optimiser.update(jax.grad(loss)(weights, key, x[rows]), state)
            return (optax.apply_updates(weights, change), state), None

        inputs = jax.random.split(key, len(batches)), batches
        (weights, _), _ = jax.lax.scan(step, (weights, optimiser.init(weights)), inputs)
        return eqx.combine(weights, rest)

    model = jax.block_until_ready(train((x - units[0]) / units[1], batches))
    if "keep" in job:
        save(f"{job['folder']}/{job['keep']}.eqx", model, units)
    return {}


def save(path: str, model: VAE, units: np.ndarray) -> None:
    with open(path, "wb") as file:
        np.save(file, units)
        np.save(file, [model.decoder.in_size, model.decoder.width_size])
        eqx.tree_serialise_leaves(file, model)


def load(path: str) -> tuple[VAE, np.ndarray]:
    with open(path, "rb") as file:
        units, sizes = np.load(file), np.load(file).tolist()
        like = eqx.filter_eval_shape(lambda: VAE(jax.random.key(0), units.shape[1], *sizes))
        return eqx.tree_deserialise_leaves(file, like), units


@eqx.filter_jit
def weigh_all(model: VAE, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    keys = jax.random.split(jax.random.key(1), len(x))
    return jax.lax.map(lambda each: model.weigh(*each, PARTICLES), (keys, x))


@eqx.filter_jit
def embed(model: VAE, x: jax.Array) -> jax.Array:
    return jax.vmap(model.encode)(x)[:, 0]


@eqx.filter_jit
def decode(model: VAE, z: jax.Array) -> jax.Array:
    return jax.vmap(model.decoder)(z)


def ask(job: Job) -> Answer:
    folder, name = job["folder"], job["do"].removeprefix("deep ")
    path, out = f"{folder}/{job['needs'][0]}.eqx", f"{folder}/out"
    if name == "load":
        return clocked(lambda: load(path))
    model, units = load(path)

    def read(name: str) -> np.ndarray:
        return (np.load(f"{folder}/{name}.npy") - units[0]) / units[1]

    def write(cells: Any) -> None:
        np.save(out, units[0] + units[1] * np.asarray(cells))

    def evaluate() -> Answer:
        values = np.asarray(weigh_all(model, read("new"))[0])
        return {"log_likelihood": float(values.mean() - np.log(units[1]).sum())}

    def impute() -> None:
        x = read("gappy")
        write(np.where(np.isnan(x), weigh_all(model, x)[1], x))

    def sample() -> None:
        rng = np.random.default_rng(0)
        means = decode(model, rng.standard_normal((1000, model.decoder.in_size), np.float32))
        write(rng.normal(means, np.exp(model.log_noise)))

    operations = {
        "save": lambda: save(f"{out}.eqx", model, units),
        "evaluate": evaluate,
        "embed": lambda: np.save(out, embed(model, read("new"))),
        "impute": impute,
        "reconstruct": lambda: write(decode(model, embed(model, read("new")))),
        "sample": sample,
    }
    return clocked(operations[name])


if __name__ == "__main__":
    serve(lambda job: fit(job) if job["do"] == "deep fit" else ask(job))
