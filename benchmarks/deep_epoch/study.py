"""Race steps of `mcmc-em` against the same algorithm from BlackJAX's HMC and Optax, in float32.

The decoder is 100-800-800-784, with L = 10. The contestants take turns, so that a machine whose
speed drifts treats them alike, and each figure is a median over the turns.
"""

import argparse
import dataclasses
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import optax

import platewise as pw
from benchmarks.common import digits
from benchmarks.harness import header, print_row
from platewise.deep import examples, model, networks
from platewise.deep.scaling import Scaling
from platewise.deep.train.recipe import DeepTraining, Task
from platewise.inference.budget import Budget
from platewise.inference.stochastic.point_estimate import PointOptimiser

SIZES, LEAPFROG_STEPS, STEPS_A_TURN = (100, 800, 800, 784), 10, 6
WEIGHTS = sum(rows * columns for rows, columns in itertools.pairwise(SIZES))
# L + 1 forces of two products a layer, then a gradient of three, with no first layer's input.
WORK = 2 * ((2 * LEAPFROG_STEPS + 5) * WEIGHTS - SIZES[0] * SIZES[1])
WIDE = {"xla_cpu_prefer_vector_width": 512}

Turn = Callable[[], int]


def ours(x: np.ndarray, batch_size: int, force_type: str) -> Turn:
    """Return a function that trains for a turn, and counts the examples that it visited."""
    rng, spec, cells = np.random.default_rng(0), digits.LARGE, examples.for_training(x, None, ())
    scaling = Scaling.of(spec, *cells)
    data, theta = scaling.apply(*cells), model.first_theta(rng, spec, scaling)
    joint = model.model_of(scaling, model.Marginals.of(scaling, data), theta)
    joint = dataclasses.replace(joint, force_type=force_type)
    task = Task(
        spec=spec, scaling=scaling, joint=joint, theta=theta, data=data, rows=np.arange(len(x))
    )
    run = DeepTraining.of(rng, task, pw.MCMCEM(LEAPFROG_STEPS), batch_size, Budget(epochs=30))
    run.end_warm_up()
    # The peer's optimiser is Adam, so whitening is left out.
    estimator, trainer = run.estimator, run.estimator.trainer
    assert isinstance(trainer.optimiser, PointOptimiser)
    trainer.optimiser = dataclasses.replace(trainer.optimiser, whitens=False)
    trainer.reset_optimiser()

    def turn() -> int:
        last, visits = estimator.step + STEPS_A_TURN, 0.0
        while estimator.step < last:
            visits += float(estimator.advance(last - estimator.step).visits)
        return round(visits)

    return turn


def peer(x: np.ndarray, batch_size: int, compiler_options: dict[str, Any]) -> Turn:
    """The peer has a diagonal mass and adapts nothing, which spares it some work."""
    rng, optimiser = np.random.default_rng(0), optax.adam(1e-3)
    layers = [
        (rng.standard_normal(shape, np.float32) / shape[0] ** 0.5, np.zeros(shape[1], np.float32))
        for shape in itertools.pairwise(SIZES)
    ]

    def log_joint(layers: Any, z: jax.Array, image: jax.Array) -> jax.Array:
        values = z
        for weights, bias in layers[:-1]:
            values = jax.nn.silu(values @ weights + bias)
        logits = values @ layers[-1][0] + layers[-1][1]
        return jnp.sum(image * logits - jax.nn.softplus(logits)) - z @ z / 2

    def step(state: Any, inputs: Any) -> Any:
        (layers, moments), (keys, z, images) = state, inputs

        def move(key: jax.Array, z: jax.Array, image: jax.Array) -> jax.Array:
            mass = jnp.ones(len(z))
            hmc = blackjax.hmc(lambda z: log_joint(layers, z, image), 0.1, mass, LEAPFROG_STEPS)
            return hmc.step(key, hmc.init(z))[0].position

        z = jax.vmap(move)(keys, z, images)
        loss = jax.grad(lambda layers: -jax.vmap(log_joint, (None, 0, 0))(layers, z, images).mean())
        change, moments = optimiser.update(loss(layers), moments)
        return (optax.apply_updates(layers, change), moments), z

    run = jax.jit(
        lambda state, inputs: jax.lax.scan(step, state, inputs),
        donate_argnums=0,
        compiler_options=compiler_options,
    )
    shape = STEPS_A_TURN, batch_size
    images = jnp.asarray(x[: STEPS_A_TURN * batch_size].reshape(*shape, -1), np.float32)
    keys, z = jax.random.split(jax.random.key(0), shape), jnp.zeros((*shape, SIZES[0]))
    state = jax.device_put((layers, optimiser.init(layers)))

    def turn() -> int:
        nonlocal state, z
        state, z = jax.block_until_ready(run(state, (keys, z, images)))
        return STEPS_A_TURN * batch_size

    return turn


def products() -> Turn:
    """A large product, counted as the examples that its arithmetic would pay for."""
    square, run = jnp.ones((2048, 2048)), jax.jit(lambda x: x @ x, compiler_options=WIDE)
    return lambda: round(sum(run(square).block_until_ready().size for _ in range(4)) * 4096 / WORK)


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help=digits.FOLDER_HELP)
    parser.add_argument("--turns", type=int, default=15)
    arguments = parser.parse_args()
    train = digits.binarized(arguments.folder)[0]
    turns = {
        "BlackJAX and Optax": peer(train, 256, {}),
        "The same, with our compiler option": peer(train, 256, WIDE),
        "platewise, float32": ours(train, 256, "float32"),
        "platewise, bfloat16 force": ours(train, 256, "bfloat16"),
        "Products of 2048 x 2048 matrices": products(),
    }
    seconds = np.empty((arguments.turns + 1, len(turns)))
    for lap in seconds:
        for index, turn in enumerate(turns.values()):
            start, visits = time.perf_counter(), turn()
            lap[index] = (time.perf_counter() - start) / visits * len(train)
    print(f"bfloat16 products run at {networks.bfloat16_speed():.2f} times the speed of float32.\n")
    print(header("", "Seconds an epoch", "Speed", "GFLOP/s", "Share of the product rate"))
    for name, column in zip(turns, seconds[1:].T, strict=True):
        speed, share = (np.median(seconds[1:, index] / column) for index in (0, -1))
        rate = WORK * len(train) / np.median(column) / 1e9
        print_row(name, f"{np.median(column):.1f}", f"{speed:.2f}x", f"{rate:.0f}", f"{share:.0%}")
