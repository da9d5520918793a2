"""The runs of one job: where each stands, and what is known of it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from gdjax.data.chunks import rows_of
from gdjax.engine.blueprint import blueprint_of
from gdjax.engine.job import Job
from gdjax.engine.pacing import Pace
from gdjax.engine.parking import Slab, Solo, Table, slabs_of
from gdjax.engine.plan import Plan, Work, filled, make_plan
from gdjax.engine.programs import Programs
from gdjax.engine.site import Site
from gdjax.engine.spacing import spacing_of
from gdjax.engine.stages import stages_of
from gdjax.pytree import Column, PyTree, tree_bytes
from gdjax.run.outcome import Outcome, conclude, judged_status
from gdjax.run.status import RUNNING

REPLAN_SECONDS = 0.02  # of estimated waste, below which a narrower plan is not worth compiling
RESIDENT_BYTES = 2**12  # a larger shared array is put on each device once, and not sent with every call


class Fleet:
    def __init__(self, job: Job, site: Site, width: int | None, solo: bool = False) -> None:
        self.job, self.site, self.solo, self._width = job, site, solo, width
        self.blueprint, self._leaves = blueprint_of(job)
        self.plans: list[tuple[int, Plan]] = [(-1, self._plan(job.runs, job.cohort))]  # each from the step after
        self.spacing = spacing_of(job, self.blueprint, self.plans[0][1].width)
        self._resident: dict[Any, list[Any]] = {}
        self.stages, self.pace = stages_of(job), Pace()

    @property
    def programs(self) -> Programs:
        return Programs.of(self.blueprint, self.plans[-1][1])

    @property
    def needs_solitude(self) -> bool:
        """jaxlib hands a batch of factorizations to XLA's threads and waits on one of them, so two at once can hang."""
        plan = self.plans[0][1]
        return plan.backend == "cpu" and plan.width * self.blueprint.costs[0].factorizations > 1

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
        self.rung_cost = np.full(runs, np.nan)  # what pruning measured at the last rung
        self.state = (Solo if self.solo else Table)(self.blueprint.run, runs)
        self.records = jax.tree.map(lambda a: np.zeros((runs, len(self.marks), *a.shape), a.dtype), self._record_shapes)
        self.outcomes: Table | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        """All that changes as the runs advance, with one entry a run. These are not copies."""
        marks = {"clock": self.clock, "status": self.status, "pruned": self.pruned, "concluded": self.concluded}
        marks["rung_cost"] = self.rung_cost
        tables = {"state": self.state} | ({"outcome": self.outcomes} if self.outcomes else {})
        columns = {f"{name}{i}": a for name, table in tables.items() for i, a in enumerate(table.columns())}
        return marks | columns | {f"record{i}": a for i, a in enumerate(jax.tree.leaves(self.records))}

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        """Takes up what `arrays` gave. A larger budget has more marks, and the saved records are the first."""
        for name, array in self.arrays().items():
            if array.size:
                overlap = tuple(slice(min(sizes)) for sizes in zip(array.shape, saved[name].shape))
                array[overlap] = saved[name][overlap]

    def compile(self, copies: dict[Any, Any]) -> list[Future[Any]]:
        """Starts compiling, and puts shared arrays on the devices. Fleets that share `copies` share those too."""
        devices = dict.fromkeys(self.site.lanes[: 1 if self.solo else None])
        futures = [self.programs.compile(stage, device) for stage in self.stages.all for device in devices]
        if self.stages.conclude and self.outcomes is None:
            self.outcomes = (Solo if self.solo else Table)(self.programs.shapes(self.stages.conclude), self.job.runs)
        for device in devices:
            if device not in self._resident:
                self._resident[device] = [_placed(leaf, device, copies) for leaf in self._leaves]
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
        idle = 1 - filled(together, plan.width)
        seconds = 1e-9 * plan.step_nanoseconds * (self.job.budget - step) * -(-together // plan.width)
        if (
            idle >= 0.4
            and idle * seconds >= REPLAN_SECONDS
            and (better := self._plan(len(rows), cohort)).width < plan.width
        ):
            self.plans.append((step, better))

    def slabs(self, rows: np.ndarray) -> list[Slab]:
        if self.solo or not len(rows):
            return [Slab(rows[None], self.plans[-1][1])] * len(rows)
        return slabs_of(rows, self.job.cohort, self.plans[-1][1], len(self.site.lanes))

    def leaves_on(self, device: Any) -> list[Any]:
        return self._resident[device]

    @property
    def outcome(self) -> Outcome:
        """Of concluded runs. The status is still RUNNING for those that nothing within them stopped."""
        if self.outcomes is not None:
            return self.outcomes.tree
        outcome = conclude(self.job.problem, self.state.tree)
        return outcome._replace(status=judged_status(outcome, self.state.tree.first_loss))

    def _plan(self, runs: int, cohort: int) -> Plan:
        blueprint, sampler = self.blueprint, self.job.problem.form.sampler
        data = blueprint.data
        batch_bytes = tree_bytes(data) // rows_of(data) * sampler.batch_size if sampler else 0
        sizes = blueprint.state_bytes, batch_bytes, blueprint.cohort_bytes
        work = Work(runs, cohort, *blueprint.costs, *sizes, blueprint.flips)
        plan = make_plan(work, self.site.hardware, 1 if self.solo else self._width)
        return dataclasses.replace(plan, fused=False, flipped=False) if self.site.sharded else plan

    @functools.cached_property
    def _record_shapes(self) -> PyTree:
        form, run = self.job.problem.form, self.blueprint.run
        return {n: jax.eval_shape(form.skeleton.narrow, run.x) if n == "params" else run.loss for n in form.recorded}


def _placed(leaf: Any, device: Any, copies: dict[Any, Any]) -> Any:
    if isinstance(leaf, Column) or device is None:
        return leaf
    there = leaf.devices() == {device} if isinstance(leaf, jax.Array) else leaf.nbytes <= RESIDENT_BYTES
    if not there and (id(leaf), device) not in copies:
        copies[id(leaf), device] = jax.device_put(leaf, device)
    return leaf if there else copies[id(leaf), device]
