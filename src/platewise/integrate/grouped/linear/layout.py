"""The rows of one factor's groups in dense blocks, so that sums over rows are sums over an axis.

Groups of like size share a chunk. Each fills one *segment* of the chunk's depth or, where that
would leave too much padding, several. The segment is the last axis of every array.
"""

import dataclasses
import itertools
from typing import Annotated, NamedTuple

import numpy as np

from platewise.model.latent_gaussian import Factor, LatentGaussian, Observed
from platewise.runtime.pytrees import map_arrays

ROWS_IN_A_CALL = 2**15
"""Fewer would leave threads waiting for the interpreter, and more would leave the cache."""

# The work on a segment that does not depend on its rows, in rows, if groups have several.
_SEGMENT_COST = 4
_GROUP_COST = 1
# Longer sums lose digits in single precision.
_MAX_DEPTH = 256


@dataclasses.dataclass(frozen=True, kw_only=True)
class Chunk:
    """Some groups' rows. Padding repeats a real row, with no weight.

    Attributes:
        group: The groups' numbers.
        widths: Their numbers of segments, or None if each has one.
        points: The particles that were last asked for, which a search asks for again and again.
            All chunks share it, so that its size has a bound.
    """

    fixed: Annotated[np.ndarray, "depth columns segments"]
    offset: Annotated[np.ndarray, "depth segments"] | None
    columns: Annotated[np.ndarray, "effects depth segments"]
    rows: Observed
    group: Annotated[np.ndarray, "groups"]
    widths: Annotated[np.ndarray, "groups"] | None
    points: dict[tuple, tuple]


class Part(NamedTuple):
    """A chunk, with what the host needs to read its results."""

    number: int
    chunk: Chunk
    groups: np.ndarray
    leaders: np.ndarray
    sizes: np.ndarray
    fetch: None = None

    def loaded(self, rows: None) -> Part:
        return self


def pack(
    model: LatentGaussian, factor: Factor, batches: list[np.ndarray], dtype: type
) -> list[list[Part]]:
    """Pack each batch of groups into chunks of its own."""
    sizes, numbers, points = np.bincount(factor.level), itertools.count(), {}
    order, starts = np.argsort(factor.level, kind="stable"), np.cumsum(sizes) - sizes

    def part(groups: np.ndarray) -> Part:
        lengths = sizes[groups]
        depth = _depth(lengths)
        widths = -(-lengths // depth)
        rank = np.arange(widths.sum()) - np.repeat(np.cumsum(widths) - widths, widths)
        place, length = rank * depth + np.arange(depth)[:, None], np.repeat(lengths, widths)
        index = order[np.repeat(starts[groups], widths) + np.minimum(place, length - 1)]

        def taken(column: np.ndarray) -> np.ndarray:
            # `take` would first copy the whole of a matrix that is stored by columns.
            found = np.moveaxis(column[index], 1, -1)
            return np.ascontiguousarray(found, dtype if found.dtype.kind == "f" else None)

        rows = map_arrays(taken, model.rows)
        weight = (place < length).astype(dtype)
        chunk = Chunk(
            fixed=taken(model.fixed),
            offset=taken(model.offset) if len(model.offset) > 1 else None,
            columns=factor.columns[:, index].astype(dtype, order="C"),
            rows=rows._replace(weight=weight if rows.weight is None else weight * rows.weight),
            group=groups,
            points=points,
            widths=widths if widths.max() > 1 else None,
        )
        leaders = np.arange(len(groups))
        return Part(
            number=next(numbers), chunk=chunk, groups=groups, leaders=leaders, sizes=lengths
        )

    def parts(batch: np.ndarray) -> list[Part]:
        batch = batch[np.argsort(sizes[batch], kind="stable")]
        work = np.cumsum(sizes[batch] + _GROUP_COST)
        # An even number keeps two cores busy to the end.
        count = 2 * -(-work[-1] // (2 * ROWS_IN_A_CALL)) if work[-1] > ROWS_IN_A_CALL else 1
        shares = work * count // (work[-1] + 1)
        return list(map(part, np.split(batch, np.flatnonzero(np.diff(shares)) + 1)))

    return [parts(batch) if len(batch) else [] for batch in batches]


def _depth(sizes: np.ndarray) -> int:
    """Return the length of a segment that makes the least work."""
    distinct, counts = np.unique(sizes, return_counts=True)
    depths = np.arange(1, min(distinct[-1], _MAX_DEPTH) + 1)
    segments = -(-distinct // depths[:, None]) @ counts
    return int(depths[np.argmin(segments * (depths + _SEGMENT_COST * (depths < distinct[-1])))])
