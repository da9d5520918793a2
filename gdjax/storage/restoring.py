"""Finds a checkpoint's runs among those of a call, and puts their arrays back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.compile.mapping import at_rows
from gdjax.engine.group import RunGroup
from gdjax.engine.loaded import LoadedTiles
from gdjax.pytree import Column
from gdjax.rules import Grouped, Rule, Wrapper
from gdjax.rules.schedule import rate_schedules
from gdjax.run.job import Job
from gdjax.run.packing import unpacked
from gdjax.storage import format1
from gdjax.storage.schema import Arrays, named_leaves


class Match(NamedTuple):
    """Some runs of a group that a checkpoint holds."""

    stored: dict[str, Any]  # their group in the file
    rows: np.ndarray | slice
    stored_rows: np.ndarray


def arrays_of(group: RunGroup) -> Arrays:
    """Every array that changes as the runs advance, by its stored name, with one entry a run. They are not copies."""
    # Packing small leaves into a vector is a matter of speed, so the file does not depend on it.
    leaves = (pair for name, tree in group.stored_columns().items() for pair in named_leaves(unpacked(tree), name))
    return {name: array for name, array in leaves if array.size}


def whole(job: Job, stored: dict[str, Any]) -> Match:
    """The match of a job with its own group, whose runs may be ordered along its dimensions in another way."""
    dims = stored["dims"] if "dims" in stored else format1.row_dims(job)
    rows = np.arange(job.runs).reshape([len(job.choices[dim]) for dim in dims])
    return Match(stored, slice(None), rows.transpose([dims.index(dim) for dim in job.places]).ravel())


def grown(
    jobs: Sequence[Job], fingerprints: Sequence[np.ndarray], stored: Sequence[dict[str, Any]]
) -> list[list[Match]] | None:
    """The matches of each job of a larger call, or None if it lacks any stored run, which would then be lost.

    Where runs differ only in their budgets, the one that has come furthest is listed last, and so is kept.
    """
    matches: list[list[Match]] = [[] for _ in jobs]
    for old in sorted(stored, key=lambda old: old["budget"]):
        known, first = np.unique(old["fingerprints"], return_index=True)
        found = np.zeros(len(known), bool)
        for job, wanted, of_job in zip(jobs, fingerprints, matches):
            if job.budget >= old["budget"] and len(rows := np.flatnonzero(np.isin(wanted, known))):
                places = np.searchsorted(known, wanted[rows])
                found[places] = True
                of_job[:] = [match for match in of_job if match.stored["spacing"] == old["spacing"]]
                of_job.append(Match(old, rows, first[places]))
        if not found.all():
            return None
    return matches


def restore(group: RunGroup, match: Match, format: int, measured: bool, new_metrics: Sequence[str]) -> None:
    """Copies the stored runs into the group, with their outcomes if those still count as `measured`.

    Names, shapes and dtypes must agree, except that another budget has another number of history slots.
    """
    if format == 1:  # what it lacks starts afresh
        for tile_set in group.tile_sets(np.arange(group.job.runs)):
            group.state.put(tile_set, LoadedTiles(group, tile_set, -1, group.workers.lanes[0]).run)
        group.state.leaves = [np.array(leaf) for leaf in group.state.leaves]
    arrays, saved = arrays_of(group), match.stored["arrays"]
    if format == 1:
        arrays, saved = format1.in_common(
            arrays, format1.named_arrays(group.job, group.signature.run, group.records, saved)
        )
    for name, curve in named_leaves({name: group.records.get(name) for name in new_metrics}, "history"):
        arrays.pop(name, curve)[match.rows] = np.nan
    if not measured:
        arrays, saved = ({k: a for k, a in each.items() if not k.startswith("outcome")} for each in (arrays, saved))
    if strays := sorted(arrays.keys() ^ saved.keys()):
        raise ValueError(f"it {'has' if strays[0] in saved else 'lacks'} {strays[0]}")
    for name, array in arrays.items():
        found = saved[name]
        if name.startswith("history"):
            slots = min(array.shape[1], found.shape[1])
            array, found = array[:, :slots], found[:, :slots]
        if (found.shape[1:], found.dtype) != (array.shape[1:], array.dtype):
            raise ValueError(f"its {name} is {found.dtype}{list(found.shape)}, not {array.dtype}{list(array.shape)}")
        array[match.rows] = found[match.stored_rows]


def is_futile(group: RunGroup) -> bool:
    """Whether the learning rate of each unfinished run is 0 from where it stands to the end of the budget."""
    job, rows = group.job, np.flatnonzero(group.unfinished)

    def stands_still(row: int) -> bool:
        offset = int(job.problem.offset)
        return _has_ended(at_rows(job, job.problem.rule, row), offset + group.clock[row], offset + job.budget)

    dims = [leaf.dim for leaf in jax.tree.leaves(job.problem.rule) if isinstance(leaf, Column)]
    settings = np.stack([group.clock[rows], *(job.places[dim][rows] for dim in dims)], axis=1)
    return all(map(stands_still, rows[np.unique(settings, axis=0, return_index=True)[1]]))


def _has_ended(rule: Rule, step: int, last: int) -> bool:
    if isinstance(rule, Wrapper):
        return _has_ended(rule.rule, step, last)
    if isinstance(rule, Grouped):
        return all(_has_ended(part, step, last) for part in rule.rules.values())
    ends = [schedule.ending(last) for schedule in rate_schedules(rule)]
    return bool(ends) and all(end is not None and end.rate == 0 and end.step <= step for end in ends)
