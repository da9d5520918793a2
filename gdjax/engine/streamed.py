"""Rounds for runs whose data is streamed: all those that share an order take each block together."""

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
from gdjax.engine.accumulator import Tally
from gdjax.engine.loaded import Errand, Voyage
from gdjax.engine.resident import Dispatch
from gdjax.pytree import PyTree

T = TypeVar("T")


def advance(errands: Sequence[Errand], dispatch: Dispatch) -> bool:
    """Takes the runs some way toward their limits. Returns whether any had a way to go."""
    behind = [e._replace(mine=e.behind) for e in errands]
    behind = [errand for errand in behind if errand.mine.any()]
    for convoy in _grouped(behind, lambda errand: (id(errand.fleet.job.source), errand.fleet.job.order)):
        _sail(convoy, dispatch)
    tested = [(errand, voyage) for errand in errands for voyage in errand.paused_voyages()]
    testing = _boarded([voyage for _, voyage in tested])
    while testing and not any(errand.halted() for errand, _ in tested):
        _add_up(testing, lambda voyage: voyage.fleet.stages.verify, dispatch)
        testing = [voyage for voyage in testing if voyage.verify()]
    _park([voyage for _, voyage in tested])
    return bool(behind or tested)


def conclude(errands: Sequence[Errand], dispatch: Dispatch) -> None:
    pairs = [(errand.fleet, slab) for errand in errands for slab in errand.fleet.slabs(np.flatnonzero(errand.mine))]
    voyages = _boarded([Voyage(*pair, 0) for pair in pairs])
    _review([voyage for voyage in voyages if voyage.fleet.job.problem.form.check_every > 1], dispatch, last=True)
    outcomes = _measured(voyages, dispatch)
    doubted = {id(v): Voyage(v.fleet, v.slab, -1) for v, outcome in zip(voyages, outcomes) if v.doubts(outcome)}
    at_start = dict(zip(doubted, _measured(_boarded([*doubted.values()]), dispatch)))
    for voyage, outcome in zip(voyages, outcomes):
        voyage.settle(outcome, at_start.get(id(voyage)))


def _sail(errands: Sequence[Errand], dispatch: Dispatch) -> None:
    """Takes the runs that lag most through some blocks, or some full-batch steps."""
    job, deadline = errands[0].fleet.job, time.monotonic() + pacing.ROUND
    clock, offset = min(int(e.fleet.clock[e.mine].min()) for e in errands), int(job.problem.offset)
    # Runs that go on after a test stop at the next that are ahead of them, so that they then share their passes.
    ahead = np.concatenate([e.fleet.clock[e.mine & (e.fleet.clock > clock)] for e in errands])
    errands = [e._replace(limit=int(ahead.min(initial=e.limit))) for e in errands]
    slabs = [(e, slab) for e in errands for slab in e.fleet.slabs(np.flatnonzero(e.mine & (e.fleet.clock == clock)))]
    errand_of = {Voyage(errand.fleet, slab, clock): errand for errand, slab in slabs}
    going = _boarded([*errand_of])
    while True:
        block, until = None, clock + 1
        if job.problem.form.sampler is None:
            _add_up(going, lambda voyage: voyage.fleet.stages.advance, dispatch)
        else:
            assert job.source is not None
            try:
                block, end = job.source.block(job.order, offset + clock + 1, ahead=True)
            except SourceError:
                _park(going if clock >= 0 else [])
                raise
            until = min(end - 1 - offset, *(_next_boundary(errand_of[voyage], clock) for voyage in going))
        blocks = _copies(block, going)
        dispatch([functools.partial(_advance, v, until, errand_of[v].halted, blocks[v.device]) for v in going])
        moved = [voyage for voyage in going if voyage.clock > clock]
        _review([v for v in moved if v.clock % v.fleet.job.problem.form.check_every == 0], dispatch, last=False)
        clock, goes_on = until, time.monotonic() < deadline
        left = [v for v in going if goes_on and v.clock == clock < errand_of[v].limit and not v.status.all()]
        if len(left) < len(going) or any(errand_of[voyage].halted() for voyage in left):
            return _park(going)


def _park(voyages: Sequence[Voyage]) -> None:
    for voyage in voyages:
        voyage.park()


def _advance(voyage: Voyage, until: int, halted: Callable[[], Any], block: PyTree, _: Any) -> None:
    voyage.advance(until, halted, block)


def _next_boundary(errand: Errand, clock: int) -> int:
    every = errand.fleet.job.problem.form.check_every
    return min(errand.limit, (clock // every + 1) * every) if errand.fleet.stages.review else errand.limit


def _review(voyages: Sequence[Voyage], dispatch: Dispatch, last: bool) -> None:
    voyages = [voyage for voyage in voyages if voyage.fleet.stages.review]
    _add_up(voyages, lambda voyage: voyage.fleet.stages.review, dispatch)
    for voyage in voyages:
        assert voyage.fleet.stages.review is not None
        voyage.run = voyage.call(voyage.fleet.stages.review, voyage.clock, last)


def _measured(voyages: Sequence[Voyage], dispatch: Dispatch) -> list[Any]:
    _add_up(voyages, lambda voyage: voyage.fleet.stages.conclude, dispatch)
    return [voyage.measured() for voyage in voyages]


def _add_up(voyages: Sequence[Voyage], stage_of: Callable[[Voyage], Any], dispatch: Dispatch) -> None:
    """One pass over the data gives every voyage the totals that its stage takes."""
    wanting = [voyage for voyage in voyages if stage_of(voyage).totals]
    for group in _grouped(wanting, lambda voyage: (id(voyage.fleet.job.source), voyage.fleet.job.pass_order)):
        job, site = group[0].fleet.job, group[0].fleet.site
        assert job.source is not None
        tallies = [Tally(voyage, stage_of(voyage).totals) for voyage in group]
        # Cores that no voyage would use take further blocks.
        blocks, at_once = job.source.blocks(job.pass_order), max(1, site.lanes.count(group[0].device) // len(group))
        while wave := [(row, _copies(block, group)) for row, block in itertools.islice(blocks, at_once)]:
            dispatch([t.task(row, rows_of(c[t.device]), c[t.device]) for row, c in wave for t in tallies])
            for tally in tallies:
                tally.gather()
        for voyage, tally in zip(group, tallies):
            voyage.totals = tally.totals


def _boarded(voyages: list[Voyage]) -> list[Voyage]:
    """Each stays on one device for the whole round."""
    return [v.board(v.fleet.site.lanes[index % len(v.fleet.site.lanes)]) for index, v in enumerate(voyages)]


def _copies(block: PyTree, voyages: Iterable[Voyage]) -> dict[Any, PyTree]:
    devices = {voyage.device for voyage in voyages}
    return {device: block if device is None else jax.device_put(block, device) for device in devices}


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> Iterable[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups.values()
