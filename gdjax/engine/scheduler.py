"""The round loop, which advances runs to a given step. Between rounds every run is parked."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from typing import Any

import numpy as np

from gdjax.compile.cpu.blas import single_threaded_blas
from gdjax.engine.feeds import Work, feed
from gdjax.engine.group import RunGroup, allocate
from gdjax.engine.hosts import Hosts
from gdjax.engine.loaded import Fed, LoadedTiles
from gdjax.engine.pacing import turn_steps
from gdjax.engine.parking import TileSet
from gdjax.engine.workers import undebugged
from gdjax.run.status import RUNNING, Status

EXCHANGE_SECONDS = 10.0  # between processes, after which the live runs are assigned afresh
WHILE_COMPILING = 0.05  # of a round's usual length, so that a group that becomes ready soon joins in


class Scheduler:
    """Advances the groups of one call.

    Attributes:
        between_rounds: Called whenever every run is parked, and all processes hold the same runs.
        watched: Whether anything waits for that. The groups then share a round's usual length between them.
        interrupting: Set it, at any time, to stop the runs as INTERRUPTED.
        pausing: Set it, at any time, to end each round at once.
        halt: The status of the runs that were stopped from outside, or 0. All processes agree on it.
        paused: Whether any process was pausing at the end of the last round.
    """

    def __init__(self, groups: Sequence[RunGroup], hosts: Hosts | None = None, started: float | None = None) -> None:
        self.groups, self.hosts, self.workers = groups, hosts or Hosts([]), groups[0].workers
        self.between_rounds: Callable[[], None] = lambda: None
        self.watched = self.interrupting = self.pausing = self.paused = False
        self.halt = 0
        self.exchange_seconds = EXCHANGE_SECONDS
        self._deadline = (time.monotonic() if started is None else started) + groups[0].job.seconds

    @contextlib.contextmanager
    def prepared(self) -> Iterator[None]:
        """Allocates the groups, starts to compile their programs, and waits until one group is ready."""
        allocate(self.groups)
        copies: dict[Any, Any] = {}
        for group in self.groups:
            group.compile(copies)
            self.between_rounds()
        while not _ready(self.groups):
            self.between_rounds()
        with contextlib.ExitStack() as stack:
            for source in filter(None, (group.job.source for group in self.groups)):
                stack.callback(source.close)
            if any(group.factorizes and not group.solo for group in self.groups):
                stack.enter_context(single_threaded_blas())
            yield

    def run(self, limit: Callable[[RunGroup], int], act: Callable[[Sequence[RunGroup]], bool]) -> None:
        """Advances each group to its `limit` and measures it, for as long as `act` then finds more to do."""
        while True:
            reached = self.advance([*map(limit, self.groups)])
            self.measure(self.groups)
            if not (reached and act(self.groups)):
                return

    def advance(self, limits: Sequence[int]) -> bool:
        """Advances the runs that are not suspended to `limits`, one for each group. Returns False if it was halted."""
        while True:
            pending = [group.behind(0 if self.halt else limit) for group, limit in zip(self.groups, limits)]
            if not any(mask.any() for mask in pending):
                return not (self.halt and any(group.behind(limit).any() for group, limit in zip(self.groups, limits)))
            owners, due = self.hosts.owners(self.groups, pending), time.monotonic() + self.exchange_seconds
            while self._round(limits, owners) and self.hosts.size > 1 and time.monotonic() < due:
                pass
            self.hosts.exchange(self.groups, owners)
            heard = self.hosts.gathered(bytes([self.pausing, self._own_halt()]))
            self.paused, self.halt = any(each[0] for each in heard), max(self.halt, *(each[1] for each in heard))
            self.between_rounds()

    def measure(self, groups: Sequence[RunGroup]) -> None:
        """Measures the runs of these groups that have moved since they were last measured."""
        owners = self.hosts.owners(groups, [group.unmeasured for group in groups])
        works = [
            Work(group.job, functools.partial(self._measure, group, tile_set))
            for group, owner in zip(groups, owners)
            for tile_set in group.tile_sets(np.flatnonzero(owner == self.hosts.rank))
        ]
        feed(works, self.workers)
        self.hosts.exchange(groups, owners)

    def _round(self, limits: Sequence[int], owners: Sequence[np.ndarray]) -> bool:
        """Advances this process's runs some way, and tests those that pause. Returns whether any work was left."""
        limits = [0] * len(limits) if self._halted() else limits
        shares = zip(self.groups, limits, (owner == self.hosts.rank for owner in owners))
        active = [(group, limit, mine) for group, limit, mine in shares if (mine & group.behind(limit)).any()]
        if not active:
            return False
        compiled = _ready([group for group, _, _ in active])
        ready = [share for share in active if share[0] in compiled]
        length = WHILE_COMPILING if len(ready) < len(active) else 1 / len(ready) if self.watched else 1
        feed(self._advancing(ready, length), self.workers)
        feed([work for share in ready for work in self._verifying(*share)], self.workers)
        return True

    def _advancing(self, shares: Sequence[tuple[RunGroup, int, np.ndarray]], length: float) -> list[Work]:
        """The steps of a round that has this share of its usual length."""
        packed = [
            (group, limit, clock, until, group.tile_sets(rows))
            for group, limit, mine in shares
            for rows, clock, until in _segments(group, limit, mine, length)
        ]
        tiles, works = sum(len(tile_set.tiles) for *_, tile_sets in packed for tile_set in tile_sets), []
        for group, limit, clock, until, tile_sets in packed:
            turn = until - clock
            if group.job.source is None:
                turn = turn_steps(group.programs, tiles, len(self.workers.lanes), turn)
            if turn < until - clock:
                tile_sets = [single for tile_set in tile_sets for single in tile_set.singly()]
            works += [self._turns(group, tile_set, clock, until, turn, limit) for tile_set in tile_sets]
        return works

    def _turns(self, group: RunGroup, tile_set: TileSet, clock: int, until: int, turn: int, limit: int) -> Work:
        """The work of advancing a tile set to `until`. After each `turn` steps it lets another have its worker."""

        def start(device: Any) -> Fed[Work | None]:
            if clock >= 0 and self._halted():
                return None
            loaded = LoadedTiles(group, tile_set, clock, device)
            yield from loaded.advance(min(until, clock + turn), self._halted)
            resident = group.job.source is None  # streamed runs wait for the others, to share their passes
            if resident and group.can_verify and 2 * np.sum(loaded.status < RUNNING) > len(tile_set.rows):
                yield from loaded.verify(self._halted)  # packing these runs anew would cost more than it saves
            loaded.park()
            if resident and loaded.clock == limit and group.outcomes is not None:
                yield from loaded.measure()  # which saves loading them again
            goes_on = loaded.clock == clock + turn < until and not loaded.status.all() and not loaded.was_tested
            return self._turns(group, tile_set, loaded.clock, until, turn, limit) if goes_on else None

        return Work(group.job, start, steps=True)

    def _verifying(self, group: RunGroup, limit: int, mine: np.ndarray) -> list[Work]:
        """The second-order tests of the runs that have paused for one."""
        if group.stages.verify is None or self._halted():
            return []
        rows = np.flatnonzero((group.status < RUNNING) & mine)
        if _stepping(group, limit, mine).any():  # more may pause, and a part-filled tile costs as much as a full one
            rows = rows[: len(rows) - len(rows) % group.plan.width]
        if len(rows):
            group.compile_verification()
        return [Work(group.job, functools.partial(self._verify, group, tile_set)) for tile_set in group.tile_sets(rows)]

    def _verify(self, group: RunGroup, tile_set: TileSet, device: Any) -> Fed[None]:
        loaded = LoadedTiles(group, tile_set, 0, device)
        yield from loaded.verify(self._halted)
        loaded.park()

    def _measure(self, group: RunGroup, tile_set: TileSet, device: Any) -> Fed[None]:
        yield from LoadedTiles(group, tile_set, 0, device).measure()

    def _halted(self) -> bool:
        return self.pausing or bool(self.halt or self._own_halt())

    def _own_halt(self) -> int:
        if self.interrupting:
            return Status.INTERRUPTED
        return Status.TIMED_OUT if time.monotonic() >= self._deadline else 0


@undebugged()
def run_alone(group: RunGroup, act: Callable[[Sequence[RunGroup]], bool] | None = None, measured: bool = True) -> None:
    """Advances a group to its budget within this process, with nothing to watch or stop it."""
    scheduler = Scheduler([group])
    with scheduler.prepared():
        if measured:
            scheduler.run(lambda group: group.job.budget, act or (lambda _: False))
        else:
            scheduler.advance([group.job.budget])


def _ready(groups: Sequence[RunGroup]) -> set[RunGroup]:
    """The groups that can begin, perhaps after a moment's wait. Streamed ones begin together, to share their reads."""
    compiling = [group for group in groups if not group.is_compiled]
    if len(compiling) == len(groups) or any(group.job.source for group in compiling):
        wait(compiling[0].compiling, timeout=0.1)
        return set()
    return set(groups).difference(compiling)


def _stepping(group: RunGroup, limit: int, mine: np.ndarray) -> np.ndarray:
    """A mask of this process's runs that are short of `limit` and await no test."""
    return mine & (group.status == RUNNING) & (group.clock < limit)


def _segments(group: RunGroup, limit: int, mine: np.ndarray, length: float) -> list[tuple[np.ndarray, int, int]]:
    """The rows that advance together in this round, each with the step that they are at and the step to reach."""
    rows = np.flatnonzero(_stepping(group, limit, mine))
    if not len(rows):
        return []
    clocks = group.clock[rows]
    earliest, until = int(clocks.min()), limit
    if group.job.source is None:  # a streamed round ends when its time is up
        span = group.pace.round_steps(group.programs, len(rows), len(group.workers.lanes), earliest, length)
        until = limit if limit - earliest < 1.25 * span else earliest + span
    if clocks.max() == earliest:
        return [(rows, earliest, until)]
    starts, counts = np.unique(clocks[clocks < until], return_counts=True)
    ends = np.full(len(starts), until)
    # Runs that resume after a test are at many different steps. Sets too small for a tile first merge in pairs: the
    # earlier advances to the step of the later.
    few = np.flatnonzero((2 * counts <= group.plan.width) & (starts >= 0))
    if len(few) > 1:
        ends[few] = starts[few]
        ends[few[:-1:2]] = starts[few[1::2]]
    return [(rows[clocks == clock], clock, end) for clock, end in zip(starts.tolist(), ends.tolist()) if clock < end]
