"""Carries out a call: runs the scheduler with the call's search and observers, and collects what it returns."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.data.arrays import first_nonfinite
from gdjax.data.source import SourceError
from gdjax.engine.group import RunGroup
from gdjax.engine.hosts import Hosts
from gdjax.engine.observers import Observer, Observers, ProgressBar, Snapshot
from gdjax.engine.scheduler import Scheduler
from gdjax.engine.workers import undebugged
from gdjax.prepare.call import Execution, Keywords
from gdjax.prepare.coordinates import Coordinates
from gdjax.pytree import is_key
from gdjax.results.failure import explained
from gdjax.results.saving import encoded
from gdjax.results.table import Table
from gdjax.run.job import Job
from gdjax.run.metrics import ranking_metric
from gdjax.run.result import Remarks, Result
from gdjax.run.status import Status
from gdjax.run.stopping import GradNorm, LossBelow, Plateau
from gdjax.search.strategy import Search
from gdjax.storage import digests
from gdjax.storage.checkpoint import Store


class Executed(NamedTuple):
    results: list[Result]  # one for each group
    answer: Any
    error: BaseException | None  # Ctrl-C, or what a callback or a strategy raised

    def deliver(self) -> Any:
        """Returns the answer, or raises the error with the answer as its `.partial`."""
        if self.error is None:
            return self.answer
        self.error.partial = self.answer  # type: ignore[attr-defined]
        self.error.add_note("The work so far is in this exception's .partial.")
        raise self.error


@undebugged()
def execute(
    kind: type[Table],
    groups: Sequence[RunGroup],
    execution: Execution,
    call: Keywords,
    coords: Coordinates,
    search: Search | None = None,
    restore: Callable[[Result], Result] | None = None,
) -> Executed:
    """Runs the groups to their end. The answer is a table of this kind, or for a lone run `restore` of its result."""
    jobs, strategy = [group.job for group in groups], search and search.strategy
    scheduler = Scheduler(groups, hosts := Hosts(jobs), execution.started)
    if hosts.size > 1:
        hosts.require_same(
            {"prune or search": digests.of_strategy(strategy), "checkpoint": execution.checkpoint is not None}
        )

    def table(results: list[Result]) -> Table:
        columns = [_as_columns(result) if group.solo else result for group, result in zip(groups, results)]
        return kind.of(call, coords, groups, columns, time.monotonic() - execution.started)

    def answer(results: list[Result]) -> Table | Result:
        return restore(results[0]) if restore else table(results)

    store, watching = None, _watching(execution, search) if hosts.rank == 0 else []
    if (checkpoint := execution.checkpoint) is not None:
        saved = search.saved if search else {}
        store = Store(checkpoint, hosts, lambda results, about: encoded(table(results), about), strategy, saved)
        watching.insert(0, store)
        if checkpoint.every is not None:
            scheduler.exchange_seconds = min(scheduler.exchange_seconds, checkpoint.every)
    observers, signals = Observers(watching), Signals(scheduler)

    def between_rounds() -> None:
        if watching:
            observers.notify(Snapshot(scheduler, answer))
        if scheduler.paused:
            hosts.gathered(b"")  # a process that exits ends the others, so all wait for the one that writes
            signals.pass_on_termination()

    scheduler.between_rounds, scheduler.watched = between_rounds, bool(watching)
    with contextlib.ExitStack() as stack:
        for observer in watching:
            stack.callback(observer.close)
        try:
            if store:
                store.open(groups)
            stack.enter_context(scheduler.prepared())
            if store:
                store.restore(groups)
            stack.enter_context(signals.deferred(termination=store is not None))
            error = _advance_to_the_end(scheduler, search)
            results = [group.result(scheduler.halt) for group in groups]
            results = [result.replace(remarks=_remarks(job, result)) for job, result in zip(jobs, results)]
            results = [explained(group.job, group.state.tree, result) for group, result in zip(groups, results)]
        except KeyboardInterrupt as interrupt:  # while compiling, or for the second time
            interrupt.partial = None  # type: ignore[attr-defined]
            raise
        except SourceError:
            if hosts.size == 1:  # the parked state is still valid, so it is saved
                scheduler.paused = True
                observers.notify(Snapshot(scheduler, answer))
            raise
        if watching:
            observers.notify(Snapshot(scheduler, answer, results, resumable=bool(store and scheduler.halt)))
        error = error or observers.error or (KeyboardInterrupt() if signals.interrupted else None)
        if any(hosts.gathered(b"failed" if error else b"")):  # which also waits for the checkpoint
            error = error or KeyboardInterrupt("Another process was interrupted.")
    return Executed(results, answer(results), error)


def _watching(execution: Execution, search: Search | None) -> list[Observer]:
    """The user's observers, and the bar if it was asked for or someone is there to see it."""
    seen = bool(sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
    if not (seen if execution.progress is None else execution.progress):
        return list(execution.observers)
    at_once, share = bool(execution.progress), search.expected_share if search else 1
    return [*execution.observers, ProgressBar(at_once, share, lambda: search.progress if search else None)]


def _advance_to_the_end(scheduler: Scheduler, search: Search | None) -> BaseException | None:
    """Advances and measures the runs, rung by rung if there is a search. Returns what its strategy raised, if any."""
    errors: list[Exception] = []

    def act(groups: Sequence[RunGroup]) -> bool:
        try:
            return search is not None and search.act(groups)
        except Exception as error:
            errors.append(error)
            scheduler.halt = Status.INTERRUPTED
            return False

    scheduler.run(search.limit if search else lambda group: group.job.budget, act)
    return errors[0] if errors else None


class Signals:
    """Turns Ctrl-C and SIGTERM into requests to the scheduler, so that neither loses the work that was done."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self.interrupted = scheduler, False
        self._previous: dict[signal.Signals, Any] = {}  # the handlers that were set before

    @contextlib.contextmanager
    def deferred(self, termination: bool) -> Iterator[None]:
        if threading.current_thread() is threading.main_thread():
            if callable(signal.getsignal(signal.SIGINT)):
                self._previous[signal.SIGINT] = signal.signal(signal.SIGINT, self._on_interrupt)
            if termination and signal.getsignal(signal.SIGTERM) not in (signal.SIG_IGN, None):
                self._previous[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._on_termination)
        try:
            yield
        finally:
            for number, handler in self._previous.items():
                signal.signal(number, handler)
            if self._scheduler.pausing:
                signal.raise_signal(signal.SIGTERM)

    def pass_on_termination(self) -> None:
        """Raises a deferred SIGTERM. It returns only if the user's own handler does, and the call then goes on."""
        if self._scheduler.pausing:
            self._scheduler.pausing = False
            signal.signal(signal.SIGTERM, self._previous[signal.SIGTERM])
            try:
                signal.raise_signal(signal.SIGTERM)
            finally:
                self._previous[signal.SIGTERM] = signal.signal(signal.SIGTERM, self._on_termination)

    def _on_termination(self, *_: Any) -> None:
        self._scheduler.pausing = True

    def _on_interrupt(self, *arguments: Any) -> None:
        """The first Ctrl-C lets the runs be parked and measured. A second one does not wait."""
        try:
            self._previous[signal.SIGINT](*arguments)
        except KeyboardInterrupt:
            if self.interrupted:
                raise
            self.interrupted = self._scheduler.interrupting = True


def _as_columns(result: Result) -> Result:
    """A lone run's result with a first axis of length 1, as in a table."""

    def column(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic):
            return leaf
        return leaf[None] if is_key(leaf) else np.asarray(leaf)[None]

    return jax.tree.map(column, result.replace(steps=np.int32(result.steps), status=np.int32(result.status)))


def _remarks(job: Job, result: Result) -> Remarks:
    problem, limits, note = job.problem, {}, None
    for criterion in problem.stop:
        if isinstance(criterion, GradNorm) and isinstance(criterion.tol, float):
            limits["grad_norm"] = f"(tolerance {criterion.tol:g})"
        if isinstance(criterion, GradNorm):
            passed = "the gradient's norm is within its tolerance"
            limits[Status.CONVERGED.name] = f"a local minimum, or {passed}" if problem.verifies else passed
        if isinstance(criterion, LossBelow) and isinstance(criterion.value, float):
            limits["loss"] = f"(target {criterion.value:g})"
        if isinstance(criterion, Plateau) and problem.config.noisy and len(problem.stop) == 1:
            metric = criterion.metric or ranking_metric(None, dict(problem.config.signs))
            limits[Status.STALLED.name] = f"{metric} had stopped improving"
            limits[f"{Status.STALLED.name} advice"] = "to go further, raise the patience or lower the learning rate"
    if np.any(result.status == Status.NONFINITE):
        source = job.source
        note = source.first_nonfinite(job.pass_order) if source else first_nonfinite(problem.data, "data")
    if not note and result.val_loss is not None and not np.isfinite(result.val_loss).all():
        note = first_nonfinite(problem.val_data, "val_data")
    return Remarks(limits=limits, note=note or "")
