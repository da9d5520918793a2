"""A pass over the data in several calls: what one block adds to it, and what follows from the total."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.data.chunks import added, batch_at, rows_at, rows_of
from gdjax.data.source import Totals, whole
from gdjax.pytree import PyTree
from gdjax.run.metrics import tested_loss
from gdjax.run.objective import Inputs, Loss
from gdjax.run.outcome import last_reviewed, reported_names, reported_point
from gdjax.run.problem import Problem
from gdjax.run.step import RunState, buffers_at, move, solution


class Pass(NamedTuple):
    """The point that a pass is made at, and the losses that it evaluates there."""

    problem: Problem
    x: PyTree
    inputs: Inputs
    differentiated: Loss | None
    reported: Loss | None = None  # with its aux

    def sums(self, rows: PyTree, first: Array) -> Totals:
        """What the chunk that starts at row `first` adds."""
        given = self.x, self.inputs, self.problem.data, self.problem.config.pass_chunk
        return Totals(
            self.differentiated and self.differentiated.sums(*given, True, rows, first),
            self.reported and self.reported.sums(*given, False, rows, first),
        )

    def finished(self, sums: Totals) -> Totals:
        """The losses, the gradient and aux, from the total of `sums` over all the chunks."""
        given = self.x, self.inputs, self.problem.data, self.problem.config.pass_chunk
        return Totals(
            self.differentiated and self.differentiated.from_sums(*given, True, sums.value_and_grad),
            self.reported and self.reported.from_sums(*given, False, sums.value_and_aux),
        )


def for_step(problem: Problem, run: RunState, clock: Array) -> Pass:
    """The pass that the next full-batch step needs."""
    inputs = problem.inputs(buffers_at(problem, run, clock + 1), clock + 1)
    return Pass(problem, move(problem, run, clock + 1).x, inputs, problem.loss)


def for_review(problem: Problem, run: RunState, clock: Array) -> Pass:
    return _measuring(problem, solution(problem, run), problem.inputs(run.buffers), problem.config.needs)


def for_report(problem: Problem, run: RunState, clock: Array) -> Pass:
    point, _ = reported_point(problem, last_reviewed(problem, run))
    return _measuring(problem, point.x, problem.inputs(point.buffers or run.buffers), reported_names(problem))


def block_totals(
    problem: Problem, sums_of: Callable[[PyTree, Array], PyTree], first_row: Array, length: Array
) -> PyTree:
    """The sums of `length` chunks, or of those that are left, starting at `first_row`."""
    data, rows = problem.data, rows_of(whole(problem.data))
    size = min(rows, problem.config.pass_chunk or rows)
    count = jnp.minimum((rows - first_row) // size, length)

    def part(index: Array, kept: int) -> PyTree:
        batch = batch_at(data.block, index, kept) if problem.streamed else rows_at(data, first_row + index * size, kept)
        return sums_of(batch, first_row + index * size)

    sums = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: part(count, size)))
    sums = lax.fori_loop(0, count, lambda index, sums: added(sums, part(index, size)), sums)
    if not rows % size:
        return sums
    return lax.cond(count < length, lambda: added(sums, part(count, rows % size)), lambda: sums)


def _measuring(problem: Problem, x: PyTree, inputs: Inputs, names: Any) -> Pass:
    tested, reported = tested_loss(problem), problem.reported_loss or problem.loss
    with_gradient = "grad_norm" in names
    with_value = not with_gradient or "aux" in names or tested is not reported
    return Pass(problem, x, inputs, tested if with_gradient else None, reported if with_value else None)
