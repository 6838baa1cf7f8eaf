"""One process's view of a mixed model and a deep one, which it prints as JSON.

python scale_worker.py TABLE [COORDINATOR PROCESSES PROCESS_ID]
"""

import json
import sys
from unittest import mock

import jax
import numpy as np
import optax
import pandas as pd

import platewise as pw
from platewise.deep import examples, model
from platewise.deep.model import Marginals
from platewise.deep.scaling import Scaling
from platewise.deep.train.recipe import DeepTraining, Task
from platewise.inference.budget import Budget
from platewise.integrate.grouped.marginal import Marginal
from platewise.model import layout
from platewise.runtime import stacks
from platewise.runtime.cluster import ALONE

FORMULA = "y ~ center(x) + f + (1 | g)"
# The table of the test then has four pieces, for one process or for two.
MEMORY = 0.0036


def of_mixed(path, cluster):
    found, of = {}, Marginal.of

    def watched(*arguments):
        target = of(*arguments)
        sweep = target.with_particles(16, 0).sweep(np.linspace(-0.3, 0.4, 5))
        found.update(value=sweep.value, gradient=sweep.gradient, rows=target.alone().num_rows)
        found.update(
            devices=len({part.device for part in target.parts}), shards=len(target.by_shard())
        )
        return target

    with (
        mock.patch.object(Marginal, "of", watched),
        mock.patch.object(layout, "_num_lanes", return_value=32),
    ):
        fit = pw.fit(FORMULA, path, family="poisson", ml=True, memory=MEMORY, cluster=cluster)
    return found | {"summary": fit.summary().to_dict(), "mean": fit.predict()["mean"].to_numpy()}


def of_deep(cluster, memory=None):
    """Two batches of 50 examples have 64 slots, so the last device's are nearly all empty."""
    rng, spec = np.random.default_rng(0), pw.DeepLatent(3, (), "bernoulli")
    cells = examples.for_training(rng.random((99, 6)) < 0.3, None, ())
    scaling = Scaling.of(spec, *cells)
    data, theta = scaling.apply(*cells, memory), model.first_theta(rng, spec, scaling)
    joint = model.model_of(scaling, Marginals.of(scaling, data), theta)
    task = Task(
        spec=spec,
        scaling=scaling,
        joint=joint,
        theta=theta,
        data=data,
        rows=np.arange(99),
        memory=memory,
        cluster=cluster,
    )
    estimator = DeepTraining.of(rng, task, pw.MCMCEM(), 64, Budget(epochs=3)).estimator
    trainer = estimator.trainer
    estimator.advance(1)
    # After one step, Adam's mean is a tenth of the gradient.
    mean = optax.tree.get(trainer.state.optimiser, "mu").theta
    gradient = 10 * np.asarray(mean.network.layers[0].weights).ravel()
    while estimator.done < 1:
        estimator.advance()

    def total(theta, batches, z):
        batch = stacks.read(batches, 0)
        return (joint.log_joint(batch, theta, z[0][:, None])[0] * batch.filled).sum()

    theta, chains = trainer.state.parameters.theta, trainer.state.local.chains
    place = trainer.placement
    return {
        "value": float(jax.jit(total)(theta, *place.sharded((trainer.batches, chains.position)))),
        "gradient": gradient,
        "chains": place.all_slots(chains.position),
        "slots": np.shape(chains.position)[-1],
        "devices": len(place.devices),
        "window": trainer.window,
    }


def of_both(path, cluster):
    found = {"mixed": of_mixed(path, cluster), "deep": of_deep(cluster)}
    if cluster.processes > 1:
        table, found["errors"] = pd.read_parquet(path), []
        for options in ({"memory": cluster.process_id or -1}, {}):
            try:
                pw.fit(
                    FORMULA,
                    table.assign(x=table.x + cluster.process_id),
                    cluster=cluster,
                    **options,
                )
            except pw.PlatewiseError as error:
                found["errors"].append(f"{type(error).__name__} {error}")
    return json.dumps(found, default=np.ndarray.tolist)


if __name__ == "__main__":
    table, *place = sys.argv[1:]
    print(of_both(table, pw.Cluster.join(place[0], *map(int, place[1:])) if place else ALONE))
