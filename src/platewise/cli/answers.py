"""The commands that put questions to a saved mixed model."""

import sys
from pathlib import Path
from typing import Annotated, Any, Literal

lazy import pandas as pd

from platewise import api
from platewise.cli import cache, outputs
from platewise.cli.commands import Argument, Option
from platewise.cli.options import Data, Json, Saved, Seed
from platewise.errors import FileError, ModelError
from platewise.report.progress import progress_bar
lazy from platewise.mixed import result
lazy from platewise.mixed.result import UNSEEN, MixedFit
lazy from platewise.report.frames import escaped

Table = Annotated[Path | None, Option(help="Write a CSV or Parquet file instead.")]
Groups = Annotated[
    Literal["known", "new", "zero"],
    Option(help="known: use the fitted groups. new: their population. zero: no effects."),
]
Scale = Annotated[str, Option(help="response, or link.")]
By = Annotated[
    str | None,
    Option(help="A predictor to set to each of its values in turn, or 'month=2,8'."),
]


def predict(
    saved: Saved,
    data: Data,
    out: Table = None,
    groups: Groups = "known",
    scale: Scale = "response",
    observation: Annotated[
        bool, Option("--observation", help="Give the limits of a new observation.")
    ] = False,
    seed: Seed = 0,
) -> None:
    """Print each row's expected response as CSV: mean, lower, upper."""
    outputs.check_table(out, saved, data)
    fit, unseen = _load(saved), 0

    def counted(frame: pd.DataFrame) -> pd.DataFrame:
        nonlocal unseen
        unseen += frame.attrs[UNSEEN]
        return frame

    # Rows that are printed as they come would be mixed up with a bar on the same terminal.
    with progress_bar(quiet=out is None and sys.stdout.isatty()) as progress:
        frames = fit.predict_batches(
            data, groups=groups, scale=scale, observation=observation, seed=seed, progress=progress
        )
        outputs.write_table(map(counted, frames), out)
    if unseen:
        print(f"{unseen:,} of the rows are in groups that the fit did not see.", file=sys.stderr)


def simulate(
    saved: Saved,
    data: Data,
    draws: Annotated[int, Option(help="The number of data sets.")] = 100,
    out: Table = None,
    groups: Groups = "known",
    seed: Seed = 0,
) -> None:
    """Print new responses as CSV, a column for each data set."""
    outputs.check_table(out, saved, data)
    outputs.write_table([_load(saved).simulate(data, draws, groups=groups, seed=seed)], out)


def effects(
    saved: Saved,
    data: Data,
    predictor: Annotated[list[str] | None, Option(help="By default, all of them.")] = None,
    by: By = None,
    groups: Groups = "new",
    scale: Scale = "response",
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Print each predictor's effect on the expected response, averaged over the rows."""
    how: dict[str, Any] = {"by": _by(by), "groups": groups, "scale": scale, "seed": seed}
    _show(_with_index(_load(saved).marginal_effects(predictor, data, **how)), as_json)


def contrast(
    saved: Saved,
    data: Data,
    first: Annotated[list[str], Option(help="For example 'dose=2'. May be repeated.")],
    second: Annotated[list[str] | None, Option(help="By default, the rows as they are.")] = None,
    by: By = None,
    groups: Groups = "new",
    scale: Scale = "response",
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Set some predictors in every row, in two ways, and compare the mean expected responses."""
    how: dict[str, Any] = {"by": _by(by), "groups": groups, "scale": scale, "seed": seed}
    sides = dict(map(_setting, first)), dict(map(_setting, second or []))
    _show(_with_index(_load(saved).contrast(*sides, data, **how)), as_json)


def residuals(
    saved: Saved, data: Data, out: Table = None, groups: Groups = "known", seed: Seed = 0
) -> None:
    """Print each row's residual as CSV: observed, mean, residual, quantile."""
    outputs.check_table(out, saved, data)
    outputs.write_table([_load(saved).residuals(data, groups=groups, seed=seed)], out)


def loo(
    saved: Saved,
    data: Data,
    unit: Annotated[str, Option(help="rows, groups, or a grouping factor.")] = "rows",
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Score a posterior by leaving out one row, or one group, at a time."""
    cache.enable()
    outputs.show(_load(saved).loo(unit, data, seed=seed), as_json)


def groups(
    saved: Saved,
    icc: Annotated[bool, Option("--icc", help="Print intraclass correlations instead.")] = False,
    as_json: Json = False,
) -> None:
    """Print every group's effects."""
    fit = _load(saved)
    _show(fit.icc().reset_index(names="factor") if icc else fit.group_effects(), as_json)


def compare(
    saved: Annotated[list[Path], Argument(metavar="FIT...", help="Two or more saved fits.")],
    data: Annotated[Path | None, Option(help="For posteriors: the table they fitted.")] = None,
    as_json: Json = False,
) -> None:
    """Compare posteriors by cross-validation and evidence, or maxima by AIC and tests."""
    cache.enable()
    table = result.compare({str(path): _load(path) for path in saved}, data)
    _show(table.reset_index(names="fit"), as_json)


def plot(
    saved: Saved,
    out: Annotated[Path, Option(help="A .png, .pdf or .svg file.")],
    data: Annotated[
        Path | None, Argument(metavar="[DATA]", help="For check, residuals and effect.")
    ] = None,
    kind: Annotated[
        str | None,
        Option(
            help="coefficients, groups, check, residuals, effect or convergence. By default, "
            "effect with a predictor, check with DATA, and otherwise coefficients."
        ),
    ] = None,
    predictor: Annotated[str | None, Option(help="The one whose effect to draw.")] = None,
    by: By = None,
) -> None:
    """Draw a saved fit."""
    outputs.check(out, outputs.PICTURES, saved, data)
    kind = kind or ("effect" if predictor else "check" if data else "coefficients")
    outputs.draw(_load(saved).plot(kind, data, predictor=predictor, by=_by(by)), out)


COMMANDS = predict, simulate, residuals, effects, contrast, groups, loo, compare, plot


def _setting(text: str) -> tuple[str, str]:
    name, mark, value = text.partition("=")
    if not mark:
        raise ModelError(f"Write a setting like 'dose=2', not {text!r}.")
    return name.strip(), value.strip()


def _by(text: str | None) -> Any:
    if text is None or "=" not in text:
        return text
    name, values = _setting(text)
    return {name: [each.strip() for each in values.split(",")]}


def _with_index(frame: pd.DataFrame) -> pd.DataFrame:
    """A predictor may have the name of one of the other columns."""
    *first, last = (name or "quantity" for name in frame.index.names)
    taken = [*frame.columns, last, *first[1:]]
    if first and first[0] in taken:
        first[0] = f"{first[0]}_value"
    return frame.reset_index(names=[*first, last])


def _load(saved: Path) -> MixedFit:
    if not isinstance(fit := api.load(saved), MixedFit):
        raise FileError(f"{str(saved)!r} is a deep model. See 'platewise deep --help'.")
    outputs.warn_of_verdict(fit)
    outputs.show_reading_notes()
    return fit


def _show(frame: pd.DataFrame, as_json: bool) -> None:
    if as_json:
        print(outputs.json_text({"rows": frame.to_dict("records"), **frame.attrs}))
    else:
        print(escaped(frame).to_string(index=False, na_rep="", float_format="{:.6g}".format))
        if "note" in frame.attrs:
            print(frame.attrs["note"], file=sys.stderr)
