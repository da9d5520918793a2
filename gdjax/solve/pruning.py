"""Stops the runs that are doing worst, early."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from gdjax.engine.fleet import Fleet
from gdjax.engine.scheduler import Rung
from gdjax.pytree import as_count, as_number
from gdjax.solve.coordinates import Coordinates
from gdjax.solve.ranking import comparable_metric, costs_of, standings


@dataclasses.dataclass(frozen=True)
class SuccessiveHalving:
    """Successive halving (Jamieson and Talwalkar 2016): at each rung, only the better settings go on.

    The first rung is at the share `first` of the budget. Each keeps one setting in `factor`, but never fewer than
    `at_least`, and the next is `factor` times as far. A setting is judged by the mean of `metric` over the axes
    `over`; if there are no other axes, each run is judged alone.
    """

    metric: str | None = None
    over: str | tuple[str, ...] = "seed"
    first: float = 1 / 16
    factor: float = 2
    at_least: int = 4

    def __post_init__(self) -> None:
        as_number("SuccessiveHalving's first", self.first, lambda v: (v > 0) & (v < 1), "above 0 and below 1")
        as_number("SuccessiveHalving's factor", self.factor, lambda v: v >= 1.1, "at least 1.1")
        as_count("SuccessiveHalving's at_least", self.at_least)

    def rungs(self, coords: Coordinates, signs: Mapping[str, int], budgets: Sequence[int]) -> list[Rung]:
        over = coords.named(self.over)
        over = over if len(over) < len(coords) else []
        metric = comparable_metric(self.metric, signs, coords, over)
        groups = coords.groups(name for name in coords if name not in over)
        count = math.ceil(-math.log(self.first, self.factor) - 1e-9)
        prune = functools.partial(self._prune, groups, metric, signs[metric])
        return [Rung([self._step(k, budget) for budget in budgets], functools.partial(prune, k)) for k in range(count)]

    def _step(self, rung: int, budget: int) -> int:
        return math.ceil(self.first * self.factor**rung * budget)

    def _prune(self, groups: np.ndarray, metric: str, sign: int, rung: int, fleets: Sequence[Fleet]) -> None:
        outcomes = [fleet.outcome for fleet in fleets]
        costs = np.concatenate([costs_of(outcome.values[metric], sign, outcome.status) for outcome in outcomes])
        table = standings(costs, np.concatenate([fleet.pruned for fleet in fleets]), groups)
        if not len(table.order):
            return
        dropped = np.ones(len(table.mean), bool)
        dropped[table.order[: max(self.at_least, math.ceil(len(table.mean) / self.factor ** (rung + 1)))]] = False
        bounds = np.cumsum([fleet.job.runs for fleet in fleets])[:-1]
        for fleet, mask in zip(fleets, np.split(dropped[table.setting], bounds)):
            fleet.pruned |= mask & fleet.live & (fleet.clock < fleet.job.budget)
            fleet.narrow(self._step(rung, fleet.job.budget))
