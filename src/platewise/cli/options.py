"""What the commands share."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import click

from platewise.cli import commands
from platewise.cli.commands import Argument, Group, Option
from platewise.errors import ModelError
from platewise.io.tables.table_file import TableFile

Saved = Annotated[Path, Argument(metavar="FIT", help="A file saved by 'fit --out'.")]
Data = Annotated[
    Path,
    Argument(metavar="DATA", help="A table's file or folder, or - for standard input."),
]
Encoding = Annotated[
    str | None, Option(help="That of a text file, such as cp1251 (default: detected).")
]
Sheet = Annotated[str | None, Option(help="The name of a workbook's sheet to read.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object instead of a table.")]
Seed = Annotated[int, Option(help="Seeds every draw."), click.IntRange(min=0)]
Out = Annotated[Path | None, Option(metavar="FIT", help="Save the fit to this file.")]


def add(app: Group, *functions: Callable[..., None]) -> None:
    for function in functions:
        app.add_command(commands.of(_expanded(function)))


def _expanded(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the options that it has in common with others.

    A parameter called `shared` stands for the fields of its class. A command that reads a table
    gains --encoding, and --sheet for the first such table.
    """
    parameters = dict(inspect.signature(command).parameters)
    shared = parameters.pop("shared", None)
    fields = inspect.signature(shared.annotation).parameters if shared else {}
    tables = [name for name in ("data", "covariates") if name in parameters]

    def run(*, encoding: Encoding = None, sheet: Sheet = None, **chosen: Any) -> None:
        if encoding is not None or sheet is not None:
            if not (names := [name for name in tables if chosen[name] is not None]):
                raise ModelError("--encoding and --sheet need a table to read.")
            for name in names:
                its_sheet = sheet if name == names[0] else None
                chosen[name] = TableFile(chosen[name], encoding=encoding, sheet=its_sheet)
        if shared:
            chosen["shared"] = shared.annotation(**{name: chosen.pop(name) for name in fields})
        command(**chosen)

    *file_options, _ = inspect.signature(run).parameters.values()
    added = [*fields.values(), *(file_options if tables else [])]
    wrapper: Any = functools.wraps(command)(run)
    wrapper.__signature__ = inspect.Signature([*parameters.values(), *added])
    return wrapper


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
