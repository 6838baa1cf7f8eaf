"""Several fits of one response, in one table."""

import math
import re
from typing import Any

import pandas as pd
lazy from scipy.special import chdtrc

from platewise.errors import DataError, ModelError, listed
from platewise.mixed.fitted import Fitted
from platewise.mixed.postfit import leave_out
from platewise.mixed.predictor import Design
from platewise.mixed.signature import are_close
from platewise.report.frames import Frame
lazy from platewise.mixed.postfit import pointwise


def table(every: list[Fitted], names: list[str] | None, data: Any) -> pd.DataFrame:
    """Refuse fits that do not compare, and set the others side by side."""
    fits = dict(zip(names or _labels(every), every, strict=True))
    measures = {fit.summary.measure for fit in every}
    if len(measures) > 1 or "bound" in measures or any(fit.is_prior for fit in every):
        raise ModelError("The fits must all be default posteriors, all `ml`, or all `reml`.")
    if len({fit.predictor.family.is_discrete for fit in every}) > 1:
        raise ModelError("The density of a measurement and the chance of a count do not compare.")
    first_name, first = next(iter(fits)), every[0].signature
    for name, fit in fits.items():
        if not (fit.signature and first and are_close(fit.signature.response, first.response)):
            raise DataError(
                f"{listed([first_name, name])} are not known to share their response, rows and "
                "weights. If a model lacks values, drop those rows from all of them."
            )
    frame = _posteriors(fits, data) if measures == {"log_evidence"} else _maxima(fits)
    return frame.assign(verdict=[fits[name].summary.verdict for name in frame.index])


def _labels(fits: list[Fitted]) -> list[str]:
    """Name the fits by whatever tells them apart."""
    models = [fit.summary.model for fit in fits]
    keys = dict.fromkeys(key for model in models for key in model)
    differing = [key for key in keys if len({model.get(key) for model in models}) > 1]
    labels = [", ".join(model[key] for key in differing if key in model) for model in models]
    is_clear = len(set(labels)) == len(labels) and all(labels)
    return labels if is_clear else [f"model {number}" for number in range(1, len(fits) + 1)]


def _posteriors(fits: dict[str, Fitted], data: Any) -> pd.DataFrame:
    prepared = [(fit, fit.training_rows(data)) for fit in fits.values()]
    columns = _scores("rows", prepared)
    if shared := set.intersection(*(set(fit.summary.groups) for fit in fits.values())):
        widest, rows = max(prepared, key=lambda pair: len(pair[0].summary.groups))
        sizes = widest.summary.groups
        unit = list(sizes)[pointwise.independent_factor(widest.predictor, rows)]
        unit = unit if unit in shared else max(sorted(shared), key=sizes.__getitem__)
        columns |= _scores(unit, prepared)
    columns["log_evidence"] = [fit.summary.value for fit in fits.values()]
    return Frame(columns, pd.Index(list(fits))).sort_values("elpd(rows)", ascending=False)


def _scores(unit: str, prepared: list[tuple[Fitted, Design]]) -> dict[str, Any]:
    found = [leave_out.score(fit, rows, unit, seed=0) for fit, rows in prepared]
    best = max(found, key=lambda each: each.elpd)
    gaps = [each._replace(values=each.values - best.values) for each in found]
    return {
        f"elpd({unit})": [each.elpd for each in found],
        f"difference({unit})": [each.elpd for each in gaps],
        f"error({unit})": [each.standard_error for each in gaps],
        f"doubtful({unit})": [each.doubtful for each in found],
    }


def _maxima(fits: dict[str, Fitted]) -> pd.DataFrame:
    ordered = sorted(fits, key=lambda name: len(fits[name].summary.parameters))
    if fits[ordered[0]].summary.measure != "log_likelihood":
        designs = [_fixed_design(fit) for fit in fits.values()]
        if not all(are_close(each, designs[0]) for each in designs):
            raise ModelError("REML fits compare only if they share their fixed effects. Use `ml`.")
    rows = {}
    for place, name in enumerate(ordered):
        summary = fits[name].summary
        count = len(summary.parameters)
        rows[name] = {"parameters": count, summary.measure: summary.value, "aic": summary.aic}
        rows[name] |= {"bic": count * math.log(summary.rows) - 2 * summary.value}
        rows[name] |= {"against": None, "chi_square": math.nan, "df": math.nan, "p_value": math.nan}
        if within := [x for x in ordered[:place] if _is_within(fits[x], fits[name])]:
            smaller = fits[within[-1]].summary
            gain = max(2 * (summary.value - smaller.value), 0)
            added = count - len(smaller.parameters)
            test = {"chi_square": gain, "df": added, "p_value": float(chdtrc(added, gain))}
            rows[name] |= {"against": within[-1]} | test
    return Frame(list(rows.values()), pd.Index(ordered))


def _fixed_design(fit: Fitted) -> list[float]:
    sums = fit.signature.design if fit.signature else []
    return sorted(sums[: fit.predictor.linears[0].kept.sum()])


def _plain(name: str) -> tuple[str, ...]:
    """Neither the order of an interaction nor a polynomial's degree changes a column."""
    return tuple(sorted(re.sub(r"(poly\(.+?),[^,()]*\)", r"\1)", name).split(":")))


def _is_within(small: Fitted, large: Fitted) -> bool:
    """Tell, from their terms, whether one model is a special case of the other."""
    narrow, wide = small.predictor.family, large.predictor.family
    bases = {narrow.name, narrow.name.replace("poisson", "negative_binomial")}
    is_alike = wide.name in bases | {f"zero_inflated_{name}" for name in bases}
    constants = {f"{extra.name}_Intercept": extra.name for extra in wide.extras}
    few, many = (
        {_plain(constants.get(x, x)) for x in fit.summary.parameters} for fit in (small, large)
    )
    return (
        is_alike and narrow.link == wide.link and _offsets(small) == _offsets(large) and few < many
    )


def _offsets(fit: Fitted) -> list[tuple[str, str]]:
    sides = {"": fit.predictor.formula.mean} | fit.predictor.formula.sides
    return sorted((role, x.text) for role, side in sides.items() for x in side.offsets)
