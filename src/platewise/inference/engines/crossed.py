"""The engine for several factors: expectation propagation, with a measured correction."""

import dataclasses
import functools
import math

import numpy as np

from platewise.errors import ModelError
from platewise.inference.engines import ep_correction
from platewise.inference.engines.ep_correction import MeasuredCorrection
from platewise.inference.job import Roles
from platewise.inference.optimise import bfgs, hessian
from platewise.inference.optimise.hessian import Curvature
from platewise.inference.optimise.mode_search import Mode
from platewise.inference.policy import FACTORISING, Policy
from platewise.inference.result import CORRECTED, FitStatus, Result
from platewise.inference.verdict import Problem
from platewise.integrate.ep import effects
from platewise.integrate.ep.density import EPDensity
from platewise.integrate.marginal_density import Status, Sweep, Vector
from platewise.model.latent_gaussian import Globals, LatentGaussian
from platewise.runtime.executor import Executor
lazy from platewise.inference.engines import joint_crossed

_MAX_ROUNDS, _MAX_SCORING_STEPS = 6, 8
# Beyond this many rows, the chains would take many minutes.
MAX_CHAINED_ROWS = 20_000


class CrossedEngine:
    """An `Engine` for several factors. If it `has_chains`, it gives up at any failed check."""

    def __init__(
        self,
        rows: LatentGaussian,
        model: Globals,
        roles: Roles,
        executor: Executor,
        *,
        restricted: bool,
    ) -> None:
        self.model, self.roles = model, roles
        self.plain = EPDensity.of(
            rows, model.derive, model.starts[0], restricted=restricted, executor=executor
        )
        self.ml, self.is_exact = model.ml, rows.is_gaussian
        is_small = self.plain.num_rows <= MAX_CHAINED_ROWS
        self.has_chains = is_small and not (self.ml or self.is_exact)
        # Chains on everything at once are far sooner done than chains whose every step is a sweep.
        without_chains = dataclasses.replace(FACTORISING, chain_iterations=0)
        self.effort = without_chains if self.has_chains else FACTORISING

    def find_modes(self, rng: np.random.Generator) -> list[Mode] | FitStatus:
        modes = []
        for start in self.model.starts:
            if isinstance(mode := _find_mode(self.plain, start), FitStatus):
                return mode
            modes.append(mode)
        return modes

    def refine(
        self, rng: np.random.Generator, mode: Mode
    ) -> tuple[Mode, MeasuredCorrection] | FitStatus:
        """Alternate between the correction at the mode, and the mode of the corrected density."""
        density, policy = self.plain, Policy(self.plain)
        density.warm_start(mode.last)
        measured, move = MeasuredCorrection(density.correction), 0.0
        for _ in range(0 if self.is_exact else _MAX_ROUNDS):
            measured = ep_correction.measure(rng, mode)
            if self._gives_up(measured.problems):
                return FitStatus.NOT_INTEGRABLE
            change = measured.correction(mode.position)[1] - density.correction(mode.position)[1]
            density, move = density.corrected(measured.correction), mode.curvature.distance(change)
            if move <= policy.max_newton_move:
                mode = mode._replace(density=density).stepped(change)
            elif isinstance(found := _find_mode(density, mode.position, mode.curvature), FitStatus):
                return found
            else:
                mode = found
            if move < ep_correction.STEADY:
                break
        last = density.to_within(0.01).sweep(mode.position)
        if not mode.problems:
            mode = mode.stepped(last.gradient)
            mode = mode._replace(problems=bfgs.convergence_problems(last, mode.curvature))
        if self._gives_up([]):
            return FitStatus.NOT_INTEGRABLE
        density = density.to_within(policy.sampling_site_tolerance)
        mode = mode._replace(density=density, value=last.value, error=measured.error)
        return mode, measured._replace(last_move=move)

    def judge(
        self, mode: Mode, measured: MeasuredCorrection, posterior: Result, /
    ) -> Result | FitStatus:
        density, problems = mode.density, measured.problems
        if not self.ml:
            problems += ep_correction.check(density, measured, posterior.draws)
        if self._gives_up(problems + posterior.problems):
            return FitStatus.NOT_INTEGRABLE
        halvings = Policy(density).effect_halvings(is_nonlinear=posterior.tier in CORRECTED)
        diagnostics = {"remainder": measured.correction.value, "series_move": measured.series_move}
        return posterior.after(diagnostics, problems)._replace(
            density=density.to_within(0.02),
            factor_effects=functools.partial(effects.draws, density, posterior.draws, halvings),
        )

    def sample_jointly(self, rng: np.random.Generator) -> Result:
        if not self.has_chains:
            raise ModelError(
                "The effects are too far from Gaussian to be integrated out, as happens where a "
                "short group's rows conflict under a heavy-tailed family. Fit the posterior of at "
                "most 20,000 rows, which can turn to MCMC, or use one grouping factor."
            )
        return joint_crossed.fit(rng, self.plain, self.model, self.roles)

    def _gives_up(self, problems: list[Problem]) -> bool:
        return self.plain.status is not Status.OK or (self.has_chains and bool(problems))


def _find_mode(
    density: EPDensity, start: Vector, guess: Curvature | None = None
) -> Mode | FitStatus:
    policy = Policy(density)
    rough = density.during("Finding the mode").to_within(policy.mode_tolerance, 0.1)
    is_scored = density.integrals.model.is_gaussian and policy.starts_from_scores

    def remeasure(here: Sweep, guess: Curvature) -> Curvature:
        exact = rough.to_within(1e-6, policy.hessian_site_share)
        if is_scored:
            # A triangular root's first axes move only beta, which needs no new factorisation.
            guess = Curvature(hessian.upper_root(guess.root))
        with exact.learning_site_slopes():
            return hessian.measure(exact, here.position, guess)

    here = rough.sweep(start)
    if here.value == -np.inf:
        return FitStatus.NOT_INTEGRABLE
    rough.warm_start(here)
    if is_scored:
        here, guess = _scored(rough, here, policy.mode_tolerance)
    elif guess is None:
        guess = Curvature(np.eye(len(start)) / math.sqrt(density.pattern.groups))
        # With the sites held still, this is a first guess that takes one step for each parameter.
        guess = hessian.measure(rough.to_within(math.inf), start, guess, attempts=1)
    here, guess = bfgs.maximise(rough, here, guess, remeasure=remeasure)
    return Mode.at(density, here, guess) if rough.status is Status.OK else FitStatus.NOT_INTEGRABLE


def _scored(density: EPDensity, here: Sweep, tolerance: float) -> tuple[Sweep, Curvature]:
    """Take Newton steps with the average information, plus one for the flat directions."""
    guess = Curvature(np.eye(len(here.position)))
    for _ in range(_MAX_SCORING_STEPS):
        guess = hessian.from_precision(density.information(here) + np.eye(len(here.position)))
        last, here = here, bfgs.ascend(density, here, guess, tolerance=tolerance, steps=1)[0]
        if here is last:
            break
    return here, guess
