"""Commands made from annotated functions.

Typer does the same, but imports pydantic to do it, which takes as long as a small fit.
"""

import inspect
from collections.abc import Callable
from pathlib import Path
from types import UnionType
from typing import Any, Literal, get_args, get_origin

import click


class Option:
    """Marks a parameter as an option. Its `flags` are by default the parameter's name."""

    def __init__(self, *flags: str, help: str, metavar: str | None = None) -> None:
        self.flags, self.shown = flags, {"help": help, "metavar": metavar}


class Argument:
    """Marks a parameter as positional."""

    def __init__(self, *, help: str, metavar: str) -> None:
        self.shown = {"help": help, "metavar": metavar}


class Group(click.Group):
    """Lists its commands in the order in which they were added."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def of(function: Callable[..., None]) -> click.Command:
    """Make a command of a function, each of whose parameters is `Annotated` with its mark."""

    def run(**given: Any) -> None:
        # click gives what may be repeated as a tuple, even if it was left out.
        function(**{k: (list(x) or None) if type(x) is tuple else x for k, x in given.items()})

    parameters = list(map(_parameter, inspect.signature(function).parameters.values()))
    name, about = function.__name__.replace("_", "-"), inspect.getdoc(function)
    return click.Command(name, callback=run, params=parameters, help=about)


def _parameter(declared: inspect.Parameter) -> click.Parameter:
    kind, mark, *limits = get_args(declared.annotation)
    kind = get_args(kind)[0] if isinstance(kind, UnionType) else kind
    if is_list := get_origin(kind) is list:
        [kind] = get_args(kind)
    settings = mark.shown | {"required": declared.default is declared.empty}
    if not settings["required"] and declared.default is not None:
        settings["default"] = declared.default
    if get_origin(kind) is Literal:
        limits = [click.Choice(get_args(kind))]
    settings["type"] = limits[0] if limits else click.Path(path_type=Path) if kind is Path else kind
    if isinstance(mark, Argument):
        return click.Argument([declared.name], nargs=-1 if is_list else 1, **settings)
    names = [*(mark.flags or [f"--{declared.name.replace('_', '-')}"]), declared.name]
    return click.Option(
        names, is_flag=kind is bool or None, multiple=is_list, show_default=True, **settings
    )
