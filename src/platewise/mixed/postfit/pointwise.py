"""The log-likelihood of each row, or of each whole group, at draws of the posterior."""

from collections.abc import Iterator

import numpy as np

from platewise.errors import ModelError, require_choice
from platewise.integrate.ep import effects
from platewise.mixed.build import likelihood
from platewise.mixed.effects import Sampler
from platewise.mixed.fitted import Fitted
from platewise.mixed.formula.groupings import is_constant_within
from platewise.mixed.predictor import Design, Predictor
from platewise.model.latent_gaussian import Factor, LatentGaussian, Theta
from platewise.montecarlo.streams import stream
from platewise.runtime.pytrees import map_arrays
from platewise.runtime.settings import one_blas_thread


def _of_rows(
    predictor: Predictor, new: Design, samplers: list[Sampler], count: int
) -> Iterator[np.ndarray]:
    """Yield batches of (row, draw), given the groups' effects."""
    family, outcome = predictor.family, predictor.response(new.table)
    observed, constants = likelihood.observe(family, outcome, [None] * len(family.extras))
    expansion = likelihood.expansion_of(family)
    for rows in new.batches(count):
        eta, extras, _ = predictor.draw(new, rows, samplers, count)
        y, weight, _ = map_arrays(lambda column, at=rows: column[at, None], observed)
        with np.errstate(all="ignore"):
            values = expansion(y, eta, *extras).value
        yield (values if weight is None else values * weight) + constants[rows, None]


def independent_factor(predictor: Predictor, new: Design, name: str = "groups") -> int:
    """Find the factor of that name. `groups` is the outermost that holds the one of most levels."""
    names, counts = [x.name for x in predictor.groupings], list(map(len, predictor.groupings))
    if not names:
        raise ModelError("The formula has no groups to leave out.")
    require_choice("unit", name, ["rows", "groups", *names])
    if name != "groups":
        return names.index(name)
    finest = new.groups[int(np.argmax(counts))]
    around = [j for j, each in enumerate(new.groups) if is_constant_within(finest, each)]
    return min(around, key=counts.__getitem__)


@one_blas_thread()
def _of_groups(
    predictor: Predictor, new: Design, samplers: list[Sampler], factor: int, count: int
) -> np.ndarray:
    """Return (group, draw), with its effects and those nested in it integrated out."""
    family, unit = predictor.family, new.groups[factor]
    inside = [j for j, each in enumerate(new.groups) if is_constant_within(each, unit)]
    places = np.concatenate([np.r_[predictor.spans[j]] for j in inside])
    sides = [x if x is None else (x[:, :-1], x[:, -1]) for x in new.columns[1:]]
    observed, constants = likelihood.observe(family, predictor.response(new.table), sides)
    factors = [Factor(new.groups[j], new.z[:, predictor.spans[j]].T.copy()) for j in inside]
    model = LatentGaussian(
        fixed=np.empty((len(unit), 0)),
        offset=np.zeros(1),
        factors=factors,
        rows=observed,
        expansion=likelihood.expansion_of(family),
        row_likelihood=likelihood.of_row(family),
        is_gaussian=family.is_gaussian,
    )

    unknown = [np.full_like(x, -1) if j in inside else x for j, x in enumerate(new.groups)]
    outside, offsets = new._replace(groups=unknown), np.empty((len(unit), count))
    for rows in new.batches(count):
        offsets[rows] = predictor.draw(outside, rows, samplers, count).eta
    extras = np.hstack(
        [np.empty((count, 0)), *(x.coefficients[:count] for x in predictor.linears[1:])]
    )
    loadings = predictor.loadings[:count][:, places][:, :, places]
    thetas = (
        Theta(fixed=np.empty(0), loadings=loadings[s], extras=extras[s]) for s in range(count)
    )
    values = effects.unit_likelihoods(model, unit, thetas, offsets)
    return values + np.bincount(unit, constants)[:, None]


def batches(
    fitted: Fitted, new: Design, factor: int | None, count: int, seed: int
) -> Iterator[np.ndarray]:
    """Yield the log-likelihoods of one factor's groups or, given None, of the rows."""
    samplers = fitted.joint_samplers(stream(seed, "joint effects"), new, count)
    if factor is None:
        yield from _of_rows(fitted.predictor, new, samplers, count)
    else:
        yield _of_groups(fitted.predictor, new, samplers, factor, count)
