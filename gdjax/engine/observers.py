"""Observers, which look at the work so far between rounds: the progress bar, callbacks, loggers and the checkpoint."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from gdjax.engine.scheduler import Scheduler
from gdjax.run.result import Result
from gdjax.run.status import Status

CALLBACK_SHARE = 0.03  # of the time, that making a callback's tables may take
BAR_DELAY, BAR_INTERVAL = 0.5, 0.25  # seconds
BAR_FORMAT = "{percentage:3.0f}%|{bar:20}| {elapsed}<{remaining}{postfix}"


class Snapshot:
    """The work so far, as an `Observer` is shown it. Use it only within `update`; the tables that it gives are yours.

    Attributes:
        last: Whether the call has ended.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        answer: Callable[[list[Result]], Any],
        ended: list[Result] | None = None,
        resumable: bool = False,
    ) -> None:
        """`answer` makes what the call returns from its groups' results, which are `ended` once there are any."""
        self.scheduler, self.last = scheduler, ended is not None
        self._answer, self._ended, self._resumable = answer, ended, resumable

    def table(self) -> Any:
        """What the call would return now: `Runs`, or a `Result`. Runs that are under way are measured for it."""
        return self._copied(self.results())

    def curves(self) -> Any:
        """Like `table`, for reading the history. Nothing is measured, and no point of it will change later."""
        return self._copied(self._so_far() if self._ended is None or self._resumable else self._ended)

    def results(self) -> list[Result]:
        """The result of each group. Its arrays are the engine's own."""
        if self._ended is not None:
            return self._ended
        scheduler = self.scheduler
        if scheduler.hosts.size == 1 and not scheduler.paused:  # else the others, or a signal, would have to wait
            scheduler.measure([group for group in scheduler.groups if group.job.source is None])
        return self._so_far()

    def _so_far(self) -> list[Result]:
        return [group.result_so_far() for group in self.scheduler.groups]

    def _copied(self, results: list[Result]) -> Any:
        return self._answer(jax.tree.map(lambda a: a.copy() if isinstance(a, np.ndarray) else a, results))


class Observer:
    """The base of objects that watch a call. Pass one as `callback=`.

    Attributes:
        every: The least time between two updates, in seconds.
    """

    every: float = 1.0

    def update(self, snapshot: Snapshot) -> None:
        """Called on the calling thread between rounds, and at the end. Raising `StopIteration` ends the call."""
        raise NotImplementedError

    def close(self) -> None:
        """Called when the call is over, however it ended."""


class Observers:
    """Updates each observer when it is due. One that fails is dropped, and interrupts the call."""

    def __init__(self, observers: Sequence[Observer]) -> None:
        self._observers, self._seen = list(observers), [time.monotonic()] * len(observers)
        self._failed: set[int] = set()
        self.error: BaseException | None = None

    def notify(self, snapshot: Snapshot) -> None:
        scheduler = snapshot.scheduler
        for index, observer in enumerate(self._observers):
            due = snapshot.last or scheduler.paused or time.monotonic() - self._seen[index] >= observer.every
            if not due or index in self._failed:
                continue
            if not isinstance(observer, ProgressBar) and not all(group.has_begun for group in scheduler.groups):
                continue
            try:
                observer.update(snapshot)
            except StopIteration:
                scheduler.interrupting = True
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt) and scheduler.interrupting:  # a second Ctrl-C
                    raise
                self._failed.add(index)
                scheduler.interrupting, self.error = True, self.error or error
            self._seen[index] = time.monotonic()


def observers_of(callback: Any) -> list[Observer]:
    """The observers that the keyword `callback` stands for."""
    if isinstance(callback, list | tuple):
        return [observer for each in callback for observer in observers_of(each)]
    if isinstance(callback, Observer):
        return [callback]
    if not callable(callback) or isinstance(callback, type):
        raise TypeError(
            "callback must be a function of the work so far, an observer such as gd.TensorBoard(folder), or a list of "
            f"those, but is {callback!r:.80}."
        )
    return [Callback(callback)]


class Callback(Observer):
    """Gives a function the table so far. Where measuring the runs is slow, it does so less often."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def update(self, snapshot: Snapshot) -> None:
        began = time.monotonic()
        table = snapshot.table()
        self.every = max(Observer.every, (time.monotonic() - began) / CALLBACK_SHARE)
        self._function(table)


class ProgressBar(Observer):
    def __init__(self, at_once: bool, share: float, progress: Callable[[], float | None]) -> None:
        """It shows `progress`, or if that is None the steps taken, of the `share` of the budgets that is expected."""
        self.every = 0 if at_once else BAR_DELAY
        self._at_once, self._share, self._progress = at_once, share, progress
        self._bar: Any = None

    def update(self, snapshot: Snapshot) -> None:
        if snapshot.last and self._bar is None and not self._at_once:
            return
        self.every, groups = BAR_INTERVAL, snapshot.scheduler.groups
        total = done = live = failed = runs = 0
        best = np.inf
        for group in groups:
            sound, each = group.status < Status.DIVERGED, int(self._share * group.job.budget)
            total, runs = total + (each + 1) * group.job.runs, runs + group.job.runs
            taken = np.maximum(group.clock, np.where(group.unfinished, -1, each))
            done += int(taken.sum(dtype=np.int64)) + group.job.runs
            live, failed = live + int(group.behind(group.job.budget).sum()), failed + int((~sound).sum())
            if (begun := sound & (group.clock >= 0)).any():
                best = min(best, np.ravel(group.state.tree.loss)[begun].min())
        done = done if (progress := self._progress()) is None else math.ceil(progress * total)
        done = total if snapshot.last and not live else min(done, total)
        self._bar = self._bar or tqdm(total=total, initial=done, bar_format=BAR_FORMAT, smoothing=0)
        self._bar.n = done
        found = f"{'best ' if runs > 1 else ''}{'batch ' if groups[0].job.problem.config.noisy else ''}loss {best:.4g}"
        counts = f"{live:,} live, {runs - live - failed:,} finished, {failed:,} failed, " if runs > 1 else ""
        self._bar.set_postfix_str(counts + found if done else "compiling")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
