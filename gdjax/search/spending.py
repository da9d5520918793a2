"""Counts the steps that a pruned sweep has taken, and estimates those that the full sweep would take."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gdjax.engine.group import RunGroup
from gdjax.run.status import Status


def rung_step(share: float, budget: int) -> int:
    return math.ceil(share * budget)


class Spending(NamedTuple):
    """The steps that runs have taken, as shares of their budgets. Each array has one entry a run."""

    taken: np.ndarray
    first: np.ndarray  # the step of the first rung
    went_on: np.ndarray  # whether it went on from there
    at_once: np.ndarray  # whether it had failed by then, or looked as if it would
    failed: np.ndarray

    @classmethod
    def of(cls, groups: Sequence[RunGroup], first: float) -> Spending:
        def one(group: RunGroup) -> Spending:
            budget, step = max(1, group.job.budget), rung_step(first, group.job.budget)
            shares = group.state.tree.steps / budget, np.full(group.job.runs, step / budget)
            return cls(*shares, group.clock > step, np.isnan(group.rung_cost), group.outcome.status >= Status.DIVERGED)

        return cls(*map(np.concatenate, zip(*map(one, groups))))

    @property
    def beyond_first(self) -> float:
        """The share of its budget that the average run has taken beyond the first rung."""
        return float(np.mean(np.maximum(self.taken - self.first, 0)))

    def in_full(self, sample: np.ndarray | bool = False) -> float:
        """The share of its budget that the average run would take without pruning. Failures make it less than 1.

        The time to blow up falls as a rate rises, so about as many fail after the first rung as in its latter half.
        Some of those are foreseen there by their loss. A `sample` of the runs that went on may show more.
        """
        lately, foreseen = self.at_once & (self.taken > self.first / 2), self.at_once & (self.taken >= self.first)
        sound, later = 1 - np.mean(self.at_once), np.mean(lately & ~foreseen) - np.mean(foreseen)
        spared = (self.failed * (1 - self.taken))[sample & ~self.at_once]
        return float(sound - max(later, sound * spared.sum() / max(1, len(spared))))
