"""The label of each run of a sweep on each axis."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from gdjax.prepare.axis import Axis, as_labels
from gdjax.prepare.expand import Cell
from gdjax.prepare.rivals import rival_dims
from gdjax.run.job import Job, dims_of

ABSENT = -1  # the code of a run that an axis does not apply to
Names: TypeAlias = str | Sequence[str] | None  # of axes


@dataclasses.dataclass(frozen=True, eq=False)
class Coordinates(Mapping[str, np.ndarray]):
    """A mapping from each axis's name to its label for every run: NaN or None where the axis does not apply."""

    labels: dict[str, np.ndarray]
    codes: dict[str, np.ndarray]  # into `labels`, for every run
    dims: dict[str, str]
    objective: frozenset[str]  # the axes along which the loss is another function
    runs: int
    numbered: frozenset[str]  # the axes whose labels only count their values: seeds, folds, starts
    restarts: frozenset[str]  # the axes that choose the start
    rivals: frozenset[str] = frozenset()  # the axes along which val_loss is another function

    @classmethod
    def of(cls, cells: Sequence[Cell], jobs: Sequence[Job]) -> Coordinates:
        """The coordinates of the runs of each job in turn."""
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
        numbered = frozenset(name for cell in cells for name, axis in cell.axes.items() if _is_numbered(axis))
        moved = {dim for job in jobs for dim in (["seed"] if job.origin.draw else dims_of(job.origin.arrays))}
        restarts = frozenset(name for name, dim in dims.items() if dim in moved)
        # Held-out sets that are only numbered are draws of one kind, such as folds.
        suspects = {
            name
            for cell in cells
            for name, keyword in cell.arguments
            if keyword in ("loss", "args", "eval_args") or (keyword == "val_data" and name not in numbered)
        }
        measured = suspects and "val_loss" in dict(jobs[0].problem.config.signs)
        differing = rival_dims({dims[name] for name in suspects}, jobs) if measured else set()
        rivals = frozenset(name for name in suspects if dims[name] in differing)
        return cls(labels, codes, dims, objective, sum(job.runs for job in jobs), numbered, restarts, rivals)

    @classmethod
    def joined(cls, tables: Sequence[Coordinates]) -> Coordinates:
        """The coordinates of the runs of each in turn. Equal labels on axes of one name become one label."""
        labels, codes, dims = {}, {}, {}
        for name in sorted(dict.fromkeys(name for each in tables for name in each), key="seed".__eq__):
            having = [each for each in tables if name in each]
            pieces = [each.labels[name] for each in having]
            if len({piece.dtype for piece in pieces}) > 1:  # 0.1 in 32 bits is the label 0.1
                pieces = [as_labels(list(map(plain, piece))) for piece in pieces]
            labels[name], places = _distinct(np.concatenate(pieces))
            lookups = iter(np.split(places, np.cumsum(list(map(len, pieces)))))
            codes[name] = np.concatenate(
                [
                    np.append(next(lookups), ABSENT)[each.codes[name]] if name in each else np.full(each.runs, ABSENT)
                    for each in tables
                ]
            )
            dims[name] = having[0].dims[name]
        kinds = ("objective", "numbered", "restarts", "rivals")
        sets = {kind: frozenset().union(*(getattr(each, kind) for each in tables)) for kind in kinds}
        return cls(labels, codes, dims, runs=sum(each.runs for each in tables), **sets)

    def with_axis(self, name: str, labels: np.ndarray, codes: np.ndarray) -> Coordinates:
        """These coordinates with a new first axis."""
        return dataclasses.replace(
            self, labels={name: labels} | self.labels, codes={name: codes} | self.codes, dims={name: name} | self.dims
        )

    def __getitem__(self, name: str) -> np.ndarray:
        self._require(name)
        labels, codes = self.labels[name], self.codes[name]
        if codes.min(initial=0) == ABSENT:
            numeric = labels.dtype.kind in "iuf"
            blank = np.array([np.nan], np.result_type(labels, np.float32)) if numeric else np.array([None])
            labels = np.concatenate([labels, blank])
        return labels[codes]

    def __contains__(self, name: object) -> bool:
        return name in self.labels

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

    def levels(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The distinct labels that these runs have on an axis, and each run's place among them, or ABSENT.

        Nested axes of one name may share a label.
        """
        self._require(name)
        labels, codes = self.labels[name], self.codes[name]
        used = np.flatnonzero(np.bincount(codes + 1)[1:])
        distinct, places = _distinct(labels[used])
        lookup = np.full(len(labels) + 1, ABSENT)
        lookup[used] = places
        return distinct, lookup[codes]

    def is_quantity(self, name: str) -> bool:
        """Whether an axis's labels are ordered quantities, so that one can lie beyond another."""
        return self.labels[name].dtype.kind in "iuf" and name not in self.numbered

    def varying(self) -> list[str]:
        return [name for name, codes in self.codes.items() if self.runs and np.ptp(codes)]

    def kinds(self) -> list[str]:
        """The axes that vary and are categorical, such as rules: neither quantities nor numbered draws."""
        return [name for name in self.varying() if not self.is_quantity(name) and name not in self.numbered]

    def families(self, names: Sequence[str]) -> np.ndarray:
        """Like `groups`, but by label: two trials that drew the same value are of one family."""
        levels = {name: self.levels(name) for name in names}
        labels, codes = ({name: pair[side] for name, pair in levels.items()} for side in (0, 1))
        return dataclasses.replace(self, labels=labels, codes=codes).groups(names)

    def named(self, names: Names) -> list[str]:
        """The axes that `names` mean, with those that move with them. "seed" may be missing."""
        wanted = as_names(names)
        for name in wanted:
            if name != "seed" and name not in self.dims and name not in self.dims.values():
                raise ValueError(f"There is no axis {name!r}, only {', '.join(map(repr, self))}.")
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
        self._require(name)
        labels, hits = self.labels[name], np.zeros(len(self.labels[name]) + 1, bool)
        several = isinstance(wanted, list | range) or getattr(wanted, "ndim", 0) > 0
        for value in wanted if several else [wanted]:
            if not (found := _equal(labels, value)).any():
                known = ", ".join(repr(plain(label)) for label in labels[:12]) + (", ..." if len(labels) > 12 else "")
                raise KeyError(f"The axis {name!r} has no value {value!r}. It has {known}.")
            hits[:-1] |= found
        return hits[self.codes[name]]

    def _require(self, name: str) -> None:
        if name not in self.labels:
            raise KeyError(f"There is no axis {name!r}, only {', '.join(map(repr, self))}.")


def as_names(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names or ())


def _distinct(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct labels, and the place of each label among them. Numbers rise, and other labels keep their order."""
    if labels.dtype != object:
        return np.unique(labels, return_inverse=True)
    seen: dict[Any, int] = {}
    places = np.array([seen.setdefault(label, len(seen)) for label in labels], int)
    return np.fromiter(seen, object, len(seen)), places


def _is_numbered(axis: Axis) -> bool:
    if axis.name == "seed" or axis.labels.dtype.kind != "i" or axis.labels[0] != 0:
        return axis.name == "seed"
    if axis.entries is None:
        return axis.stack is not axis.labels
    return np.array_equal(axis.labels, np.arange(len(axis))) and not all(isinstance(e, int) for e in axis.entries)


def plain(label: Any) -> Any:
    """A label as a Python value. A float32 becomes its shortest decimal, so that 0.01 reads 0.01."""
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
