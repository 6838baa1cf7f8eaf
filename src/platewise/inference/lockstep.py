"""The maxima of many small likelihoods at once, so that they share each sweep's overhead.

This takes only the path of a fit in which nothing goes wrong. A likelihood that fails any check
gets no answer here, and is left to the driver, which has the remedies and names the problems.
"""

import dataclasses

import numpy as np

from platewise.inference.optimise import bfgs, hessian, mode_search
from platewise.inference.optimise.hessian import Curvature
from platewise.inference.policy import first_count
from platewise.inference.posterior import probes
from platewise.inference.result import Result
from platewise.inference.verdict import LIMITS
from platewise.integrate.grouped.responses import ResponseLanes, Sweeps
from platewise.integrate.marginal_density import Particles, Positions

_MAX_ROUNDS = 3
# In sd. Near a boundary, the curvature can change by a tenth over a hundredth of one.
_TOLERANCE = 1e-3


@np.errstate(all="ignore")
def maxima(rng: np.random.Generator, lanes: ResponseLanes, starts: Positions) -> dict[int, Result]:
    """Return those that pass every check, by the response's place among the `starts`."""
    particles, (count, size) = Particles.fresh(rng, first_count(lanes.layout)), starts.shape
    here = lanes.sweep(np.arange(count), starts.copy(), None, particles)
    roots = np.tile(np.eye(size) / np.sqrt(lanes.layout.num_rows), (count, 1, 1))
    searches = _Searches(lanes=lanes, particles=particles, here=here, roots=roots)
    which, found = np.flatnonzero(np.isfinite(here.value)), {}
    if len(which):
        roots[which] = [each.root for each in searches.measure(which, central=False)]
    for _ in range(_MAX_ROUNDS):
        if not len(which := np.setdiff1d(which, list(found))):
            break
        searches.ascend(which)
        for j, curvature in zip(which.tolist(), searches.measure(which), strict=True):
            is_near = curvature.distance(here.gradient[j]) < 3 * _TOLERANCE
            if is_near and curvature.ascent is None and hessian.is_like(roots[j], curvature.root):
                found[j] = curvature
            roots[j] = curvature.root
    return searches.checked(found, Particles.fresh(rng, 4 * particles.number)) if found else {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class _Searches:
    """Each response's latest sweep, and the root of its `Curvature`. `which` chooses some."""

    lanes: ResponseLanes
    particles: Particles
    here: Sweeps
    roots: np.ndarray

    def ascend(self, which: np.ndarray) -> None:
        """Take BFGS steps, in place. Where one fails, the next is shorter."""
        roots, layout, radius = self.roots, self.lanes.layout, np.ones(len(self.roots))
        for _ in range(roots.shape[1] + 12):
            whitened = np.vecmat(self.here.gradient[which], roots[which])
            is_far = np.linalg.norm(whitened, axis=1) >= _TOLERANCE
            if not len(which := which[is_far]):
                break
            old, steps = self.here.of(which), np.matvec(roots[which], whitened[is_far])
            steps *= np.minimum(1, radius[which] / np.abs(steps).max(axis=1))[:, None]
            new = self.lanes.sweep(which, old.position + steps, old.modes, self.particles)
            gains, lengths = new.value - old.value, np.abs(steps).max(axis=1)
            is_lost = np.abs(gains) <= bfgs.rounding_error(layout.dtype, old.value, layout.num_rows)
            rose = np.where(is_lost, np.vecdot(old.gradient + new.gradient, steps), gains) > 0
            radius[which] = np.where(rose, np.maximum(1, 2 * lengths), lengths / 4)
            updated = bfgs.updated(roots[which], steps, old.gradient - new.gradient)
            roots[which[rose]] = updated[rose]
            self.here.update(which[rose], new.of(rose))

    def measure(self, which: np.ndarray, *, central: bool = True) -> list[Curvature]:
        steps = hessian.difference_steps(self.here.position[which], self.roots[which])
        both = np.hstack([steps, -steps]) if central else steps
        slopes = self._around(which, both, gradient=True).gradient
        ahead, behind = np.split(slopes, [steps.shape[1]], axis=1)
        falls = (behind - ahead) / 2 if central else self.here.gradient[which, None] - ahead
        return list(map(hessian.from_differences, steps, falls, strict=True))

    def checked(self, curvatures: dict[int, Curvature], fresh: Particles) -> dict[int, Result]:
        """Make the checks of `find_mode`, `log_density_at` and `check_standard_errors`."""
        which, found = np.array(list(curvatures)), {}
        old = self.here.of(which)
        new = self.lanes.sweep(which, old.position, old.modes, fresh)
        errors = np.linalg.norm(np.tanh((new.log_evidence - old.log_evidence) / 2), axis=1)
        is_sound = errors <= 5 * mode_search.wanted_error(self.lanes.layout.totals.groups)
        is_sound &= new.effective_size.min(axis=1) >= LIMITS["worst_group_effective_size"]
        steps = np.array([probes.standard_errors(each, None) for each in curvatures.values()])
        falls = old.value[:, None] - self._around(which, steps, gradient=False).value
        is_sound &= np.isfinite(new.value)
        for k, (place, curvature) in enumerate(curvatures.items()):
            gradient = new.gradient[k]
            centre = new.position[k] + curvature.step(gradient)
            is_steady = curvature.distance(gradient - old.gradient[k]) <= bfgs.CONVERGED
            if is_sound[k] and is_steady and not probes.flatness(centre, curvature, falls[k]):
                found[place] = Result(
                    draws=centre[None],
                    value=float(new.value[k]),
                    error=float(errors[k]),
                    tier="maximum",
                    diagnostics={},
                    problems=[],
                    measure="log_likelihood",
                    estimate=centre,
                    measured_curvature=curvature,
                )
        return found

    def _around(self, which: np.ndarray, steps: np.ndarray, *, gradient: bool) -> Sweeps:
        """Sweep each response after each of its `steps`, which are the result's second axis."""
        each = which.repeat(steps.shape[1])
        positions, modes = self.here.position[each], self.here.modes[each]
        positions += steps.reshape(positions.shape)
        found = self.lanes.sweep(each, positions, modes, self.particles, gradient=gradient)
        return found.of(np.arange(len(each)).reshape(len(which), -1))
