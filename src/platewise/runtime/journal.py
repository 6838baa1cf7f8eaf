"""What the sweeps of a fit have found, so that a fit which was stopped need not do them again.

A fit is a function of its seed and of its sweeps' totals. Run again with those totals, it takes the
same steps in no time, and carries on from the first sweep that it had not finished.
"""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import numpy as np


@dataclasses.dataclass
class Journal:
    """Each entry is a digest of a question, followed by its answer.

    Attributes:
        entries: In the order in which they were asked.
        on_entry: Called with them after each new one.
        mismatch: What to raise if the first is no longer true, as when the user's code has changed.
        place: How many have been asked in this run.
    """

    entries: list[np.ndarray]
    on_entry: Callable[[list[np.ndarray]], None]
    mismatch: Exception
    place: int = 0

    def recall(self, question: tuple[Any, ...], answer: Callable[[], np.ndarray]) -> np.ndarray:
        """Return the next entry if it is for this question, and otherwise work the answer out."""
        text = b"".join(np.asarray(each, float).tobytes() for each in question)
        digest = float(int.from_bytes(hashlib.sha256(text).digest()[:6]))
        if self.place == len(self.entries) or self.entries[self.place][0] != digest:
            self.entries[self.place :] = [np.r_[digest, answer()]]
            self.on_entry(self.entries)
        elif self.place == 0:
            kept = self.entries[0][1:]
            if not np.allclose(answer(), kept, 1e-4, 1e-7 * np.abs(kept).max(), equal_nan=True):
                raise self.mismatch
        self.place += 1
        return self.entries[self.place - 1][1:]
