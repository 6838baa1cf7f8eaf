"""Check, site by site, that the pieces of a NumPyro model add up to the whole of it."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from platewise.errors import DataError, ModelError, listed
from platewise.interop.numpyro.factorisation import Factorisation
from platewise.interop.numpyro.graph import Graph, Values
from platewise.interop.numpyro.whole import NUTS, SHIFTED
from platewise.runtime import compilation

# How far each trial point lies from the priors' locations. The first becomes the fit's start,
# and is not at zero because a density may have a kink or a stationary point there.
_SCALES = (0.01, 0.3, 1.0)
_OUT_OF_RANGE = ("check", "out_of_range")


class _Comparison(NamedTuple):
    """The static part of a comparison. `terms` has each site's level and its axis, if any."""

    whole: Graph
    pieces: Graph
    terms: tuple[tuple[str, str, int | None], ...]
    positions: tuple[tuple[str, int], ...]


class Verifier:
    """Compares a model with its pieces at any number of points, with one compiled program."""

    def __init__(self, pieces: Factorisation) -> None:
        self._pieces, whole = pieces, pieces.whole
        wanted = (key for key in whole.graph.outputs if key[0] in ("term", "free", "outside"))
        graph, constants = whole.graph.only([*wanted, NUTS]).lifted()
        terms = tuple(
            (name, pieces.levels[name], next((x.position for x in pieces.axes["term", name]), None))
            for name in whole.sites
            if name in pieces.levels
        )
        positions = tuple((name, pieces.position(name)) for k, name in whole.latents if k == "z")
        self._plan = _Comparison(whole=graph, pieces=pieces.graph, terms=terms, positions=positions)
        self._data = constants, whole.arguments.split(pieces.cut), whole.arguments.group
        self._tolerance = 1e-5 if whole.graph.uses(np.float32) else 1e-9
        self._first: tuple[float, float] | None = None

    def at_random_points(self) -> Values:
        """Check a few points, and return the unconstrained values of the first."""
        rng, latents = np.random.default_rng(0), self._pieces.whole.latents
        trials = []
        for scale in _SCALES:
            # The shared part keeps a mean over many groups away from zero.
            noise = {
                key: scale * (rng.standard_normal(each.shape) + rng.uniform(0.5, 1)) / 2
                for key, each in latents.items()
            }
            trials.append(self._evaluate(noise, shifted=True))
            self._check_observations(trials[0])
            self._require_agreement(trials[-1])
        for name, level, _ in self._plan.terms:
            finite = np.any([np.isfinite(each["split", name]) for each in trials], axis=0)
            if not finite.all():
                if trials[0][_OUT_OF_RANGE]:
                    raise ModelError(_out_of_range(name))
                where = "" if level == "theta" else f" for {level} {np.argmin(finite)}"
                raise DataError(
                    f"The log density of the site {name!r} is not finite{where}. Look for "
                    "missing values, and for arguments that its distribution does not allow."
                )
        return {key: trials[0]["free", key[1]] for key in latents}

    def at(self, point: Values) -> None:
        """Check one point, given in unconstrained coordinates."""
        self._require_agreement(self._evaluate(point, shifted=False))

    def _evaluate(self, point: Values, *, shifted: bool) -> Values:
        point = {key: np.asarray(value, np.float64) for key, value in point.items()}
        program = compilation.jit(_compare, optimise=False, static_argnums=0)
        found = program(self._plan, point | {SHIFTED: np.bool_(shifted)}, *self._data)
        return {key: np.asarray(value) for key, value in found.items()}

    def _check_observations(self, found: Values) -> None:
        graph = self._pieces.whole.graph
        for (kind, name), count in found.items():
            if kind == "outside" and count and not graph.kinds_behind((kind, name)):
                raise DataError(
                    f"The site {name!r} has observations that are missing or outside its "
                    f"distribution's support ({count:.0f} of them). Remove or mask them."
                )

    def _require_agreement(self, found: Values) -> None:
        for name, _, axis in self._plan.terms:
            whole, split = found["term", name], found["split", name]
            with np.errstate(all="ignore"):
                size = np.abs(split)
                if axis is None:
                    split, size = split.sum(), size.sum()
                close = np.abs(whole - split) <= 1e-5 + self._tolerance * size
            finite = np.isfinite(whole), np.isfinite(split)
            if not np.all(np.where(finite[0] & finite[1], close, finite[0] == finite[1])):
                raise ModelError(self._explain(name, axis, found))
        self._require_nuts_density(found)

    def _require_nuts_density(self, found: Values) -> None:
        """The whole and its pieces come from one handler, so they would share its mistakes."""
        terms = np.concatenate([found["split", name].ravel() for name, *_ in self._plan.terms])
        if not np.isfinite(terms).all() or not np.isfinite(found[NUTS]):
            return
        # NumPyro computes some constants in single precision, so only changes are compared.
        gap, size = terms.sum() - found[NUTS], np.abs(terms).sum()
        first_gap, first_size = self._first = self._first or (gap, size)
        if abs(gap - first_gap) > 1e-4 + self._tolerance * (size + first_size):
            raise ModelError(
                "The sites add up to another density than NumPyro's NUTS would use. The model has "
                "a handler that cannot be split by group, or changes each time that it is run."
            )

    def _explain(self, name: str, axis: int | None, found: Values) -> str:
        whole = self._pieces.whole
        if found[_OUT_OF_RANGE]:
            return _out_of_range(name)
        if self._couples(name, axis, found):
            return (
                f"The site {name!r} couples the groups: its log density in one group depends on "
                f"the latents of another. The groups of the plate {whole.plate!r} must be "
                "independent given the global parameters."
            )
        suspects = [
            site
            for (kind, site), each in whole.latents.items()
            if kind == "theta" and whole.sizes["group"] in each.shape
        ]
        hint = ""
        if suspects:
            hint += f" If {listed(suspects)} has an entry for each group, put it inside the plate."
        if whole.arguments.index is None:
            hint += " If it indexes a table by group, give from_numpyro the index and the rows."
        return (
            f"The site {name!r} changes when the model is run on one group at a time. It uses "
            "data that are closed over and not passed as arguments, a summary of all the data "
            "(such as their mean or their number), or the group's number as a value. Compute "
            f"those before the fit and pass them in.{hint}"
        )

    def _couples(self, name: str, axis: int | None, found: Values) -> bool:
        """Move the latents of two halves of the groups, and look for an interaction."""
        pieces, whole = self._pieces, self._pieces.whole
        count = whole.sizes["group"]

        def moved(groups: np.ndarray) -> np.ndarray:
            point = {key: found["free", key[1]].copy() for key in whole.latents}
            for site, position in self._plan.positions:
                np.moveaxis(point["z", site], position, 0)[groups] += 0.5
            return self._evaluate(point, shifted=False)["term", name]

        number, before = np.arange(count), found["term", name]
        owner = whole.arguments.group if pieces.levels[name] == "row" else number
        for half in (number % 2 == 0, number < count / 2):
            if axis is None:
                first, second = moved(half) + moved(~half), before + moved(number)
            else:
                first, second = np.where(half[owner], moved(~half), moved(half)), before
            if not np.allclose(first, second, rtol=self._tolerance, equal_nan=True):
                return True
        return False


def _out_of_range(site: str) -> str:
    return (
        f"The site {site!r} uses an index that is out of range. Indices count from 0: number the "
        "labels with numpy.unique(labels, return_inverse=True)."
    )


def _strict_gather(outside: list[Array], table: Array, indices: Array, **options: Any) -> Any:
    """Give NaN for an index that is out of range, where JAX would take the nearest entry."""
    if options["mode"] != lax.GatherScatterMode.PROMISE_IN_BOUNDS:
        return None
    axes = list(options["dimension_numbers"].start_index_map)
    last = np.subtract(table.shape, options["slice_sizes"])[axes]
    outside.append(jnp.any((indices < 0) | (indices > jnp.broadcast_to(last, indices.shape))))
    shapes = options["dimension_numbers"], options["slice_sizes"]
    return lax.gather(table, indices, *shapes, mode="fill")


def _compare(
    plan: _Comparison, point: Values, constants: Values, data: Values, group: Array | None
) -> Values:
    """Add to the whole model's values each site's terms as its pieces give them, as `split`."""
    outside = [jnp.zeros((), bool)]
    found = plan.whole(point | constants, {"gather": functools.partial(_strict_gather, outside)})
    found[_OUT_OF_RANGE] = jnp.any(jnp.array(outside))
    theta = {key: found["free", key[1]] for key in point if key[0] == "theta"}
    by_group = {
        ("z", name): jnp.moveaxis(found["free", name], at, 0) for name, at in plan.positions
    }
    by_group |= {key: value for key, value in data.items() if key[0] == "group"}
    inputs = {"theta": {}, "group": by_group}
    if group is not None:
        inputs["row"] = data | {key: value[group] for key, value in by_group.items()}
    for level, values in inputs.items():
        graph = plan.pieces.only(("term", name) for name, at, _ in plan.terms if at == level)
        evaluate = functools.partial(lambda graph, values: graph(values | theta), graph)
        terms = evaluate({}) if level == "theta" else jax.vmap(evaluate)(values)
        found |= {("split", name): term for (_, name), term in terms.items()}
    for name, _, axis in plan.terms:
        term = found["term", name]
        found["term", name] = jnp.sum(term, [at for at in range(term.ndim) if at != axis])
    return found
