"""What a table remembers of the call that made it."""

from __future__ import annotations

import dataclasses
import platform
from collections.abc import Mapping
from typing import Any

import jax

from gdjax.engine.identity import LIBRARIES, TRACED, identity, versions
from gdjax.engine.job import Job
from gdjax.pytree import Column, PyTree
from gdjax.solve.call import Call
from gdjax.solve.functions import Dynamic, most_dynamic
from gdjax.solve.grid import Cell, cells_of
from gdjax.solve.prepare import prepare


def jobs_of(call: Call) -> tuple[list[Cell], list[Job]]:
    def attempt(dynamic: Dynamic) -> tuple[list[Cell], list[Job]]:
        cells = cells_of(call, dynamic)
        return cells, [prepare(cell.call, cell.choices, dynamic) for cell in cells]

    return most_dynamic(attempt)


@dataclasses.dataclass(frozen=True)
class Recipe:
    call: Call
    traced: list[Job]  # so that a rerun solves the problem as it was, whatever the user's globals are now
    x64: bool = dataclasses.field(default_factory=lambda: jax.dtypes.canonicalize_dtype(float) == "float64")

    @property
    def missing(self) -> tuple[str, ...]:
        """The arguments that must be given again."""
        return ()

    @property
    def digests(self) -> dict[str, str]:
        return identity(self.traced)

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
        if unknown := [name for name in again if name not in Call._fields or name == "seed"]:
            raise TypeError(f"{unknown[0]!r} is not an argument of sweep that can be given again, like loss or data.")
        if self.traced and not again:
            return self.traced
        if missing := [f"{name}=" for name in self.missing if name not in again]:
            raise ValueError(
                f"A saved table holds no functions or data. Pass {', '.join(missing)} again, as given to sweep."
            )
        jobs = jobs_of(self.call._replace(**again))[1]
        found = identity(jobs)
        different = [name for name, digest in self._comparable().items() if found.get(name, digest) != digest]
        if different or [job.runs for job in jobs] != self.sizes:
            raise ValueError(
                f"This is not the problem that the sweep solved: it differs in its {', '.join(different) or 'axes'}. "
                "Pass what was given to sweep."
            )
        return jobs

    def _comparable(self) -> dict[str, str]:
        return self.digests


@dataclasses.dataclass(frozen=True)
class LoadedRecipe(Recipe):
    """A recipe from a file, which has no traces and knows them only by their digests."""

    facts: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def missing(self) -> tuple[str, ...]:
        return tuple(self.facts["missing"])

    @property
    def digests(self) -> dict[str, str]:
        return self.facts["digests"]

    @property
    def sizes(self) -> list[int]:
        return self.facts["sizes"]

    def provenance(self, backend: str) -> dict[str, Any]:
        return self.facts["provenance"]

    def _comparable(self) -> dict[str, str]:
        """A digest that is computed differently now would refuse the right problem."""
        then, now = self.facts["provenance"]["versions"], _versions()
        if then["gdjax"] != now["gdjax"]:
            return {}
        same = all(then[name] == now[name] for name in LIBRARIES)
        return {name: digest for name, digest in self.digests.items() if same or name not in TRACED}


def at_rows(job: Job, tree: PyTree, rows: Any) -> PyTree:
    """A part of `job`, with each `Column` replaced by its value for one row, or its values for an array of rows."""

    def value(leaf: Any) -> Any:
        return leaf.values[leaf.index[job.places[leaf.dim][rows]]] if isinstance(leaf, Column) else leaf

    return jax.tree.map(value, tree)


def _versions() -> dict[str, str]:
    return versions() | {"python": platform.python_version()}
