"""Fit ordinary NumPyro models, and print their accuracy and their time beside a formula's.

Each time is the best of three whole processes, with imports and compilation, and no cache.
"""

import argparse
import json
import tempfile
from pathlib import Path

import jax
import numpy as np
import numpyro
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS, init_to_median
from reference import numpyro_models as models

import platewise as pw
from benchmarks.harness import header, in_python, print_row, timed

SEEDS = 5
SIMULATED = ["gaussian 1", "gaussian 2", "bernoulli 1", "bernoulli 2", "poisson 1", "poisson 2"]
TIMED = [*models.RADON_FORMULAS, *SIMULATED]


def write_references() -> None:
    """Run NUTS in double precision, non-centred, for 4 chains of 10,000 draws."""
    numpyro.enable_x64()
    radon = {name: column.to_numpy() for name, column in models.radon_data().items()}
    doses = models.theophylline_data()
    samples = {name: doses[name].to_numpy() for name in ("subject", "dose", "time", "conc")}
    runs = {
        "schools": (models.non_centred(models.eight_schools, "theta"), models.schools_data()),
        "intercepts": (models.non_centred(models.radon_intercepts, "a"), radon),
        "slopes": (models.non_centred(models.radon_slopes, "a", "b"), radon),
        "theophylline": (models.non_centred(models.theophylline, "z"), samples),
    }
    lines = []
    for name, (model, data) in runs.items():
        kernel = NUTS(model, target_accept_prob=0.95, init_strategy=init_to_median)
        options = {"num_chains": 4, "chain_method": "sequential", "progress_bar": False}
        mcmc = MCMC(kernel, num_warmup=1000, num_samples=10_000, **options)
        mcmc.run(jax.random.key(0), **data)
        draws = mcmc.get_samples(group_by_chain=True)
        draws = {site: np.asarray(x) for site, x in draws.items() if "decentered" not in site}
        entry = {
            "divergences": int(mcmc.get_extra_fields()["diverging"].sum()),
            "least_effective_size": int(
                min(effective_sample_size(x).min() for x in draws.values())
            ),
            "sites": {
                site: np.round([x.mean(axis=(0, 1)), x.std(axis=(0, 1))], 4).tolist()
                for site, x in draws.items()
            },
        }
        lines.append(f' "{name}": {json.dumps(entry)}')
    models.REFERENCES.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def print_accuracy() -> None:
    print(f"Worst errors against long NUTS over {SEEDS} seeds: means in sd, sds relative.\n")
    print(header("Model", "`ok`", "Global mean", "Global sd", "Local mean", "Local sd"))
    for name, case in models.cases().items():
        fits = [pw.fit(case.model, case.data(), seed=seed) for seed in range(SEEDS)]
        found = [
            models.errors(fit.draws(), case.reference)
            + models.errors(fit.local_draws(4096), case.reference)
            for fit in fits
        ]
        cells = [f"{worst:.3f}" for worst in np.max(found, axis=0)]
        print_row(name, sum(fit.verdict == "ok" for fit in fits), *cells)


def print_speed(names: list[str], repeats: int = 3) -> None:
    """Processor time is the better guide on a machine that is busy with other work."""
    columns = "Formula / NumPyro, s", "Ratio", "Processor, s", "Ratio"
    print("\n" + header("Model", *columns, "Verdicts"))
    for name in names:
        times, verdicts = {"formula": [], "numpyro": []}, {}
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "table.npy")
            table = models.radon_data() if name in models.RADON_FORMULAS else models.simulate(name)
            np.save(path, table.to_records(index=False))
            for front_end in [*times] * repeats:
                command = in_python("benchmarks.numpyro_models.ours", front_end, name, path)
                run = timed(command).checked()
                verdicts[front_end] = run.answer["verdict"]
                times[front_end].append((run.seconds, run.processor_seconds))
        cells = []
        for one, other in np.min(list(times.values()), axis=1).T:
            cells += [f"{one:.2f} / {other:.2f}", f"{other / one:.2f}"]
        print_row(name, *cells, ", ".join(verdicts.values()))


def main(parser: argparse.ArgumentParser) -> None:
    tasks = "both", "accuracy", "speed", "references"
    about = f"`references` runs NUTS again, for {models.REFERENCES.name}"
    parser.add_argument("task", nargs="?", choices=tasks, default="both", help=about)
    parser.add_argument("names", nargs="*", choices=TIMED, metavar="NAME", help="those to time")
    options = parser.parse_args()
    if options.task == "references":
        write_references()
    if options.task in ("accuracy", "both"):
        print_accuracy()
    if options.task in ("speed", "both"):
        print_speed(options.names or TIMED)
