"""Rounds for runs whose data is on the device: each slab goes its own way, on whichever worker is free."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdjax.engine.group import Fleet
from gdjax.engine.loaded import Errand, Voyage
from gdjax.engine.pacing import turn_steps
from gdjax.engine.parking import Slab
from gdjax.engine.workers import Task

Dispatch = Callable[[Sequence[Task]], None]


class Leg(NamedTuple):
    """Some runs of a fleet, and the steps that they take in this round."""

    errand: Errand
    rows: np.ndarray
    clock: int
    until: int


def advance(errands: Sequence[Errand], dispatch: Dispatch) -> bool:
    """Takes the runs some way toward their limits. Returns whether any had a way to go."""
    legs, tasks = [leg for errand in errands for leg in _legs(errand)], []
    packed = [leg.errand.fleet.slabs(leg.rows) for leg in legs]
    tiles = sum(len(slab.tiles) for slabs in packed for slab in slabs)
    for (errand, _, clock, until), slabs in zip(legs, packed):
        fleet = errand.fleet
        turn = turn_steps(fleet.programs, tiles, len(fleet.site.lanes), until - clock)
        if turn < until - clock:
            slabs = [Slab(tile[None], fleet.plan) for slab in slabs for tile in slab.tiles]
        tasks += [functools.partial(_advance, errand, slab, clock, until, turn) for slab in slabs]
    dispatch(tasks)
    tests = [functools.partial(_verify, errand, voyage) for errand in errands for voyage in errand.paused_voyages()]
    dispatch(tests)
    return bool(tasks or tests)


def conclude(errands: Sequence[Errand], dispatch: Dispatch) -> None:
    slabs = [(errand.fleet, slab) for errand in errands for slab in errand.fleet.slabs(np.flatnonzero(errand.mine))]
    dispatch([functools.partial(_conclude, *pair) for pair in slabs])


def _legs(errand: Errand) -> list[Leg]:
    fleet, limit, rows = errand.fleet, errand.limit, np.flatnonzero(errand.behind)
    if not len(rows):
        return []
    clocks = fleet.clock[rows]
    earliest = int(clocks.min())
    span = fleet.pace.round_steps(fleet.programs, len(rows), len(fleet.site.lanes), earliest)
    until = limit if limit - earliest < 1.25 * span else earliest + span
    if clocks.max() == earliest:
        return [Leg(errand, rows, earliest, until)]
    starts, counts = np.unique(clocks[clocks < until], return_counts=True)
    ends = np.full(len(starts), until)
    # Runs that go on after a test stand at many steps. Those too few for a tile first join up, pair by pair.
    few = np.flatnonzero((2 * counts <= fleet.plan.width) & (starts >= 0))
    if len(few) > 1:
        ends[few] = starts[few]
        ends[few[:-1:2]] = starts[few[1::2]]
    pairs = zip(starts.tolist(), ends.tolist())
    return [Leg(errand, rows[clocks == clock], clock, end) for clock, end in pairs if clock < end]


def _advance(errand: Errand, slab: Slab, clock: int, until: int, turn: int, device: Any) -> Task | None:
    """Takes a turn of so many steps, and returns the task that takes the next."""
    if clock >= 0 and errand.halted():
        return None
    voyage = Voyage(errand.fleet, slab, clock).board(device)
    voyage.advance(min(until, clock + turn), errand.halted)
    voyage.park()
    if errand.fleet.stages.conclude and voyage.clock == errand.limit:  # spares unparking them only for that
        _measure(voyage)
    goes_on = voyage.clock < until and not voyage.status.all()
    return functools.partial(_advance, errand, slab, voyage.clock, until, turn) if goes_on else None


def _verify(errand: Errand, voyage: Voyage, device: Any) -> None:
    voyage.board(device)
    while not errand.halted() and voyage.verify():
        pass
    voyage.park()


def _conclude(fleet: Fleet, slab: Slab, device: Any) -> None:
    _measure(Voyage(fleet, slab, 0).board(device))


def _measure(voyage: Voyage) -> None:
    outcome, start = voyage.measured(), Voyage(voyage.fleet, voyage.slab, -1)
    voyage.settle(outcome, start.board(voyage.device).measured() if voyage.doubts(outcome) else None)
