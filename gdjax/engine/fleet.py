"""The runs of one job: where each stands, and the tasks that move them on."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from gdjax.data.chunks import rows_of
from gdjax.engine.blueprint import blueprint_of
from gdjax.engine.job import Job
from gdjax.engine.pacing import call_steps, round_steps
from gdjax.engine.parking import Slab, Solo, Table, slabs_of
from gdjax.engine.plan import Plan, Work, filled, make_plan
from gdjax.engine.programs import Controls, Programs, Stage, advancing, beginning, concluding
from gdjax.engine.site import Site, Task
from gdjax.engine.spacing import spacing_of
from gdjax.pytree import Column, PyTree, tree_bytes
from gdjax.run.outcome import Outcome, conclude, looks_diverged, needs_final_pass
from gdjax.run.status import RUNNING, Status

RESIDENT_BYTES = 2**12  # a larger shared array is put on each device once, and not sent with every call


class Fleet:
    def __init__(self, job: Job, site: Site, width: int | None, solo: bool = False) -> None:
        self.job, self.site, self.solo, self._width = job, site, solo, width
        self.blueprint, self._leaves = blueprint_of(job)
        self.plans: list[tuple[int, Plan]] = [(-1, self._plan(job.runs, job.cohort))]  # each from the step after
        self.spacing = spacing_of(job, self.blueprint, self.plans[0][1].width)
        self._resident: dict[Any, list[Any]] = {}
        self._calm_rounds, self._last_live = -1, job.runs

    @property
    def programs(self) -> Programs:
        return Programs.of(self.blueprint, self.plans[-1][1])

    @property
    def bytes_needed(self) -> tuple[int, int]:
        """For the runs and for their history. Results are copied once as they are assembled."""
        state = self.blueprint.state_bytes + tree_bytes(self.blueprint.run.x) + 48 + 12 * len(self.job.choices)
        history = 2 * tree_bytes(self._record_shapes) * self.spacing.count(self.job.budget)
        return self.job.runs * state, self.job.runs * history

    def allocate(self) -> None:
        runs = self.job.runs
        self.marks = self.spacing.marks(self.job.budget)
        self.clock, self.status = np.full(runs, -1, np.int32), np.full(runs, RUNNING, np.int32)
        self.pruned, self.concluded = np.zeros(runs, bool), np.zeros(runs, bool)
        self.state = (Solo if self.solo else Table)(self.blueprint.run, runs)
        self.records = jax.tree.map(lambda a: np.zeros((runs, len(self.marks), *a.shape), a.dtype), self._record_shapes)
        self.outcomes: Table | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        """All that changes as the runs advance, with one entry a run. These are not copies."""
        marks = {"clock": self.clock, "status": self.status, "pruned": self.pruned, "concluded": self.concluded}
        tables = {"state": self.state} | ({"outcome": self.outcomes} if self.outcomes else {})
        columns = {f"{name}{i}": a for name, table in tables.items() for i, a in enumerate(table.columns())}
        return marks | columns | {f"record{i}": a for i, a in enumerate(jax.tree.leaves(self.records))}

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        """Takes up what `arrays` gave. A larger budget has more marks, and the saved records are the first."""
        for name, array in self.arrays().items():
            if array.size:
                overlap = tuple(slice(min(sizes)) for sizes in zip(array.shape, saved[name].shape))
                array[overlap] = saved[name][overlap]

    def compile(self) -> list[Future[Any]]:
        measured = needs_final_pass(self.job.problem)
        devices = dict.fromkeys(self.site.lanes[: 1 if self.solo else None])
        stages = [advancing, beginning] + [concluding] * measured
        futures = [self.programs.compile(stage, device) for stage in stages for device in devices]
        if measured and self.outcomes is None:
            self.outcomes = (Solo if self.solo else Table)(self.programs.outcome, self.job.runs)
        for device in devices:
            if device not in self._resident:
                self._resident[device] = [_placed(leaf, device) for leaf in self._leaves]
        return futures

    @property
    def live(self) -> np.ndarray:
        return (self.status == RUNNING) & ~self.pruned

    @property
    def unmeasured(self) -> np.ndarray:
        """The runs that have moved since their outcome was last measured."""
        return ~self.concluded & (self.outcomes is not None)

    def narrow(self, step: int) -> None:
        """After pruning at `step`, takes a new plan if the runs that are left would half fill their tiles."""
        rows = np.flatnonzero(self.live)
        if not len(rows) or self._width:
            return
        plan, workers = self.plans[-1][1], self.site.hardware.workers
        cohort = -(-len(rows) // len(np.unique(rows // self.job.cohort)))
        together = min(cohort if plan.shares else len(rows), -(-len(rows) // workers))
        if filled(together, plan.width) <= 0.6 and (better := self._plan(len(rows), cohort)).width < plan.width:
            self.plans.append((step, better))

    def round(self, limit: int, mine: np.ndarray, halted: Callable[[], Any]) -> list[Task]:
        """Tasks that take the runs in `mine` some way toward step `limit`, unless they are `halted`."""
        rows = np.flatnonzero(self.live & (self.clock < limit) & mine)
        if not len(rows):
            return []
        self._calm_rounds = self._calm_rounds + 1 if len(rows) > 0.95 * self._last_live else 0
        self._last_live, clocks = len(rows), self.clock[rows]
        earliest = int(clocks.min())
        span = round_steps(self.programs, len(rows), len(self.site.lanes), earliest, self._calm_rounds)
        until = limit if limit - earliest < 1.25 * span else earliest + span
        return [
            functools.partial(self._advance, slab, clock, until, halted)
            for clock in ([earliest] if clocks.max() == earliest else np.unique(clocks[clocks < until]).tolist())
            for slab in self._slabs(rows[clocks == clock])
        ]

    def conclusions(self, mine: np.ndarray) -> list[Task]:
        """Tasks that measure the runs in `mine`."""
        rows = np.flatnonzero(mine)
        return [functools.partial(self._conclude, slab) for slab in self._slabs(rows)] if len(rows) else []

    @property
    def outcome(self) -> Outcome:
        """Of concluded runs. The status is still RUNNING for those that nothing within them stopped."""
        if self.outcomes is not None:
            return self.outcomes.tree
        outcome = conclude(self.job.problem, self.state.tree)
        return outcome._replace(status=_judged(outcome, self.state.tree.first_loss))

    def _plan(self, runs: int, cohort: int) -> Plan:
        blueprint, sampler = self.blueprint, self.job.problem.form.sampler
        data = blueprint.problem.data
        batch_bytes = tree_bytes(data) // rows_of(data) * sampler.batch_size if sampler else 0
        work = Work(runs, cohort, *blueprint.costs, blueprint.state_bytes, batch_bytes, blueprint.cohort_bytes)
        plan = make_plan(work, self.site.hardware, 1 if self.solo else self._width)
        return dataclasses.replace(plan, fused=False) if self.site.sharded else plan

    @functools.cached_property
    def _record_shapes(self) -> PyTree:
        form, run = self.job.problem.form, self.blueprint.run
        return {n: jax.eval_shape(form.skeleton.narrow, run.x) if n == "params" else run.loss for n in form.recorded}

    def _slabs(self, rows: np.ndarray) -> list[Slab]:
        if self.solo:
            return [Slab(rows[None], self.plans[-1][1])]
        return slabs_of(rows, self.job.cohort, self.plans[-1][1], len(self.site.lanes))

    def _caller(self, slab: Slab, device: Any) -> Callable[..., PyTree]:
        """A function that calls a stage on this slab."""
        programs, given = self.programs, list(self._resident[device])
        for index, (leaf, slot) in enumerate(zip(given, self.blueprint.slots)):
            if isinstance(leaf, Column):
                by_tile = programs.by_tile(slot)
                places = self.job.places[leaf.dim][slab.tiles[:, 0] if by_tile else slab.rows]
                given[index] = slab.pack(leaf.values, leaf.index[places], by_tile)

        def call(stage: Stage, state: list[Any], *controls: Any) -> PyTree:
            packed = programs.packed(Controls(len(slab.tiles), *controls))
            return programs.compile(stage, device).result()(given, state, packed)

        return call

    def _advance(self, slab: Slab, clock: int, until: int, halted: Callable[[], Any], device: Any) -> None:
        programs, call, run = self.programs, self._caller(slab, device), None
        while (going := not halted()) and clock < until or clock < 0:  # every run is at least evaluated once
            end = min(until, clock + call_steps(programs, len(slab.tiles))) if going else 0
            first = int(np.searchsorted(self.marks, clock, "right"))
            marks = self.marks[first : min(first + programs.marks, int(np.searchsorted(self.marks, end)) + 1)]
            end = min(end, int(marks[-1])) if len(marks) else end
            if run is None:
                run = call(beginning, []) if clock < 0 else self.state.take(slab)
            began = time.perf_counter()
            run, records, steps = call(advancing, jax.tree.leaves(run), clock, end, len(marks), marks)
            steps = max(1, int(np.asarray(steps).sum()))  # waits for the device
            programs.tile_step_seconds = (time.perf_counter() - began) / steps
            for table, new in zip(jax.tree.leaves(self.records), jax.tree.leaves(records)):
                table[slab.rows, first : first + len(marks)] = slab.unpack(new)[:, : len(marks)]
            clock, status = end, slab.unpack(run.status)
            if status.all():
                break
        if run is not None:
            self.state.put(slab, run)
            self.clock[slab.rows], self.status[slab.rows], self.concluded[slab.rows] = clock, status, False

    def _conclude(self, slab: Slab, device: Any) -> None:
        assert self.outcomes is not None
        call, run = self._caller(slab, device), self.state.treedef.unflatten(self.state.take(slab))
        outcome = call(concluding, jax.tree.leaves(run))
        status = _judged(outcome, run.first_loss)
        if not self.job.problem.knows_loss and slab.unpack(status != np.asarray(outcome.status)).any():
            # The first batch's loss may have been unusually low, so compare with the loss over all the data.
            status = _judged(outcome, call(concluding, jax.tree.leaves(call(beginning, []))).values["loss"])
        self.outcomes.put(slab, outcome._replace(status=status))
        self.concluded[slab.rows] = True


def _judged(outcome: Outcome, first_loss: Any) -> np.ndarray:
    status, loss = np.asarray(outcome.status), np.asarray(outcome.values["loss"])
    with np.errstate(all="ignore"):
        return np.where(looks_diverged(status, loss, np.asarray(first_loss)), np.int32(Status.DIVERGED), status)


def _placed(leaf: Any, device: Any) -> Any:
    if isinstance(leaf, Column) or device is None:
        return leaf
    there = leaf.devices() == {device} if isinstance(leaf, jax.Array) else leaf.nbytes <= RESIDENT_BYTES
    return leaf if there else jax.device_put(leaf, device)
