"""One tile set on one device: loaded, put through stages, and parked again."""

from __future__ import annotations

import copy
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import numpy as np

from gdjax.compile.programs import Arguments
from gdjax.compile.stages import RESTART, Controls, Stage
from gdjax.engine.group import RunGroup
from gdjax.engine.pacing import Stopwatch
from gdjax.engine.parking import TileSet
from gdjax.pytree import Column, PyTree
from gdjax.run.history import is_costly
from gdjax.run.outcome import Outcome, judged_status
from gdjax.run.status import RUNNING
from gdjax.run.step import RunState, paused_at_budget

T = TypeVar("T")


class Request(NamedTuple):
    """Asks a feed for what a stage reads: the totals of a pass, or else the `Block` that has the next step's batch."""

    loaded: LoadedTiles
    stage: Any

    @property
    def can_wait(self) -> bool:
        """Whether the feed may answer None, which ends the round for these runs."""
        return self.stage == self.loaded.group.stages.advance and self.loaded.clock >= 0


class Block(NamedTuple):
    batches: PyTree
    last_step: float  # that it has a batch for


Fed: TypeAlias = Generator[Request, Any, T]  # a computation that a feed drives, and that ends with a T


class LoadedTiles:
    """A tile set's runs, kept on a device between compiled calls. The group sees their changes only after `park`."""

    def __init__(self, group: RunGroup, tile_set: TileSet, clock: int, device: Any) -> None:
        """Copies the runs' parked state to `device`, or with a `clock` of -1 initializes them there."""
        self.group, self.tile_set, self.clock, self.device = group, tile_set, clock, device
        self.programs = group.programs
        self._given = list(map(self._own, group.leaves_on(device), group.signature.slots))
        self._stopwatch = Stopwatch(self.programs, group.job, len(tile_set.tiles))
        self._verification: PyTree = None
        begins = clock < 0 and not group.restarted[tile_set.rows[0]]
        self.run: RunState = self._begun() if begins else group.state.treedef.unflatten(group.state.take(tile_set))
        if clock < 0 and not begins:
            self.run = self.call(RESTART)

    @property
    def status(self) -> np.ndarray:
        return self.tile_set.unpack(self.run.status)

    @property
    def was_tested(self) -> bool:
        """Whether `verify` was called. The runs that go on are then each at the step where they paused."""
        return self._verification is not None

    def call(self, stage: Stage, *controls: Any, block: PyTree = None, totals: PyTree = None) -> PyTree:
        packed = self.programs.packed(Controls(len(self.tile_set.tiles), *controls))
        verification = self._verification if stage.verifies else None
        arguments = Arguments(self._given, jax.tree.leaves(self.run), packed, block, totals, verification)
        return self.programs.call(stage, self.device, arguments)

    def advance(self, until: int, halted: Callable[[], bool]) -> Fed[None]:
        """Steps to `until`, in calls short enough for Ctrl-C and time limits. Step 0 is taken even if `halted`."""
        group, tile_set, stage, review = self.group, self.tile_set, self.group.stages.advance, self.group.stages.review
        every, block = group.job.problem.config.check_every, Block(None, -1 if stage.block else np.inf)
        while (live := self.status == RUNNING).any() and self.clock < (end := 0 if halted() else until):
            if self.clock >= block.last_step and (block := (yield Request(self, stage))) is None:
                return
            end = int(min(end, block.last_step, self.clock + 1 if stage.totals else end))
            end = min(end, (self.clock // every + 1) * every) if review else end
            first = int(np.searchsorted(group.marks, self.clock, "right"))
            marks = group.marks[first : first + self.programs.marks]
            end = self._stopwatch.start(self.clock, end, marks)
            marks = marks[: np.searchsorted(marks, end) + 1]
            totals = None
            if stage.totals and (totals := (yield Request(self, stage))) is None:
                return
            controls = self.clock, end, len(marks), marks
            self.run, records, steps = self.call(stage, *controls, block=block.batches, totals=totals)
            steps = np.asarray(steps)  # reading them waits for the device
            self._stopwatch.stop(int(steps.sum()))
            self.clock, marks = end, marks[: np.searchsorted(marks, self.clock + steps.max()) + 1]
            # A tile that has ended records blanks, which must not erase its last point.
            for table, new in zip(jax.tree.leaves(group.records), jax.tree.leaves(records)):
                table[tile_set.rows[live], first : first + len(marks)] = tile_set.unpack(new)[:, : len(marks)][live]
            if review and self.clock % every == 0:
                self.run = yield from self._fed_call(review, self.clock, False)

    def verify(self, halted: Callable[[], bool]) -> Fed[None]:
        """Makes the second-order test of the runs that have paused for it.

        A worker cannot compile. If some need a second phase that has no program yet, they stay paused for a round.
        """
        group, stages = self.group, self.group.stages
        self._verification = self.programs.blank_verification()
        if stages.walk is not None:
            self._expand(stages.verify, lambda: halted() or group.awaits_walk)
            if (self.status < RUNNING).any() and not halted():
                group.needs_walk = True
        evaluations = 1 if group.job.source else self._stopwatch.evaluations
        while (self.status < RUNNING).any() and not halted() and not group.awaits_walk:
            self.run, self._verification = yield from self._fed_call(stages.walk or stages.verify, 0, 0, evaluations)

    def park(self) -> None:
        if self.clock == self.group.job.budget and self.group.job.problem.config.check_every > 1:
            counters = {name: getattr(self.run, name) for name in ("status", "steps", "sizes", "trigger")}
            on_host = paused_at_budget(self.group.job.problem, self.run.replace(**jax.device_get(counters)))
            self.run = self.run.replace(status=on_host.status)
        group, rows, status = self.group, self.tile_set.rows, self.status
        group.state.put(self.tile_set, self.run)
        group.clock[rows], group.status[rows], group.finalized[rows] = self.clock, status, False
        if group.stages.verify:  # a run goes on from the step at which it paused, and is behind until it is tested
            steps, paused = self.tile_set.unpack(self.run.steps), status < RUNNING
            own = paused | self.was_tested
            group.clock[rows[own]] = np.maximum(steps - paused, 0)[own]

    def measure(self) -> Fed[None]:
        """Gives the group these runs' outcomes. Their parked state stays as it is."""
        group, problem, stages = self.group, self.group.job.problem, self.group.stages
        assert group.outcomes is not None
        if stages.review and problem.config.check_every > 1:
            self.run = yield from self._fed_call(stages.review, self.clock, True)
        outcome: Outcome = yield from self._fed_call(stages.finalize)
        status = judged_status(problem, outcome, self.run, self.run.first_loss)
        suspect = status != np.asarray(outcome.status)
        if not problem.knows_loss and self.tile_set.unpack(suspect).any():
            # These runs diverged only by their first batch's loss, which may be unusually low.
            first = copy.copy(self)
            first.run, first.clock = self._begun(), -1
            start = yield from first._fed_call(stages.finalize)
            status = np.where(suspect, judged_status(problem, outcome, self.run, start.values["loss"]), status)
        group.outcomes.put(self.tile_set, outcome._replace(status=status))
        self._record_last_points()
        group.finalized[self.tile_set.rows] = True

    def _expand(self, stage: Any, halted: Callable[[], bool]) -> None:
        done = self.status >= RUNNING
        while not done.all() and not halted():
            status, expansion, expanded = self.call(stage, 0, 0, self._stopwatch.evaluations)
            self.run = self.run.replace(status=status)
            self._verification = self._verification._replace(expansion=expansion)
            done |= self.tile_set.unpack(expanded)

    def _fed_call(self, stage: Any, *controls: Any) -> Fed[PyTree]:
        totals = (yield Request(self, stage)) if stage.totals else None
        return self.call(stage, *controls, totals=totals)

    def _begun(self) -> RunState:
        controls = self.programs.packed(Controls(len(self.tile_set.tiles)))
        return self.programs.call(self.group.stages.begin, self.device, Arguments(self._given, [], controls))

    def _record_last_points(self) -> None:
        """Fills in the last history point of runs that are between two marks, where `advance` makes no pass."""
        group, tile_set, stage = self.group, self.tile_set, self.group.stages.advance
        if not group.records or not is_costly(group.job.problem):
            return
        slots = np.searchsorted(group.marks, tile_set.unpack(self.run.steps))
        blank = np.ones(len(slots), bool)
        for table in jax.tree.leaves(group.records | {"params": None}):
            blank &= np.isnan(table[tile_set.rows, slots]).reshape(len(slots), -1).all(axis=1)
        if blank.any():
            block, totals = self.programs.blank_feed(stage)
            _, records, _ = self.call(stage, 0, 0, 1, [1], block=block, totals=totals)
            for table, new in zip(jax.tree.leaves(group.records), jax.tree.leaves(records)):
                table[tile_set.rows[blank], slots[blank]] = tile_set.unpack(new)[blank, 0]

    def _own(self, leaf: Any, slot: Any) -> Any:
        if not isinstance(leaf, Column):
            return leaf
        by_tile = self.programs.by_tile(slot)
        places = self.group.job.places[leaf.dim][self.tile_set.tiles[:, 0] if by_tile else self.tile_set.tiles]
        return self.tile_set.pack(leaf.values, leaf.index[places], by_tile)
