"""The `platewise deep` commands."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from platewise import api
from platewise.cli import cache, clusters, endings, options, outputs
from platewise.cli.options import Json, Saved, Seed, given
from platewise.cli.progress import progress_bar
from platewise.deep.spec import DeepLatent, method_of
from platewise.errors import FileError, ModelError
from platewise.fitting import methods
from platewise.io import files
from platewise.io.demo import DIGITS

if TYPE_CHECKING:
    from platewise.deep.result import DeepFit

app = options.new_app()

Data = Annotated[
    Path, typer.Argument(metavar="DATA", help="A .npy, .npz, IDX, CSV, Excel or Parquet file.")
]
Key = Annotated[str | None, typer.Option(help="Which array of a .npz file to read.")]
Covariates = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Covariates that are not columns of DATA.")
]
Result = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="Write .npy, .csv or .parquet, or draw .png, .pdf or .svg."),
]


@app.callback()
def _about() -> None:
    """Fit and use deep latent Gaussian models."""


@app.command()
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
    widths = () if hidden.strip().lower() in ("", "none") else _integers("--hidden", hidden)
    model = DeepLatent(latent, widths, likelihood, binarise=binarise, noise=noise)  # type: ignore[arg-type]
    tuning = given(particles=particles, leapfrog_steps=leapfrog_steps, step_size=step_size)
    chosen = methods.with_options(method_of(method)[1], tuning)
    if covariate and covariates is not None:
        raise ModelError("Give covariates as columns or as a file, not both.")
    checkpoint = None if out is None else Path(os.path.expanduser(f"{out}.checkpoint"))
    cache.enable()
    with clusters.joined(coordinator, processes, process_id, detect_cluster) as cluster:
        inputs = [files.existing(x, or_folder=True) for x in (data, start, covariates) if x]
        if out is not None and checkpoint is not None and cluster.leads:
            files.check_output(out, *inputs)
            files.check_output(checkpoint, out, *inputs)
            if os.path.exists(checkpoint):
                print(f"Carrying on from {str(checkpoint)!r}.", file=sys.stderr)
        with progress_bar(quiet=not cluster.leads) as progress:
            result = api.fit(
                model,
                _source(data, key),
                method=chosen,
                start=start and _load(start),
                covariates=covariate or covariates,
                **given(epochs=epochs, minutes=minutes, learning_rate=learning_rate, drop=drop),
                **given(batch_size=batch_size, held_out=held_out, checkpoint=checkpoint),
                **given(regularisation=regularisation, memory=memory, cluster=cluster),
                seed=seed,
                progress=progress,
            )
        if cluster.leads:
            endings.keep(result, out, as_json, checkpoint)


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


@app.command()
def evaluate(
    saved: Saved,
    data: Data,
    chains: Annotated[int | None, typer.Option(help="Annealing runs for each example.")] = None,
    temperatures: Annotated[int | None, typer.Option(help="Rungs (default: as needed).")] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Also measure the bias, by reverse annealing.")
    ] = False,
    key: Key = None,
    covariates: Covariates = None,
    seed: Seed = 0,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write each example's value and error.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Estimate the mean log-likelihood of some examples, by annealed importance sampling."""
    outputs.check(out, outputs.NUMBERS, saved, data, covariates)
    result, x = _load(saved), _source(data, key)
    options.warn_of_verdict(result)
    from platewise.report.summary import json_ready

    with progress_bar() as progress:
        effort = given(chains=chains, temperatures=temperatures, seed=seed, progress=progress)
        found = result.evaluate(x, covariates=covariates, **effort)
        report = found.to_dict()
        if check:
            own = result.fitted.covariates_of(x, covariates, 128)
            report["bracket"] = result.bracket(128, covariates=own, **effort)._asdict()
    if out is not None:
        outputs.write(list(zip(*found[:2], strict=True)), ["log_likelihood", "error"], out)
    if as_json:
        print(json.dumps(json_ready(report), indent=2))
        return
    line = "Log-likelihood: {log_likelihood:.3f} ± {standard_error:.3f}, the mean of {examples:,}"
    print(line.format(**report), f"(Monte Carlo error {report['monte_carlo_error']:.3f})")
    if check:
        print(
            "On simulated examples it is at most {gap:.3f} ± {error:.3f} too low.".format(
                **report["bracket"]
            )
        )


@app.command()
def spectrum(
    saved: Saved,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw it as .png, .pdf or .svg.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print how much the decoder uses each latent direction."""
    outputs.check(out, outputs.PICTURES, saved)
    result = _load(saved)
    if out is not None:
        outputs.draw(result.plot(), out)
    options.show(result.spectrum(), as_json)


@app.command()
def embed(
    saved: Saved,
    data: Data,
    key: Key = None,
    covariates: Covariates = None,
    seed: Seed = 0,
    out: Result = None,
) -> None:
    """Print each example's posterior mean of z as CSV, from the most used direction down."""
    _answer("embed", saved, data, key, out, covariates=covariates, seed=seed)


@app.command()
def reconstruct(
    saved: Saved,
    data: Data,
    components: Annotated[
        str | None, typer.Option(metavar="K", help="How many to keep, or a list such as 1,5,20.")
    ] = None,
    key: Key = None,
    covariates: Covariates = None,
    seed: Seed = 0,
    out: Result = None,
) -> None:
    """Print each example as CSV, rebuilt from its first components."""
    counts = None if components is None else _integers("--components", components)
    chosen = counts[0] if counts and len(counts) == 1 else counts
    _answer(
        "reconstruct", saved, data, key, out, components=chosen, covariates=covariates, seed=seed
    )


@app.command()
def impute(
    saved: Saved,
    data: Data,
    draws: Annotated[int | None, typer.Option(help="Draw this many fillings instead.")] = None,
    key: Key = None,
    covariates: Covariates = None,
    seed: Seed = 0,
    out: Result = None,
) -> None:
    """Print the examples as CSV, with each missing cell filled by its posterior mean."""
    _answer("impute", saved, data, key, out, draws=draws, covariates=covariates, seed=seed)


@app.command()
def sample(
    saved: Saved,
    count: Annotated[int, typer.Option("--count", "-n", help="How many examples.")] = 64,
    means: Annotated[bool, typer.Option("--means", help="Leave out the cells' noise.")] = False,
    covariates: Covariates = None,
    seed: Seed = 0,
    out: Result = None,
) -> None:
    """Print new examples as CSV."""
    chosen = {"num_examples": count, "means": means, "covariates": covariates, "seed": seed}
    _answer("sample", saved, None, None, out, **chosen)


def _answer(
    name: str, saved: Path, data: Path | None, key: str | None, out: Path | None, **chosen: Any
) -> None:
    """Write what the fit's method of this name returns, or draw it."""
    outputs.check(out, outputs.NUMBERS + outputs.PICTURES, saved, data, chosen["covariates"])
    result = _load(saved)
    options.warn_of_verdict(result)
    with progress_bar() as progress:
        if data is not None:
            chosen |= {"x": _source(data, key), "progress": progress}
        if out is not None and out.suffix.lower() in outputs.PICTURES:
            outputs.draw(result.plot(name, **chosen), out)
            return
        values = getattr(result, name)(**chosen)
    if name == "embed":
        outputs.write(values, [f"z{index + 1}" for index in range(values.shape[1])], out)
    elif chosen.get("draws"):
        outputs.write(values, result.columns, out, ("draw", range(1, len(values) + 1)))
    elif isinstance(counts := chosen.get("components"), tuple):
        outputs.write(values, result.columns, out, ("components", counts))
    else:
        outputs.write(values, result.columns, out)


def _load(path: Path) -> "DeepFit":
    cache.enable()
    result = api.load(path)
    from platewise.deep.result import DeepFit

    if not isinstance(result, DeepFit):
        raise FileError(f"{str(path)!r} is a mixed model. Use 'platewise predict' with it.")
    return result


def _source(path: Path, key: str | None) -> Any:
    from platewise.io import arrays

    options.show_reading_notes()
    return path if key is None else arrays.read(path, key)


def _integers(option: str, text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError as error:
        raise ModelError(f"{option} takes whole numbers such as 64,64, not {text!r}.") from error
