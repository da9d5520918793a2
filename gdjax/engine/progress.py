"""The progress bar, which by default appears only on long calls in a terminal or a notebook."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from gdjax.engine.group import RunGroup
from gdjax.run.status import Status

DELAY, INTERVAL = 0.5, 0.25  # seconds
FORMAT = "{percentage:3.0f}%|{bar:20}| {elapsed}<{remaining}{postfix}"


class Progress:
    def __init__(self, groups: Sequence[RunGroup], wanted: bool | None, share: float) -> None:
        """`share` is the part of the budgeted steps that is expected to be taken."""
        watched = bool(sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
        self._groups, self._shown = groups, watched if wanted is None else wanted
        self._due = time.monotonic() + (0 if wanted else DELAY)
        self._share = share
        self._bar: Any = None

    def update(self) -> None:
        if self._shown and time.monotonic() >= self._due:
            self._draw()

    def close(self) -> None:
        if self._bar is not None:
            self._draw(last=True)
            self._bar.close()

    def _draw(self, last: bool = False) -> None:
        self._due = time.monotonic() + INTERVAL
        total = done = live = failed = runs = 0
        best = np.inf
        for group in self._groups:
            budget, sound = group.job.budget, group.status < Status.DIVERGED
            going = group.live & (group.clock < budget)
            each = int(self._share * budget)
            total, runs = total + (each + 1) * len(going), runs + len(going)
            done += int(np.maximum(group.clock, np.where(group.unfinished, -1, each)).sum(dtype=np.int64)) + len(going)
            live, failed = live + int(going.sum()), failed + int((~sound).sum())
            if (begun := sound & (group.clock >= 0)).any():
                best = min(best, np.ravel(group.state.tree.loss)[begun].min())
        done = total if last and not live else min(done, total)
        self._bar = self._bar or tqdm(total=total, initial=done, bar_format=FORMAT, smoothing=0)
        self._bar.n = done
        found = f"{'best ' * (runs > 1)}{'batch ' * self._groups[0].job.problem.config.noisy}loss {best:.4g}"
        counts = f"{live:,} live, {runs - live - failed:,} finished, {failed:,} failed, " * (runs > 1)
        self._bar.set_postfix_str(counts + found if done else "compiling")
