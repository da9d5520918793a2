"""The loss's curvature where runs ended, and how well it is known. It is the default stop's model, measured again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax.compile.mapping import at_rows, map_runs
from gdjax.compile.signature import signature_of
from gdjax.core.derivatives import scattered
from gdjax.pytree import PyTree, dot, peak, ratio, root
from gdjax.results.table import JobRuns, rows_at
from gdjax.run.job import Job
from gdjax.run.optimality.expansion import Candidate, Expansion
from gdjax.run.optimality.space import Space
from gdjax.run.outcome import buffers_of
from gdjax.run.problem import Problem

EFFORT = 1024  # products, for a model that does not measure every direction
NUDGE, NUDGES = 4, 2  # ulps by which the point is moved to show the curvature's rounding, and how many times
NOISE_MARGIN = 4  # times the largest change that they show
BATCH_BYTES, LARGEST_BATCH = 2**26, 4096
PASSES = 8  # of the loss, whose intermediate values a Hessian product holds
DIRECTION_BYTES = 64  # for each entry: a model keeps about eight copies


class EndSpace(Space):
    """The space where a run ended. It drops what a constraint leaves of a direction, if that is mostly rounding."""

    def along_face(self, vector: Array, grad: Array, direction: Array) -> Array:
        allowed = super().along_face(vector, grad, direction)
        return jnp.where(peak(allowed) < self.eps**0.5 * peak(direction), 0, allowed)


class Curvatures(NamedTuple):
    """Directions that the Hessian does not couple, and what is known along each. They lie on the point's face."""

    value: Array
    point: Array
    directions: Array  # one a row; 0 for one that a constraint forbids
    slopes: Array
    curvatures: Array
    magnitudes: Array  # what the curvatures would be if no terms cancelled
    noise: Array  # the curvature that may be rounding
    polished: Array  # the point after a Newton step
    after: Array  # the curvatures there
    units: Array  # for each parameter, the move that would add 1/2 to the loss; 0 if it has no curvature
    free: Array  # for each parameter, whether no constraint holds it


def curvatures(space: EndSpace, dense_size: int, floor: float) -> Curvatures:
    """At `space.x`. Up to `dense_size` parameters there is a direction for each.

    `floor` is the share of its magnitude to which no curvature is known.
    """
    candidate = Candidate.at(space, 0.0, EFFORT)
    blank = Expansion.empty(candidate.point, dense_size)
    expansion = lax.while_loop(lambda state: ~state.done, lambda state: state.advanced(space, candidate), blank)
    point, scales, model = expansion.point, expansion.scales, expansion.model.quadratic
    along_face = functools.partial(space.along_face, point, expansion.grad)
    directions = jax.vmap(along_face)(model.directions * scales[None])
    slopes = jnp.sum(directions * expansion.slope[None], 1)
    magnitudes = jnp.sum(model.directions * model.diagonal[None] * model.directions, 1)

    def measured_at(moved: Array, stretch: Array) -> Array:
        def along(direction: Array) -> Array:
            _, grad, product = space.derivatives(moved, direction, candidate.sizes)
            return dot(direction, space.curvature(moved, grad, direction, product))

        return lax.map(along, stretch * directions) / stretch**2

    def remeasure(noise: Array, turn: Array) -> tuple[Array, Any]:
        """The first turns move the point by rounding, and stretch the directions so that they round anew too."""
        nudge = along_face(NUDGE * space.eps * point * (scattered(turn, point) / 2 + (turn == 0).astype(point.dtype)))
        lengths = jnp.where(abs(model.curvatures) > noise, ratio(slopes, abs(model.curvatures)), 0)
        moved = space.feasible(point + jnp.where(turn < NUDGES, nudge, -jnp.sum(lengths[:, None] * directions, 0)))
        found = measured_at(moved, 1 + (1 + turn).astype(point.dtype) / 7)
        change = jnp.where(turn < NUDGES, NOISE_MARGIN * abs(found - model.curvatures), 0)
        return jnp.fmax(noise, change), (moved, found)

    noise, turns = lax.scan(remeasure, floor * magnitudes, jnp.arange(NUDGES + 1))
    polished, after = (array[-1] for array in turns)
    return Curvatures(
        value=expansion.value,
        point=point,
        directions=directions,
        slopes=slopes,
        curvatures=model.curvatures,
        magnitudes=magnitudes,
        noise=noise,
        polished=polished,
        after=after,
        units=ratio(scales, root(model.diagonal)),
        free=along_face(1 + scattered(0, point) / 2) != 0,
    )


class Ends(NamedTuple):
    """Where some runs of one job ended. The arrays have one entry a run."""

    job: Job
    rows: np.ndarray  # of the job
    x: PyTree
    buffers: list[Any]
    memory: PyTree = None  # the rule's, if it holds multipliers

    @classmethod
    def of(cls, runs: JobRuns) -> Ends:
        problem, result = runs.job.problem, runs.result
        x, memory = problem.config.partition.trainable(result.params), result.state.memory
        return cls(runs.job, runs.rows, x, buffers_of(problem, result), memory if problem.constrained else None)

    @property
    def size(self) -> int:
        """The number of parameters."""
        return sum(leaf[0].size for leaf in jax.tree.leaves(self.x))

    def space(self, index: int) -> EndSpace:
        return EndSpace(at_rows(self.job, self._problem, self.rows[index]), *rows_at((self.x, self.buffers), index))

    def map(self, function: Callable[..., PyTree], directions: int, *parts: PyTree) -> Any:
        """`function(space, *parts)` for each run, as NumPy arrays. `parts` may hold the job's `Column`s.

        `directions` is the number of vectors like the parameters that it keeps, which limits the runs taken at once.
        """
        signature = signature_of(self.job)[0]
        cost = signature.costs[1] if self.job.problem.data is None else signature.pass_cost
        each = PASSES * cost.scratch + DIRECTION_BYTES * directions * self.size + signature.cohort_bytes

        def at_end(given: tuple[Problem, ...], x: PyTree, buffers: list[Array], memory: PyTree) -> PyTree:
            return function(EndSpace(given[0].subproblem(memory), x, buffers), *given[1:])

        batch = int(np.clip(BATCH_BYTES // each, 1, LARGEST_BATCH))
        columns = self.x, self.buffers, self.memory
        return map_runs(at_end, self.job, (self._problem, *parts), self.rows, *columns, batch=batch)

    @property
    def _problem(self) -> Problem:
        return self.job.problem.replace(stop=(), metrics={}, val_data=None)
