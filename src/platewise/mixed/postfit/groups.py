"""Each group's effects, and each factor's share of the variance."""

import numpy as np
import pandas as pd

from platewise.errors import ModelError, require_choice
from platewise.mixed.effects import Effects
from platewise.mixed.fitted import Fitted
from platewise.mixed.postfit.prediction import interval
from platewise.mixed.predictor import Predictor
from platewise.report.frames import Frame
from platewise.report.summary import Parameter, describe
from platewise.runtime.settings import one_blas_thread
from platewise.runtime.threads import in_parallel


def group_effects(fitted: Fitted, factor: str | None) -> pd.DataFrame:
    """Return a row for each effect of each group, of one factor or of all."""
    predictor, factors = fitted.predictor, list(fitted.summary.groups)
    if not factors:
        raise ModelError("The formula has no group term, so there are no group effects.")
    if factor is not None:
        require_choice("grouping factor", factor, factors)
    last, frames = ["effect", *Parameter._fields], []
    is_stacked = factor is None and len(factors) > 1
    taken = last + ["factor"] * is_stacked
    for j in range(len(factors)) if factor is None else [factors.index(factor)]:
        grouping, names = predictor.groupings[j], predictor.effect_names[j]
        columns = {"factor": grouping.name} if is_stacked else {}
        for name, labels in zip(grouping.columns, grouping.labels(), strict=True):
            columns |= {name + "_group" * (name in taken): np.repeat(labels, len(names))}
        described = _described(predictor, fitted.effects()[j], j)
        values = zip(last, [names * len(grouping), *described.T], strict=True)
        frames.append(Frame(columns | dict(values)))
    frame = pd.concat(frames, ignore_index=True)
    return frame.reindex(columns=[*frame.columns.drop(last), *last])


@one_blas_thread()
def _described(predictor: Predictor, effects: Effects, factor: int) -> np.ndarray:
    """Return the mean, sd and limits of every effect of every group, group by group."""
    span, size = predictor.spans[factor], len(predictor.effect_names[factor])
    sampler = effects.sampler(predictor.noise(0)[:, span])

    def summarise(entries: np.ndarray) -> np.ndarray:
        draws = sampler(entries // size, predictor.to_orthonormal[span, span][entries % size])
        return np.column_stack([draws.mean(axis=1), draws.std(axis=1), interval(draws)])

    every = np.arange(len(predictor.groupings[factor]) * size)
    return np.vstack([*in_parallel(summarise, np.array_split(every, -(-len(every) // 64)))])


def intraclass(fitted: Fitted) -> pd.DataFrame:
    """Return each factor's share of the variance on the link's scale."""
    predictor, family = fitted.predictor, fitted.predictor.family
    if fitted.signature is None and family.response_type.is_count:
        raise ModelError("This needs the mean count, which the saved fit lacks. Fit it again.")
    if not predictor.groupings or predictor.formula.sides:
        raise ModelError("An intraclass correlation needs a group term, and no dispersion formula.")
    if family.residual_variance is None:
        raise ModelError(
            "An intraclass correlation needs a row's variance on the link's scale, and the "
            f"{family.name} family has no residual_variance."
        )
    # For orthonormal columns, the mean variance of a row's z'b is a sum of squares.
    squares = np.sum(np.linalg.solve(predictor.to_orthonormal, predictor.loadings) ** 2, axis=2)
    extras = (each.coefficients[:, 0] for each in predictor.linears[1:])
    mean_response = fitted.signature.response[0] if fitted.signature else 0
    total = squares.sum(axis=1) + family.residual_variance(mean_response, *extras)
    shares = [squares[:, span].sum(axis=1) / total for span in predictor.spans]
    frame = Frame(list(map(describe, shares)), list(fitted.summary.groups))
    return frame if fitted.coefficients is None else frame.assign(estimate=[x[0] for x in shares])
