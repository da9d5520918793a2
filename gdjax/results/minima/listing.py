"""The list of distinct minima."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from gdjax.pytree import PyTree
from gdjax.results.table import Table
from gdjax.results.vectors import floats
from gdjax.results.wording import counted, html_report

SHOWN, SHOWN_ENTRIES = 10, 8


@dataclasses.dataclass(frozen=True, eq=False)
class Minimum:
    params: PyTree
    loss: float
    count: int  # of the runs that ended here
    run: int  # the lowest of them, as an index into the table
    flat: bool  # it has directions of no curvature, so `params` is one point of many


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Minima(Sequence[Minimum]):
    """Distinct minima, best first. The arrays have one entry a minimum, apart from `of_run`."""

    loss: np.ndarray
    counts: np.ndarray
    run: np.ndarray
    flat: np.ndarray
    of_run: np.ndarray  # the minimum that each run of the table ended in, or -1 if it was left out
    left_out: dict[str, int]  # how many runs, for each reason
    _table: Table

    def __len__(self) -> int:
        return len(self.run)

    def __iter__(self) -> Iterator[Minimum]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[place] for place in range(len(self))[index]]
        if not -len(self) <= index < len(self):
            raise IndexError(f"There is no minimum {index}. " + ". ".join(self._heading()) + ".")
        run = int(self.run[index])
        params = self._table[run].params
        return Minimum(params, float(self.loss[index]), int(self.counts[index]), run, bool(self.flat[index]))

    @property
    def params(self) -> PyTree:
        """The parameters' tree, with a first axis of minima on each array."""
        return self._table[self.run].params

    def __repr__(self) -> str:
        (title, *notes), rows = self._heading(), self._rows()
        widths = [max(len(row[column]) for row in rows) for column in range(3)] if rows else []
        lines = ["  ".join([*map(str.rjust, row, widths), *row[3:]]) for row in rows]
        return "\n  ".join([title, *lines, *self._rest(), *notes])

    def _repr_html_(self) -> str:
        title, *notes = self._heading()
        return html_report([title, *notes], self._rows(), self._rest())

    def _heading(self) -> list[str]:
        lines = [f"{counted(len(self), 'minimum', 'minima')} from {counted(len(self.of_run), 'run')}"]
        if self.left_out:
            reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.left_out.items())
            lines.append(f"left out {counted(sum(self.left_out.values()), 'run')}: {reasons}")
        return lines

    def _rows(self) -> list[list[str]]:
        shown = self[:SHOWN]
        rows = [[str(place), f"{minimum.loss:.7g}", f"{minimum.count:,}"] for place, minimum in enumerate(shown)]
        texts = [_brief(minimum.params) + "  (flat)" * minimum.flat for minimum in shown]
        return [["", "loss", "count", "params"], *([*row, text] for row, text in zip(rows, texts))] if rows else []

    def _rest(self) -> list[str]:
        more = f"and {len(self) - SHOWN:,} more, from {counted(int(self.counts[SHOWN:].sum()), 'run')}"
        return [more] * (len(self) > SHOWN)


def _brief(params: PyTree) -> str:
    """The first few numbers on one line, under their names if they have any."""
    room, texts = SHOWN_ENTRIES, []
    for path, array in floats(params):
        if room > 0:
            values = np.ravel(array)[:room].astype(complex if np.iscomplexobj(array) else float)
            text = ", ".join([*(f"{value:.5g}" for value in values), *["..."] * (array.size > room)])
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            texts.append(f"{name}{'=' * bool(name)}{f'[{text}]' if array.ndim else text}")
        room -= array.size
    return ", ".join(texts) + f" ({SHOWN_ENTRIES - room:,} numbers)" * (room < 0)
