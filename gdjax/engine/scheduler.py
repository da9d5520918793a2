"""The scheduler, which advances runs to a given step. Rungs, checkpoints and exchanges happen between rounds."""

from __future__ import annotations

import contextlib
import functools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait
from typing import Any, NamedTuple, Protocol

import numpy as np

from gdjax.compile.cpu.blas import single_threaded_blas
from gdjax.data.source import SourceError
from gdjax.engine import resident, streamed
from gdjax.engine.group import RunGroup
from gdjax.engine.hosts import Hosts
from gdjax.engine.loaded import WorkItem
from gdjax.engine.memory import room_for
from gdjax.engine.progress import Progress
from gdjax.engine.workers import Task
from gdjax.run.status import Status

EXCHANGE_SECONDS = 10.0  # between processes, after which the live runs are assigned afresh


class Rung(NamedTuple):
    limits: Sequence[int]  # a step for each group
    # May prune or resume runs, once every run has been measured at its limit. True repeats the rung.
    act: Callable[[Sequence[RunGroup]], bool | None]


class Store(Protocol):
    """What the scheduler needs of a checkpoint."""

    every: float  # seconds between saves

    def recall(self, groups: Sequence[RunGroup]) -> int: ...
    def restore(self, groups: Sequence[RunGroup]) -> None: ...
    def save_if_due(self, groups: Sequence[RunGroup], rungs: int) -> None: ...
    def save(self, groups: Sequence[RunGroup], rungs: int) -> None: ...


def advance_alone(group: RunGroup) -> None:
    """Advances a group to its budget within this process, and does not finalize it."""
    scheduler = Scheduler([group], Hosts([]), time.monotonic(), Progress([group], False, 1))
    with scheduler._prepared():
        scheduler._advance([group.job.budget])


class Scheduler:
    def __init__(self, groups: Sequence[RunGroup], hosts: Hosts, started: float, progress: Progress) -> None:
        self.groups, self.hosts, self.workers = groups, hosts, groups[0].workers
        self.halts = [0] * len(groups)  # the status of runs that were stopped from outside; all processes agree on it
        self._started, self._interrupted = started, False
        self._terminating = False  # a SIGTERM waits for the runs to be saved
        self._sigterm_handler: Any = None  # the handler that was set before
        self._progress = progress
        self._store: Store | None = None
        self._rungs_passed = 0
        self._copies: dict[Any, Any] = {}

    def run(self, rungs: Sequence[Rung] = (), store: Store | None = None) -> None:
        """Advances every run to its end, or as far as time and Ctrl-C allow, and measures it there."""
        self._store, self._rungs_passed = store, store.recall(self.groups) if store else 0
        with self._prepared(), contextlib.ExitStack() as stack:
            if store:
                store.restore(self.groups)
                stack.enter_context(self._deferring_termination())
            stack.enter_context(self._deferring_interrupts())
            try:
                self._run_rungs(rungs)
            except SourceError:
                if store and self.hosts.size == 1:  # the parked state is still valid
                    store.save(self.groups, self._rungs_passed)
                raise
            if store:
                self._save(store)

    @contextlib.contextmanager
    def _prepared(self) -> Iterator[None]:
        state, history = map(sum, zip(*(group.bytes_needed for group in self.groups)))
        with room_for(sum(group.job.runs for group in self.groups), state, history):
            for group in self.groups:
                group.allocate()
        with contextlib.closing(self._progress), contextlib.ExitStack() as stack:
            self._compile()
            if any(group.factorizes and not group.solo for group in self.groups):
                stack.enter_context(single_threaded_blas())
            yield

    def _save(self, store: Store) -> None:
        store.save(self.groups, self._rungs_passed)
        self.hosts.gathered(b"")  # a process that exits ends the others, so all wait for the one that writes

    def _run_rungs(self, rungs: Sequence[Rung]) -> None:
        while self._rungs_passed < len(rungs):
            limits, act = rungs[self._rungs_passed]
            if not self._advance(limits):
                break
            self._finalize()
            self._rungs_passed += not act(self.groups)
        else:
            self._advance([group.job.budget for group in self.groups])
        self._finalize()

    def _compile(self) -> None:
        futures = []
        for group in self.groups:
            futures += group.compile(self._copies)
            self._progress.update()
        for future in futures:
            while not future.done() and not wait([future], timeout=0.1).done:
                self._progress.update()
            future.result()

    def _advance(self, limits: Sequence[int]) -> bool:
        """Advances the runs to `limits`, one for each group. Returns whether every live run reached its limit."""
        period = min(
            self._store.every if self._store else math.inf, EXCHANGE_SECONDS if self.hosts.size > 1 else math.inf
        )
        while True:
            behind = [group.live & (group.clock < limit) for group, limit in zip(self.groups, limits)]
            pending = [mask & (f.clock < 0) if halt else mask for f, mask, halt in zip(self.groups, behind, self.halts)]
            if not any(mask.any() for mask in pending):
                return not any(mask.any() for mask in behind)
            owners = self.hosts.owners(self.groups, pending)
            self._work(limits, owners, time.monotonic() + period)
            self.hosts.exchange(self.groups, owners)
            heard = self.hosts.gathered(bytes([self._terminating, *map(self._halt, self.groups)]))
            terminating, *self.halts = (max(values) for values in zip([0, *self.halts], *heard))
            if self._store and terminating:
                self._save(self._store)
                self._pass_on_termination()
            elif self._store:
                self._store.save_if_due(self.groups, self._rungs_passed)

    def _work(self, limits: Sequence[int], owners: Sequence[np.ndarray], deadline: float) -> None:
        while True:
            limits = [0 if self._pauses(group) else limit for group, limit in zip(self.groups, limits)]
            moved = [way.advance(items, self._dispatch) for way, items in self._items(limits, owners)]
            if not any(moved) or time.monotonic() > deadline:
                return

    def _finalize(self) -> None:
        owners = self.hosts.owners(self.groups, [group.unmeasured for group in self.groups])
        for way, items in self._items([0] * len(owners), owners):
            way.finalize(items, self._dispatch)
        self.hosts.exchange(self.groups, owners)

    def _items(self, limits: Sequence[int], owners: Sequence[np.ndarray]) -> Iterable[tuple[Any, list[WorkItem]]]:
        ways: dict[Any, list[WorkItem]] = {}
        for group, limit, owner in zip(self.groups, limits, owners):
            item = WorkItem(group, limit, owner == self.hosts.rank, functools.partial(self._pauses, group))
            ways.setdefault(resident if group.job.source is None else streamed, []).append(item)
        return ways.items()

    def _dispatch(self, tasks: Sequence[Task]) -> None:
        if tasks:
            self.workers.run(tasks, self._progress.update)
            self._progress.update()

    def _pauses(self, group: RunGroup) -> bool:
        return self._terminating or bool(self._halt(group))

    def _halt(self, group: RunGroup) -> int:
        if self._interrupted:
            return Status.INTERRUPTED
        return Status.TIMED_OUT if time.monotonic() - self._started >= group.job.seconds else 0

    @property
    def interrupted(self) -> bool:
        return self._interrupted or Status.INTERRUPTED in self.halts

    @contextlib.contextmanager
    def _deferring_termination(self) -> Iterator[None]:
        """Defers SIGTERM until the runs are parked and saved, and then raises it for the previous handler."""
        previous = self._sigterm_handler = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is not threading.main_thread() or previous in (signal.SIG_IGN, None):
            yield
            return
        signal.signal(signal.SIGTERM, self._defer_termination)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, self._sigterm_handler)
            if self._terminating:
                signal.raise_signal(signal.SIGTERM)

    def _defer_termination(self, *_: Any) -> None:
        self._terminating = True

    def _pass_on_termination(self) -> None:
        """Raises a deferred SIGTERM. It returns only if the user's own handler does, and the call then goes on."""
        if self._terminating:
            self._terminating = False
            signal.signal(signal.SIGTERM, self._sigterm_handler)
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                self._sigterm_handler = signal.signal(signal.SIGTERM, self._defer_termination)

    @contextlib.contextmanager
    def _deferring_interrupts(self) -> Iterator[None]:
        """The first Ctrl-C lets the runs be parked and measured. A second one does not wait."""
        previous = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(previous):
            yield
            return

        def defer(*arguments: Any) -> None:
            try:
                previous(*arguments)
            except KeyboardInterrupt:
                if self._interrupted:
                    raise
                self._interrupted = True

        signal.signal(signal.SIGINT, defer)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)
