"""Stops the runs that are least likely to win, early."""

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
from gdjax.solve.ranking import Standings, comparable_metric, costs_of, standings


@dataclasses.dataclass(frozen=True)
class SuccessiveHalving:
    """Successive halving (Jamieson and Talwalkar 2016) that also keeps the settings which are catching up.

    The first cut is at the share `first` of the budget. Each keeps one setting in `factor`, but never fewer than
    `at_least`, and the next is `factor` times as far. Half the places go to the settings that are best now. The rest
    go to those that would reach the leader's value soonest at their pace since the rung before, because a high rate
    often leads early and loses in the end. A rung at `first / factor` only measures, to give the first cut a pace.

    A setting is judged by the mean of `metric` over the axes `over`; if there are no other axes, each run is judged
    alone. The defaults take about a third of the steps. `first=1/16` takes a fifth, and loses the winner more often.
    """

    metric: str | None = None
    over: str | tuple[str, ...] = "seed"
    first: float = 1 / 8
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
        cuts = math.ceil(-math.log(self.first, self.factor) - 1e-9)
        act = functools.partial(self._act, groups, metric, signs[metric])
        return [Rung([self._step(k, budget) for budget in budgets], functools.partial(act, k)) for k in range(cuts + 1)]

    def _step(self, rung: int, budget: int) -> int:
        return math.ceil(self.first * self.factor ** (rung - 1) * budget)

    def _act(self, groups: np.ndarray, metric: str, sign: int, rung: int, fleets: Sequence[Fleet]) -> None:
        before = np.concatenate([fleet.rung_cost for fleet in fleets])
        for fleet in fleets:
            outcome = fleet.outcome
            fleet.rung_cost[:] = costs_of(outcome.values[metric], sign, outcome.status)
        if rung == 0:
            return
        costs = np.concatenate([fleet.rung_cost for fleet in fleets])
        table = standings(costs, np.concatenate([fleet.pruned for fleet in fleets]), groups)
        if not len(table.order):
            return
        places = max(self.at_least, math.ceil(len(table.mean) / self.factor**rung))
        dropped = np.ones(len(table.mean), bool)
        dropped[_survivors(table, before - costs, places)] = False
        bounds = np.cumsum([fleet.job.runs for fleet in fleets])[:-1]
        for fleet, mask in zip(fleets, np.split(dropped[table.setting], bounds)):
            fleet.pruned |= mask & fleet.live & (fleet.clock < fleet.job.budget)
            fleet.narrow(self._step(rung, fleet.job.budget))


def _survivors(table: Standings, gains: np.ndarray, places: int) -> np.ndarray:
    """The settings that go on. `gains` is the fall in each run's cost since the last rung, or NaN if it failed."""
    leaders, rest = np.split(table.order, [math.ceil(places / 2)])
    known = ~np.isnan(gains)
    with np.errstate(all="ignore"):
        pace = np.bincount(table.setting, np.where(known, gains, 0)) / np.bincount(table.setting, known)
        # A ratio of differences, so the metric's scale and offset do not matter.
        wait = np.where(pace > 0, (table.mean - table.mean[leaders[0]]) / pace, np.inf)
    # The sort is stable, so those that are not gaining stay in order of cost.
    chasers = rest[np.lexsort((wait[rest], table.failed[rest]))]
    return np.concatenate([leaders, chasers])[:places]
