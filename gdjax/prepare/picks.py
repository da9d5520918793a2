"""Makes jobs for some of a sweep's runs with other keywords, as for a resumed or a refitted table."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.prepare.axis import Axis, derive
from gdjax.prepare.call import Keywords
from gdjax.prepare.expand import Cell, cells_within, job_of
from gdjax.prepare.functions import Dynamic, most_dynamic
from gdjax.pytree import Column, PyTree, one_run
from gdjax.run.job import Job, dims_of

PICKED = "picked run"  # the dimension along which a pick's runs lie, in place of those that they had


class Pick(NamedTuple):
    """Some runs of one of a sweep's cells."""

    cell: int
    places: dict[str, np.ndarray]  # of each run, along each of the cell's dimensions
    runs: np.ndarray  # their places in the table that they were picked from
    changes: Keywords  # to the keywords of them all. The start may be an axis
    own: Keywords  # keywords whose arrays have one entry a run

    def take(self, runs: np.ndarray) -> Pick:
        """Some of the runs, with no changes."""
        return Pick(self.cell, {dim: places[runs] for dim, places in self.places.items()}, self.runs[runs], {}, {})


class Prepared(NamedTuple):
    job: Job
    call: Keywords  # that it was made from
    source: Pick  # the sweep's run that each row of the job stands for


def prepare_picks(cells: Sequence[Cell], picks: Sequence[Pick]) -> list[Prepared]:
    def attempt(dynamic: Dynamic) -> list[Prepared]:
        return [_prepared(cell, pick, dynamic) for pick in picks for cell in cells_within(_cell(cells, pick), dynamic)]

    return most_dynamic(attempt)


def _cell(cells: Sequence[Cell], pick: Pick) -> Cell:
    each = np.arange(len(pick.runs))

    def moved(leaf: Any) -> Any:
        if not isinstance(leaf, Column):
            return leaf
        return Column(leaf.values, PICKED, leaf.index[pick.places[leaf.dim]], leaf.example)

    def own(leaf: Any) -> Any:
        return Column(leaf, PICKED, each, leaf[0]) if isinstance(leaf, np.ndarray | jax.Array) else leaf

    call = cells[pick.cell].call
    call = call | {name: jax.tree.map(moved, value) for name, value in call.items() if dims_of(value)}
    call |= pick.changes | jax.tree.map(own, pick.own)
    if isinstance(start := call["start"], Axis) and start.name != start.dim and start.dim in pick.places:
        call["start"] = derive(start.entry, Axis(PICKED, pick.places[start.dim]))
    return Cell(call, {PICKED: each}, {})


def _prepared(cell: Cell, pick: Pick, dynamic: Dynamic) -> Prepared:
    state: PyTree = cell.call["state"]  # the runs of a pick have made the same number of steps
    job = job_of(cell._replace(call=cell.call | {"state": one_run(state)}), dynamic)
    job = dataclasses.replace(job, origin=job.origin.replace(state=state))
    return Prepared(job, cell.call, pick.take(job.places[PICKED]))
