"""From a table of runs to its distinct minima: group, examine one run of each group, and group again."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.compile.standalone import compiled
from gdjax.pytree import PyTree, as_number
from gdjax.results.curvature import Ends
from gdjax.results.minima.clustering import leaders
from gdjax.results.minima.listing import Minima
from gdjax.results.minima.verdict import DENSE_SIZE, REACH, judge
from gdjax.results.summary import typical_fall
from gdjax.results.table import JobRuns, Table, rows_at
from gdjax.results.vectors import as_vectors, floats
from gdjax.run.status import Status
from gdjax.search.ranking import objective_axis

SETTLED = (Status.CONVERGED, Status.STALLED)
SHORT, SADDLE = "stalled short of a stationary point", "at a saddle or a maximum"
SINGULAR = "where the curvature is not finite"
ROUNDING = 16  # machine epsilons, by which two computations of one loss may differ
NEAR = 0.05  # relative distance, beyond which a Newton step is no guide
INVARIANT_ROWS = 4096  # that a user's invariant is given at a time
Invariant = Callable[[PyTree], PyTree] | None


class Candidates(NamedTuple):
    """The runs that each represent a cluster and proved to be minima."""

    run: np.ndarray
    point: np.ndarray  # what runs are compared by
    radius: np.ndarray
    flat: np.ndarray
    floor: np.ndarray  # the predicted loss at the exact minimum
    error: np.ndarray  # of that loss
    leeway: np.ndarray  # beyond which another loss clearly differs from it


def find_minima(table: Table, tol: float | None, invariant: Invariant, again: Mapping[str, Any]) -> Minima:
    if tol is not None:
        tol = float(as_number("minima's tol", tol, lambda v: (v > 0) & (v < np.inf), "finite and above 0"))
    if invariant is not None and not callable(invariant):
        raise TypeError(f"invariant must be a function of the parameters, but is {invariant!r:.80}.")
    if axis := objective_axis(table.coords, ()):
        raise ValueError(
            f"The loss is another function at each value of {axis!r}, so these runs share no minima. "
            f"Select one first: runs.sel({axis}=...).minima()."
        )
    settled = np.isin(table.status, SETTLED)
    left_out = {status.words: count for status, count in table.counts.items() if status not in SETTLED}
    follows, found = np.full(len(table), -1), []
    for runs in table.by_job(**again):
        order = np.flatnonzero(settled[runs.places])
        order = order[np.argsort(runs.result.loss[order], kind="stable")]
        if len(order):
            candidates, follows[runs.places[order]], dropped = _screened(table, rows_at(runs, order), tol, invariant)
            found.append(candidates)
            left_out |= {reason: left_out.get(reason, 0) + count for reason, count in dropped.items() if count}
    run, flat, number = _merged(table, found, by_loss=invariant is None)
    of_run = number[follows]
    counts = np.bincount(of_run[of_run >= 0], minlength=len(run))
    return Minima(table.loss[run], counts, run, flat, of_run, left_out, table)


def _screened(
    table: Table, of_job: JobRuns, tol: float | None, invariant: Invariant
) -> tuple[Candidates, np.ndarray, dict[str, int]]:
    """For runs of one job, lowest first: the candidates, the one that each run follows or -1, and who was dropped."""
    job, runs, params = of_job.job, of_job.places, of_job.result.params
    if job.source is not None:
        raise ValueError("minima needs the loss's curvature over all the data at once, but this data is streamed.")
    partition, eps = job.problem.config.partition, job.problem.config.partition.eps
    default = 1e-6 if eps < 1e-12 else max(1e-3, 2 * eps)
    tol, points, losses = tol or default, _described(params, invariant), table.loss[runs]
    negligible = default**2 * typical_fall(table, losses[0])
    # Only runs that surely agree are grouped before the curvature is known. The spread guards against an offset.
    near = tol / 2 * np.minimum(abs(points), np.ptp(points, axis=0))
    radii = np.c_[near, ROUNDING * eps * abs(losses) + negligible]
    heads, group = np.unique(leaders(np.c_[points, losses], radii, rounds=4), return_inverse=True)
    ends = Ends.of(rows_at(of_job, heads))
    verdict, buffers = ends.map(judge, min(ends.size, DENSE_SIZE)), rows_at(partition.buffers(params), heads)

    loss = table.loss[runs[heads]].astype(float)
    rounding = ROUNDING * eps * abs(loss)
    converged = np.bincount(group, table.status[runs] == Status.CONVERGED) > 0
    spent = (verdict.gain <= rounding) & (verdict.step <= NEAR)
    at_zero = np.maximum(verdict.gain, abs(loss)) <= negligible  # where nothing may have a size to compare with
    short = ~(converged | (verdict.step <= tol) | spent | at_zero)
    if job.problem.verifies:  # along a flat direction only the run's own test has looked at the loss
        short |= ~converged & verdict.flat & ~verdict.saddle
    reasons = {SHORT: short & verdict.finite, SADDLE: verdict.saddle & ~short, SINGULAR: ~verdict.finite}
    kept = verdict.finite & ~short & ~verdict.saddle
    dropped = {reason: int(applies[group].sum()) for reason, applies in reasons.items()}

    points = points[heads]
    if invariant is None:
        blank: list[Any] = [np.zeros_like(r) if jax.numpy.issubdtype(r.dtype, np.inexact) else r for r in buffers]
        remaining = _described(partition.join(verdict.distance, blank), None)
    else:
        remaining = REACH * abs(_described(partition.join(verdict.polished, buffers), invariant) - points)
        remaining += ROUNDING * eps * abs(points).max(axis=0)
    radius = tol / 2 * abs(points) + np.nan_to_num(remaining, posinf=0)
    error = rounding / 2 + verdict.gain + verdict.resolution
    leeway = REACH * error + default / 8 * abs(loss) + negligible
    candidates = Candidates(runs[heads], points, radius, verdict.flat, loss - verdict.gain, error, leeway)
    return rows_at(candidates, kept), np.where(kept, runs[heads], -1)[group], dropped


def _merged(table: Table, found: list[Candidates], by_loss: bool) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each minimum's best run and whether it is flat; and for each candidate's run, the number of its minimum."""
    number = np.full(len(table) + 1, -1)  # the last entry is for runs that follow no candidate
    if not found:
        return np.zeros(0, int), np.zeros(0, bool), number
    if len({candidates.point.shape[1] for candidates in found}) > 1:
        raise ValueError("These runs have parameters of different sizes, so they share no minima. Use sel first.")
    every = Candidates(*map(np.concatenate, zip(*found)))
    every = rows_at(every, np.argsort(table.loss[every.run], kind="stable"))
    leader = np.arange(len(every.run))
    if by_loss:
        flat = np.flatnonzero(every.flat)
        leader[flat] = flat[leaders(every.floor[flat, None], every.error[flat, None])]
    rest = np.flatnonzero(leader == np.arange(len(leader)))
    above = leader.copy()
    above[rest] = rest[leaders(np.c_[every.point, every.floor][rest], np.c_[every.radius, every.leeway][rest])]
    heads, number[every.run] = np.unique(above[leader], return_inverse=True)
    return every.run[heads], every.flat[heads], number


def _described(params: PyTree, invariant: Invariant) -> np.ndarray:
    """A row of real numbers for each run: its parameters, or their invariant."""
    leaves, treedef = jax.tree.flatten(params)
    arrays = {place: leaf for place, leaf in enumerate(leaves) if hasattr(leaf, "shape")}
    count = len(next(iter(arrays.values())))
    if invariant is None:
        return as_vectors([array for _, array in floats(params)], (count,))

    def of_one(own: dict[int, Any]) -> PyTree:
        return invariant(jax.tree.unflatten(treedef, [own.get(place, leaf) for place, leaf in enumerate(leaves)]))

    of_all = compiled(lambda arrays: jax.lax.map(of_one, arrays, batch_size=INVARIANT_ROWS), arrays)
    values = jax.tree.leaves(of_all(arrays))
    if not sum(value.size for value in values):
        raise ValueError("invariant must return at least one number.")
    return as_vectors(values, (count,))
