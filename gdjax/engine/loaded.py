"""One tile set on one device: loaded, put through stages, and parked again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.compile.programs import Arguments
from gdjax.compile.stages import Controls, Stage
from gdjax.data.chunks import rows_of
from gdjax.engine.accumulator import PassAccumulator
from gdjax.engine.group import RunGroup
from gdjax.engine.pacing import Stopwatch
from gdjax.engine.parking import TileSet
from gdjax.pytree import Column, PyTree
from gdjax.run.history import is_costly
from gdjax.run.outcome import Outcome, judged_status
from gdjax.run.status import RUNNING
from gdjax.run.step import RunState, paused_at_budget


class LoadedTiles:
    """A tile set's runs, kept on a device between compiled calls. The group sees their changes only after `park`."""

    def __init__(self, group: RunGroup, tile_set: TileSet, clock: int, verifying: bool = False) -> None:
        self.verifying = verifying
        self.group, self.tile_set, self.clock, self.programs = group, tile_set, clock, group.programs
        self.run: RunState | None = None
        self.totals: PyTree = None  # the totals of the last pass over streamed data
        self.verification: PyTree = None
        self.device: Any = None
        self._given: list[Any] = []
        self._stopwatch = Stopwatch(self.programs, group.job, len(tile_set.tiles))

    def load(self, device: Any) -> LoadedTiles:
        """Initializes the runs on `device`, or copies their parked state there."""
        group, self.device = self.group, device
        self._given = list(map(self._own, group.leaves_on(device), group.signature.slots))
        if self.clock < 0:
            self.run = self.call(group.stages.begin)
        else:
            self.run = group.state.treedef.unflatten(group.state.take(self.tile_set))
        self.verification = self.programs.blank_verification() if self.verifying else None
        return self

    def call(self, stage: Stage, *controls: Any, block: PyTree = None) -> PyTree:
        totals = stage.totals and (self.totals if self.group.job.source else self._shared_pass(stage.totals))
        return self._call(stage, controls, block, totals)

    def _call(self, stage: Stage, controls: tuple[Any, ...], block: PyTree, totals: PyTree) -> PyTree:
        packed = self.programs.packed(Controls(len(self.tile_set.tiles), *controls))
        verification = self.verification if stage.verifies else None
        arguments = Arguments(self._given, jax.tree.leaves(self.run), packed, block, totals, verification)
        return self.programs.call(stage, self.device, arguments)

    def advance(self, until: int, halted: Callable[[], Any], block: PyTree = None) -> None:
        """Steps to `until`, in calls short enough for Ctrl-C and time limits. Step 0 is taken even if `halted`."""
        group, programs, tile_set = self.group, self.programs, self.tile_set
        while ((going := not halted()) and self.clock < until) or self.clock < 0:
            first = int(np.searchsorted(group.marks, self.clock, "right"))
            marks = group.marks[first : first + programs.marks]
            end = min(until, self.clock + 1) if group.stages.advance.totals else until
            end = self._stopwatch.start(self.clock, end if going else 0, marks)
            marks = marks[: np.searchsorted(marks, end) + 1]
            live = self.status == RUNNING  # a tile that has ended records blanks, which must not erase its last point
            self.run, records, steps = self.call(group.stages.advance, self.clock, end, len(marks), marks, block=block)
            self._stopwatch.stop(int(np.asarray(steps).sum()))  # reading them waits for the device
            self.clock = end
            for table, new in zip(jax.tree.leaves(group.records), jax.tree.leaves(records)):
                table[tile_set.rows[live], first : first + len(marks)] = tile_set.unpack(new)[live, : len(marks)]
            if self.status.all():
                return

    def verify(self) -> bool:
        """Advances the second-order test of the paused runs by one call. Returns whether any test is unfinished."""
        assert self.group.stages.verify is not None
        evaluations = 1 if self.group.job.source else self._stopwatch.evaluations
        self.run, self.verification = self.call(self.group.stages.verify, 0, 0, evaluations)
        return bool((self.status < RUNNING).any())

    @property
    def status(self) -> np.ndarray:
        assert self.run is not None
        return self.tile_set.unpack(self.run.status)

    def park(self) -> None:
        assert self.run is not None
        if self.clock == self.group.job.budget and self.group.job.problem.config.check_every > 1:
            counters = {name: getattr(self.run, name) for name in ("status", "steps", "sizes", "trigger")}
            on_host = paused_at_budget(self.group.job.problem, self.run.replace(**jax.device_get(counters)))
            self.run = self.run.replace(status=on_host.status)
        group, rows, status = self.group, self.tile_set.rows, self.status
        group.state.put(self.tile_set, self.run)
        group.clock[rows], group.status[rows], group.finalized[rows] = self.clock, status, False
        if group.stages.verify:  # a run goes on from the step at which it paused, and is behind until it is tested
            steps, paused = self.tile_set.unpack(self.run.steps), status < RUNNING
            own = paused | self.verifying
            group.clock[rows[own]] = np.maximum(steps - paused, 0)[own]

    def measured(self) -> Outcome:
        assert self.group.stages.finalize is not None
        return self.call(self.group.stages.finalize)

    def needs_divergence_check(self, outcome: Outcome) -> bool:
        """Whether a run counts as diverged only against its first batch's loss, which may be unusually low."""
        changed = self._judged(outcome) != np.asarray(outcome.status)
        return not self.group.job.problem.knows_loss and bool(self.tile_set.unpack(changed).any())

    def _judged(self, outcome: Outcome, at_start: Outcome | None = None) -> np.ndarray:
        assert self.run is not None
        first_loss = self.run.first_loss if at_start is None else at_start.values["loss"]
        return judged_status(self.group.job.problem, outcome, self.run, first_loss)

    def store_outcome(self, outcome: Outcome, at_start: Outcome | None) -> None:
        assert self.group.outcomes is not None
        status = self._judged(outcome)
        if at_start is not None:  # only for the suspect runs, since which runs share a tile set depends on timing
            status = np.where(status == np.asarray(outcome.status), status, self._judged(outcome, at_start))
        self.group.outcomes.put(self.tile_set, outcome._replace(status=status))
        self._record_last_points()
        self.group.finalized[self.tile_set.rows] = True

    def _record_last_points(self) -> None:
        """Fills in the last history point of runs that are between two marks, where `advance` makes no pass."""
        group, tile_set, stage = self.group, self.tile_set, self.group.stages.advance
        if not group.records or not is_costly(group.job.problem):
            return
        assert self.run is not None
        slots = np.searchsorted(group.marks, tile_set.unpack(self.run.steps))
        blank = np.ones(len(slots), bool)
        for name in group.records.keys() - {"params"}:
            blank &= np.isnan(group.records[name][tile_set.rows, slots])
        if blank.any():
            _, records, _ = self._call(stage, (0, 0, 1, [1]), *self.programs.blank_feed(stage))
            for table, new in zip(jax.tree.leaves(group.records), jax.tree.leaves(records)):
                table[tile_set.rows[blank], slots[blank]] = tile_set.unpack(new)[blank, 0]

    def _shared_pass(self, stage: Stage) -> PyTree:
        """The totals of a lone run's pass over its data, with the rows divided among the idle cores."""
        problem, accumulator = self.group.job.problem, PassAccumulator(self, stage)
        rows, size = rows_of(problem.data), problem.config.pass_chunk or 0
        chunks = -(-rows // (size * self.group.plan.parts))
        self.group.workers.run([accumulator.task(row, chunks) for row in range(0, rows, chunks * size)], lambda: None)
        accumulator.gather()
        return accumulator.totals

    def _own(self, leaf: Any, slot: Any) -> Any:
        if not isinstance(leaf, Column):
            return leaf
        by_tile = self.programs.by_tile(slot)
        places = self.group.job.places[leaf.dim][self.tile_set.tiles[:, 0] if by_tile else self.tile_set.rows]
        return self.tile_set.pack(leaf.values, leaf.index[places], by_tile)


class WorkItem(NamedTuple):
    """What the scheduler asks of one group in a round: to advance its runs to step `limit`."""

    group: RunGroup
    limit: int
    mine: np.ndarray  # a mask of the runs that this process takes
    halted: Callable[[], Any]

    @property
    def behind(self) -> np.ndarray:
        """A mask of this process's running runs that are short of `limit`."""
        group = self.group
        return (group.status == RUNNING) & ~group.pruned & (group.clock < self.limit) & self.mine

    def paused_tiles(self) -> list[LoadedTiles]:
        """The runs that await the second-order test, in tile sets that are ready to load."""
        group = self.group
        if group.stages.verify is None or self.halted():
            return []
        rows = np.flatnonzero((group.status < RUNNING) & group.live & self.mine)
        if self.behind.any():  # more may pause, and a part-filled tile costs as much as a full one
            rows = rows[: len(rows) - len(rows) % group.plan.width]
        tile_sets = group.tile_sets(rows)
        if tile_sets:
            group.compile_verification()
        return [LoadedTiles(group, tile_set, 0, verifying=True) for tile_set in tile_sets]
