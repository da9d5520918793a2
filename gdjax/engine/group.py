"""The runs of one job: their state, step, status, history and outcome."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from gdjax.compile.cpu.factorizations import FACTORIZATIONS
from gdjax.compile.planning import Pinned, plan_for
from gdjax.compile.programs import Programs
from gdjax.compile.signature import signature_of
from gdjax.compile.spacing import spacing_of
from gdjax.compile.stages import RESTART, Stages, stages_of
from gdjax.engine.memory import free_memory
from gdjax.engine.pacing import Pace
from gdjax.engine.parking import DeviceStore, HostStore, TileSet, tile_sets_of
from gdjax.engine.workers import Workers
from gdjax.pytree import Column, PyTree, is_key, tree_bytes
from gdjax.run.history import finished_history, record_shapes
from gdjax.run.job import Job
from gdjax.run.outcome import Outcome, assemble, finalize, judged_status
from gdjax.run.packing import Packed
from gdjax.run.result import Result
from gdjax.run.status import RUNNING, Status
from gdjax.run.step import as_best

RESIDENT_BYTES = 2**12  # a larger shared array is put on each device once, and not sent with every call
UNCHECKED_BYTES = 2**25  # of results, below which asking how much memory is free would only take time


class RunGroup:
    def __init__(
        self, job: Job, workers: Workers, pinned: Pinned = (), solo: bool = False, together: float = 1
    ) -> None:
        """`together` is the share of the runs that will be live at once, for most of the time."""
        self.job, self.workers, self.solo = job, workers, solo
        self.signature, self._leaves = signature_of(job)
        self.plan = plan_for(
            job, self.signature, workers.hardware, pinned, solo=solo, sharded=workers.sharded, together=together
        )
        self.spacing = spacing_of(job, self.signature, self.plan.burst)
        self.first_row = 0  # the row that the first run had in its own sweep, if it is being run again
        self._resident: dict[Any, list[Any]] = {}
        self._programs: Programs | None = None
        self.compiling: list[Future[Any]] = []  # the programs that the first round needs, until they are ready
        self._verifiers: list[Future[Any]] = []
        self.needs_walk = self._walks = False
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
        self.suspended, self.finalized = np.zeros(runs, bool), np.zeros(runs, bool)
        self.restarted = np.zeros(runs, bool)  # whether step 0 is taken from the parked point, and not the job's start
        self.state = (DeviceStore if self.solo else HostStore)(self.signature.run, runs)
        # In memory the marks come first, so that those which no run reaches are never touched.
        self.records = jax.tree.map(
            lambda like: np.zeros((len(self.marks), runs, *like.shape), like.dtype).swapaxes(0, 1), self._record_shapes
        )
        self.outcomes: HostStore | None = None

    def columns(self) -> dict[str, PyTree]:
        """All that changes as the runs advance, as host arrays with one entry a run. They are not copies."""
        return {
            "clock": self.clock,
            "status": self.status,
            "suspended": self.suspended,
            "finalized": self.finalized,
            "restarted": self.restarted,
            "run": self.state.columns(),
            "outcome": self.outcomes and self.outcomes.columns(),
            "history": self.records,
        }

    def stored_columns(self) -> dict[str, PyTree]:
        """What a checkpoint holds."""
        return self.columns()

    def restart(self) -> None:
        """Makes every run begin afresh, from the point in its parked state."""
        self.compiling = [self.programs.compile(RESTART, device) for device in self._resident]
        self.clock[:], self.status[:], self.restarted[:] = -1, RUNNING, True

    def compile(self, copies: dict[Any, Any]) -> None:
        """Starts compiling, and puts shared arrays on the devices. Groups given one `copies` share those arrays."""
        devices = dict.fromkeys(self.workers.lanes[: 1 if self.solo else None])
        stages = [stage for stage in self.stages.all if not stage.verifies]
        self.compiling = [self.programs.compile(stage, device) for stage in stages for device in devices]
        if self.stages.finalize:
            store = DeviceStore if self.solo else HostStore
            self.outcomes = store(self.programs.shapes(self.stages.finalize), self.job.runs)
        self._resident = {device: [_placed(leaf, device, copies) for leaf in self._leaves] for device in devices}
        # A line search nearly always reaches the second-order test, so that compiles while the runs advance. Most runs
        # of other rules never do, and a second-order rule mostly proves its own minimum.
        traits = self.job.problem.rule.traits
        if traits.searches and traits.evaluations == 1:
            self.compile_verification()

    @property
    def is_compiled(self) -> bool:
        while self.compiling and self.compiling[-1].done():
            self.compiling.pop().result()
        return not self.compiling

    def compile_verification(self) -> None:
        walk = self.stages.walk
        self._walks = self.needs_walk or walk in self.programs.kept.shapes  # an earlier call has made its program
        stages = [stage for stage in self.stages.all if stage.verifies and (stage != walk or self._walks)]
        self._verifiers = [self.programs.compile(stage, device) for stage in stages for device in self._resident]

    @property
    def awaits_walk(self) -> bool:
        """Whether some run needs the test's second phase, and `compile_verification` has yet to hear of it."""
        return self.needs_walk and not self._walks

    @property
    def can_verify(self) -> bool:
        """Whether the second-order test is compiled, so that a worker can make it."""
        return bool(self._verifiers) and all(future.done() for future in self._verifiers)

    def behind(self, limit: int) -> np.ndarray:
        """A mask of the runs that must go on to reach step `limit`."""
        return (self.status <= RUNNING) & (self.clock < limit) & ~self.suspended

    @property
    def has_begun(self) -> bool:
        return bool(self.clock.min() >= 0)

    @property
    def unfinished(self) -> np.ndarray:
        """A mask of the runs that have steps left to take, suspended or not."""
        return (self.status <= RUNNING) & (self.clock < self.job.budget)

    @property
    def unmeasured(self) -> np.ndarray:
        """A mask of the runs that have moved since their outcome was last measured."""
        return ~self.finalized & (self.outcomes is not None)

    def tile_sets(self, rows: np.ndarray) -> list[TileSet]:
        if self.solo or not len(rows):
            return [TileSet(rows[None], self.plan)] * len(rows)
        return tile_sets_of(rows, self.job.cohort, self.plan, len(self.workers.lanes), self.first_row)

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

    @property
    def steps(self) -> np.ndarray:
        return np.asarray(self.state.tree.steps).reshape(-1)

    @property
    def slots(self) -> int:
        """Of a whole history. A result with several runs has only those that some run reached."""
        return len(self.marks)

    @property
    def limits(self) -> np.ndarray:
        """For each run, the step at which it was stopped from outside, or else the budget."""
        return np.where(self.status == RUNNING, self.clock, self.job.budget)

    def result(self, halt: int) -> Result:
        """One run's result if the group is `solo`, and else a result whose arrays have one entry a run.

        `halt` is the status of the runs that were stopped from outside.
        """
        outcome = self.outcome
        return self._assembled(outcome, np.where(outcome.status == RUNNING, self._stopped(halt), outcome.status))

    def result_so_far(self) -> Result:
        """Like `result`, between two rounds. The history of a run that goes on ends at the last mark that it passed."""
        outcome, slots = self.outcome, np.searchsorted(self.marks, np.minimum(self.clock, self.steps), "right") - 1
        if self.unmeasured.any():
            outcome = self._from_history(outcome, slots)
        status = np.where(self.unfinished | (outcome.status == RUNNING), self._stopped(RUNNING), outcome.status)
        reached = np.where(self.unfinished | self.unmeasured, self.marks[slots], self.steps)
        return self._assembled(outcome, np.where(self.unmeasured, RUNNING, status), reached)

    def _stopped(self, halt: int) -> np.ndarray:
        return np.where(self.suspended, Status.PRUNED, np.where(self.clock < self.job.budget, halt, Status.MAX_STEPS))

    def _from_history(self, outcome: Outcome, slots: np.ndarray) -> Outcome:
        """`outcome`, with each unmeasured run's last point and the values in this slot of its history."""
        unmeasured, rows = self.unmeasured[0] if self.solo else self.unmeasured, np.arange(self.job.runs)

        def replaced(old: Any, new: Any = np.nan) -> Any:
            mask = unmeasured.reshape(unmeasured.shape + (1,) * (old.ndim - unmeasured.ndim))
            return new if is_key(new) else np.where(mask, new, old)

        latest = jax.tree.map(lambda table: table[0, slots[0]] if self.solo else table[rows, slots], self.records)
        values = {
            name: jax.tree.map(replaced, old, latest[name]) if name in latest else jax.tree.map(replaced, old)
            for name, old in outcome.values.items()
        }
        run = self.state.tree
        kept = outcome.kept and jax.tree.map(replaced, outcome.kept, as_best(self.job.problem, run, None, run.loss))
        x = jax.tree.map(replaced, outcome.x, run.point)
        return outcome._replace(x=x, values=values, kept=kept, kept_step=kept and kept.step)

    def _assembled(self, outcome: Outcome, status: np.ndarray, recorded_steps: np.ndarray | None = None) -> Result:
        problem, run, steps = self.job.problem, self.state.tree, self.steps
        slots = len(self.marks) if self.solo else 1 + np.searchsorted(self.marks, steps.max())
        records = jax.tree.map(lambda table: table[:, :slots], self.records)
        history = finished_history(records, self.marks[:slots], steps if recorded_steps is None else recorded_steps)
        if not self.solo:
            return assemble(problem, run, outcome._replace(status=status.astype(np.int32)), history)
        result = assemble(problem, run.replace(steps=steps[0]), outcome, jax.tree.map(lambda a: a[0], history))
        if isinstance(outcome.x, Packed):  # it was unpacked on the host
            params = jax.tree.map(lambda a: jax.device_put(a) if isinstance(a, np.ndarray) else a, result.params)
            result = result.replace(params=params)
        return result.replace(steps=int(steps[0]), status=Status(status[0]))

    @functools.cached_property
    def _record_shapes(self) -> PyTree:
        return record_shapes(self.signature.problem, self.signature.run)


def allocate(groups: Sequence[RunGroup]) -> None:
    """Allocates the groups' arrays, or refuses results that cannot fit in memory."""
    state_bytes, history_bytes = map(sum, zip(*(group.bytes_needed for group in groups)))
    total, runs = state_bytes + history_bytes, sum(group.job.runs for group in groups)
    try:
        if total > UNCHECKED_BYTES and total > free_memory():
            raise MemoryError
        for group in groups:
            group.allocate()  # a process's own memory limit shows only here
    except MemoryError:
        size, state, history = (tqdm.format_sizeof(count, "B") for count in (total, state_bytes, history_bytes))
        raise MemoryError(
            f"The results of {runs:,} run{'s' * (runs != 1)} need {size}, more memory than is free: {state} of "
            f"parameters and rule state, and {history} of history. Use fewer runs or a smaller model, or keep less "
            "history with a larger record_every or record_every=0."
        ) from None


def _placed(leaf: Any, device: Any, copies: dict[Any, Any]) -> Any:
    if isinstance(leaf, Column) or device is None:
        return leaf
    there = leaf.devices() == {device} if isinstance(leaf, jax.Array) else leaf.nbytes <= RESIDENT_BYTES
    if not there and (id(leaf), device) not in copies:
        copies[id(leaf), device] = jax.device_put(leaf, device)
    return leaf if there else copies[id(leaf), device]
