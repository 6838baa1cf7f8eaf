"""The check against overfitting: examples kept out of training, and the decoder that suits them."""

import dataclasses
import numbers
from typing import NamedTuple

import numpy as np

from platewise.deep.decoder import Decoder
from platewise.deep.model import DeepTheta
from platewise.deep.postfit.evaluation import Annealer, standard_error
from platewise.deep.scaling import Data
from platewise.errors import DataError, ModelError
from platewise.inference.verdict import Problem

MIN_EXAMPLES = 50

_SHARE = 0.1
_MAX_EXAMPLES = 256
_TEMPERATURES = 32
# A check costs as much as some 60 training visits to each of its examples.
_VISITS_BETWEEN = {"large": 200, "small": 50}
# An overfitted decoder's losses have tails too heavy for a test, so this many nats need none.
_PLAIN_LOSS = 0.5
_GROWTH = 1.5


class Split(NamedTuple):
    """The digest of some data, and those of their examples that a decoder has never trained on."""

    digest: str
    unseen: list[int]


def split(
    rng: np.random.Generator, data: Data, share: float | None, digest: str, earlier: Split | None
) -> tuple[np.ndarray, np.ndarray, list[Problem]]:
    """Return the examples to hold out and those to train on, given any fit started from."""
    usable = rng.permutation(np.flatnonzero(data.observed()))
    if not len(usable):
        raise DataError("Every cell of the data is missing.")
    kept_out, rows = np.split(usable, [_count(share, len(usable))])
    if earlier is None or not len(kept_out):
        return kept_out, rows, []
    if earlier.digest == digest:
        return np.array(earlier.unseen, int), usable[~np.isin(usable, earlier.unseen)], []
    cause = "The fit that this started from had other data, and may have seen the held-out ones."
    return kept_out, rows, [Problem("caution", cause, "Evaluate it on examples that are new.")]


def _count(share: float | None, examples: int) -> int:
    """Return how many examples to hold out."""
    if share is None:
        return min(round(_SHARE * examples), _MAX_EXAMPLES) if examples >= MIN_EXAMPLES else 0
    if not (isinstance(share, numbers.Real) and 0 <= share <= 0.5):
        raise ModelError(f"held_out must be a share from 0 to 0.5, not {share!r}.")
    if share and round(share * examples) < 2:
        raise ModelError(f"held_out={share} is fewer than two of the {examples} examples.")
    return round(share * examples)


def _winsorised(values: np.ndarray) -> np.ndarray:
    """Raise the worst 2% of scores to the next, so that an outlier or two decide nothing."""
    return np.maximum(values, np.sort(values)[-(-len(values) // 50) * (len(values) >= 10)])


def is_clearly_below(values: np.ndarray, others: np.ndarray) -> bool:
    """Compare two scores of the same examples."""
    loss = _winsorised(others) - _winsorised(values)
    return bool(loss.mean() > 2 * standard_error(loss))


class Check(NamedTuple):
    """The step at which a theta was checked, and each example's value under it."""

    step: int
    theta: DeepTheta
    values: np.ndarray


@dataclasses.dataclass
class HeldOut:
    """The checks so far.

    Attributes:
        data: The examples.
        seed: Seeds every check alike, so that much of their noise cancels.
        history: Each check's step, and its mean limited log-likelihood in the model's units.
        best: The best check's theta and its value for each example, or None.
        last: The last check's values.
        falls: How many checks in a row were clearly below the best.
    """

    data: Data
    seed: int
    history: list[tuple[int, float]] = dataclasses.field(default_factory=list)
    best: tuple[DeepTheta, np.ndarray] | None = None
    last: np.ndarray = dataclasses.field(default_factory=lambda: np.empty(0))
    falls: int = 0

    def due(self, decoder: Decoder, batch_size: int, first: float) -> float:
        """Return the step of the next check. They thin out as training goes on from `first`."""
        age = self.history[-1][0] - first if self.history else 0
        visits = _VISITS_BETWEEN["large" if decoder.is_large else "small"]
        gap = -(-visits * len(self.data.x) // batch_size)
        return first + max(age + gap, round(_GROWTH * age))

    def check(self, step: int, decoder: Decoder) -> None:
        rng = np.random.default_rng(self.seed)
        typical = decoder.typical_curvature(rng, self.data.covariates)
        inference = Annealer(decoder, typical, 2 if decoder.is_large else 4, _TEMPERATURES)
        self.last = inference.evaluate(rng, self.data).values
        score = float(_winsorised(self.last).mean())
        if self.best is None or score > _winsorised(self.best[1]).mean():
            self.best = decoder.theta, self.last
        self.history.append((step, score))
        fell = _winsorised(self.best[1]).mean() - score > _PLAIN_LOSS
        self.falls = self.falls + 1 if fell or is_clearly_below(self.last, self.best[1]) else 0

    def kept(self, last_theta: DeepTheta) -> Check:
        """Return the last check, or the best one if that was clearly better."""
        assert self.best is not None
        theta, values = self.best if self.falls else (last_theta, self.last)
        step = self.best_step if self.falls else self.history[-1][0]
        return Check(step=step, theta=theta, values=values)

    @property
    def is_hopeless(self) -> bool:
        """Tell whether the best check is long past, and the latest ones are clearly below it."""
        return self.falls >= 2 and self.history[-1][0] >= 3 * self.best_step

    @property
    def best_step(self) -> int:
        return max(self.history, key=lambda check: check[1])[0]
