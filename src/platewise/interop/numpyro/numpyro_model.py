"""Fit or load an ordinary NumPyro model, and give the answer by the names of its sites."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import numpyro.distributions as dist

from platewise.errors import DataError, ModelError
from platewise.inference import driver
from platewise.interop.front_end import FrontEnd, numpy_promotion
from platewise.interop.numpyro.arguments import Arguments, row_names
from platewise.interop.numpyro.assembly import Assembly
from platewise.interop.numpyro.factorisation import Factorisation
from platewise.interop.numpyro.graph import Values
from platewise.interop.numpyro.outline import Outline
from platewise.interop.numpyro.verify import Verifier
from platewise.interop.numpyro.whole import Whole
from platewise.interop.result import HierarchyFit
from platewise.interop.storage import Live, Saved
from platewise.io.archive.container import Arrays, Contents
from platewise.io.archive.schema import conformed
from platewise.model.groups import Groups
from platewise.model.hierarchy import Densities, Hierarchy, densities
from platewise.model.space import Packing
from platewise.report import arviz

# Each comparison with the whole model compiles a program.
_MAX_COMPARISONS = 4
_MIN_ROWS_IN_SINGLE = 20_000
# For small counts, single precision is enough for these at any value of their parameters.
_SAFE_IN_SINGLE = dist.BernoulliLogits, dist.BinomialLogits, dist.CategoricalLogits, dist.Poisson


@dataclasses.dataclass(frozen=True)
class NumPyroModel:
    """What `from_numpyro` returns. It is split into groups when `platewise.fit` has the data."""

    function: Callable[..., Any]
    plate: str
    index: str | None
    rows: tuple[str, ...]


def from_numpyro(
    model: Callable[..., Any], plate: str, *, index: str | None = None, rows: Sequence[str] = ()
) -> NumPyroModel:
    """Prepare a NumPyro model for `platewise.fit`, whose data are then the model's arguments.

    The latent sites inside the plate are each group's z, and the others are theta. The fit
    checks that the groups are independent given theta, and names the site if they are not.

    For a flat table, `index` names the argument that holds each row's group, numbered from 0, and
    `rows` the others whose first axis is the row.
    """
    if not callable(model):
        raise ModelError(f"The model must be a NumPyro function, not {type(model).__name__}.")
    if not isinstance(plate, str):
        raise ModelError(f"plate must be the name of a plate, not {plate!r}.")
    return NumPyroModel(function=model, plate=plate, index=index, rows=row_names(index, rows))


def fit(model: NumPyroModel, data: Any, *, ml: bool, seed: int, **options: Any) -> HierarchyFit:
    """Split the model, check the split, and run the engine."""
    # The derivative rules of the user's functions are traced only inside the engine.
    with jax.enable_x64(), numpy_promotion():
        arguments = Arguments.of(model.function, data, model.index, model.rows)
        whole = Whole.of(model.function, arguments, model.plate)
        if whole.sizes["group"] < 2:
            raise DataError(f"The plate {model.plate!r} has one group. A fit needs at least two.")
        pieces, verifier, start = _split(whole)
        if ml:
            _require_only_priors(pieces)

        single, built = _suits_single_precision(pieces), []

        def build(dtype: type) -> tuple[Hierarchy, Groups]:
            assembly = Assembly.of(pieces, dtype)
            built.append(_Sites(pieces, assembly, assembly.hierarchy(pieces, start), model.rows))
            return built[-1].hierarchy, assembly.groups(pieces)

        if single:
            options["in_double"] = driver.InDouble(
                lambda: build(np.float64), after_any_problem=True
            )
        result = driver.run(
            *build(np.float32 if single else np.float64), ml=ml, seed=seed, **options
        )
        sites = built[-1]
        # The random points may be far from where the posterior turned out to be.
        draw = sites.latents(result.draws[:1], result.local_draws(seed, 1))
        verifier.at({key: value[0] for key, value in draw.items()})

    def check(_: Factorisation, new: Assembly) -> None:
        if not new.has_same_groups(sites.assembly):
            raise DataError(
                "With the new data the model gives a group another density than in the fit. "
                "The arguments that all groups share must keep their values."
            )

    assert result.model is not None
    front_end = _front_end(model, sites.outline(), result.model.local_start, check, ml=ml)
    num_rows = whole.sizes.get("row", whole.sizes["group"])
    groups = {model.plate: whole.sizes["group"]}
    return HierarchyFit.of(Live(result, sites), front_end, num_rows, groups)


def load(contents: Contents, model: Any) -> HierarchyFit:
    """Rebuild a saved fit around the model, once that is known to be the same."""
    saved = Saved.read(contents)
    outline: Outline = conformed(contents.document, {"outline": Outline})["outline"]
    if not (
        isinstance(model, NumPyroModel)
        and (model.plate, model.index) == (outline.plate, outline.index)
        and set(model.rows) == set(outline.rows)
    ):
        table = f", index={outline.index!r}, rows={list(outline.rows)}" * bool(outline.index)
        raise ModelError(
            "A file holds no code, so pass the model that was fitted, as "
            f"model=from_numpyro(function, {outline.plate!r}{table})."
        )
    outline.check_model(model.function, contents)

    def check(pieces: Factorisation, _: Assembly) -> None:
        outline.check_groups(pieces.whole, contents.arrays)

    front_end = _front_end(model, outline, saved.local_start, check, ml=saved.ml)
    return HierarchyFit(saved.summary, saved.theta, saved, front_end)


def _front_end(
    model: NumPyroModel,
    outline: Outline,
    local_start: np.ndarray,
    check: Callable[[Factorisation, Assembly], None],
    *,
    ml: bool,
) -> FrontEnd:
    """`check` refuses new data under which a group has another density than in the fit."""

    def prepare(data: Any) -> tuple[_Sites, Densities, Groups]:
        pieces = outline.factorise(model.function, data)
        assembly = Assembly.of(pieces, np.dtype(outline.precision).type)
        check(pieces, assembly)
        hierarchy = assembly.hierarchy(pieces, Verifier(pieces).at_random_points())
        density = densities(hierarchy, ml=ml)._replace(local_start=local_start)
        return _Sites(pieces, assembly, hierarchy, model.rows), density, assembly.groups(pieces)

    return FrontEnd(prepare=prepare, load=functools.partial(load, model=model))


@dataclasses.dataclass(frozen=True)
class _Sites:
    """Reads the engine's draws as the values of a model's sites."""

    pieces: Factorisation
    assembly: Assembly
    hierarchy: Hierarchy
    rows: tuple[str, ...]

    def global_values(self, theta: np.ndarray) -> dict[str, np.ndarray]:
        return self.pieces.whole.values(self._names(local=False), self.latents(theta))

    def local_values(self, theta: np.ndarray, z: np.ndarray) -> dict[str, np.ndarray]:
        return self.pieces.whole.values(self._names(local=True), self.latents(theta, z))

    def log_likelihoods(self, theta: np.ndarray, z: Callable[[], np.ndarray]) -> Arrays:
        whole, names = self.pieces.whole, _observed_in_groups(self.pieces)
        if not 0 < _num_terms(whole, names) <= arviz.MAX_ROWS_UNASKED:
            return {}
        return whole.values(names, self.latents(theta, z()), "term")

    def latents(self, theta: np.ndarray, z: np.ndarray | None = None) -> Values:
        """Give flat draws the shapes that the whole model takes, after a first axis of draws."""
        draws = Packing.of(self.hierarchy.global_start).unravel(theta.T)
        if z is not None:
            by_site = Packing.of(self.hierarchy.local_start).unravel(z.transpose(1, 2, 0))
            for key, value in by_site.items():
                draws[key] = np.moveaxis(value, -2, self.pieces.position(key[1]))
        return {key: np.moveaxis(x, -1, 0).astype(np.float64) for key, x in draws.items()}

    def dims(self, name: str, *, local: bool) -> dict[int, str]:
        whole = self.pieces.whole
        site = whole.sites[name]
        plates = {at: plate for plate, at in site.plates.items() if at is not None}
        groups = {axis.position: whole.plate for axis in self.pieces.axes["value", name][:1]}
        # A deterministic site does not say which of its axes are a batch, so plates can mislead.
        agree = all(plates.get(at) == plate for at, plate in groups.items())
        return plates if agree else groups

    def record(self, theta: np.ndarray, z: np.ndarray) -> tuple[dict[str, Any], Arrays]:
        return self.outline().record(self.pieces.whole, self.latents(theta, z[:, :, None]))

    def outline(self) -> Outline:
        return Outline.of(self.pieces, self.rows, self.assembly.dtype)

    def _names(self, *, local: bool) -> list[str]:
        whole, names = self.pieces.whole, []
        for name in (name for name, role in whole.roles.items() if role != "observed"):
            kinds = {axis.kind for axis in self.pieces.axes["value", name]}
            is_local = "group" in kinds or "z" in whole.graph.kinds_behind(("value", name))
            if "row" not in kinds and is_local == local:
                names.append(name)
        return names


def _split(whole: Whole) -> tuple[Factorisation, Verifier, Values]:
    """Return the first split that reproduces the model, with its verifier and a start."""
    misshapen, mismatched = [], []
    for cut in whole.arguments.cuts(whole.sizes, whole.plate, whole.plates_without_latents()):
        try:
            pieces = Factorisation.of(whole, cut)
        except ModelError as error:
            misshapen.append(error)
            continue
        verifier = Verifier(pieces)
        try:
            return pieces, verifier, verifier.at_random_points()
        except ModelError as error:
            mismatched.append(error)
        if len(mismatched) == _MAX_COMPARISONS:
            break
    raise (mismatched + misshapen)[0]


def _require_only_priors(pieces: Factorisation) -> None:
    for name in sorted(pieces.whole.observed):
        if pieces.levels[name] == "theta":
            raise ModelError(
                f"The site {name!r} is observed but belongs to no group, so ml=True would drop "
                "it with the priors. Fit the posterior, or remove the site."
            )


def _observed_in_groups(pieces: Factorisation) -> list[str]:
    return [name for name in pieces.whole.observed if pieces.levels[name] != "theta"]


def _num_terms(whole: Whole, sites: list[str]) -> int:
    return sum(math.prod(whole.shape("term", name)) for name in sites)


def _suits_single_precision(pieces: Factorisation) -> bool:
    """Tell whether the data are many small counts, whose terms lose little to rounding."""
    whole, local = pieces.whole, _observed_in_groups(pieces)
    if _num_terms(whole, local) < _MIN_ROWS_IN_SINGLE:
        return False
    if not all(whole.sites[name].distribution in _SAFE_IN_SINGLE for name in local):
        return False
    arrays = whole.arguments.split(pieces.cut).values()
    # A large count, or a predictor far from zero, makes a term the difference of large numbers.
    return all(np.square(x, dtype=float).mean(axis=0).max(initial=0) < 100 for x in arrays)
