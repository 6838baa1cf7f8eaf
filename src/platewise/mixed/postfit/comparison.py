"""Several fits of one response, in one table."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
lazy from scipy.special import chdtrc

from platewise.errors import DataError, ModelError, listed
from platewise.mixed.postfit.leave_out import LeaveOut
from platewise.mixed.result import MixedFit
from platewise.mixed.signature import are_close
from platewise.report.frames import Frame
from platewise.runtime.settings import usual_arithmetic


@usual_arithmetic()
def compare(fits: Mapping[str, MixedFit] | Sequence[MixedFit], data: Any = None) -> pd.DataFrame:
    """Compare mixed models of the same response in the same rows.

    Posteriors are ranked by leaving out rows, and also get the same for groups, and their log
    evidence. Maxima are listed by size, with AIC, BIC and likelihood-ratio tests.

    Args:
        fits: A dictionary of fits by name, or a list.
        data: The table that they were fitted to, for posteriors that were loaded from files.
    """
    every = list(
        fits.values() if isinstance(fits, Mapping) else fits if isinstance(fits, Sequence) else []
    )
    if len(every) < 2 or not all(isinstance(fit, MixedFit) for fit in every):
        raise ModelError(
            "compare takes two or more different mixed-model fits, as a list or a dictionary."
        )
    names = list(fits) if isinstance(fits, Mapping) else _labels(every)
    measures = {fit.summary().measure for fit in every}
    if len(measures) > 1 or "bound" in measures or any(x.fitted.is_prior for x in every):
        raise ModelError("The fits must all be default posteriors, all `ml`, or all `reml`.")
    kinds = {fit.fitted.predictor.family.is_discrete for fit in every}
    if len(kinds) > 1:
        raise ModelError("The density of a measurement and the chance of a count do not compare.")
    first = every[0].fitted.signature
    for name, fit in zip(names, every, strict=True):
        own = fit.fitted.signature
        if not (own and first and own.has_response_of(first)):
            raise DataError(
                f"{listed([names[0], name])} are not known to share their response, rows and "
                "weights. If a model lacks values, drop those rows from all of them."
            )
    named = dict(zip(names, every, strict=True))
    table = _posteriors(named, data) if measures == {"log_evidence"} else _maxima(named)
    return table.assign(verdict=[named[name].verdict for name in table.index])


def _labels(fits: list[MixedFit]) -> list[str]:
    """Name the fits by whatever tells them apart."""
    models = [fit.summary().model for fit in fits]
    keys = dict.fromkeys(key for model in models for key in model)
    differing = [key for key in keys if len({model.get(key) for model in models}) > 1]
    labels = [", ".join(model[key] for key in differing if key in model) for model in models]
    is_clear = len(set(labels)) == len(labels) and all(labels)
    return labels if is_clear else [f"model {number}" for number in range(1, len(fits) + 1)]


def _posteriors(fits: dict[str, MixedFit], data: Any) -> pd.DataFrame:
    columns = _scores("rows", [fit.loo(data=data) for fit in fits.values()])
    factors = [set(fit.summary().groups) for fit in fits.values()]
    if shared := set.intersection(*factors):
        widest = list(fits.values())[int(np.argmax(list(map(len, factors))))]
        unit, sizes = widest.independent_factor(data), widest.summary().groups
        unit = unit if unit in shared else max(sorted(shared), key=sizes.__getitem__)
        columns |= _scores(unit, [fit.loo(unit, data) for fit in fits.values()])
    columns["log_evidence"] = [fit.summary().value for fit in fits.values()]
    return Frame(columns, pd.Index(list(fits))).sort_values("elpd(rows)", ascending=False)


def _scores(unit: str, found: list[LeaveOut]) -> dict[str, Any]:
    best = max(found, key=lambda each: each.elpd)
    gaps = [each._replace(values=each.values - best.values) for each in found]
    return {
        f"elpd({unit})": [each.elpd for each in found],
        f"difference({unit})": [each.elpd for each in gaps],
        f"error({unit})": [each.standard_error for each in gaps],
        f"doubtful({unit})": [each.doubtful for each in found],
    }


def _maxima(fits: dict[str, MixedFit]) -> pd.DataFrame:
    ordered = sorted(fits, key=lambda name: len(fits[name].summary().parameters))
    if fits[ordered[0]].summary().measure != "log_likelihood":
        designs = [_fixed_design(fit) for fit in fits.values()]
        if not all(are_close(each, designs[0]) for each in designs):
            raise ModelError("REML fits compare only if they share their fixed effects. Use `ml`.")
    rows = {}
    for place, name in enumerate(ordered):
        own = fits[name].summary()
        count = len(own.parameters)
        rows[name] = {"parameters": count, own.measure: own.value, "aic": own.aic}
        rows[name] |= {"bic": count * math.log(own.rows) - 2 * own.value}
        rows[name] |= {"against": None, "chi_square": math.nan, "df": math.nan, "p_value": math.nan}
        if within := [x for x in ordered[:place] if _is_within(fits[x], fits[name])]:
            smaller = fits[within[-1]].summary()
            gain, added = max(2 * (own.value - smaller.value), 0), count - len(smaller.parameters)
            test = {"chi_square": gain, "df": added, "p_value": float(chdtrc(added, gain))}
            rows[name] |= {"against": within[-1]} | test
    return Frame(list(rows.values()), pd.Index(ordered))


def _fixed_design(fit: MixedFit) -> list[float]:
    sums = fit.fitted.signature.design if fit.fitted.signature else []
    return sorted(sums[: fit.fitted.predictor.linears[0].kept.sum()])


def _plain(name: str) -> tuple[str, ...]:
    """Neither the order of an interaction nor a polynomial's degree changes a column."""
    return tuple(sorted(re.sub(r"(poly\(.+?),[^,()]*\)", r"\1)", name).split(":")))


def _is_within(small: MixedFit, large: MixedFit) -> bool:
    """Tell, from their terms, whether one model is a special case of the other."""
    families = [fit.fitted.predictor.family for fit in (small, large)]
    inner = families[0].name.replace("poisson", "negative_binomial")
    widened = {
        families[0].name,
        inner,
        f"zero_inflated_{families[0].name}",
        f"zero_inflated_{inner}",
    }
    sides = [fit.fitted.predictor.formula for fit in (small, large)]
    offsets = [
        sorted(
            (role, x.text) for role, side in [("", f.mean), *f.sides.items()] for x in side.offsets
        )
        for f in sides
    ]
    constants = {f"{extra.name}_Intercept": extra.name for extra in families[1].extras}
    few, many = (
        {_plain(constants.get(x, x)) for x in fit.summary().parameters} for fit in (small, large)
    )
    is_alike = families[1].name in widened and families[0].link == families[1].link
    return is_alike and offsets[0] == offsets[1] and few < many
