"""Self-tuning HMC chains, in coordinates that standardise a skewed proposal."""

from collections.abc import Callable

import numpy as np

from platewise.inference.posterior.proposal import skewed
from platewise.inference.posterior.proposal.skewed import Points, Skewed
from platewise.inference.posterior.sampling import Chains
from platewise.montecarlo.adaptation import Segment, ValueAndGradient, run_chains

# The proposal is refitted after each window of the warm-up but the last.
_WINDOWS = 20, 40, 20
_SEGMENT = 64
_MAX_RESTARTS = 2


def sample(
    rng: np.random.Generator,
    target: ValueAndGradient,
    proposal: Skewed,
    start: Points,
    *,
    is_enough: Callable[[Chains], bool],
    max_iterations: int,
) -> tuple[Chains, Skewed]:
    """Run a chain from each start until they agree and are enough. Also return their proposal."""
    last = Segment(positions=start[None], step_size=0.3, divergences=0)
    for window, length in enumerate(_WINDOWS):
        if window:
            thinned = np.concatenate(last.positions[::2])
            proposal = skewed.refit(proposal, thinned, np.full(len(thinned), 1 / len(thinned)))
        last = _advance(rng, target, proposal, last, 2 / (1 + np.arange(length) / 5))

    kept: list[Segment] = []
    restarts = 0
    while True:
        last = _advance(rng, target, proposal, last, np.zeros(min(_SEGMENT, max_iterations)))
        kept.append(last)
        draws = np.concatenate([segment.positions for segment in kept])
        share = sum(segment.divergences for segment in kept) / (len(draws) * len(start))
        if share > 0.01 and restarts < _MAX_RESTARTS:
            # Steps this long cannot enter some narrow part of the target.
            kept, restarts, last = [], restarts + 1, last._replace(step_size=last.step_size / 2)
            continue
        run = Chains(draws, share)
        if (run.have_mixed and is_enough(run)) or run.length >= max_iterations:
            return run, proposal


def _advance(
    rng: np.random.Generator,
    target: ValueAndGradient,
    proposal: Skewed,
    last: Segment,
    rates: np.ndarray,
) -> Segment:
    def standardised(standard: Points) -> tuple[np.ndarray, np.ndarray]:
        points, log_volume = skewed.forward(proposal, standard)
        values, gradients = target(points)
        return values + log_volume, skewed.pull_back(proposal, standard, gradients)

    start = skewed.inverse(proposal, last.positions[-1])
    segment = run_chains(rng, standardised, start, last.step_size, rates)
    points = [skewed.forward(proposal, each)[0] for each in segment.positions]
    return segment._replace(positions=np.array(points))
