"""The inverse Hessian of L-BFGS: the latest steps, on top of a diagonal that all the steps have shaped."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.rules.search.flat import dot, in_range, ratio

LARGE = 2**16  # parameters; from here on a copy of the history costs more than a loop over its rows


class Curvature(NamedTuple):
    """Row 0 is the newest. The rows move down, as a ring would need a different index in each run of a sweep."""

    s: Array  # changes of the point
    y: Array  # changes of the gradient
    rho: Array  # 1 / (s . y), or 0 for a row that is not in use
    diagonal: Array

    @classmethod
    def empty(cls, rows: int, point: Array) -> Curvature:
        s, y = (jnp.zeros((rows, point.size), point.dtype) for _ in range(2))
        return cls(s, y, jnp.zeros(rows, point.dtype), jnp.ones_like(point))

    def remember(self, when: Array, s: Array, y: Array, bend: Array, diagonal: Array) -> Curvature:
        rows = (_push(when, new, past) for new, past in zip((s, y, ratio(1, bend)), self))
        return Curvature(*rows, diagonal=jnp.where(when, diagonal, self.diagonal))

    def forget(self, when: Array, diagonal: Array) -> Curvature:
        return self._replace(rho=jnp.where(when, 0, self.rho), diagonal=jnp.where(when, diagonal, self.diagonal))

    def restricted(self, free: Array) -> Curvature:
        """The model for the free parameters alone, to be applied to a vector that is 0 for the others."""
        y = jnp.where(free[None], self.y, 0)
        return self._replace(y=y, rho=jnp.where(self.rho > 0, ratio(1, jnp.sum(self.s * y, axis=1)), 0))

    def times(self, g: Array) -> Array:
        """The two-loop recursion (Nocedal 1980)."""

        def remove(q: Array, row: tuple[Array, ...]) -> tuple[Array, Array]:
            s, y, rho = row
            alpha = rho * dot(s, q)
            return q - alpha * y, alpha

        def restore(r: Array, row: tuple[Array, ...]) -> tuple[Array, None]:
            s, y, rho, alpha = row
            return r + (alpha - rho * dot(y, r)) * s, None

        q, alphas = jax.lax.scan(remove, g, (self.s, self.y, self.rho))
        return jax.lax.scan(restore, self.diagonal * q, (self.s, self.y, self.rho, alphas), reverse=True)[0]


def updated_diagonal(diagonal: Array, s: Array, y: Array, bend: Array) -> tuple[Array, Array]:
    """The diagonal after the step `s`, and the step's squared length in the metric that it started from.

    The diagonal is scaled to fit the step, and its inverse then takes the diagonal part of the BFGS update (Gilbert
    and Lemarechal 1989). Every sum is in the units of the loss, so parameters of any size overflow none of them.
    """
    along_s, along_y = s * (s / diagonal), y * (diagonal * y)
    square, weight = jnp.sum(along_s), jnp.sum(along_y)
    stiffening = 1 - along_s * ratio(1, square) + along_y * ratio(1, weight)
    updated = in_range(diagonal * ratio(bend, weight, 1) / jnp.maximum(stiffening, 1e-3))
    return jnp.where((s == 0) & (y == 0), diagonal, updated), square


def _push(when: Array, new: Array, past: Array) -> Array:
    if new.size < LARGE:
        return jnp.where(when, jnp.concatenate([new[None], past[:-1]]), past)

    def put(rows: Array, row: Array, index: Array | int) -> Array:
        old = jax.lax.dynamic_index_in_dim(rows, index, keepdims=False)
        return jax.lax.dynamic_update_index_in_dim(rows, jnp.where(when, row, old), index, 0)

    def lower(rows: Array, index: Array) -> tuple[Array, None]:
        return put(rows, jax.lax.dynamic_index_in_dim(rows, index - 1, keepdims=False), index), None

    return put(jax.lax.scan(lower, past, jnp.arange(1, len(past)), reverse=True)[0], new, 0)
