"""Rounds for runs whose data is streamed: runs that share a batch order take each block together."""

from __future__ import annotations

import functools
import itertools
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from gdjax.data.chunks import rows_of
from gdjax.data.source import SourceError
from gdjax.engine import pacing
from gdjax.engine.accumulator import PassAccumulator
from gdjax.engine.loaded import LoadedTiles, WorkItem
from gdjax.engine.resident import Dispatch
from gdjax.pytree import PyTree

T = TypeVar("T")


def advance(items: Sequence[WorkItem], dispatch: Dispatch) -> bool:
    """Advances the runs by one round toward their limits. Returns whether there was any work to do."""
    behind = [e._replace(mine=e.behind) for e in items]
    behind = [item for item in behind if item.mine.any()]
    for sharing in _grouped(behind, lambda item: (id(item.group.job.source), item.group.job.order)):
        _advance_together(sharing, dispatch)
    tested = [(item, loaded) for item in items for loaded in item.paused_tiles()]
    testing = _load_round_robin([loaded for _, loaded in tested])
    while testing and not any(item.halted() for item, _ in tested):
        _add_up(testing, lambda loaded: loaded.group.stages.verify, dispatch)
        testing = [loaded for loaded in testing if loaded.verify()]
    _park([loaded for _, loaded in tested])
    return bool(behind or tested)


def finalize(items: Sequence[WorkItem], dispatch: Dispatch) -> None:
    pairs = [(item.group, tile_set) for item in items for tile_set in item.group.tile_sets(np.flatnonzero(item.mine))]
    loaded_sets = _load_round_robin([LoadedTiles(*pair, 0) for pair in pairs])
    _review([loaded for loaded in loaded_sets if loaded.group.job.problem.config.check_every > 1], dispatch, last=True)
    outcomes = _measured(loaded_sets, dispatch)
    suspect = {
        id(v): LoadedTiles(v.group, v.tile_set, -1)
        for v, outcome in zip(loaded_sets, outcomes)
        if v.needs_divergence_check(outcome)
    }
    at_start = dict(zip(suspect, _measured(_load_round_robin([*suspect.values()]), dispatch)))
    for loaded, outcome in zip(loaded_sets, outcomes):
        loaded.store_outcome(outcome, at_start.get(id(loaded)))


def _advance_together(items: Sequence[WorkItem], dispatch: Dispatch) -> None:
    """Advances the runs at the earliest step through some blocks, or some full-batch steps."""
    job, deadline = items[0].group.job, time.monotonic() + pacing.ROUND
    clock, offset = min(int(e.group.clock[e.mine].min()) for e in items), int(job.problem.offset)
    # Runs that resume after a test stop where they catch up with others, so that they then share their passes.
    ahead = np.concatenate([e.group.clock[e.mine & (e.group.clock > clock)] for e in items])
    items = [e._replace(limit=int(ahead.min(initial=e.limit))) for e in items]
    tile_sets = [
        (e, tile_set)
        for e in items
        for tile_set in e.group.tile_sets(np.flatnonzero(e.mine & (e.group.clock == clock)))
    ]
    item_of = {LoadedTiles(item.group, tile_set, clock): item for item, tile_set in tile_sets}
    going = _load_round_robin([*item_of])
    while True:
        block, until = None, clock + 1
        if job.problem.config.sampler is None:
            _add_up(going, lambda loaded: loaded.group.stages.advance, dispatch)
        else:
            assert job.source is not None
            try:
                block, end = job.source.block(job.order, offset + clock + 1, ahead=True)
            except SourceError:
                _park(going if clock >= 0 else [])
                raise
            until = min(end - 1 - offset, *(_next_boundary(item_of[loaded], clock) for loaded in going))
        blocks = _copies(block, going)
        dispatch([functools.partial(_advance, v, until, item_of[v].halted, blocks[v.device]) for v in going])
        moved = [loaded for loaded in going if loaded.clock > clock]
        _review([v for v in moved if v.clock % v.group.job.problem.config.check_every == 0], dispatch, last=False)
        clock, goes_on = until, time.monotonic() < deadline
        left = [v for v in going if goes_on and v.clock == clock < item_of[v].limit and not v.status.all()]
        if len(left) < len(going) or any(item_of[loaded].halted() for loaded in left):
            return _park(going)


def _park(loaded_sets: Sequence[LoadedTiles]) -> None:
    for loaded in loaded_sets:
        loaded.park()


def _advance(loaded: LoadedTiles, until: int, halted: Callable[[], Any], block: PyTree, _: Any) -> None:
    loaded.advance(until, halted, block)


def _next_boundary(item: WorkItem, clock: int) -> int:
    every = item.group.job.problem.config.check_every
    return min(item.limit, (clock // every + 1) * every) if item.group.stages.review else item.limit


def _review(loaded_sets: Sequence[LoadedTiles], dispatch: Dispatch, last: bool) -> None:
    loaded_sets = [loaded for loaded in loaded_sets if loaded.group.stages.review]
    _add_up(loaded_sets, lambda loaded: loaded.group.stages.review, dispatch)
    for loaded in loaded_sets:
        assert loaded.group.stages.review is not None
        loaded.run = loaded.call(loaded.group.stages.review, loaded.clock, last)


def _measured(loaded_sets: Sequence[LoadedTiles], dispatch: Dispatch) -> list[Any]:
    _add_up(loaded_sets, lambda loaded: loaded.group.stages.finalize, dispatch)
    return [loaded.measured() for loaded in loaded_sets]


def _add_up(loaded_sets: Sequence[LoadedTiles], stage_of: Callable[[LoadedTiles], Any], dispatch: Dispatch) -> None:
    """Makes one pass over the data, and gives each loaded tile set the totals that its stage needs."""
    wanting = [loaded for loaded in loaded_sets if stage_of(loaded).totals]
    for group in _grouped(wanting, lambda loaded: (id(loaded.group.job.source), loaded.group.job.pass_order)):
        job, workers = group[0].group.job, group[0].group.workers
        assert job.source is not None
        accumulators = [PassAccumulator(loaded, stage_of(loaded).totals) for loaded in group]
        # Cores that no tile set would use take further blocks.
        blocks, at_once = job.source.blocks(job.pass_order), max(1, workers.lanes.count(group[0].device) // len(group))
        while wave := [(row, _copies(block, group)) for row, block in itertools.islice(blocks, at_once)]:
            dispatch([t.task(row, rows_of(c[t.device]), c[t.device]) for row, c in wave for t in accumulators])
            for accumulator in accumulators:
                accumulator.gather()
        for loaded, accumulator in zip(group, accumulators):
            loaded.totals = accumulator.totals


def _load_round_robin(loaded_sets: list[LoadedTiles]) -> list[LoadedTiles]:
    """Loads the tile sets onto the devices, round-robin. Each stays on its device for the whole round."""
    return [v.load(v.group.workers.lanes[index % len(v.group.workers.lanes)]) for index, v in enumerate(loaded_sets)]


def _copies(block: PyTree, loaded_sets: Iterable[LoadedTiles]) -> dict[Any, PyTree]:
    devices = {loaded.device for loaded in loaded_sets}
    return {device: block if device is None else jax.device_put(block, device) for device in devices}


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> Iterable[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups.values()
