"""A quadratic model of the loss, built from one Hessian product at a time.

Neither method factorizes a matrix, so both vectorize across runs and give the same answer in any units.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from gdjax.core.derivatives import scattered
from gdjax.pytree import Record, dot, peak, ratio, root, tree_where

DENSE_SIZE = 64  # parameters, up to which every direction is measured
SMALL_PIVOT = 0.01  # of its diagonal entry; the usual threshold of sparse symmetric solvers
SWEEPS = 8  # of equilibration; each halves the logarithm of the imbalance between parameters
FLAT = 16  # machine epsilons of the diagonal's size, within which a curvature may be rounding
FLATTEST = 1e-10  # curvature that conjugate gradients wait for, since resolving less takes them too long


class Quadratic(NamedTuple):
    """Directions that the Hessian does not couple, one a row, with the curvature along each."""

    directions: Array
    curvatures: Array
    diagonal: Array  # the size of the Hessian's diagonal
    complete: Array  # no gain along a curved direction is left out


class Goal(NamedTuple):
    """What a model is built for."""

    slope: Array
    point: Array
    value: Array
    eps: float
    effort: Array  # the products that an iteration may spend


class GramSchmidt(Record):
    """Makes each coordinate conjugate to those before it, and measures its curvature afresh.

    Forming the Hessian would square a least-squares problem's condition number, and this does not. A coordinate with
    a small or negative pivot is put off until the others are done, since dividing by it would swamp them.
    """

    visited: Array
    finished: Array
    directions: Array
    images: Array  # the Hessian times each direction, over its pivot
    pivots: Array
    curvatures: Array  # for a coordinate that is put off, what the finished ones leave of it
    diagonal: Array

    @classmethod
    def empty(cls, like: Array) -> GramSchmidt:
        matrix, vector = jnp.zeros((like.size, like.size), like.dtype), jnp.zeros_like(like)
        return cls(vector > 0, vector > 0, matrix, matrix, vector, vector, vector)

    @property
    def done(self) -> Array:
        return self.finished.all()

    @property
    def quadratic(self) -> Quadratic:
        return Quadratic(self.directions, self.curvatures, self.diagonal, self.done)

    def tangent(self) -> Array:
        return self._next.astype(self.pivots.dtype) - jnp.sum(self._couplings[:, None] * self.directions, 0)

    def updated(self, product: Array, goal: Goal) -> GramSchmidt:
        direction, row = self.tangent(), self._next
        # The new product shows what coupling rounding has left, which would hide a much smaller curvature.
        left = jnp.sum(self.directions * product[None], 1)
        direction -= jnp.sum(ratio(left, self.pivots)[:, None] * self.directions, 0)
        product -= jnp.sum(left[:, None] * self.images, 0)
        curvature = dot(direction, product)
        own = abs(curvature) + dot(self._couplings * self.pivots, self._couplings)
        diagonal = jnp.where(row & (self.diagonal == 0), own, self.diagonal)
        magnitude, others = dot(direction * diagonal, direction), ~self.finished & ~row
        finishes = self.visited.all() | ~others.any() | (curvature > SMALL_PIVOT * own) | jnp.all(product == 0)

        # Two directions that are flat but coupled, as for x * y at 0, curve down when mixed in equal parts.
        coupling = root(magnitude) * peak(jnp.where(others, ratio(product, root(diagonal)), 0))
        pivot = jnp.where(curvature > 0, jnp.maximum(curvature, (FLAT * goal.eps) ** 2 * magnitude), 0)
        pivot = jnp.where(coupling > 4 * abs(curvature) + goal.eps**0.5 * magnitude, coupling, pivot)
        pivot = jnp.where(self.visited.all(), jnp.where(magnitude > 0, pivot, peak(product)), curvature)
        pivot, kept = jnp.where(finishes & (pivot > 0), pivot, 0), row & finishes
        remaining = self.curvatures - jnp.where(others, ratio(product, pivot) * product, 0)
        return GramSchmidt(
            visited=self.visited | row,
            finished=self.finished | kept,
            directions=jnp.where(kept[:, None], direction[None], self.directions),
            images=jnp.where(kept[:, None], ratio(product, pivot)[None], self.images),
            pivots=jnp.where(kept, pivot, self.pivots),
            curvatures=jnp.where(row, curvature, remaining),
            diagonal=jnp.where(kept & (diagonal == 0), pivot, diagonal),
        )

    @property
    def _next(self) -> Array:
        """The first that is new; after those, the one that has most of its curvature left."""
        share = jnp.nan_to_num(ratio(abs(self.curvatures), self.diagonal), posinf=0)
        rank = jnp.where(self.finished, -1, jnp.where(self.visited, share, jnp.inf))
        places = jnp.arange(rank.size, dtype=jnp.int32)
        return places == jnp.min(jnp.where(rank == rank.max(), places, rank.size))

    @property
    def _couplings(self) -> Array:
        return jnp.sum(jnp.where(self._next[None], self.images, 0), 1)


class ConjugateGradients(Record):
    """For many parameters: scales the Hessian's rows to size 1 (Ruiz 2001), and then solves two systems.

    The gradient's gives the Newton step. A scattered vector's cannot converge while any direction curves down.
    """

    count: Array
    solved: Array  # systems
    complete: Array  # the gradient's was not cut short
    units: Array
    live: Array  # the rows that are not zero
    residual: Array
    direction: Array
    # The Newton step's parts along curved and along flat directions, and a direction that ended the iteration.
    found: Array
    curvatures: Array

    @classmethod
    def empty(cls, like: Array) -> ConjugateGradients:
        count, vector = jnp.zeros((), jnp.int32), jnp.zeros_like(like)
        found = jnp.zeros((3, like.size), like.dtype)
        return cls(count, count, count > 0, vector, vector > 0, vector, vector, found, found[:, 0])

    @property
    def done(self) -> Array:
        return self.solved >= 2

    @property
    def quadratic(self) -> Quadratic:
        diagonal = jnp.where(self.live, ratio(1, self.units) ** 2, 0)
        return Quadratic(self.units[None] * self.found, self.curvatures, diagonal, self.complete)

    def tangent(self) -> Array:
        return self._units * jnp.where(self._scaling, jnp.sign(scattered(self.count, self.units)), self.direction)

    def updated(self, product: Array, goal: Goal) -> ConjugateGradients:
        image = self._units * product
        return tree_where(self._scaling, self._rescaled(abs(image), goal), self._iterated(image, goal))

    def _rescaled(self, rows: Array, goal: Goal) -> ConjugateGradients:
        live = self.live | (rows != 0)
        # A row can cancel by chance, so the last sweeps trust a large size more than a small one.
        rows = jnp.where(self.count >= SWEEPS - 2, jnp.maximum(rows, 0.5), jnp.where(rows == 0, 1, rows))
        units = self._units / jnp.sqrt(rows)
        slope = jnp.where(live, units * goal.slope, 0)
        first = ratio(slope, peak(slope))
        return self.replace(count=self.count + 1, units=units, live=live, residual=first, direction=first)

    def _iterated(self, image: Array, goal: Goal) -> ConjugateGradients:
        direction, square = self.direction, dot(self.residual, self.residual)
        curvature, length = dot(direction, image), dot(direction, direction)
        curved, first = curvature > FLAT * goal.eps * length, self.solved == 0
        usable = curved | (first & (curvature > (FLAT * goal.eps) ** 2 * length))
        step = jnp.where(usable, ratio(square, curvature), 0)
        residual = self.residual - step * image
        left = dot(residual, residual)

        # What is left can gain little even along the flattest direction that counts as curved.
        ulps = jnp.where(self.live, goal.eps * goal.point / self.units, 0)
        rounding = goal.eps * abs(goal.value) + dot(ulps, ulps)
        unit = peak(jnp.where(self.live, self.units * goal.slope, 0))
        converged = jnp.where(
            first, left * unit <= max(FLAT * goal.eps, FLATTEST) * ratio(rounding, unit), left <= 1 / 16
        )
        spent = self.count - SWEEPS >= jnp.where(first, goal.effort, goal.effort // 4)
        ends = converged | spent | ~usable
        fresh = jnp.where(self.live, jnp.sign(scattered(SWEEPS, image)), 0)
        blocked = ~usable & (length != 0)
        last = jnp.where(blocked, ratio(1, root(length)), 0)
        weights = jnp.stack([jnp.where(first & curved, step, 0), jnp.where(curved, 0, step), last])
        return self.replace(
            count=jnp.where(ends, SWEEPS, self.count + 1),
            solved=jnp.where(blocked, 2, self.solved + ends.astype(jnp.int32)),
            complete=jnp.where(first, converged | (~usable & (curvature >= -SMALL_PIVOT * length)), self.complete),
            residual=jnp.where(ends, fresh, residual),
            direction=jnp.where(ends, fresh, residual + ratio(left, square) * direction),
            found=self.found + weights[:, None] * direction[None],
            curvatures=self.curvatures + weights * curvature * weights,
        )

    @property
    def _scaling(self) -> Array:
        return self.count < SWEEPS

    @property
    def _units(self) -> Array:
        return jnp.where(self.count == 0, 1, self.units)
