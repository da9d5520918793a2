"""One slab of a fleet's runs on one device: unparked, put through stages, and parked again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.compile.programs import Arguments
from gdjax.compile.stages import Controls, Stage
from gdjax.data.chunks import rows_of
from gdjax.engine.accumulator import Tally
from gdjax.engine.group import Fleet
from gdjax.engine.pacing import Stopwatch
from gdjax.engine.parking import Slab
from gdjax.pytree import Column, PyTree
from gdjax.run.history import is_costly
from gdjax.run.outcome import Outcome, judged_status
from gdjax.run.status import RUNNING
from gdjax.run.step import Run


class Voyage:
    """It keeps the runs on the device between calls, and they change in the fleet only when it parks them."""

    def __init__(self, fleet: Fleet, slab: Slab, clock: int, verifying: bool = False) -> None:
        self.verifying = verifying
        self.fleet, self.slab, self.clock, self.programs = fleet, slab, clock, fleet.programs
        self.run: Run | None = None
        self.totals: PyTree = None  # of the last pass over streamed data
        self.verification: PyTree = None
        self.device: Any = None
        self._given: list[Any] = []
        self._stopwatch = Stopwatch(self.programs, fleet.job, len(slab.tiles))

    def board(self, device: Any) -> Voyage:
        """Begins the runs on `device`, or unparks them there."""
        fleet, self.device = self.fleet, device
        self._given = list(map(self._own, fleet.leaves_on(device), fleet.blueprint.slots))
        if self.clock < 0:
            self.run = self.call(fleet.stages.begin)
        else:
            self.run = fleet.state.treedef.unflatten(fleet.state.take(self.slab))
        self.verification = self.programs.blank_verification() if self.verifying else None
        return self

    def call(self, stage: Stage, *controls: Any, block: PyTree = None) -> PyTree:
        totals = stage.totals and (self.totals if self.fleet.job.source else self._shared_pass(stage.totals))
        return self._call(stage, controls, block, totals)

    def _call(self, stage: Stage, controls: tuple[Any, ...], block: PyTree, totals: PyTree) -> PyTree:
        packed = self.programs.packed(Controls(len(self.slab.tiles), *controls))
        verification = self.verification if stage.verifies else None
        arguments = Arguments(self._given, jax.tree.leaves(self.run), packed, block, totals, verification)
        return self.programs.call(stage, self.device, arguments)

    def advance(self, until: int, halted: Callable[[], Any], block: PyTree = None) -> None:
        """Calls short enough for Ctrl-C and time limits. Whatever happens, a run is evaluated at its start."""
        fleet, programs, slab = self.fleet, self.programs, self.slab
        while ((going := not halted()) and self.clock < until) or self.clock < 0:
            first = int(np.searchsorted(fleet.marks, self.clock, "right"))
            marks = fleet.marks[first : first + programs.marks]
            end = min(until, self.clock + 1) if fleet.stages.advance.totals else until
            end = self._stopwatch.start(self.clock, end if going else 0, marks)
            marks = marks[: np.searchsorted(marks, end) + 1]
            live = self.status == RUNNING  # a tile that has ended records blanks, which must not erase its last point
            self.run, records, steps = self.call(fleet.stages.advance, self.clock, end, len(marks), marks, block=block)
            self._stopwatch.stop(int(np.asarray(steps).sum()))  # reading them waits for the device
            self.clock = end
            for table, new in zip(jax.tree.leaves(fleet.records), jax.tree.leaves(records)):
                table[slab.rows[live], first : first + len(marks)] = slab.unpack(new)[live, : len(marks)]
            if self.status.all():
                return

    def verify(self) -> bool:
        """Takes paused runs some way through the second-order test. Returns whether any has a way to go."""
        assert self.fleet.stages.verify is not None
        evaluations = 1 if self.fleet.job.source else self._stopwatch.evaluations
        self.run, self.verification = self.call(self.fleet.stages.verify, 0, 0, evaluations)
        return bool((self.status < RUNNING).any())

    @property
    def status(self) -> np.ndarray:
        assert self.run is not None
        return self.slab.unpack(self.run.status)

    def park(self) -> None:
        assert self.run is not None
        fleet, rows, status = self.fleet, self.slab.rows, self.status
        fleet.state.put(self.slab, self.run)
        fleet.clock[rows], fleet.status[rows], fleet.concluded[rows] = self.clock, status, False
        if fleet.stages.verify:  # a run goes on from the step at which it paused, and is behind until it is tested
            steps, paused = self.slab.unpack(self.run.steps), status < RUNNING
            own = paused | self.verifying
            fleet.clock[rows[own]] = np.maximum(steps - paused, 0)[own]

    def measured(self) -> Outcome:
        assert self.fleet.stages.conclude is not None
        return self.call(self.fleet.stages.conclude)

    def doubts(self, outcome: Outcome) -> bool:
        """Whether a run seems to have diverged only beside its first batch's loss, which may be unusually low."""
        changed = self._judged(outcome) != np.asarray(outcome.status)
        return not self.fleet.job.problem.knows_loss and bool(self.slab.unpack(changed).any())

    def _judged(self, outcome: Outcome, at_start: Outcome | None = None) -> np.ndarray:
        assert self.run is not None
        first_loss = self.run.first_loss if at_start is None else at_start.values["loss"]
        return judged_status(self.fleet.job.problem, outcome, self.run, first_loss)

    def settle(self, outcome: Outcome, at_start: Outcome | None) -> None:
        assert self.fleet.outcomes is not None
        status = self._judged(outcome)
        if at_start is not None:  # for the doubted alone: which runs share a slab depends on timing
            status = np.where(status == np.asarray(outcome.status), status, self._judged(outcome, at_start))
        self.fleet.outcomes.put(self.slab, outcome._replace(status=status))
        self._record_last_points()
        self.fleet.concluded[self.slab.rows] = True

    def _record_last_points(self) -> None:
        """Fills in the history of the runs that stand between two marks, where `advance` makes no pass."""
        fleet, slab, stage = self.fleet, self.slab, self.fleet.stages.advance
        if not fleet.records or not is_costly(fleet.job.problem):
            return
        assert self.run is not None
        slots = np.searchsorted(fleet.marks, slab.unpack(self.run.steps))
        blank = np.ones(len(slots), bool)
        for name in fleet.records.keys() - {"params"}:
            blank &= np.isnan(fleet.records[name][slab.rows, slots])
        if blank.any():
            _, records, _ = self._call(stage, (0, 0, 1, [1]), *self.programs.blank_feed(stage))
            for table, new in zip(jax.tree.leaves(fleet.records), jax.tree.leaves(records)):
                table[slab.rows[blank], slots[blank]] = slab.unpack(new)[blank, 0]

    def _shared_pass(self, stage: Stage) -> PyTree:
        """A lone run leaves the other cores free to take some of the rows."""
        problem, tally = self.fleet.job.problem, Tally(self, stage)
        rows, size = rows_of(problem.data), problem.form.pass_chunk or 0
        chunks = -(-rows // (size * self.fleet.plan.parts))
        self.fleet.site.run([tally.task(row, chunks) for row in range(0, rows, chunks * size)], lambda: None)
        tally.gather()
        return tally.totals

    def _own(self, leaf: Any, slot: Any) -> Any:
        if not isinstance(leaf, Column):
            return leaf
        by_tile = self.programs.by_tile(slot)
        places = self.fleet.job.places[leaf.dim][self.slab.tiles[:, 0] if by_tile else self.slab.rows]
        return self.slab.pack(leaf.values, leaf.index[places], by_tile)


class Errand(NamedTuple):
    """What the scheduler asks of one fleet in a round."""

    fleet: Fleet
    limit: int
    mine: np.ndarray  # the runs that this process takes
    halted: Callable[[], Any]

    @property
    def behind(self) -> np.ndarray:
        """The runs that have steps to take."""
        fleet = self.fleet
        return (fleet.status == RUNNING) & ~fleet.pruned & (fleet.clock < self.limit) & self.mine

    def paused_voyages(self) -> list[Voyage]:
        """The runs that await the second-order test."""
        fleet = self.fleet
        if fleet.stages.verify is None or self.halted():
            return []
        rows = np.flatnonzero((fleet.status < RUNNING) & fleet.live & self.mine)
        if self.behind.any():  # more may pause, and a part-filled tile costs as much as a full one
            rows = rows[: len(rows) - len(rows) % fleet.plan.width]
        slabs = fleet.slabs(rows)
        if slabs:
            fleet.compile_verification()
        return [Voyage(fleet, slab, 0, verifying=True) for slab in slabs]
