"""What the commands share."""

import functools
import inspect
import json
import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from platewise.errors import ModelError, PlatewiseError
from platewise.io.tables.table_file import TableFile

Saved = Annotated[Path, typer.Argument(metavar="FIT", help="A file saved by 'fit --out'.")]
Data = Annotated[
    Path,
    typer.Argument(metavar="DATA", help="A table's file or folder, or - for standard input."),
]
Encoding = Annotated[
    str | None, typer.Option(help="That of a text file, such as cp1251 (default: detected).")
]
Sheet = Annotated[str | None, typer.Option(help="The name of a workbook's sheet to read.")]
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


def with_file_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command that reads a table --encoding, and --sheet for the first such table."""
    signature = inspect.signature(command)
    if not (tables := [name for name in ("data", "covariates") if name in signature.parameters]):
        return command

    def run(*, encoding: Encoding = None, sheet: Sheet = None, **chosen: Any) -> None:
        if encoding is not None or sheet is not None:
            if not (names := [name for name in tables if chosen[name] is not None]):
                raise ModelError("--encoding and --sheet need a table to read.")
            for name in names:
                own = sheet if name == names[0] else None
                chosen[name] = TableFile(chosen[name], encoding=encoding, sheet=own)
        command(**chosen)

    *added, _ = inspect.signature(run).parameters.values()
    wrapper: Any = functools.wraps(command)(run)
    wrapper.__signature__ = signature.replace(parameters=[*signature.parameters.values(), *added])
    return wrapper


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
    """Say what the reading of a file assumes, where no summary will."""
    logger = logging.getLogger("platewise.io.tables.sources")
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("Note: %(message)s"))
    logger.handlers = [handler]
    logger.setLevel(logging.INFO)


def warn_of_verdict(fit: Any) -> None:
    if fit.verdict != "ok":
        print(f"This fit's verdict is {fit.verdict}. See 'platewise summary'.", file=sys.stderr)
