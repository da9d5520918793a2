"""Factorizations and solves for small dense matrices, in elementwise operations alone.

LAPACK takes one matrix at a time. These loops over rows vectorize across the runs of a tile, fit in one kernel, and
trace to the same few operations whatever the size.
"""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array, lax

from gdjax.pytree import dot, peak, ratio, root


def cholesky(matrix: Array) -> tuple[Array, Array]:
    """An upper triangular R with R^T R = `matrix` + E, and the pivots that were met. Scale the matrix first.

    E is 0 if every pivot is clearly positive. Otherwise it is a diagonal that makes the sum positive definite and keeps
    R bounded (Gill and Murray 1974).
    """
    places, largest = _places(matrix), peak(matrix)
    largest = jnp.where(largest > 0, largest, 1)

    def eliminate(rest: Array, k: Array) -> tuple[Array, tuple[Array, Array]]:
        row = _at(rest, k)
        pivot, beyond = _at(row, k), jnp.where(places > k, row, 0)
        least = jnp.maximum(peak(beyond) ** 2 / largest, float(jnp.finfo(matrix.dtype).eps) * largest)
        diagonal = jnp.sqrt(jnp.maximum(abs(pivot), least))
        row = jnp.where(places == k, diagonal, beyond / diagonal)
        return rest - row[:, None] * row[None, :], (row, pivot)

    return lax.scan(eliminate, matrix, places)[1]


def triangular_factor(columns: Array) -> Array:
    """The R of A = Q R by modified Gram-Schmidt, given A's columns one a row. Scale them first.

    R^T R = A^T A, as accurately as A itself is known; forming that product would square the condition number. A
    column that depends on the earlier ones, to rounding, gets a row of zeros.
    """
    places = _places(columns)
    rounding = (16 * float(jnp.finfo(columns.dtype).eps)) ** 2 * jnp.sum(columns * columns, axis=1)

    def eliminate(rest: Array, k: Array) -> tuple[Array, Array]:
        column = _at(rest, k)
        products = times(rest, column)
        square = _at(products, k)
        inverse = ratio(1, jnp.where(square > _at(rounding, k), square, 0))
        row = jnp.where(places >= k, products * root(inverse), 0)
        return rest - (products * inverse)[:, None] * column[None, :], row

    return lax.scan(eliminate, columns, places)[1]


def solve_transposed(upper: Array, b: Array) -> Array:
    """The y with R^T y = b, by forward substitution. It is 0 where R's diagonal is."""

    def substitute(rest: Array, k: Array) -> tuple[Array, Array]:
        row = _at(upper, k)
        y = ratio(_at(rest, k), _at(row, k))
        return rest - y * row, y

    return lax.scan(substitute, b, _places(upper))[1]


def solve_upper(upper: Array, y: Array) -> Array:
    """The x with R x = y, by back substitution. It is 0 where R's diagonal is."""
    places = _places(upper)

    def substitute(x: Array, k: Array) -> tuple[Array, None]:
        row = _at(upper, k)
        return jnp.where(places == k, ratio(_at(y, k) - dot(row, x), _at(row, k)), x), None

    return lax.scan(substitute, jnp.zeros_like(y), places, reverse=True)[0]


def solve(upper: Array, b: Array) -> Array:
    """The x with R^T R x = b."""
    return solve_upper(upper, solve_transposed(upper, b))


def times(matrix: Array, vector: Array) -> Array:
    return jnp.sum(matrix * vector[None, :], axis=1)


def _places(rows: Array) -> Array:
    return jnp.arange(len(rows), dtype=jnp.int32)


def _at(rows: Array, index: Array) -> Array:
    return lax.dynamic_index_in_dim(rows, index, keepdims=False, allow_negative_indices=False)
