"""The inverse Hessian of L-BFGS: the latest steps, on top of a diagonal that all the steps have shaped."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gdjax.pytree import dot, in_range, ratio

LARGE = 2**12  # parameters; from here on a copy of the history costs more than an index that differs between runs


class Curvature(NamedTuple):
    """The latest steps, one a row. The rows of a large problem form a ring, and those of a small one move down."""

    s: Array  # changes of the point
    y: Array  # changes of the gradient
    rho: Array  # 1 / (s . y), or 0 for a row that is not in use
    diagonal: Array
    head: Array | None  # the newest row of a ring; without one it is row 0

    @classmethod
    def empty(cls, rows: int, point: Array) -> Curvature:
        s, y = (jnp.zeros((rows, point.size), point.dtype) for _ in range(2))
        head = jnp.zeros((), jnp.int32) if point.size >= LARGE else None
        return cls(s, y, jnp.zeros(rows, point.dtype), jnp.ones_like(point), head)

    def row(self, age: Array | int) -> tuple[Array, Array, Array]:
        """`s`, `y` and `rho` of the step that has `age` newer ones."""
        index = age if self.head is None else (self.head + age) % len(self.rho)
        return _row(self.s, index), _row(self.y, index), _row(self.rho, index)

    def remember(self, when: Array, s: Array, y: Array, bend: Array, diagonal: Array) -> Curvature:
        head = None if self.head is None else jnp.where(when, (self.head - 1) % len(self.rho), self.head)

        def push(new: Array, past: Array) -> Array:
            if head is None:
                return jnp.where(when, jnp.concatenate([new[None], past[:-1]]), past)
            return lax.dynamic_update_index_in_dim(past, jnp.where(when, new, _row(past, head)), head, 0)

        diagonal = jnp.where(when, diagonal, self.diagonal)
        return Curvature(push(s, self.s), push(y, self.y), push(ratio(1, bend), self.rho), diagonal, head)

    def forget(self, when: Array, diagonal: Array) -> Curvature:
        return self._replace(rho=jnp.where(when, 0, self.rho), diagonal=jnp.where(when, diagonal, self.diagonal))

    def times(self, g: Array, free: Array | None = None) -> Array:
        """The two-loop recursion (Nocedal 1980). Given the mask `free`, it is that of those parameters alone."""

        def masked(vector: Array) -> Array:
            return vector if free is None else jnp.where(free, vector, 0)

        def remove(q: Array, age: Array) -> tuple[Array, tuple[Array, ...]]:
            s, y, rho = self.row(age)
            if free is not None:
                rho = jnp.where(rho > 0, ratio(1, dot(s, masked(y))), 0)
            alpha = rho * dot(s, q)
            return q - alpha * masked(y), (age, rho, alpha)

        def restore(r: Array, found: tuple[Array, ...]) -> tuple[Array, None]:
            age, rho, alpha = found
            s, y, _ = self.row(age)
            return r + (alpha - rho * dot(y, r)) * masked(s), None

        q, found = lax.scan(remove, masked(g), jnp.arange(len(self.rho), dtype=jnp.int32))
        return lax.scan(restore, self.diagonal * q, found, reverse=True)[0]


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


def _row(rows: Array, index: Array | int) -> Array:
    return lax.dynamic_index_in_dim(rows, index, keepdims=False, allow_negative_indices=False)
