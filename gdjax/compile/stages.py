"""The stages of a run that are compiled, and which of them a job needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gdjax.data.sampling import Sampler
from gdjax.data.source import Streamed
from gdjax.pytree import PyTree
from gdjax.run import passes
from gdjax.run.job import Job
from gdjax.run.loop import Loop
from gdjax.run.objective import Inputs
from gdjax.run.optimality.verification import expand, next_sums, status_if_clear, verify, walk_and_decide
from gdjax.run.outcome import finalize, last_review_due, needs_final_pass
from gdjax.run.packing import unpacked
from gdjax.run.problem import Origin, Problem
from gdjax.run.step import RunState, begin, review


class Controls(NamedTuple):
    """The integers that control a call. They are passed as one array, which costs less than several."""

    tiles: Any  # the number of the tile set's tiles that are in use
    clock: Any = -1
    until: Any = 0  # in a pass, the block's first row
    count: Any = 0  # of marks in use; in a pass, of chunks in the block; in a test, of evaluations
    marks: Any = ()


class Tile(NamedTuple):
    """What a stage is given."""

    loop: Loop
    origin: Origin
    run: Any  # None before the runs are initialized
    controls: Controls
    verification: Any  # the state of the second-order test, for the stages that make it
    spread: Any  # a `Lanes` whenever the tile has several runs, even if they are all alike


class Stacked(NamedTuple):
    """Arrays with an axis of marks in front of everything, even of a leading run axis."""

    records: PyTree


class Stage(NamedTuple):
    function: Callable[..., PyTree]  # of a tile and `options`
    options: tuple[Any, ...] = ()
    block: tuple[int, int] | None = None  # the number of batches, and of rows in each, of the block that it takes
    totals: Stage | None = None  # the stage whose sum over all blocks it takes
    verifies: bool = False  # whether it takes the state of the second-order test


class Stages(NamedTuple):
    advance: Stage  # first, since it takes longest to compile
    begin: Stage
    finalize: Stage | None
    review: Stage | None = None  # when a check needs a pass over streamed data
    verify: Stage | None = None  # the second-order test's first phase, or with streamed data both
    walk: Stage | None = None  # its second phase, which most runs do not need

    @property
    def all(self) -> list[Stage]:
        return [stage for main in self if main for stage in (main.totals, main) if stage]


def can_share_passes(problem: Problem) -> bool:
    """Whether the totals of a pass could stand in for the data, at the end and in any full-batch step."""
    config = problem.config
    if problem.data is None or problem.streamed or config.pass_chunk is None or config.has_aux:
        return False
    if not problem.steps_on_totals:
        return False
    losses = filter(None, (problem.loss, problem.reported_loss))
    splits = [loss.split_of(Inputs([], None), problem.data, config.pass_chunk, gradient=True) for loss in losses]
    if any(each and each.split.pullbacks > 1 for each in splits):  # it takes more than one pass
        return False
    checks_by_pass = problem.replace(data=Streamed.like(problem.data)).reviews_by_pass
    measures_data = bool(problem.metrics) and problem.val_data is None
    return not checks_by_pass and not measures_data and (config.sampler is not None or problem.knows_loss)


def stages_of(job: Job, shares_passes: bool) -> Stages:
    problem, config, source = job.problem, job.problem.config, job.source
    measured = needs_final_pass(problem)
    verifying, walking = (Stage(f, verifies=True) if problem.verifies else None for f in (_expand, _walk))
    if source is None and not shares_passes:
        return Stages(Stage(_advance), BEGIN, Stage(_finalize) if measured else None, None, verifying, walking)

    def blocks_of(sampler: Sampler) -> tuple[int, int] | None:
        return (source.block_length(sampler), sampler.batch_size) if source else None

    def after_pass(function: Callable[[Tile], PyTree], point: Callable[..., passes.Pass]) -> Stage:
        sums = Stage(_add_up, (point,), blocks_of(job.pass_order.sampler) if source else None)
        return Stage(_with_totals, (function, point), totals=sums)

    if config.sampler is None:
        advance = after_pass(_advance, passes.for_step)
    else:
        advance = Stage(_advance, block=blocks_of(config.sampler))
    reads = not problem.knows_loss or config.has_aux or config.keep
    finalizing = after_pass(_finalize, passes.for_report) if reads else Stage(_finalize)
    reviewing = after_pass(_review, passes.for_review) if problem.reviews_by_pass else None
    if verifying and source:
        sums = Stage(_add_up_for_test, block=blocks_of(job.pass_order.sampler), verifies=True)
        verifying, walking = Stage(_verify, totals=sums, verifies=True), None
    return Stages(advance, BEGIN, finalizing if measured else None, reviewing, verifying, walking)


def _begin(tile: Tile) -> PyTree:
    return tile.loop.lift(lambda problem, origin, _: begin(problem, origin))(
        tile.loop.problem, tile.origin, tile.spread
    )


def _restart(tile: Tile) -> PyTree:
    """The runs before step 0 of a new descent from their `point`. What is frozen stays as it is in their `x`."""

    def restart(problem: Problem, run: RunState) -> RunState:
        # An entry is frozen if not even a gradient of NaN gives it a slope.
        slope = problem.rule.slope(run.x, jax.tree.map(lambda leaf: jnp.full_like(leaf, jnp.nan), run.x))
        x = jax.tree.map(lambda slope, new, old: jnp.where(slope == 0, old, new), slope, run.point, run.x)
        return begin(problem, Origin((unpacked(x), run.buffers), None, None))

    return tile.loop.lift(restart)(tile.loop.problem, tile.run)


def _advance(tile: Tile) -> PyTree:
    """The runs, their records, and the number of steps taken."""
    _, clock, until, count, marks = tile.controls
    (run, reached), records = tile.loop.advance(tile.run, clock, until, marks, count)
    return run, Stacked(records), reached - clock


def _finalize(tile: Tile) -> PyTree:
    return tile.loop.lift(finalize)(tile.loop.problem, tile.run)


def _expand(tile: Tile) -> PyTree:
    """The runs' statuses, their expansions and whether each is done, after at most `count` more evaluations."""
    problem, lift = tile.loop.problem, tile.loop.lift

    def phase(expansion: Any) -> PyTree:
        expansion, _ = expand(problem, tile.run, expansion, tile.controls.count, lift)
        return lift(status_if_clear)(problem, tile.run, expansion), expansion, lift(lambda e: e.done)(expansion)

    return tile.loop.fuse(phase)(tile.verification.expansion)


def _walk(tile: Tile) -> PyTree:
    """The runs and the state of their test, after at most `count` more evaluations."""
    loop, evaluations = tile.loop, tile.controls.count
    phase = loop.fuse(lambda run: walk_and_decide(loop.problem, run, tile.verification, evaluations, loop.lift))
    run, walk = phase(tile.run)
    return run, tile.verification._replace(walk=walk)


def _verify(tile: Tile) -> PyTree:
    return verify(tile.loop.problem, tile.run, tile.verification, tile.controls.count, tile.loop.lift)


def _review(tile: Tile) -> PyTree:
    """The check that is due at this step, or with `until` set the one that a run gets as it ends."""

    def check(problem: Problem, run: RunState) -> RunState:
        return review(problem, run, last_review_due(problem, run) == (tile.controls.until > 0))

    return tile.loop.lift(check)(tile.loop.problem, tile.run)


def _add_up(tile: Tile, point: Callable[..., passes.Pass]) -> PyTree:
    def add_up(problem: Problem, run: RunState) -> PyTree:
        _, clock, first_row, chunks, _ = tile.controls
        return passes.block_totals(problem, point(problem, run, clock).sums, first_row, chunks)

    return tile.loop.lift(add_up)(tile.loop.problem, tile.run)


def _add_up_for_test(tile: Tile) -> PyTree:
    def add_up(problem: Problem, run: RunState, state: Any) -> PyTree:
        _, _, first_row, chunks, _ = tile.controls
        return passes.block_totals(problem, next_sums(problem, run, state), first_row, chunks)

    return tile.loop.lift(add_up)(tile.loop.problem, tile.run, tile.verification)


def _with_totals(tile: Tile, function: Callable[[Tile], PyTree], point: Callable[..., passes.Pass]) -> PyTree:
    """`function`, with the sums of a pass turned into the losses and gradient that they give."""

    def finished(problem: Problem, run: RunState) -> PyTree:
        return point(problem, run, tile.controls.clock).finished(problem.data.totals)

    problem = tile.loop.problem
    data = problem.data.replace(totals=tile.loop.lift(finished)(problem, tile.run))
    return function(tile._replace(loop=dataclasses.replace(tile.loop, problem=problem.replace(data=data))))


BEGIN, RESTART = Stage(_begin), Stage(_restart)
