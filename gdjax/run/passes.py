"""A pass over the data in several calls: what one block adds to it, and the point that it is made at."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.data.chunks import batch_at, rows_at, rows_of, share_of
from gdjax.data.source import Totals, whole
from gdjax.pytree import PyTree
from gdjax.run.measure import GRADIENT_SIZES, tested_loss
from gdjax.run.objective import Inputs
from gdjax.run.outcome import last_reviewed, reported_names, reported_point
from gdjax.run.problem import Problem
from gdjax.run.step import Run, move, solution

OnRows = Callable[[PyTree, Array], Totals]  # of some rows and the number of the first


def for_step(problem: Problem, run: Run, clock: Array) -> OnRows:
    """What the next full-batch step will ask for."""
    x, inputs = move(problem, run, clock + 1).x, problem.inputs(run.riders, clock + 1)
    return lambda rows, first: Totals(problem.loss.value_and_grad(x, inputs.for_chunk(first), rows, None), None)


def for_review(problem: Problem, run: Run, clock: Array) -> OnRows:
    return _measuring(problem, solution(problem, run), problem.inputs(run.riders), problem.form.needs)


def for_report(problem: Problem, run: Run, clock: Array) -> OnRows:
    x = reported_point(problem, last_reviewed(problem, run))[0]
    return _measuring(problem, x, problem.inputs(run.riders), reported_names(problem))


def block_totals(problem: Problem, on_rows: OnRows, first_row: Array, length: Array) -> Totals:
    """The share of the totals from `length` chunks, or those that are left, starting at `first_row`."""
    data, rows = problem.data, rows_of(whole(problem.data))
    size = min(rows, problem.form.pass_chunk or rows)
    count = jnp.minimum((rows - first_row) // size, length)

    def part(index: Array, kept: int) -> Totals:
        batch = batch_at(data.block, index, kept) if problem.streamed else rows_at(data, first_row + index * size, kept)
        return share_of(on_rows(batch, first_row + index * size), kept, rows, problem.loss.reduction)

    def add(kept: int, index: Array, sums: Totals) -> Totals:
        return jax.tree.map(jnp.add, sums, part(index, kept))

    sums = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: part(count, size)))
    sums = lax.fori_loop(0, count, lambda index, sums: add(size, index, sums), sums)
    if not rows % size:
        return sums
    return lax.cond(count < length, lambda: add(rows % size, count, sums), lambda: sums)


def _measuring(problem: Problem, x: PyTree, inputs: Inputs, names: Any) -> OnRows:
    tested, reported = tested_loss(problem), problem.reported_loss or problem.loss
    with_gradient = any(name in names for name in GRADIENT_SIZES)
    with_value = not with_gradient or "aux" in names or tested is not reported

    def on_rows(rows: PyTree, first: Array) -> Totals:
        given = x, inputs.for_chunk(first), rows
        gradient = tested.value_and_grad(*given, None) if with_gradient else None
        return Totals(gradient, reported.part(*given, rows_of(whole(problem.data))) if with_value else None)

    return on_rows
