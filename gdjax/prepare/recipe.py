"""The record that a table keeps of the call that made it, from which its jobs can be made again."""

from __future__ import annotations

import dataclasses
import platform
from collections.abc import Mapping
from typing import Any

import jax

from gdjax.prepare.build import prepare
from gdjax.prepare.call import KEYWORDS, Call, Keywords
from gdjax.prepare.expand import Cell, cells_of
from gdjax.prepare.functions import Dynamic, most_dynamic
from gdjax.pytree import Column, PyTree
from gdjax.run.job import Job
from gdjax.storage.digests import LIBRARIES, versions
from gdjax.storage.tables import differing_parts, digests_of

LIMITS = ("steps", "epochs", "stop")


def jobs_of(call: Keywords) -> tuple[list[Cell], list[Job]]:
    def attempt(dynamic: Dynamic) -> tuple[list[Cell], list[Job]]:
        cells = cells_of(call, dynamic)
        return cells, [prepare(Call.of(cell.call), cell.choices, dynamic) for cell in cells]

    return most_dynamic(attempt)


@dataclasses.dataclass(frozen=True)
class Recipe:
    call: Keywords
    traced: list[Job]  # so that a rerun solves the problem as it was, whatever the user's globals are now
    x64: bool = dataclasses.field(default_factory=lambda: jax.dtypes.canonicalize_dtype(float) == "float64")

    @property
    def missing(self) -> tuple[str, ...]:
        """The arguments that must be given again."""
        return ()

    @property
    def digests(self) -> dict[str, Any]:
        return digests_of(self.traced)

    @property
    def sizes(self) -> list[int]:
        return [job.runs for job in self.traced]

    def provenance(self, backend: str) -> dict[str, Any]:
        device = {"backend": backend, "kind": jax.local_devices(backend=backend)[0].device_kind}
        return {"versions": _versions(), "device": device | {"machine": platform.machine()}, "x64": self.x64}

    def changes(self, backend: str) -> list[str]:
        """How this machine differs from the one that made the runs."""
        then, now = (p["versions"] | p["device"] for p in (self.provenance(backend), Recipe.provenance(self, backend)))
        return [f"{name} was {then[name]} and is {now[name]}" for name in now if then.get(name, now[name]) != now[name]]

    def jobs(self, again: Mapping[str, Any]) -> list[Job]:
        """The sweep's jobs. `again` holds arguments of `sweep` that are given anew, and must be as they were."""
        if unknown := [name for name in again if name not in KEYWORDS or name == "seed"]:
            raise TypeError(f"{unknown[0]!r} is not an argument of sweep that can be given again, like loss or data.")
        if self.traced and not again:
            return self.traced
        if missing := [f"{name}=" for name in self.missing if name not in again]:
            raise ValueError(
                f"A saved table holds no functions or data. Pass {', '.join(missing)} again, as given to sweep."
            )
        jobs = jobs_of(self.call | dict(again))[1]
        then, now = self._made_with, _versions()
        different = differing_parts(self.digests, jobs, upgraded=any(then[name] != now[name] for name in LIBRARIES))
        if not different and _limits(jobs) != self._limits(again, jobs):
            raise ValueError(
                "A run is made again with the budget and the time limit that it had. To go further, pass its .params "
                "and .state to minimize, or give the sweep a checkpoint and then a larger budget."
            )
        if different or [job.runs for job in jobs] != self.sizes:
            raise ValueError(
                f"This is not the problem that the sweep solved: it differs in its {', '.join(different) or 'axes'}. "
                "Pass what was given to sweep."
            )
        return jobs

    @property
    def _made_with(self) -> dict[str, str]:
        return _versions()

    def _limits(self, again: Mapping[str, Any], jobs: list[Job]) -> list[tuple[int, float]]:
        """The sweep's original budgets and time limits, which no digest covers. `jobs` are what `again` gives."""
        original = {name: self.call[name] for name in LIMITS if name in again and name not in self.missing}
        return _limits(jobs_of({**self.call, **again, **original})[1] if original else jobs)


@dataclasses.dataclass(frozen=True)
class LoadedRecipe(Recipe):
    """A recipe from a file, which has no traces and knows them only by their digests."""

    facts: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def missing(self) -> tuple[str, ...]:
        return tuple(self.facts["missing"])

    @property
    def digests(self) -> dict[str, Any]:
        return self.facts["digests"]

    @property
    def sizes(self) -> list[int]:
        return self.facts["sizes"]

    def provenance(self, backend: str) -> dict[str, Any]:
        return self.facts["provenance"]

    @property
    def _made_with(self) -> dict[str, str]:
        return self.facts["provenance"]["versions"]


def at_rows(job: Job, tree: PyTree, rows: Any) -> PyTree:
    """A part of `job`, with each `Column` replaced by its value for one row, or its values for an array of rows."""

    def value(leaf: Any) -> Any:
        return leaf.values[leaf.index[job.places[leaf.dim][rows]]] if isinstance(leaf, Column) else leaf

    return jax.tree.map(value, tree)


def _limits(jobs: list[Job]) -> list[tuple[int, float]]:
    return [(job.budget, job.seconds) for job in jobs]


def _versions() -> dict[str, str]:
    return versions() | {"python": platform.python_version()}
