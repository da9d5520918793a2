"""Prunes a sweep, so that its steps go to the settings that are most likely to win."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import numpy as np

from gdjax.pytree import as_count, as_number
from gdjax.search.ranking import Standings, comparable_metric, standings
from gdjax.search.strategy import Advance, Population, Strategy
from gdjax.search.surrogate import lower_confidence_bound, quantiles

PROBED = 0.65  # the best share of the settings, from which probes are drawn; the rest hardly ever win


@dataclasses.dataclass(frozen=True)
class SuccessiveHalving(Strategy):
    """Successive halving (Jamieson and Talwalkar 2016) that goes back for the winners it would have lost.

    Every setting is measured at the share `first` of its budget. A fast start says little of the end, so the probes
    that go on are spread from the best to the middling. They are halved at half of the budget. Then, `recalls` times,
    the waiting settings most like those that ended best are run to the end.

    Each round finishes as many settings as `share` of all the steps allows, and `at_least` so many. A setting is judged
    by the mean of `metric` over the axes `over`; if there are no other axes, each run is judged alone. Every rule
    finishes at least one setting.
    """

    metric: str | None = None
    over: str | tuple[str, ...] = "seed"
    share: float = 1 / 5
    first: float = 1 / 64
    at_least: int = 4
    recalls: int = 2

    def __post_init__(self) -> None:
        as_number("SuccessiveHalving's share", self.share, lambda v: (v > 0) & (v < 1), "above 0 and below 1")
        below = min(self.share, 1 / 2)
        as_number("SuccessiveHalving's first", self.first, lambda v: (v > 0) & (v < below), f"between 0 and {below:g}")
        as_count("SuccessiveHalving's at_least", self.at_least)
        as_count("SuccessiveHalving's recalls", self.recalls, 0)

    def forecast(self, population: Population) -> tuple[float, float]:
        count = len(Settings(self, population).rules)
        together = min(1, self._places(count, count) / count)
        return together, min(1, self.first + self._place_cost * together)

    def act(self, population: Population, state: dict[str, Any]) -> Advance | None:
        settings, costs = Settings(self, population), population.costs(self.metric, self._averaged(population))
        early, now = settings.standings(state.setdefault("first_costs", costs)), settings.standings(costs)
        places = self._places(len(early.failed), int(np.count_nonzero(early.failed < 1)))
        unfinished, waiting = settings.having(population.unfinished), settings.having(population.waiting)
        tried = state.setdefault("tried", np.zeros_like(waiting))
        if population.rung == 0:
            order = _ranked(early, unfinished)
            chosen = np.union1d(_probes(order, 2 * places), settings.best_of_each_rule(order))
        elif population.rung == 1:
            order = _ranked(now, unfinished & ~waiting)
            chosen = np.union1d(_survivors(order, now, early, places), settings.best_of_each_rule(order))
        else:
            ended, failed = ~waiting & (now.failed < 1), tried & ~waiting & (now.failed == 1)
            count = places if population.rung < 2 + self.recalls else 0
            if ended.sum() < self.at_least and failed.any():  # rounds grow with the failures, so that they stay few
                count = max(places, failed.sum() // 2)
            order = _ranked(early, waiting)
            recalled = _most_promising(order, tried | ended, settings, early, now)[:count] if count else order[:0]
            chosen = np.union1d(recalled, settings.owed(order, ended, failed))
        tried[chosen] = True
        return Advance(np.isin(settings.numbers, chosen), 1 / 2 if population.rung == 0 else 1)

    def _averaged(self, population: Population) -> list[str]:
        over = population.coords.named(self.over)
        return over if len(over) < len(population.coords) else []

    @property
    def _place_cost(self) -> float:
        """The budgets that a place in each round costs: two probes, one survivor, and one setting in each recall."""
        return 2 * (1 / 2 - self.first) + 1 / 2 + self.recalls * (1 - self.first)

    def _places(self, settings: int, sound: int) -> int:
        """The settings that a round finishes. Only the `sound` ones would have cost the full sweep their budget."""
        return max(self.at_least, int((self.share * sound - self.first * settings) / self._place_cost))


class Settings:
    """The settings that a `SuccessiveHalving` compares. Masks and rankings here have one entry a setting."""

    def __init__(self, policy: SuccessiveHalving, population: Population) -> None:
        self._coords, self._over = population.coords, policy._averaged(population)
        comparable_metric(policy.metric, population.signs, self._coords, self._over)
        self.numbers = population.settings(self._over)  # of each run
        self._firsts = np.unique(self.numbers, return_index=True)[1]
        self.rules = population.rules[self._firsts]

    def standings(self, costs: np.ndarray) -> Standings:
        return standings(costs, np.zeros(len(costs), bool), self.numbers)

    def having(self, runs: np.ndarray) -> np.ndarray:
        """A mask of the settings that have any of these runs."""
        return np.bincount(self.numbers, runs) > 0

    def positions(self) -> list[np.ndarray]:
        """Each setting's quantile along each axis that says something about it."""
        coords = self._coords
        telling = [name for name in coords.varying() if name not in self._over and name not in coords.numbered]
        return [quantiles(coords.levels(name)[1][self._firsts]) for name in telling]

    def best_of_each_rule(self, order: np.ndarray) -> np.ndarray:
        """The best setting of each rule, since one rule's early losses say nothing of how another ends."""
        return order[np.unique(self.rules[order], return_index=True)[1]]

    def owed(self, order: np.ndarray, ended: np.ndarray, failed: np.ndarray) -> np.ndarray:
        """The first in `order` of each rule that has no setting ended. Their number doubles as they fail."""
        owed = [order[:0]]
        for rule in np.setdiff1d(self.rules[order], self.rules[ended]):
            owed.append(order[self.rules[order] == rule][: max(1, np.sum(failed & (self.rules == rule)))])
        return np.concatenate(owed)


def _ranked(table: Standings, wanted: np.ndarray) -> np.ndarray:
    """The wanted settings, best first. Those with no finite cost come last, since a metric may be NaN only at first."""
    order = np.concatenate([table.order, np.flatnonzero(table.failed == 1)])
    return order[wanted[order]]


def _probes(order: np.ndarray, count: int) -> np.ndarray:
    """`count` settings, spread evenly over the best."""
    count = min(count, len(order))
    return order[np.linspace(0, max(PROBED * (len(order) - 1), count - 1), count).astype(int)]


def _survivors(order: np.ndarray, now: Standings, early: Standings, places: int) -> np.ndarray:
    """The settings that survive the halving.

    Half the places go to the best, and the rest to those that would reach the leader soonest at their rate of gain.
    """
    leaders, rest = np.split(order, [math.ceil(places / 2)])
    gains = early.mean[rest] - now.mean[rest]
    with np.errstate(all="ignore"):
        # A ratio of differences, so the metric's scale and offset do not matter.
        wait = np.where(gains > 0, (now.mean[rest] - now.mean[leaders[:1]]) / gains, np.inf)
    # The sort is stable, so those that are not gaining stay in order of cost.
    return np.concatenate([leaders, rest[np.lexsort((wait, now.failed[rest]))]])[:places]


def _most_promising(
    order: np.ndarray, known: np.ndarray, settings: Settings, early: Standings, now: Standings
) -> np.ndarray:
    """`order`, sorted by how each setting is predicted to end, from the `known` ones that are most like it."""
    if not len(order) or not known.any():
        return order
    features = np.transpose([quantiles(_merits(early)), *settings.positions()])
    # Settings dropped at the halving count with their cost there. The root spreads out the best ranks.
    outcomes = np.sqrt(quantiles(_merits(now)[known]))
    return order[np.argsort(lower_confidence_bound(features[known], outcomes, features[order]), kind="stable")]


def _merits(table: Standings) -> np.ndarray:
    """A score for each setting: lower for a better rank, and equal for a tie."""
    return quantiles(table.mean) + (len(table.setting) + 1) * table.failed
