"""Prunes a sweep, so that its steps go to the settings that are most likely to win."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence

import jax
import numpy as np

from gdjax.engine.group import RunGroup
from gdjax.engine.scheduler import Rung
from gdjax.prepare.coordinates import Coordinates
from gdjax.prepare.expand import Cell
from gdjax.pytree import as_count, as_number
from gdjax.rules.base import Rule
from gdjax.rules.selection import is_deferred
from gdjax.run.job import Job
from gdjax.search.ranking import Standings, comparable_metric, costs_of, standings
from gdjax.search.spending import Spending, rung_step
from gdjax.search.surrogate import active_subspace, lower_confidence_bound, quantiles

RECALLS = 2
PROBED = 0.65  # the best share of the settings, from which probes are drawn; the rest hardly ever win


@dataclasses.dataclass(frozen=True)
class SuccessiveHalving:
    """Successive halving (Jamieson and Talwalkar 2016) that goes back for the winners it would have lost.

    Every setting is measured at the share `first` of its budget, and paused. A fast start says little of the end, so
    the ones that go on are spread from the best to the middling. They are halved at half of the budget. Then, twice,
    the paused settings most like those that ended best are recalled, and run to the end.

    Each of these three rounds finishes as many settings as `share` of all the steps allows, and `at_least` so many.
    Further rounds replace those that fail, within the same limits. A setting is judged by the mean of `metric` over
    the axes `over`; if there are no other axes, each run is judged alone. Every rule finishes at least one setting.
    """

    metric: str | None = None
    over: str | tuple[str, ...] = "seed"
    share: float = 1 / 5
    first: float = 1 / 64
    at_least: int = 4

    def __post_init__(self) -> None:
        as_number("SuccessiveHalving's share", self.share, lambda v: (v > 0) & (v < 1), "above 0 and below 1")
        below = min(self.share, 1 / 2)
        as_number("SuccessiveHalving's first", self.first, lambda v: (v > 0) & (v < below), f"between 0 and {below:g}")
        as_count("SuccessiveHalving's at_least", self.at_least)


class HalvingState:
    """One sweep's pruning. All that it learns is kept in the run groups, so a checkpoint holds it.

    The probes are the settings that go on from the first rung.
    """

    def __init__(
        self, policy: SuccessiveHalving, coords: Coordinates, signs: Mapping[str, int], families: np.ndarray
    ) -> None:
        over = coords.named(policy.over)
        over = over if len(over) < len(coords) else []
        self.policy, self._metric = policy, comparable_metric(policy.metric, signs, coords, over)
        self._sign, judged = signs[self._metric], [name for name in coords if name not in over]
        _, firsts, self._setting = np.unique(coords.groups(judged), return_index=True, return_inverse=True)
        telling = [name for name in coords.varying() if name in judged and name not in coords.numbered]
        self._places = [quantiles(coords.levels(name)[1][firsts]) for name in telling]
        self._settings, self._family = len(firsts), families[firsts]
        self._round_cost = RECALLS + 1.5 - (RECALLS + 2) * policy.first  # in budgets, for each place in a round
        self._full_round = max(policy.at_least, int(self._spare(1) / self._round_cost))

    @property
    def together(self) -> float:
        """The share of the runs that a round finishes."""
        return min(1, self._full_round / self._settings)

    @property
    def expected_share(self) -> float:
        return min(1, self.policy.first + self._round_cost * self.together)

    def rungs(self, budgets: Sequence[int]) -> list[Rung]:
        acts = [(self.policy.first, self._probe), (1 / 2, self._halve), (1, self._recall)]
        return [Rung([rung_step(share, budget) for budget in budgets], act) for share, act in acts]

    def _probe(self, groups: Sequence[RunGroup]) -> None:
        for group in groups:
            group.rung_cost[:] = self._costs(group)
        early = self._early(groups)
        probes = self._probes(groups, early, Spending.of(groups, self.policy.first))
        order = _ranked(early, self._with([group.unfinished for group in groups]))
        self._only(np.union1d(probes, self._best_of_each_rule(order)), groups)

    def _halve(self, groups: Sequence[RunGroup]) -> None:
        early, now = self._early(groups), self._now(groups)
        order = _ranked(now, self._with([group.unfinished & ~group.pruned for group in groups]))
        size = self._round_size(Spending.of(groups, self.policy.first).in_full())
        survivors = _survivors(order, now, early.mean - now.mean, size)
        self._only(np.union1d(survivors, self._best_of_each_rule(order)), groups)

    def _recall(self, groups: Sequence[RunGroup]) -> bool:
        """Resumes the most promising paused settings. Returns whether there is another round."""
        early, now, spending = self._early(groups), self._now(groups), Spending.of(groups, self.policy.first)
        paused, went_on = self._with([group.pruned for group in groups]), self._with([spending.went_on])
        waiting, ended = _ranked(early, paused), ~paused & (now.failed < 1)
        # Only the probes are a fair sample, since resumed settings are chosen to avoid failures.
        in_full = spending.in_full(np.isin(self._setting, self._probes(groups, early, spending)))
        finished, failed = np.sum(went_on & ended), np.sum(went_on & ~paused & ~ended)
        count = self._to_recall(in_full, spending.beyond_first, finished, failed)
        owed = self._owed(waiting, ended, ~paused & went_on)
        if not len(owed) and not (len(waiting) and count):
            return False
        if (known := went_on | ended).any():
            # Settings dropped at the halving count with their cost there. The root spreads out the best ranks.
            features, outcomes = self._features(early), np.sqrt(quantiles(_merits(now)[known]))
            waiting = waiting[
                np.argsort(lower_confidence_bound(features[known], outcomes, features[waiting]), kind="stable")
            ]
        self._only(np.union1d(waiting[:count], owed), groups)
        return True

    def _best_of_each_rule(self, order: np.ndarray) -> np.ndarray:
        """The best setting of each rule, since one rule's early losses say nothing of how another ends."""
        return order[np.unique(self._family[order], return_index=True)[1]]

    def _owed(self, waiting: np.ndarray, ended: np.ndarray, tried: np.ndarray) -> np.ndarray:
        """The best waiting settings of each rule whose tried ones all failed. Their number doubles, to end soon."""
        owed = [waiting[:0]]
        for family in np.setdiff1d(self._family[waiting], self._family[ended]) if ended.any() else ():
            failures = np.sum(tried & (self._family == family))
            owed.append(waiting[self._family[waiting] == family][: max(1, failures)])
        return np.concatenate(owed)

    def _probes(self, groups: Sequence[RunGroup], early: Standings, spending: Spending) -> np.ndarray:
        """The settings that go on from the first rung. They depend on it alone, so a later call gives the same."""
        order = _ranked(early, self._with([spending.went_on]) | self._with([group.unfinished for group in groups]))
        count = min(len(order), 2 * self._round_size(spending.in_full()))
        return order[np.linspace(0, max(PROBED * (len(order) - 1), count - 1), count).astype(int)]

    def _spare(self, in_full: float) -> float:
        """The steps left to spend after the first rung, in budgets.

        `in_full` is the share of its budget that the average run would take without pruning.
        """
        return self._settings * (self.policy.share * in_full - self.policy.first)

    def _round_size(self, in_full: float) -> int:
        return int(np.clip(round(self._spare(in_full) / self._round_cost), self.policy.at_least, self._full_round))

    def _to_recall(self, in_full: float, spent: float, finished: int, failed: int) -> int:
        """How many settings to resume.

        It is 0 if they would leave most of a round idle. Rounds grow with the failures, so that they stay few.
        """
        least, most = ((1 + RECALLS) * size - finished for size in (self.policy.at_least, self._full_round))
        affordable = (self._spare(in_full) - self._settings * spent) / (1 - self.policy.first)
        size, places = self._round_size(in_full), int(np.clip(affordable, least, most))
        return 0 if finished >= self.policy.at_least and places <= size / 3 else max(min(size, places), failed // 2)

    def _features(self, early: Standings) -> np.ndarray:
        costs = quantiles(_merits(early))
        projection = [active_subspace(np.transpose(self._places), costs)] if len(self._places) > 1 else []
        return np.transpose([costs, *self._places, *projection])

    def _only(self, settings: np.ndarray, groups: Sequence[RunGroup]) -> None:
        """Lets these settings go on, and pauses the rest."""
        bounds = np.cumsum([group.job.runs for group in groups])[:-1]
        for group, chosen in zip(groups, np.split(np.isin(self._setting, settings), bounds)):
            group.pruned[:] = group.unfinished & ~chosen

    def _early(self, groups: Sequence[RunGroup]) -> Standings:
        return self._standings([group.rung_cost for group in groups])

    def _now(self, groups: Sequence[RunGroup]) -> Standings:
        return self._standings([self._costs(group) for group in groups])

    def _costs(self, group: RunGroup) -> np.ndarray:
        outcome = group.outcome
        return costs_of(outcome.values[self._metric], self._sign, outcome.status)

    def _standings(self, costs: Sequence[np.ndarray]) -> Standings:
        return standings(np.concatenate(costs), np.zeros(len(self._setting), bool), self._setting)

    def _with(self, runs: Sequence[np.ndarray]) -> np.ndarray:
        """For each setting, whether it has any of these runs."""
        return np.bincount(self._setting, np.concatenate(runs)) > 0


def rule_families(cells: Sequence[Cell], jobs: Sequence[Job]) -> np.ndarray:
    """A number for each run of each job in turn: the same where they have one rule, whatever its numbers."""

    def family(cell: Cell, job: Job) -> Hashable:
        # An entry with axes of its own counts as a separate rule, even beside another of its class.
        entries = [axis.entries[cell.choices[axis.dim][0]] for axis in cell.axes.values() if axis.entries]
        nested = [id(entry) for entry in entries if isinstance(entry, Rule) and is_deferred(entry)]
        return jax.tree.structure(job.problem.rule), *nested

    numbers: dict[Hashable, int] = {}
    families = [numbers.setdefault(family(cell, job), len(numbers)) for cell, job in zip(cells, jobs)]
    return np.repeat(families, [job.runs for job in jobs])


def _ranked(table: Standings, wanted: np.ndarray) -> np.ndarray:
    """The wanted settings, best first. Those with no finite cost come last, since a metric may be NaN only at first."""
    order = np.concatenate([table.order, np.flatnonzero(table.failed == 1)])
    return order[wanted[order]]


def _merits(table: Standings) -> np.ndarray:
    """A score for each setting: lower for a better rank, and equal for a tie."""
    return quantiles(table.mean) + (len(table.setting) + 1) * table.failed


def _survivors(order: np.ndarray, table: Standings, gains: np.ndarray, places: int) -> np.ndarray:
    """The settings that survive the halving.

    Half the places go to the best, and the rest to those that would reach the leader soonest at their rate of gain.
    """
    leaders, rest = np.split(order, [math.ceil(places / 2)])
    with np.errstate(all="ignore"):
        # A ratio of differences, so the metric's scale and offset do not matter.
        wait = np.where(gains[rest] > 0, (table.mean[rest] - table.mean[leaders[:1]]) / gains[rest], np.inf)
    # The sort is stable, so those that are not gaining stay in order of cost.
    return np.concatenate([leaders, rest[np.lexsort((wait, table.failed[rest]))]])[:places]
