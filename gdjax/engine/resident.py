"""Rounds for runs whose data is on the device: each tile set advances independently, on any free worker."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gdjax.engine.group import RunGroup
from gdjax.engine.loaded import LoadedTiles, WorkItem
from gdjax.engine.pacing import turn_steps
from gdjax.engine.parking import TileSet
from gdjax.engine.workers import Task

Dispatch = Callable[[Sequence[Task]], None]


class Segment(NamedTuple):
    """Runs of one group that are at the same step, `clock`, and advance to `until` in this round."""

    item: WorkItem
    rows: np.ndarray
    clock: int
    until: int


def advance(items: Sequence[WorkItem], dispatch: Dispatch) -> bool:
    """Advances the runs by one round toward their limits. Returns whether there was any work to do."""
    segments, tasks = [segment for item in items for segment in _segments(item)], []
    packed = [segment.item.group.tile_sets(segment.rows) for segment in segments]
    tiles = sum(len(tile_set.tiles) for tile_sets in packed for tile_set in tile_sets)
    for (item, _, clock, until), tile_sets in zip(segments, packed):
        group = item.group
        turn = turn_steps(group.programs, tiles, len(group.workers.lanes), until - clock)
        if turn < until - clock:
            tile_sets = [TileSet(tile[None], group.plan) for tile_set in tile_sets for tile in tile_set.tiles]
        tasks += [functools.partial(_advance, item, tile_set, clock, until, turn) for tile_set in tile_sets]
    dispatch(tasks)
    tests = [functools.partial(_verify, item, loaded) for item in items for loaded in item.paused_tiles()]
    dispatch(tests)
    return bool(tasks or tests)


def finalize(items: Sequence[WorkItem], dispatch: Dispatch) -> None:
    tile_sets = [
        (item.group, tile_set) for item in items for tile_set in item.group.tile_sets(np.flatnonzero(item.mine))
    ]
    dispatch([functools.partial(_finalize, *pair) for pair in tile_sets])


def _segments(item: WorkItem) -> list[Segment]:
    group, limit, rows = item.group, item.limit, np.flatnonzero(item.behind)
    if not len(rows):
        return []
    clocks = group.clock[rows]
    earliest = int(clocks.min())
    span = group.pace.round_steps(group.programs, len(rows), len(group.workers.lanes), earliest)
    until = limit if limit - earliest < 1.25 * span else earliest + span
    if clocks.max() == earliest:
        return [Segment(item, rows, earliest, until)]
    starts, counts = np.unique(clocks[clocks < until], return_counts=True)
    ends = np.full(len(starts), until)
    # Runs that resume after a test are at many different steps. Sets too small for a tile first merge in pairs: the
    # earlier advances to the step of the later.
    few = np.flatnonzero((2 * counts <= group.plan.width) & (starts >= 0))
    if len(few) > 1:
        ends[few] = starts[few]
        ends[few[:-1:2]] = starts[few[1::2]]
    pairs = zip(starts.tolist(), ends.tolist())
    return [Segment(item, rows[clocks == clock], clock, end) for clock, end in pairs if clock < end]


def _advance(item: WorkItem, tile_set: TileSet, clock: int, until: int, turn: int, device: Any) -> Task | None:
    """Advances a tile set by at most `turn` steps, and returns the task for its next turn, if any."""
    if clock >= 0 and item.halted():
        return None
    loaded = LoadedTiles(item.group, tile_set, clock).load(device)
    loaded.advance(min(until, clock + turn), item.halted)
    loaded.park()
    if item.group.stages.finalize and loaded.clock == item.limit:  # saves loading them again to measure them
        _measure(loaded)
    goes_on = loaded.clock < until and not loaded.status.all()
    return functools.partial(_advance, item, tile_set, loaded.clock, until, turn) if goes_on else None


def _verify(item: WorkItem, loaded: LoadedTiles, device: Any) -> None:
    loaded.load(device)
    while not item.halted() and loaded.verify():
        pass
    loaded.park()


def _finalize(group: RunGroup, tile_set: TileSet, device: Any) -> None:
    _measure(LoadedTiles(group, tile_set, 0).load(device))


def _measure(loaded: LoadedTiles) -> None:
    outcome, start = loaded.measured(), LoadedTiles(loaded.group, loaded.tile_set, -1)
    loaded.store_outcome(
        outcome, start.load(loaded.device).measured() if loaded.needs_divergence_check(outcome) else None
    )
