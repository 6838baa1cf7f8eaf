"""The commands that put questions to a saved deep model."""

from pathlib import Path
from typing import Annotated, Any

from platewise import api
from platewise.cli import cache, outputs
from platewise.cli.commands import Argument, Option
from platewise.cli.options import Json, Saved, Seed, given
from platewise.errors import FileError, ModelError
from platewise.report.progress import progress_bar
lazy from platewise.deep.result import DeepFit
lazy from platewise.io import arrays

Data = Annotated[
    Path, Argument(metavar="DATA", help="A .npy, .npz or IDX file, or a table's file.")
]
Key = Annotated[str | None, Option(help="Which array of a .npz file to read.")]
Covariates = Annotated[
    Path | None, Option(metavar="FILE", help="Covariates that are not columns of DATA.")
]
Result = Annotated[
    Path | None,
    Option(metavar="FILE", help="Write .npy, .csv or .parquet, or draw .png, .pdf or .svg."),
]

_SIMULATED = 128


def evaluate(
    saved: Saved,
    data: Data,
    chains: Annotated[int | None, Option(help="Annealing runs for each example.")] = None,
    temperatures: Annotated[int | None, Option(help="Rungs (default: as needed).")] = None,
    check: Annotated[
        bool, Option("--check", help="Also measure the bias, by reverse annealing.")
    ] = False,
    key: Key = None,
    covariates: Covariates = None,
    seed: Seed = 0,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write each example's value and error.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Estimate the mean log-likelihood of some examples, by annealed importance sampling."""
    outputs.check(out, outputs.NUMBERS, saved, data, covariates)
    result, x = load(saved), source_of(data, key)
    outputs.warn_of_verdict(result)

    with progress_bar() as progress:
        x, beside = arrays.read(x), covariates and arrays.read(covariates)
        effort = given(chains=chains, temperatures=temperatures, seed=seed, progress=progress)
        found = result.evaluate(x, covariates=beside, **effort)
        report = found.to_dict()
        if check:
            simulated = result.fitted.covariates_of(x, beside, _SIMULATED)
            report["bracket"] = result.bracket(_SIMULATED, covariates=simulated, **effort)._asdict()
    if out is not None:
        outputs.write(list(zip(*found[:2], strict=True)), ["log_likelihood", "error"], out)
    if as_json:
        print(outputs.json_text(report))
        return
    line = "Log-likelihood: {log_likelihood:.3f} ± {standard_error:.3f}, the mean of {examples:,}"
    print(line.format(**report), f"(Monte Carlo error {report['monte_carlo_error']:.3f})")
    if check:
        line = "On simulated examples it is at most {gap:.3f} ± {error:.3f} too low."
        print(line.format(**report["bracket"]))


def spectrum(
    saved: Saved,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Draw it as .png, .pdf or .svg.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Print how much the decoder uses each latent direction."""
    outputs.check(out, outputs.PICTURES, saved)
    result = load(saved)
    if out is not None:
        outputs.draw(result.plot(), out)
    outputs.show(result.spectrum(), as_json)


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


def reconstruct(
    saved: Saved,
    data: Data,
    components: Annotated[
        str | None, Option(metavar="K", help="How many to keep, or a list such as 1,5,20.")
    ] = None,
    key: Key = None,
    covariates: Covariates = None,
    seed: Seed = 0,
    out: Result = None,
) -> None:
    """Print each example as CSV, rebuilt from its first components."""
    counts = None if components is None else integers("--components", components)
    chosen = counts[0] if counts and len(counts) == 1 else counts
    _answer(
        "reconstruct", saved, data, key, out, components=chosen, covariates=covariates, seed=seed
    )


def impute(
    saved: Saved,
    data: Data,
    draws: Annotated[int | None, Option(help="Draw this many fillings instead.")] = None,
    key: Key = None,
    covariates: Covariates = None,
    seed: Seed = 0,
    out: Result = None,
) -> None:
    """Print the examples as CSV, with each missing cell filled by its posterior mean."""
    _answer("impute", saved, data, key, out, draws=draws, covariates=covariates, seed=seed)


def sample(
    saved: Saved,
    count: Annotated[int, Option("--count", "-n", help="How many examples.")] = 64,
    means: Annotated[bool, Option("--means", help="Leave out the cells' noise.")] = False,
    covariates: Covariates = None,
    seed: Seed = 0,
    out: Result = None,
) -> None:
    """Print new examples as CSV."""
    chosen = {"num_examples": count, "means": means, "covariates": covariates, "seed": seed}
    _answer("sample", saved, None, None, out, **chosen)


COMMANDS = evaluate, spectrum, embed, reconstruct, impute, sample


def _answer(
    name: str, saved: Path, data: Path | None, key: str | None, out: Path | None, **chosen: Any
) -> None:
    """Write what the fit's method of this name returns, or draw it."""
    outputs.check(out, outputs.NUMBERS + outputs.PICTURES, saved, data, chosen["covariates"])
    result = load(saved)
    outputs.warn_of_verdict(result)
    with progress_bar() as progress:
        if data is not None:
            chosen |= {"x": source_of(data, key), "progress": progress}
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


def load(path: Path) -> DeepFit:
    cache.enable()
    if not isinstance(result := api.load(path), DeepFit):
        raise FileError(f"{str(path)!r} is a mixed model. Use 'platewise predict' with it.")
    return result


def source_of(path: Path, key: str | None) -> Any:
    outputs.show_reading_notes()
    return path if key is None else arrays.read(path, key)


def integers(option: str, text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError as error:
        raise ModelError(f"{option} takes whole numbers such as 64,64, not {text!r}.") from error
