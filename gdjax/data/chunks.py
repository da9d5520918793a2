"""Evaluates a function of rows a chunk at a time, to bound its memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree, real_dtype


def rows_of(data: PyTree) -> int:
    return jax.tree.leaves(data)[0].shape[0]


def batch_at(batches: PyTree, index: Any, rows: int | None) -> PyTree:
    """The first `rows` of one of the batches that are stacked on a first axis."""
    pick = functools.partial(jax.lax.dynamic_index_in_dim, index=index, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(lambda array: pick(array)[:rows], batches)


def rows_at(data: PyTree, first: Any, count: int) -> PyTree:
    return jax.tree.map(lambda a: jax.lax.dynamic_slice_in_dim(a, first, count, allow_negative_indices=False), data)


def chunk_sizes(rows: int, chunk: int | None) -> list[int]:
    """The sizes that `over_chunks` calls its function with."""
    return [rows] if chunk is None or rows <= chunk else [size for size in (chunk, rows % chunk) if size]


def even_chunk(rows: int, limit: int) -> int:
    """A chunk size up to `limit`. One that divides `rows` saves compiling for a remainder."""
    if rows <= limit:
        return rows
    fewest = -(-rows // limit)
    return next((rows // count for count in range(fewest, min(2 * fewest, fewest + 4096)) if rows % count == 0), limit)


def over_chunks(
    function: Callable[[PyTree, Any], tuple[PyTree, PyTree]], data: PyTree, chunk: int | None, reduction: str
) -> tuple[PyTree, PyTree]:
    """`function(data, None)` from its values on chunks.

    `function(rows, first_row)` returns (totals, each). Totals are combined by `reduction`; the arrays in `each`
    have one entry a row and are joined.
    """
    if data is None or chunk is None or (rows := rows_of(data)) <= chunk:
        return function(data, None)

    def part(first: Array | int, size: int) -> tuple[PyTree, PyTree]:
        totals, each = function(rows_at(data, first, size), first)
        return share_of(totals, size, rows, reduction), each

    def add(sums: PyTree, first: Array) -> tuple[PyTree, PyTree]:
        totals, each = part(first, chunk)
        return jax.tree.map(jnp.add, sums, totals), each

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: part(0, chunk)[0]))
    sums, each = jax.lax.scan(add, zeros, jnp.arange(rows // chunk, dtype=jnp.int32) * chunk)
    each = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), each)
    if rest := rows % chunk:
        totals, last = part(rows - rest, rest)
        return jax.tree.map(jnp.add, sums, totals), jax.tree.map(lambda *a: jnp.concatenate(a), each, last)
    return sums, each


def share_of(totals: PyTree, size: int, rows: int, reduction: str) -> PyTree:
    """What a chunk of `size` rows adds to the totals over all `rows`."""
    return jax.tree.map(lambda total: (size / rows if reduction == "mean" else 1) * inexact(total), totals)


def inexact(array: Array) -> Array:
    return array if jnp.iscomplexobj(array) else array.astype(real_dtype(array))
