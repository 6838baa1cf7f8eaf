"""How a fit that holds no rows knows its training table again."""

from typing import NamedTuple

import numpy as np

from platewise.mixed.families import Response


class Signature(NamedTuple):
    """A few sums over the training rows, by which to know them again.

    Attributes:
        response: The mean response, the number of rows, and sums that depend on their order.
        design: Such sums of the kept fixed columns and the groups.
    """

    response: list[float]
    design: list[float]

    @staticmethod
    def sums(
        response: Response,
        x: np.ndarray,
        kept: np.ndarray | slice,
        groups: list[np.ndarray],
        places: np.ndarray,
    ) -> np.ndarray:
        """Return what some rows add, given their places among them all."""
        probe, (values, *others) = places * 0.618034 % 1, response
        sums = [response.total(values), response.total(response.trials), len(x), probe @ values]
        sums += [probe.sum() if each is None else probe @ each for each in others]
        return np.array([*sums, *(probe @ x)[kept], *(probe @ each for each in groups)])

    @staticmethod
    def of(sums: np.ndarray) -> Signature:
        response = [float(sums[0] / sums[1]), *sums[2:6].tolist()]
        return Signature(response=response, design=sums[6:].tolist())


def are_close(first: list[float], second: list[float]) -> bool:
    return len(first) == len(second) and np.allclose(first, second, rtol=1e-8, atol=1e-8)
