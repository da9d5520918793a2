"""Ranks settings by their runs, for `best_setting`, pruning and the summary."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from gdjax.prepare.coordinates import Coordinates
from gdjax.run.metrics import ranking_metric
from gdjax.run.status import Status


class Standings(NamedTuple):
    """One entry for each setting, apart from `setting`."""

    setting: np.ndarray  # of each run
    first_run: np.ndarray
    mean: np.ndarray  # cost, over the runs that did not fail
    error: np.ndarray  # the standard error of that mean; NaN for a single run
    failed: np.ndarray  # the share of its runs
    order: np.ndarray  # best first, without settings that were pruned or that always failed


def comparable_metric(name: str | None, signs: Mapping[str, int], coords: Coordinates, over: Collection[str]) -> str:
    """The metric to rank by. The default is refused where it would compare losses of different objectives."""
    metric = ranking_metric(name, signs)
    if name is None and (axis := objective_axis(coords, over, metric)):
        remedy = "Name a metric" if axis in coords.rivals else "Pass val_data or name a metric"
        raise ValueError(
            f"The {metric} is another function at each value of {axis!r}, so it cannot rank them. {remedy}, keep "
            f"a penalty out of it with eval_args, select one {axis!r}, or name {metric!r} if these losses do compare."
        )
    return metric


def objective_axis(coords: Coordinates, over: Collection[str], metric: str = "loss") -> str | None:
    """An axis, other than those averaged over, along which "loss" or "val_loss" is another function."""
    changing = coords.objective if metric == "loss" else coords.rivals
    return next((axis for axis in coords.varying() if axis in changing and axis not in over), None)


def costs_of(values: np.ndarray, sign: int, status: np.ndarray) -> np.ndarray:
    """The values as costs: lower is better, and NaN marks a run that failed."""
    costs = sign * np.asarray(values, np.float64)
    return np.where((status < Status.DIVERGED) & np.isfinite(costs), costs, np.nan)


def standings(costs: np.ndarray, pruned: np.ndarray, groups: np.ndarray) -> Standings:
    """Ranks the settings. One that fails less often beats any that fails more often, whatever their losses."""
    _, first_run, setting, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    sound = ~np.isnan(costs)
    counts = np.bincount(setting, sound)
    with np.errstate(all="ignore"):
        mean = np.bincount(setting, np.where(sound, costs, 0)) / counts
        spread = np.bincount(setting, np.where(sound, costs - mean[setting], 0) ** 2)
        error = np.sqrt(spread / (counts - 1) / counts)
    failed = 1 - counts / sizes
    order = np.lexsort((mean, failed))
    eligible = (counts > 0) & (np.bincount(setting, pruned) == 0)
    return Standings(setting, first_run, mean, error, failed, order[eligible[order]])
