"""Rough fits without groups, as places to start from."""

from collections.abc import Callable

import numpy as np

from platewise.mixed.build.blocks import Block
from platewise.mixed.build.standard import Standard
from platewise.mixed.families import Family
from platewise.mixed.families.links import LINKS

_ROWS = 20_000


def least_squares(standard: Standard, response: Callable[[Block], np.ndarray]) -> np.ndarray:
    """Return the coefficients for a response less its offset. Two passes mend one far from zero."""

    def improved(old: np.ndarray) -> np.ndarray:
        return old + standard.mean(lambda x: residual(x, response(x), old) @ x.design.mean.values)

    return improved(improved(np.zeros(len(standard.fixed.mean))))


def residual(block: Block, y: np.ndarray, coefficients: np.ndarray) -> np.ndarray:
    return y - block.design.mean.offsets - block.design.mean.values @ coefficients


def pooled(standard: Standard, family: Family, start: np.ndarray) -> np.ndarray:
    """Match the means of some of the rows."""
    link, stride = LINKS[family.link], -(-standard.num_rows // _ROWS)
    if family.response_type.is_ordered:
        return start
    if family.response_type.is_measurement:
        return least_squares(standard, lambda block: link.forward(block.response.values))

    def sample(block: Block) -> list[np.ndarray]:
        (y, trials, _), mean = block.response, block.design.mean
        trials = np.broadcast_to(1.0 if trials is None else trials, len(y))
        x, *rest = (each[::stride].copy() for each in (mean.values, y, trials, mean.offsets))
        return [standard.fixed.orthonormal(x), *rest]

    x, y, trials, offset = map(np.concatenate, zip(*standard.plain.over(sample), strict=True))
    coefficients = start
    for _ in range(6):
        eta = np.clip(x @ coefficients + offset, -30, 30)
        mean = trials * link.inverse(eta)
        slope = (trials * link.inverse(eta + 1e-4) - mean) / 1e-4
        # The ridge keeps a coefficient that predicts perfectly from running away.
        gradient = (y - mean) @ x - (coefficients - start)
        step = np.linalg.solve(x.T * slope @ x + np.eye(len(start)), gradient)
        coefficients = coefficients + step / max(np.abs(x @ step).max() / 3, 1)
    # An outlying row that was not among these must not overflow.
    change = coefficients - start
    largest = max(standard.blocks.over(lambda x: np.abs(x.design.mean.values @ change).max()))
    return start + change / max(largest / (15 if family.link in ("logit", "log") else 3), 1)
