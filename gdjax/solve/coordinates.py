"""Where each run of a sweep stands on each axis."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gdjax.engine.job import Job
from gdjax.solve.grid import Cell

ABSENT = -1  # the code of a run that an axis does not apply to


@dataclasses.dataclass(frozen=True, eq=False)
class Coordinates(Mapping[str, np.ndarray]):
    """A mapping from each axis's name to its label for every run: NaN or None where the axis does not apply."""

    labels: dict[str, np.ndarray]
    codes: dict[str, np.ndarray]  # into `labels`, for every run
    dims: dict[str, str]
    objective: frozenset[str]  # the axes along which the loss is another function
    runs: int

    @classmethod
    def of(cls, cells: Sequence[Cell], jobs: Sequence[Job]) -> Coordinates:
        """For the runs of each job in turn."""
        labels, codes, dims = {}, {}, {}
        for name in sorted(dict.fromkeys(name for cell in cells for name in cell.axes), key="seed".__eq__):
            axes = {id(axis): axis for cell in cells if (axis := cell.axes.get(name)) is not None}
            firsts = dict(zip(axes, np.cumsum([0, *map(len, axes.values())]).tolist()))
            pieces = [axis.labels for axis in axes.values()]
            labels[name] = pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
            dims[name] = next(iter(axes.values())).dim
            each = [(cell.axes.get(name), job) for cell, job in zip(cells, jobs)]
            codes[name] = np.concatenate(
                [
                    np.full(job.runs, ABSENT, np.int32) if a is None else job.places[a.dim] + firsts[id(a)]
                    for a, job in each
                ]
            )
        objective = frozenset().union(*(cell.objective for cell in cells))
        return cls(labels, codes, dims, objective, sum(job.runs for job in jobs))

    def __getitem__(self, name: str) -> np.ndarray:
        labels, codes = self.labels[name], self.codes[name]
        if codes.min(initial=0) == ABSENT:
            numeric = labels.dtype.kind in "iuf"
            blank = np.array([np.nan], np.result_type(labels, np.float32)) if numeric else np.array([None])
            labels = np.concatenate([labels, blank])
        return labels[codes]

    def __iter__(self) -> Iterator[str]:
        return iter(self.labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __repr__(self) -> str:
        return repr(dict(self))

    def at(self, run: int) -> dict[str, Any]:
        return {
            name: plain(self.labels[name][codes[run]]) for name, codes in self.codes.items() if codes[run] != ABSENT
        }

    def take(self, runs: np.ndarray) -> Coordinates:
        return dataclasses.replace(self, codes={name: c[runs] for name, c in self.codes.items()}, runs=len(runs))

    def named(self, names: str | Iterable[str] | None) -> list[str]:
        """The axes that `names` mean, with those that move with them. "seed" may be missing."""
        wanted = [names] if isinstance(names, str) else list(names or ())
        for name in wanted:
            if name != "seed" and name not in self.dims and name not in self.dims.values():
                raise ValueError(f"over names {name!r}, but the axes are {', '.join(map(repr, self))}.")
        return [name for name, dim in self.dims.items() if dim in {self.dims.get(w, w) for w in wanted}]

    def groups(self, names: Iterable[str]) -> np.ndarray:
        """A number for each run: the same where they agree on these axes, and rising in the table's order."""
        ids = np.zeros(self.runs, np.int64)
        for name in names:
            size = len(self.labels[name]) + 1
            if int(ids.max(initial=0)) * size >= 2**62:
                ids = np.unique(ids, return_inverse=True)[1]
            ids = ids * size + self.codes[name] + 1
        return ids

    def matching(self, name: str, wanted: Any) -> np.ndarray:
        """Which runs have this label, or one of a list of labels. Floats match to one part in a million."""
        if name not in self.labels:
            raise KeyError(f"There is no axis {name!r}, only {', '.join(map(repr, self))}.")
        labels, hits = self.labels[name], np.zeros(len(self.labels[name]) + 1, bool)
        for value in wanted if isinstance(wanted, list | range) or getattr(wanted, "ndim", 0) else [wanted]:
            if not (found := _equal(labels, value)).any():
                known = ", ".join(repr(plain(label)) for label in labels[:12]) + ", ..." * (len(labels) > 12)
                raise KeyError(f"The axis {name!r} has no value {value!r}. It has {known}.")
            hits[:-1] |= found
        return hits[self.codes[name]]


def plain(label: Any) -> Any:
    """As a Python value. A float32 becomes its shortest decimal, so that 0.01 reads 0.01."""
    if isinstance(label, np.floating):
        return float(str(label))
    return label.item() if isinstance(label, np.generic) else label


def _equal(labels: np.ndarray, value: Any) -> np.ndarray:
    value = value.item() if getattr(value, "shape", None) == () else value
    if labels.dtype == object:
        return np.array([_close(a, value) if isinstance(a, float) else a == value for a in labels], bool)
    return _close(labels, value) if labels.dtype.kind == "f" else (labels == value) & isinstance(value, int | float)


def _close(labels: Any, value: Any) -> Any:
    return np.isclose(labels, value if isinstance(value, int | float) else np.nan, rtol=1e-6, atol=0)
