"""Each example's log-likelihood by annealed importance sampling, and a check of its tightness."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from platewise.deep.decoder import Decoder
from platewise.deep.posterior import Posterior, log_mean
from platewise.deep.scaling import Data

Progress = Callable[[str, int, int], None]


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


class Inference(NamedTuple):
    """A decoder with its typical curvature, and the effort to spend on each example.

    Without `temperatures`, each batch has as many as its posteriors need.
    """

    decoder: Decoder
    typical: np.ndarray
    chains: int
    temperatures: int | None = None
    progress: Progress | None = None

    def posteriors(self, rng: np.random.Generator, data: Data) -> Iterator[tuple[slice, Posterior]]:
        for rows, batch in self.decoder.blocks(data):
            if self.progress is not None:
                self.progress("Annealing", rows.start, len(data.x))
            yield rows, Posterior.fit(rng, self.decoder, self.typical, batch, self.chains)

    def evaluate(self, rng: np.random.Generator, data: Data) -> Evaluation:
        """Evaluate in the model's units."""
        log_weights = [each.forward(self._rungs(each)) for _, each in self.posteriors(rng, data)]
        values, errors = log_mean(np.hstack(log_weights)[:, : len(data.x)])
        observed = np.asarray(~np.isnan(data.x).all(axis=1))
        return Evaluation(np.where(observed, values, 0), np.where(observed, errors, 0), observed)

    def both_ways(self, rng: np.random.Generator, data: Data, z: np.ndarray) -> np.ndarray:
        """Return the forward and the reverse estimates of examples that were drawn given `z`."""
        found = []
        for rows, posterior in self.posteriors(rng, data):
            exact = np.resize(z[rows], (len(posterior.batch.filled), z.shape[1])).T
            forward = log_mean(posterior.forward(self._rungs(posterior)))[0]
            found.append([forward, -log_mean(posterior.reverse(self._rungs(posterior), exact))[0]])
        return np.hstack(found)[:, : len(z)]

    def _rungs(self, posterior: Posterior) -> int:
        return self.temperatures or posterior.enough_temperatures
