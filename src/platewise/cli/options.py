"""What the commands share."""

import json
import logging
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from platewise.errors import PlatewiseError

Saved = Annotated[Path, typer.Argument(metavar="FIT", help="A file saved by 'fit --out'.")]
Data = Annotated[
    Path, typer.Argument(metavar="DATA", help="A CSV, Excel or Parquet file, or a Parquet folder.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of a table.")]
Seed = Annotated[int, typer.Option(min=0, help="Seeds every draw.")]
Out = Annotated[Path | None, typer.Option(metavar="FIT", help="Save the fit to this file.")]
Memory = Annotated[
    float | None,
    typer.Option(metavar="GB", help="Beyond this, the data wait on disk (default: 2)."),
]
Epochs = Annotated[int | None, typer.Option(help="Passes over the data.")]
Minutes = Annotated[float | None, typer.Option(help="Or a time to finish in.")]
LearningRate = Annotated[float | None, typer.Option(help="The peak of the cosine schedule.")]
LeapfrogSteps = Annotated[
    int | None, typer.Option(help="For mcmc-em: the length of an HMC update (default: 10).")
]
StepSize = Annotated[
    float | None, typer.Option(help="For mcmc-em: a fixed step and unit mass, with no adaptation.")
]


def new_app() -> typer.Typer:
    return typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def show(result: Any, as_json: bool) -> None:
    print(json.dumps(result.to_dict(), indent=2) if as_json else result, flush=True)


def save_and_show(fit: Any, out: Path | None, as_json: bool) -> None:
    """Print the summary even if the fit cannot be saved."""
    try:
        if out is not None:
            fit.save(out)
    except PlatewiseError:
        show(fit.summary(), as_json)
        raise
    show(fit.summary(), as_json)


def show_reading_notes() -> None:
    """Say what the reading of a file assumes or leaves out, where no summary will."""
    logger = logging.getLogger("platewise.io.sources")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("Note: %(message)s"))
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)


def warn_of_verdict(fit: Any) -> None:
    if fit.verdict != "ok":
        print(f"This fit's verdict is {fit.verdict}. See 'platewise summary'.", file=sys.stderr)
