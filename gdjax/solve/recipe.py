"""What a table remembers of the call that made it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from gdjax.engine.job import Job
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

    def jobs(self, again: Mapping[str, Any]) -> list[Job]:
        """The sweep's jobs. `again` holds arguments of `sweep` that are given anew."""
        return jobs_of(self.call._replace(**again))[1] if again else self.traced
