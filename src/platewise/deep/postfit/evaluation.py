"""Each example's log-likelihood by annealed importance sampling, and a check of its tightness."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from platewise.deep.decoder import Decoder
from platewise.deep.postfit.posteriors import BatchPosterior
from platewise.deep.scaling import Data
from platewise.report.progress import ProgressOption, reporting


def standard_error(values: np.ndarray) -> float:
    return float(values.std(ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else math.nan


class Evaluation(NamedTuple):
    """The log-likelihood of some examples, in nats and in the user's units.

    Attributes:
        values: Each example's estimate of log p(x). A low one marks an anomaly.
        errors: Its Monte Carlo error.
        observed: Whether the example has any observed cell. The others have no part in the mean.
    """

    values: np.ndarray
    errors: np.ndarray
    observed: np.ndarray

    def to_dict(self) -> dict[str, Any]:
        """Return the mean, its error as a sample of examples, and the Monte Carlo part of that."""
        values, errors = self.values[self.observed], self.errors[self.observed]
        count = len(values) or math.nan
        return {
            "examples": len(values),
            "log_likelihood": float(values.sum()) / count,
            "standard_error": standard_error(values),
            "monte_carlo_error": float(np.linalg.norm(errors)) / count,
        }


class Bracket(NamedTuple):
    """Mean estimates on simulated examples. In expectation the true value lies between them.

    Attributes:
        forward: The usual estimate.
        reverse: The one from annealing backwards, from the z that made each example.
        gap: Their difference.
        error: Its standard error.
    """

    forward: float
    reverse: float
    gap: float
    error: float


class Annealer(NamedTuple):
    """A decoder with its typical curvature, and the effort to spend on each example.

    Without `temperatures`, each batch has as many as its posteriors need.
    """

    decoder: Decoder
    typical: np.ndarray
    chains: int
    temperatures: int | None = None
    progress: ProgressOption = None

    def posteriors(
        self, rng: np.random.Generator, data: Data
    ) -> Iterator[tuple[slice, BatchPosterior]]:
        with reporting(self.progress) as report:
            for rows, batch in self.decoder.blocks(data):
                if report is not None:
                    report("Annealing", rows.start, len(data.x))
                yield rows, BatchPosterior(rng, self.decoder, batch, self.typical, self.chains)

    def evaluate(self, rng: np.random.Generator, data: Data) -> Evaluation:
        """Evaluate in the model's units."""
        found = [each.forward(self.temperatures) for _, each in self.posteriors(rng, data)]
        observed = np.asarray(~np.isnan(data.x).all(axis=1))
        values, errors = np.where(observed, np.hstack(found)[:, : len(data.x)], 0)
        return Evaluation(values=values, errors=errors, observed=observed)

    def both_ways(self, rng: np.random.Generator, data: Data, z: np.ndarray) -> np.ndarray:
        """Return the forward and the reverse estimates of examples that were drawn given `z`."""
        found = []
        for rows, posterior in self.posteriors(rng, data):
            exact = np.resize(z[rows], (len(posterior.batch.filled), z.shape[1])).T
            forward, _ = posterior.forward(self.temperatures)
            found.append([forward, posterior.reverse(self.temperatures, exact)])
        return np.hstack(found)[:, : len(z)]
