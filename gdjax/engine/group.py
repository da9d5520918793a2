"""The runs of one job: their state, step, status, history and outcome."""

from __future__ import annotations

import functools
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from gdjax.compile.cpu.factorizations import FACTORIZATIONS
from gdjax.compile.planning import plan_for
from gdjax.compile.programs import Programs
from gdjax.compile.signature import signature_of
from gdjax.compile.spacing import spacing_of
from gdjax.compile.stages import Stages, stages_of
from gdjax.engine.pacing import Pace
from gdjax.engine.parking import DeviceStore, HostStore, TileSet, tile_sets_of
from gdjax.engine.workers import Workers
from gdjax.pytree import Column, PyTree, tree_bytes
from gdjax.run.job import Job
from gdjax.run.outcome import Outcome, finalize, judged_status
from gdjax.run.status import RUNNING

RESIDENT_BYTES = 2**12  # a larger shared array is put on each device once, and not sent with every call


class RunGroup:
    def __init__(self, job: Job, workers: Workers, width: int | None, solo: bool = False, together: float = 1) -> None:
        """`together` is the share of the runs that will be live at once, for most of the time."""
        self.job, self.workers, self.solo = job, workers, solo
        self.signature, self._leaves = signature_of(job)
        self.plan = plan_for(
            job, self.signature, workers.hardware, width, solo=solo, sharded=workers.sharded, together=together
        )
        self.spacing = spacing_of(job, self.signature, self.plan.width)
        self._resident: dict[Any, list[Any]] = {}
        self._programs: Programs | None = None
        self.pace = Pace()

    @functools.cached_property
    def stages(self) -> Stages:
        return stages_of(self.job, self.plan.parts > 1)

    @property
    def programs(self) -> Programs:
        if self._programs is None or self._programs.plan is not self.plan:  # a replay or a checkpoint sets the plan
            self._programs = Programs(self.signature, self.plan)
        return self._programs

    @property
    def factorizes(self) -> bool:
        """Whether any of the user's functions calls LAPACK."""
        return not self.signature.user_primitives.isdisjoint(FACTORIZATIONS)

    @property
    def bytes_needed(self) -> tuple[int, int]:
        """The bytes for the runs' state and for their history. Results are copied once as they are assembled."""
        state = self.signature.state_bytes + tree_bytes(self.signature.run.x) + 48 + 12 * len(self.job.choices)
        history = 2 * tree_bytes(self._record_shapes) * self.spacing.count(self.job.budget)
        return self.job.runs * state, self.job.runs * history

    def allocate(self) -> None:
        runs = self.job.runs
        self.marks = self.spacing.marks(self.job.budget)
        self.clock, self.status = np.full(runs, -1, np.int32), np.full(runs, RUNNING, np.int32)
        self.pruned, self.finalized = np.zeros(runs, bool), np.zeros(runs, bool)
        self.rung_cost = np.full(runs, np.nan)  # what pruning measured at the first rung
        self.state = (DeviceStore if self.solo else HostStore)(self.signature.run, runs)
        self.records = jax.tree.map(lambda a: np.zeros((runs, len(self.marks), *a.shape), a.dtype), self._record_shapes)
        self.outcomes: HostStore | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        """Every array that changes as the runs advance, with one entry a run. These are not copies."""
        marks = {"clock": self.clock, "status": self.status, "pruned": self.pruned, "concluded": self.finalized}
        marks["rung_cost"] = self.rung_cost
        tables = {"state": self.state} | ({"outcome": self.outcomes} if self.outcomes else {})
        columns = {f"{name}{i}": a for name, table in tables.items() for i, a in enumerate(table.columns())}
        return marks | columns | {f"record{i}": a for i, a in enumerate(jax.tree.leaves(self.records))}

    def compile(self, copies: dict[Any, Any]) -> list[Future[Any]]:
        """Starts compiling, and puts shared arrays on the devices. Groups given one `copies` share those arrays."""
        devices = dict.fromkeys(self.workers.lanes[: 1 if self.solo else None])
        # A line search nearly always reaches the second-order test, and most runs of other rules never do.
        stages = [stage for stage in self.stages.all if not stage.verifies or self.job.problem.rule.traits.searches]
        futures = [self.programs.compile(stage, device) for stage in stages for device in devices]
        if self.stages.finalize and self.outcomes is None:
            self.outcomes = (DeviceStore if self.solo else HostStore)(
                self.programs.shapes(self.stages.finalize), self.job.runs
            )
        for device in devices:
            if device not in self._resident:
                self._resident[device] = [_placed(leaf, device, copies) for leaf in self._leaves]
        return futures

    def compile_verification(self) -> None:
        for stage in self.stages.all:
            for device in self._resident if stage.verifies else ():
                self.programs.compile(stage, device)

    @property
    def live(self) -> np.ndarray:
        return (self.status <= RUNNING) & ~self.pruned

    @property
    def unfinished(self) -> np.ndarray:
        """A mask of the runs that have steps left to take, pruned or not."""
        return (self.status <= RUNNING) & (self.clock < self.job.budget)

    @property
    def unmeasured(self) -> np.ndarray:
        """A mask of the runs that have moved since their outcome was last measured."""
        return ~self.finalized & (self.outcomes is not None)

    def tile_sets(self, rows: np.ndarray) -> list[TileSet]:
        if self.solo or not len(rows):
            return [TileSet(rows[None], self.plan)] * len(rows)
        return tile_sets_of(rows, self.job.cohort, self.plan, len(self.workers.lanes))

    def leaves_on(self, device: Any) -> list[Any]:
        return self._resident[device]

    @property
    def outcome(self) -> Outcome:
        """The outcome of finalized runs. The status is still RUNNING where no criterion or failure ended the run."""
        if self.outcomes is not None:
            return self.outcomes.tree
        outcome = finalize(self.job.problem, self.state.tree)
        return outcome._replace(
            status=judged_status(self.job.problem, outcome, self.state.tree, self.state.tree.first_loss)
        )

    @functools.cached_property
    def _record_shapes(self) -> PyTree:
        config, run = self.job.problem.config, self.signature.run
        return {
            n: jax.eval_shape(config.partition.narrow, run.x) if n == "params" else run.loss for n in config.recorded
        }


def _placed(leaf: Any, device: Any, copies: dict[Any, Any]) -> Any:
    if isinstance(leaf, Column) or device is None:
        return leaf
    there = leaf.devices() == {device} if isinstance(leaf, jax.Array) else leaf.nbytes <= RESIDENT_BYTES
    if not there and (id(leaf), device) not in copies:
        copies[id(leaf), device] = jax.device_put(leaf, device)
    return leaf if there else copies[id(leaf), device]
