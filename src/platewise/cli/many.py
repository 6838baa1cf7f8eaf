"""The command that fits one design to many responses."""

import sys
from pathlib import Path
from typing import Annotated

from platewise import api
from platewise.cli import cache, formulas, outputs
from platewise.cli.answers import Table
from platewise.cli.commands import Option
from platewise.cli.options import Data, Seed
from platewise.errors import ModelError
from platewise.io.tables.table_file import TableFile
from platewise.report.progress import progress_bar


def fit_many(
    data: Data,
    formula: Annotated[str, Option(help="With no response: '~ x + (1 | group)'.")],
    responses: Annotated[
        Path | None,
        Option(metavar="FILE", help="A table or an array, with a column for each response."),
    ] = None,
    response: Annotated[
        list[str] | None,
        Option(help="Or a column of DATA, or a pattern such as 'gene*'. May be repeated."),
    ] = None,
    family: formulas.Family = "gaussian",
    link: formulas.Link = None,
    dispersion: formulas.Dispersion = None,
    zero_inflation: formulas.ZeroInflation = None,
    weights: formulas.Weights = None,
    weight_type: formulas.WeightType = None,
    prior: formulas.Priors = None,
    reml: formulas.Reml = False,
    ml: formulas.Ml = False,
    seed: Seed = 0,
    out: Table = None,
) -> None:
    """Fit one design to many responses, and print the estimates and verdicts as CSV."""
    if (responses is None) == (not response):
        raise ModelError("Give either --responses, a file, or --response, a column of the data.")
    outputs.check_table(out, data, *filter(None, [responses]))
    outputs.show_reading_notes()
    cache.enable()
    encoding = data.encoding if isinstance(data, TableFile) else None
    with progress_bar() as progress:
        frame = api.fit_many(
            formula,
            data,
            responses=response if responses is None else TableFile(responses, encoding=encoding),
            family=family,
            link=link,
            dispersion=dispersion,
            zero_inflation=zero_inflation,
            weights=weights,
            weight_type=weight_type,
            priors=formulas.priors(prior),
            ml=ml,
            reml=reml,
            seed=seed,
            progress=progress,
        )
    outputs.write_table([frame.reset_index()], out)
    counts = frame["verdict"].groupby(level="response").first().value_counts()
    print("Verdicts:", ", ".join(f"{n:,} {x}" for x, n in counts.items()) + ".", file=sys.stderr)
