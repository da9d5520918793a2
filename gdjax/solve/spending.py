"""Counts the steps that a pruned sweep has taken, and guesses those that the full sweep would take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gdjax.engine.fleet import Fleet
from gdjax.run.status import Status


class Spending(NamedTuple):
    """Of each run, in shares of its budget."""

    taken: np.ndarray
    first: np.ndarray  # where the first rung is
    failed: np.ndarray

    @classmethod
    def of(cls, fleets: Sequence[Fleet], first: float) -> Spending:
        budgets = np.concatenate([np.full(fleet.job.runs, max(1, fleet.job.budget)) for fleet in fleets])
        steps = np.concatenate([fleet.state.tree.steps for fleet in fleets])
        failed = np.concatenate([fleet.outcome.status >= Status.DIVERGED for fleet in fleets])
        return cls(steps / budgets, np.ceil(first * budgets) / budgets, failed)

    @property
    def beyond_first(self) -> float:
        """For the average run."""
        return float(np.mean(np.maximum(self.taken - self.first, 0)))

    def in_full(self, sample: np.ndarray | None = None) -> float:
        """What the average run would take if none were pruned, which is less where they fail.

        The time to blow up falls as a rate rises, so about as many fail after the first rung as in its latter half.
        A `sample` of the runs that went on may show more.
        """
        at_once = self.failed & (self.taken <= self.first)
        sound, later = 1 - np.mean(at_once), np.mean(at_once & (self.taken > self.first / 2))
        if sample is not None and sample.any():
            later = max(later, sound * np.mean((self.failed * (1 - self.taken))[sample]))
        return float(sound - later)
