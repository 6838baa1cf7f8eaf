"""Data frames that hold labels exactly, and show them as text."""

from typing import Any
lazy import html

import pandas as pd

from platewise.report.text import one_line, printable, without_mathematics


class Frame(pd.DataFrame):
    """A data frame whose labels cannot act as escape codes, or as mathematics in a notebook.

    pandas escapes HTML but neither of those, and a subclass is its way to change a display.
    Any `note` in its `attrs` is shown below it.
    """

    @property
    def _constructor(self) -> type["Frame"]:
        return Frame

    def __repr__(self) -> str:
        return printable("\n".join([super().__repr__(), *self._notes()]))

    def _repr_html_(self) -> str | None:
        markup = super()._repr_html_()
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self._notes())
        return markup and without_mathematics(printable(markup + notes))

    def _notes(self) -> list[str]:
        return [str(self.attrs["note"])] if "note" in self.attrs else []


def escaped(frame: pd.DataFrame) -> pd.DataFrame:
    """Escape the cells and the names of a table that is about to be laid out in columns."""

    def shown(cell: Any) -> Any:
        return one_line(cell) if isinstance(cell, str) else cell

    return frame.map(shown).rename(columns=shown)
