"""Takes a table's unfinished runs further, and makes its failed ones again from other starts."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from gdjax.engine.group import RunGroup
from gdjax.engine.hosts import Hosts
from gdjax.engine.workers import Workers
from gdjax.prepare.call import Execution, Keywords, local_devices
from gdjax.prepare.picks import Pick, prepare_picks
from gdjax.pytree import PyTree
from gdjax.results.execute import Executed, execute
from gdjax.results.replay import Part, Recipe
from gdjax.results.table import Table, rows_at
from gdjax.run.result import Result
from gdjax.run.status import Status
from gdjax.search.ranking import costs_of

UNFINISHED = (Status.RUNNING, Status.MAX_STEPS, Status.TIMED_OUT, Status.PRUNED, Status.INTERRUPTED)
SAME_LOSS = 1e-4  # the relative excess up to which a run that converged counts as no worse than one that did not
EXECUTION = ("progress", "callback", "checkpoint", "devices", "width", "plan")
T = TypeVar("T", bound=Table)


def resume(table: T, budget: Keywords, again: Mapping[str, Any]) -> T:
    def picks(pick: Pick, result: Result) -> Iterator[Pick]:
        if result.kept_step is not None and np.any(result.kept_step != result.steps):
            raise ValueError(
                "Under keep= some runs hold their best point and not their last, so they cannot go on from where they "
                "stopped. Sweep with a checkpoint and raise its budget, or pass a run's .params and .state to minimize."
            )
        for count in np.unique(result.state.count):  # runs that step together must be at the same batch
            runs = np.flatnonzero(result.state.count == count)
            own = {"start": result.params, "model_state": result.model_state, "state": result.state}
            yield pick.take(runs)._replace(changes=budget, own=rows_at(own, runs))

    def merged(table: T, more: T, places: np.ndarray) -> T:
        parts = list(map(_after, (table[at] for at in np.split(places, more._starts[1:-1])), more._parts))
        return table._replaced(places, dataclasses.replace(more, _parts=parts))

    return _continued(table, np.isin(table.status, UNFINISHED), picks, merged, again)


def refit(table: T, starts: PyTree, again: Mapping[str, Any]) -> T:
    def picks(pick: Pick, result: Result) -> Iterator[Pick]:
        yield pick._replace(changes={"start": starts, "state": None})

    def merged(table: T, more: T, places: np.ndarray) -> T:
        earlier = np.unique(places)
        costs, owners = np.concatenate([_costs(table[earlier]), _costs(more)]), np.concatenate([earlier, places])
        order = np.lexsort((costs, owners))
        best = order[np.unique(owners[order], return_index=True)[1]] - len(earlier)
        return table._replaced(earlier[best >= 0], more[best[best >= 0]])

    return _continued(table, ~table.success, picks, merged, again)


def _continued(
    table: T,
    chosen: np.ndarray,
    picks: Callable[[Pick, Result], Iterator[Pick]],
    merged: Callable[[T, T, np.ndarray], T],
    again: Mapping[str, Any],
) -> T:
    """Makes the `picks` of the chosen runs of each job, and merges the new runs, given their places, into the table."""
    execution, again = Execution.of(again), {name: value for name, value in again.items() if name not in EXECUTION}
    by_recipe: dict[Recipe, list[tuple[Part, np.ndarray, np.ndarray]]] = {}
    for part, places, rows in table[chosen]._pieces():
        by_recipe.setdefault(part.recipe, []).append((part, places, rows))
    if any(recipe.call["search"] is not None for recipe in by_recipe):
        raise ValueError("Chains of BasinHopping go on only from a checkpoint. Or start new ones from their .params.")
    if execution.checkpoint and len(by_recipe) > 1:
        raise ValueError("A checkpoint holds one call, and these runs come from several. Select those of one.")
    seconds, error = table.seconds, None
    for recipe, pieces in by_recipe.items():
        with jax.enable_x64(recipe.x64):
            cells, prepared = recipe.prepared(again)
            picked: list[Pick] = []
            for part, places, rows in pieces:
                pick = prepared[part.job].source.take(part.in_job(rows))._replace(runs=np.flatnonzero(chosen)[places])
                picked += picks(pick, rows_at(part.result, rows))
            jobs, _, sources = zip(*prepare_picks(cells, picked))
            workers = Hosts(jobs).agree(Workers(execution.devices or local_devices()))
            groups = [RunGroup(job, workers, execution.pinned) for job in jobs]
            call = {**recipe.call, **again, "picks": [pick._asdict() for pick in picked]}
            places = np.concatenate([source.runs for source in sources])
            _, more, error = execute(type(table), groups, execution, call, table.coords.take(places))
        table = merged(table, more[np.argsort(more._index)], places)
        if error:
            break
    table = dataclasses.replace(table, seconds=seconds + time.monotonic() - execution.started)
    return Executed([], table, error).deliver()


def _after(earlier: Table, part: Part) -> Part:
    """Some resumed runs, with the steps and the history that they had before."""
    made, later = earlier.steps, part.result
    kept_step = None if later.kept_step is None else made + later.kept_step
    later = later.replace(steps=made + later.steps, kept_step=kept_step)
    if not later.history:
        return part._replace(result=later)
    before, after = earlier.history, later.history | {"step": later.history["step"] + made[:, None]}
    after = jax.tree.map(lambda curve: curve[:, 1:], after)  # the first point repeats the last one
    reached_first = np.argsort(np.isnan(np.concatenate([before["step"], after["step"]], 1)), 1, kind="stable")

    def joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.concatenate([first, second], 1, dtype=first.dtype)[np.arange(len(made))[:, None], reached_first]

    history = {name: jax.tree.map(joined, before[name], after[name]) for name in before}
    return part._replace(result=later.replace(history=history), slots=before["step"].shape[1] + part.slots - 1)


def _costs(table: Table) -> np.ndarray:
    costs = costs_of(table.loss, 1, table.status)
    return costs - SAME_LOSS * abs(costs) * table.success
