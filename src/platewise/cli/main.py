"""The `platewise` command."""

import gc
import io
import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from platewise import api
from platewise.cli import cache
from platewise.cli.progress import progress_bar
from platewise.errors import ModelError, PlatewiseError
from platewise.fitting import methods
from platewise.io import files
from platewise.io.demo import PATH as DEMO_DATA

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Data = Annotated[Path, typer.Argument(metavar="DATA", help="A CSV or Parquet file.")]
Saved = Annotated[Path, typer.Argument(metavar="FIT", help="A file saved by 'fit --out'.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of a table.")]
Seed = Annotated[int, typer.Option(min=0, help="Seeds every draw.")]
Out = Annotated[Path | None, typer.Option(metavar="FIT", help="Save the fit to this file.")]

DEMO_FORMULA = "late ~ center(hour) + log(distance) + origin + (1 + center(hour) | date)"


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"platewise {version('platewise')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Fit mixed models: MCMC's answer, faster than the biased methods."""


@app.command()
def demo(out: Out = None, as_json: Json = False) -> None:
    """Fit a small real table that comes with the package."""
    print(
        "Which flights from New York arrived late in 2013? Each day has its own level of delay,\n"
        "and its own rate at which delay builds up. This is the same as running:\n\n"
        f'  platewise fit "{DEMO_DATA}" --family bernoulli \\\n    --formula "{DEMO_FORMULA}"\n',
        file=sys.stderr,
    )
    fit(DEMO_DATA, DEMO_FORMULA, "bernoulli", out=out, as_json=as_json)


@app.command()
def fit(
    data: Data,
    formula: Annotated[str, typer.Option(help="For example 'y ~ x + (1 + x | group)'.")],
    family: Annotated[
        str, typer.Option(help="gaussian, bernoulli, binomial or poisson.")
    ] = "gaussian",
    ml: Annotated[bool, typer.Option("--ml", help="Maximum likelihood, with no priors.")] = False,
    method: Annotated[
        str | None,
        typer.Option(help="Maximise a bound: elbo, local-iw, local-ais, global-iw or global-ais."),
    ] = None,
    particles: Annotated[
        int | None, typer.Option(help="The method's draws or annealing steps (default: 16).")
    ] = None,
    proposal: Annotated[
        str | None,
        typer.Option(help="The method's: diagonal (default), full, affine, amortised or laplace."),
    ] = None,
    covariance: Annotated[
        str | None,
        typer.Option(help="Of the method's global Gaussian: full (default) or diagonal."),
    ] = None,
    steps: Annotated[int | None, typer.Option(help="The method's gradient steps.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="Groups in a minibatch.")] = None,
    seed: Seed = 0,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Fit a mixed model to a table, and print its summary."""
    options = {
        "particles": particles,
        "proposal": proposal,
        "covariance": covariance,
        "steps": steps,
    }
    bound = _method(method, {name: value for name, value in options.items() if value is not None})
    options = {"method": methods.checked(bound, batch_size, ml=ml), "batch_size": batch_size}
    files.existing(data)
    if out is not None:
        files.check_output(out, data)
    cache.enable()
    with progress_bar() as progress:
        result = api.fit(
            formula, data, family=family, ml=ml, seed=seed, progress=progress, **options
        )
        try:
            if out is not None:
                result.save(out)
        except PlatewiseError:
            _show(result.summary(), as_json)
            raise
    _show(result.summary(), as_json)


@app.command()
def summary(saved: Saved, as_json: Json = False) -> None:
    """Print the summary of a saved fit."""
    _show(api.load(saved).summary(), as_json)


@app.command()
def predict(
    saved: Saved,
    data: Data,
    out: Annotated[Path | None, typer.Option(help="Write a CSV or Parquet file instead.")] = None,
    groups: Annotated[
        str,
        typer.Option(
            help="known: use the fitted groups. new: treat all as unseen. zero: no effects."
        ),
    ] = "known",
    seed: Seed = 0,
) -> None:
    """Print each row's expected response as CSV: mean, lower, upper."""
    from platewise.io import sources

    if out is not None:
        sources.check_table_name(out)
        files.check_output(out, saved, data)
    result = api.load(saved)
    with progress_bar() as progress:
        predictions = result.predict(data, groups=groups, seed=seed, progress=progress)  # type: ignore[arg-type]
    if unseen := predictions.attrs["rows_in_unseen_groups"]:
        print(f"{unseen:,} of the rows are in groups that the fit did not see.", file=sys.stderr)
    if result.verdict != "ok":
        print(f"This fit's verdict is {result.verdict}. See 'platewise summary'.", file=sys.stderr)
    sources.write_table(dict(predictions.items()), out or sys.stdout.buffer)  # type: ignore[arg-type]


def _method(name: str | None, options: dict[str, Any]) -> methods.Method | None:
    if name is None and options:
        raise ModelError(
            f"--{next(iter(options))} needs a --method. The default fit chooses its own effort."
        )
    return None if name is None else methods.named(name)(**options)


def _show(summary: Any, as_json: bool) -> None:
    print(json.dumps(summary.to_dict(), indent=2) if as_json else summary, flush=True)


def main() -> None:
    """Run the command. Bad input ends with a message and status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Importing JAX makes millions of objects that the collector would scan again and again.
    gc.set_threshold(200_000)
    try:
        app(prog_name="platewise")
    except (PlatewiseError, OSError) as error:
        from platewise.report.summary import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()
