"""Strategies, which look at a sweep's runs between rounds and choose those that go on."""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import ArrayLike

from gdjax.compile.planning import Pinned
from gdjax.engine.group import RunGroup
from gdjax.engine.workers import Workers
from gdjax.prepare.coordinates import Coordinates
from gdjax.prepare.expand import Cell
from gdjax.pytree import as_number
from gdjax.rules.base import Rule
from gdjax.rules.selection import is_deferred
from gdjax.run.job import Job
from gdjax.search.ranking import comparable_metric, costs_of


class Advance(NamedTuple):
    """A strategy's choice: these runs go on to the share `until` of their budgets, and the others wait."""

    runs: ArrayLike  # a mask, or indices
    until: float = 1.0


class Strategy:
    """The base of pruning policies. Pass one as `prune=`. Its attributes are its options, and must not change.

    Attributes:
        first: The share of its budget that every run takes before `act` is first called.
    """

    first: float = 1 / 16

    def act(self, population: Population, state: dict[str, Any]) -> Advance | None:
        """Chooses the runs that go on, once those chosen before have arrived and are measured.

        Any run that has waited can be chosen later. Return None, or a choice that repeats the last one, to end the
        sweep: the runs that are unfinished are then `PRUNED`.

        Args:
            state: Empty at first. Keep in it the arrays and numbers that later calls need; a checkpoint holds it.
        """
        raise NotImplementedError

    def forecast(self, population: Population) -> tuple[float, float]:
        """The shares of the runs that will mostly be live at once, and of the steps that will be taken.

        They size the tiles and the progress bar. No run has begun, so only the population's axes can be read.
        """
        return 1.0, 1.0


class Population:
    """A sweep's runs, as a `Strategy` sees them. Each array has one entry a run, in the order of the table.

    Attributes:
        coords: Each run's label on each axis.
        signs: For each metric, 1 if lower is better, -1 if higher is, and 0 if it cannot rank.
        rung: The number of times that the strategy has acted.
    """

    def __init__(self, cells: Sequence[Cell], jobs: Sequence[Job], coords: Coordinates) -> None:
        self._cells, self._jobs, self._order = cells, jobs, np.argsort(coords.groups(coords), kind="stable")
        self._groups: Sequence[RunGroup] = ()
        self.coords, self.signs, self.rung = coords.take(self._order), dict(jobs[0].problem.config.signs), 0

    def __len__(self) -> int:
        return len(self._order)

    def costs(self, metric: str | None = None, over: str | Sequence[str] = "seed") -> np.ndarray:
        """The metric where each run stands, negated if higher is better, and NaN for a run that has failed.

        The default is `val_loss`, or else `loss`. That is refused if it differs along an axis that is not in `over`.
        """
        name = comparable_metric(metric, self.signs, self.coords, self.coords.named(over))
        outcomes = [group.outcome for group in self._groups]
        return np.concatenate([costs_of(o.values[name], self.signs[name], o.status) for o in outcomes])[self._order]

    def settings(self, over: str | Sequence[str] = "seed") -> np.ndarray:
        """The number of each run's setting, from 0. The runs of a setting differ only along the axes `over`."""
        averaged = self.coords.named(over)
        return np.unique(self.coords.groups(n for n in self.coords if n not in averaged), return_inverse=True)[1]

    @property
    def steps(self) -> np.ndarray:
        return self._column(lambda group: group.steps)

    @property
    def unfinished(self) -> np.ndarray:
        """A mask of the runs that could go on: they have not converged, failed or used their budget."""
        return self._column(lambda group: group.unfinished)

    @property
    def waiting(self) -> np.ndarray:
        """A mask of the unfinished runs that the last choice left out."""
        return self._column(lambda group: group.suspended)

    @functools.cached_property
    def rules(self) -> np.ndarray:
        """A number for each run: the same where they have one rule, whatever its hyperparameters."""

        def family(cell: Cell, job: Job) -> Hashable:
            # An entry with axes of its own counts as a separate rule, even beside another of its class.
            entries = [axis.entries[cell.choices[axis.dim][0]] for axis in cell.axes.values() if axis.entries]
            nested = [id(entry) for entry in entries if isinstance(entry, Rule) and is_deferred(entry)]
            return jax.tree.structure(job.problem.rule), *nested

        numbers: dict[Hashable, int] = {}
        families = [numbers.setdefault(family(cell, job), len(numbers)) for cell, job in zip(self._cells, self._jobs)]
        return np.repeat(families, [job.runs for job in self._jobs])[self._order]

    def _column(self, get: Callable[[RunGroup], np.ndarray]) -> np.ndarray:
        return np.concatenate([get(group) for group in self._groups])[self._order]

    def _by_group(self, column: np.ndarray) -> list[np.ndarray]:
        """The inverse of `_column`."""
        return np.split(column[np.argsort(self._order)], np.cumsum([job.runs for job in self._jobs])[:-1])


class Search:
    """Acts on a call's runs at each rung, which is a share of the budget that the chosen runs have all reached.

    Attributes:
        saved: All that a checkpoint needs of it, besides the runs.
    """

    expected_share = 1.0  # of the budgeted steps

    def __init__(self, strategy: Any, until: float) -> None:
        self.strategy = strategy
        self.saved: dict[str, Any] = {"rung": 0, "until": until, "done": False}

    def group(self, job: Job, workers: Workers, pinned: Pinned) -> RunGroup:
        raise NotImplementedError

    def act(self, groups: Sequence[RunGroup]) -> bool:
        """Prepares the runs for the next rung, or returns False if there is none."""
        raise NotImplementedError

    def limit(self, group: RunGroup) -> int:
        """The step that the group's chosen runs go on to."""
        return math.ceil(self.saved["until"] * group.job.budget)

    @property
    def progress(self) -> float | None:
        """The share of the work that is done, if the steps taken do not tell."""
        return None


class Pruning(Search):
    """A `Strategy` at work on one sweep."""

    def __init__(self, strategy: Strategy, cells: Sequence[Cell], jobs: Sequence[Job], coords: Coordinates) -> None:
        super().__init__(strategy, _share(strategy, "first", strategy.first))
        self._population = Population(cells, jobs, coords)
        self._together, self.expected_share = strategy.forecast(self._population)

    def group(self, job: Job, workers: Workers, pinned: Pinned) -> RunGroup:
        return RunGroup(job, workers, pinned, together=self._together)

    def act(self, groups: Sequence[RunGroup]) -> bool:
        """Asks the strategy which runs go on, and suspends the others."""
        population, saved = self._population, self.saved
        population._groups, population.rung = groups, saved["rung"]
        if saved["done"] or not population.unfinished.any():
            return False
        state, chosen = copy.deepcopy(saved.get("state", {})), np.zeros(len(population), bool)
        action = self.strategy.act(population, state)
        self._check(action, state)
        until = saved["until"]
        if action is not None:
            until = _share(self.strategy, "until", action.until)
            chosen[action.runs if np.size(action.runs) else []] = True
        repeats = until == saved["until"] and not (chosen & population.waiting).any()
        for group, mask in zip(groups, population._by_group(chosen)):
            group.suspended[:] = group.unfinished & (repeats or ~mask)
        saved.update(rung=saved["rung"] + 1, until=until, done=repeats, state=state)
        return not repeats

    def _check(self, action: Any, state: dict[str, Any]) -> None:
        name = type(self.strategy).__name__
        if not isinstance(action, Advance | None):
            raise TypeError(f"{name}.act must return a gd.Advance or None, but returned {action!r:.80}.")
        for leaf in jax.tree.leaves(state):
            if not isinstance(leaf, np.ndarray | np.generic | jax.Array | int | float | str):
                raise TypeError(f"{name}'s state can hold only arrays, numbers and text, but holds {leaf!r:.80}.")


def _share(strategy: Strategy, name: str, value: float) -> float:
    what = f"{type(strategy).__name__}'s {name}"
    return float(as_number(what, value, lambda v: (v > 0) & (v <= 1), "a share of the budget: above 0, at most 1"))
