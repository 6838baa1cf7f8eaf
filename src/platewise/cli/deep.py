"""The `platewise deep` commands, and those of them that train a model."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from platewise import api
from platewise.cli import cache, clusters, deep_answers, endings, options
from platewise.cli.deep_answers import Covariates, Data, Key, integers, load, source_of
from platewise.cli.options import Json, Seed, given
from platewise.deep.spec import DeepLatent, method_of
from platewise.errors import ModelError
from platewise.inference import methods
from platewise.io import files
from platewise.io.datasets.demo import DIGITS
from platewise.report.progress import progress_bar

app = options.new_app()


@app.callback()
def _about() -> None:
    """Fit and use deep latent Gaussian models."""


def fit(
    data: Data,
    latent: Annotated[int, typer.Option(help="The size of each example's z.")],
    hidden: Annotated[
        str, typer.Option(help="The hidden layers' widths, or 'none' for a linear decoder.")
    ] = "256,256",
    likelihood: Annotated[
        str, typer.Option(help="gaussian, bernoulli, poisson or negative_binomial.")
    ] = "gaussian",
    binarise: Annotated[
        bool,
        typer.Option("--binarise", "--binarize", help="Cut cells at the middle of their range."),
    ] = False,
    noise: Annotated[
        str | None, typer.Option(help="Gaussian noise: shared (images) or columns (tables).")
    ] = None,
    method: Annotated[str, typer.Option(help="mcmc-em, vae, iwae or ais.")] = "mcmc-em",
    particles: Annotated[
        int | None, typer.Option(help="Draws for iwae (default: 16), or steps for ais (8).")
    ] = None,
    leapfrog_steps: options.LeapfrogSteps = None,
    step_size: options.StepSize = None,
    epochs: options.Epochs = None,
    minutes: options.Minutes = None,
    learning_rate: options.LearningRate = None,
    batch_size: Annotated[int | None, typer.Option(help="Examples in a minibatch.")] = None,
    held_out: Annotated[
        float | None, typer.Option(help="The share of examples kept to check for overfitting.")
    ] = None,
    regularisation: Annotated[
        float | None, typer.Option(help="A multiple of the usual weight decay. 0 turns it off.")
    ] = None,
    start: Annotated[
        Path | None, typer.Option(metavar="FIT", help="Start from this fit's decoder.")
    ] = None,
    key: Key = None,
    drop: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Leave a column out. Repeatable.")
    ] = None,
    covariate: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="Condition on a column. Repeatable.")
    ] = None,
    covariates: Covariates = None,
    memory: options.Memory = None,
    coordinator: clusters.Coordinator = None,
    processes: clusters.Processes = None,
    process_id: clusters.ProcessId = None,
    detect_cluster: clusters.Detect = False,
    seed: Seed = 0,
    out: options.Out = None,
    as_json: Json = False,
) -> None:
    """Train a model. If a run with --out is stopped, the same command carries it on."""
    widths = () if hidden.strip().lower() in ("", "none") else integers("--hidden", hidden)
    model = DeepLatent(latent, widths, likelihood, binarise=binarise, noise=noise)  # type: ignore[arg-type]
    tuning = given(particles=particles, leapfrog_steps=leapfrog_steps, step_size=step_size)
    chosen = methods.with_options(method_of(method)[1], tuning)
    if covariate and covariates is not None:
        raise ModelError("Give covariates as columns or as a file, not both.")
    checkpoint = None if out is None else Path(os.path.expanduser(f"{out}.checkpoint"))
    cache.enable()
    with clusters.joined(coordinator, processes, process_id, detect_cluster) as cluster:
        inputs = files.paths_among(data, start, covariates)
        if out is not None and checkpoint is not None and cluster.leads:
            files.check_output(out, *inputs)
            files.check_output(checkpoint, out, *inputs)
            if os.path.exists(checkpoint):
                print(f"Carrying on from {str(checkpoint)!r}.", file=sys.stderr)
        with progress_bar(quiet=not cluster.leads) as progress:
            result = api.fit(
                model,
                source_of(data, key),
                method=chosen,
                start=start and load(start),
                covariates=covariate or covariates,
                **given(epochs=epochs, minutes=minutes, learning_rate=learning_rate, drop=drop),
                **given(batch_size=batch_size, held_out=held_out, checkpoint=checkpoint),
                **given(regularisation=regularisation, memory=memory, cluster=cluster),
                seed=seed,
                progress=progress,
            )
        if cluster.leads:
            endings.keep(result, out, as_json, checkpoint)


app.command()(options.with_file_options(fit))


@app.command()
def demo(out: options.Out = None, as_json: Json = False) -> None:
    """Fit 1,797 small handwritten digits that come with the package."""
    print(
        "These are 8 x 8 images of handwritten digits. This is the same as running:\n\n"
        f'  platewise deep fit "{DIGITS}" \\\n    --latent 24 --hidden 128,128 --binarise '
        "--likelihood bernoulli\n\nAdd --method vae to compare a VAE on held-out digits.\n",
        file=sys.stderr,
    )
    fit(DIGITS, 24, "128,128", "bernoulli", binarise=True, out=out, as_json=as_json)


for command in deep_answers.COMMANDS:
    app.command()(options.with_file_options(command))
