"""Rounds for runs whose data is on the device: each slab goes its own way, on whichever worker is free."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gdjax.engine.site import Task
from gdjax.engine.voyage import Errand, Voyage

Dispatch = Callable[[Sequence[Task]], None]


def advance(errands: Sequence[Errand], dispatch: Dispatch) -> bool:
    """Takes the runs some way toward their limits. Returns whether any had a way to go."""
    tasks = []
    for fleet, limit, mine, halted in errands:
        rows = np.flatnonzero(fleet.live & (fleet.clock < limit) & mine)
        if not len(rows):
            continue
        clocks = fleet.clock[rows]
        earliest = int(clocks.min())
        span = fleet.pace.round_steps(fleet.programs, len(rows), len(fleet.site.lanes), earliest)
        until = limit if limit - earliest < 1.25 * span else earliest + span
        for clock in [earliest] if clocks.max() == earliest else np.unique(clocks[clocks < until]).tolist():
            slabs = fleet.slabs(rows[clocks == clock])
            tasks += [
                functools.partial(_advance, functools.partial(Voyage, fleet, s, clock), until, halted) for s in slabs
            ]
    dispatch(tasks)
    return bool(tasks)


def conclude(errands: Sequence[Errand], dispatch: Dispatch) -> None:
    slabs = [(errand.fleet, slab) for errand in errands for slab in errand.fleet.slabs(np.flatnonzero(errand.mine))]
    dispatch([functools.partial(_conclude, *pair) for pair in slabs])


def _advance(start: Callable[[], Voyage], until: int, halted: Callable[[], Any], device: Any) -> None:
    voyage = start()  # made here, so that its arrays are freed as soon as it is parked
    if voyage.clock < 0 or not halted():
        voyage.board(device).advance(until, halted)
        voyage.park()


def _conclude(fleet: Any, slab: Any, device: Any) -> None:
    voyage = Voyage(fleet, slab, 0).board(device)
    outcome = voyage.measured()
    voyage.settle(outcome, Voyage(fleet, slab, -1).board(device).measured() if voyage.doubts(outcome) else None)
