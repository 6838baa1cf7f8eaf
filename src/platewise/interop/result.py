"""A fitted `Hierarchy` or NumPyro model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
lazy import xarray

from platewise.errors import require_whole_number
from platewise.inference import new_groups
from platewise.inference.verdict import Problem
from platewise.interop import storage
from platewise.interop.front_end import FrontEnd, first, named_leaves, numpy_promotion
from platewise.interop.storage import Live, Saved
from platewise.io.archive import container
from platewise.report import arviz
from platewise.report.fit import Fit, Rebuild
from platewise.report.summary import Summary, describe, t_coverage
from platewise.runtime.pytrees import PyTree
from platewise.runtime.settings import with_usual_arithmetic


@with_usual_arithmetic
class HierarchyFit(Fit):
    """What `platewise.fit` returns for a `Hierarchy` or a NumPyro model."""

    def __init__(
        self, summary: Summary, draws: PyTree, source: Live | Saved, front_end: FrontEnd
    ) -> None:
        self._summary, self._draws = summary, draws
        self._source, self._front_end = source, front_end

    @staticmethod
    def of(live: Live, front_end: FrontEnd, num_rows: int, groups: dict[str, int]) -> HierarchyFit:
        result = live.result
        with jax.enable_x64():
            values = live.reader.global_values(np.vstack([result.centre, result.draws]))
        parameters = {}
        for name, column in _columns(values).items():
            parameters[name] = describe(column[1:])
            if result.tier == "maximum":
                parameters[name] = parameters[name]._replace(estimate=float(column[0]))
        if result.tier == "maximum":
            few = few_groups(sum(groups.values()), len(result.centre))
            result = result._replace(problems=result.problems + few)
        summary = Summary(
            model={}, rows=num_rows, groups=groups, parameters=parameters, **result.outcome()
        )
        draws = jax.tree.map(lambda leaf: leaf[1:].copy(), values)
        return HierarchyFit(summary, draws, live, front_end)

    def draws(self) -> PyTree:
        """Return equally weighted draws of theta, on a new first axis of each leaf.

        They are of the posterior or, with `ml`, of the estimate's Gaussian approximation. For a
        NumPyro model they are a dictionary of its global sites, deterministic ones included.
        """
        return jax.tree.map(np.copy, self._draws)

    def local_draws(
        self, num_draws: int | None = None, data: Any = None, *, seed: int = 0
    ) -> PyTree:
        """Return draws of every group's z. Draw s belongs with draw s of `draws`.

        For a `Hierarchy` the leaves have shape (draw, group, ...). For a NumPyro model the result
        is a dictionary of the groups' sites, deterministic ones included, in the model's shapes.

        There are 1,000 by default, or as many as the file of a loaded fit kept, which no `seed`
        changes. New groups in `data` are drawn given the fitted theta, which they do not update.
        """
        count, source = self._count(num_draws, data), self._source
        require_whole_number("seed", seed, least=0)
        with jax.enable_x64(), numpy_promotion():
            if data is None:
                return source.local_draws(count, seed)
            reader, model, groups = self._front_end.prepare(data)
            z = new_groups.draw(model, source.positions, source.particles, seed, count, groups)
            return reader.local_values(source.positions[:count], z)

    def to_arviz(
        self,
        num_draws: int | None = None,
        *,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        seed: int = 0,
    ) -> xarray.DataTree:
        """Return joint draws of theta and every z, as one chain in a `posterior` group.

        A NumPyro fit that holds up to 20,000 observations also has their `log_likelihood`.
        The groups' dimension has their plate's name, or `group`.
        """
        count = self._count(num_draws, None)
        z = dict(named_leaves(self.local_draws(count, seed=seed), "z"))
        theta = dict(named_leaves(first(self._draws, count), "theta"))
        variables = {
            name: arviz.Variable(draws, self._source.dims(name, local=False))
            for name, draws in theta.items()
        }
        for name, draws in z.items():
            unique = f"z.{name}" if name in theta else name
            variables[unique] = arviz.Variable(draws, self._source.dims(name, local=True))
        groups = {"posterior": variables}
        with jax.enable_x64(), numpy_promotion():
            if terms := self._source.log_likelihoods(count, seed):
                groups["log_likelihood"] = {key: arviz.Variable(x, {}) for key, x in terms.items()}
        return arviz.tree(self._summary, groups, {}, coords, dims)

    def _count(self, num_draws: int | None, data: Any) -> int:
        most = len(jax.tree.leaves(self._draws)[0])
        if num_draws is None:
            return min(storage.USUAL_DRAWS, self._source.num_local_draws if data is None else most)
        require_whole_number("num_draws", num_draws, least=1, most=most)
        return num_draws

    def _write(self, path: container.Destination) -> None:
        with jax.enable_x64(), numpy_promotion():
            document, arrays, _ = self._source.to_file(self._summary, self._draws)
        container.write(path, document, arrays, Saved.read)

    def _rebuild(self) -> Rebuild:
        return self._front_end.load


def few_groups(num_groups: int, num_parameters: int) -> list[Problem]:
    """Doubt a maximum's Wald intervals if they could cover less than 90% of the time.

    The user's code does not show which parameters only whole groups inform. At worst all do, as
    in a regression of the groups' means, where the intervals should be those of Student's t.
    """
    df = max(num_groups - num_parameters, 0)
    coverage = t_coverage(math.inf, df, num_groups) if df else 0.0
    cause = (
        f"With {num_groups} groups for {num_parameters} global parameters, a maximum's 95% "
        f"intervals may cover only {coverage:.0%} of the time."
    )
    return [Problem("caution", cause, "Fit the posterior, without ml.")] * (not coverage >= 0.9)


def _columns(draws: PyTree) -> dict[str, np.ndarray]:
    columns = {}
    for name, leaf in named_leaves(draws, "theta"):
        for index in np.ndindex(leaf.shape[1:]):
            suffix = f"[{','.join(map(str, index))}]" if index else ""
            columns[name + suffix] = leaf[(slice(None), *index)].astype(np.float64)
    return columns
