"""Reduces a table to what a figure shows: one setting for each combination of some axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gdjax.plot.canvas import LEGEND_ENTRIES, literal
from gdjax.prepare.coordinates import Coordinates, Names, as_names
from gdjax.results.runs import Runs
from gdjax.results.wording import format_labels
from gdjax.run.metrics import ranking_metric
from gdjax.run.status import Status
from gdjax.search.ranking import comparable_metric, costs_of, standings


class Pivot(NamedTuple):
    """One entry for each combination, apart from `of_run`. Each stands for its best setting."""

    run: np.ndarray  # the setting's first
    mean: np.ndarray  # over its runs that did not fail
    error: np.ndarray
    failed: np.ndarray  # the share of its runs
    pruned: np.ndarray
    rank: np.ndarray  # lower is better; inf if it cannot win
    place: np.ndarray  # the same order, with those after it by how far they got and how they stood there
    of_run: np.ndarray  # the entry that each run counts in, or -1


def checked(runs: Any) -> Runs:
    if not isinstance(runs, Runs):
        raise TypeError(f"This figure needs the table that sweep returns, but got {type(runs).__name__}.")
    if not len(runs):
        raise ValueError("The table has no runs to draw.")
    return runs


def pivot(runs: Runs, shown: Sequence[str], metric: str | None, over: Names) -> Pivot:
    """Means over the axes `over`, and the best over whichever axes are neither those nor `shown`."""
    coords = runs.coords
    averaged = [name for name in coords.named(over) if name not in shown]
    values = runs.metric(metric or ranking_metric(None, runs.signs))
    if np.ndim(values) != 1:
        raise ValueError(f"This figure needs one number a run, but the metric {metric!r} is an array or a tree.")
    ranker = metric if runs.signs.get(metric or "") else None
    ranker = comparable_metric(ranker, runs.signs, coords, [*averaged, *coords.named(shown)])
    groups, pruned = coords.groups(name for name in coords if name not in averaged), runs.status == Status.PRUNED
    table = standings(costs_of(values, 1, runs.status), pruned, groups)
    ranked = standings(costs_of(runs.metric(ranker), runs.signs[ranker], runs.status), pruned, groups)
    rank = np.full(len(table.mean), np.inf)
    rank[ranked.order] = np.arange(len(ranked.order))
    by_merit = np.lexsort((ranked.mean, -np.bincount(table.setting, runs.steps), table.failed, rank))
    best = by_merit[np.unique(coords.families(shown)[table.first_run[by_merit]], return_index=True)[1]]
    entry = np.full(len(rank), -1)
    entry[best] = np.arange(len(best))
    was_pruned = np.bincount(table.setting, pruned) > 0
    columns = (table.first_run, table.mean, table.error, table.failed, was_pruned, rank, np.argsort(by_merit))
    return Pivot._make([*(column[best] for column in columns), entry[table.setting]])


def others(coords: Coordinates, taken: Sequence[str], over: Names) -> list[str]:
    """The axes that vary, but are not averaged over and do not move with those taken."""
    spoken = coords.named(taken) + coords.named(over)
    return [name for name in coords.varying() if name not in spoken]


def line_axes(coords: Coordinates, by: Names, free: list[str]) -> list[str]:
    """The axes that get a line for each value: by default all that are free, or if too many the categorical ones."""
    if by is not None:
        return as_names(by)
    few = len(np.unique(coords.families(free))) <= LEGEND_ENTRIES
    return free if few else [name for name in coords.kinds() if name in free] or free


def line_label(coords: Coordinates, run: int, names: Sequence[str]) -> str:
    return literal(format_labels(coords.at(run), names))


def value_label(runs: Runs, metric: str | None, shown: Sequence[str], over: Names) -> str:
    hidden = others(runs.coords, shown, over)
    name = metric or ranking_metric(None, runs.signs)
    return literal(f"{name}, at the best {', '.join(hidden)}" if hidden else name)
