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


def added(a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(jnp.add, a, b)


def over_chunks(
    function: Callable[[PyTree, Any], tuple[PyTree, PyTree]],
    data: PyTree,
    chunk: int,
    combine: Callable[[PyTree, PyTree], PyTree] = added,
    start: PyTree = None,
    recomputed: bool = False,
) -> tuple[PyTree, PyTree]:
    """Calls `function(rows, first_row)`, which returns (totals, each), on every chunk.

    Totals are combined, from `start` or from zeros. The arrays in `each` have one entry a row and are joined.
    If `recomputed`, a derivative in reverse mode stores nothing of a chunk.
    """
    rows = rows_of(data)

    def part(size: int) -> Callable[[Any], tuple[PyTree, PyTree]]:
        def on_rows(first: Any) -> tuple[PyTree, PyTree]:
            return function(rows_at(data, first, size), first)

        return jax.checkpoint(on_rows, prevent_cse=False) if recomputed else on_rows

    def add(sums: PyTree, first: Array) -> tuple[PyTree, PyTree]:
        totals, each = part(chunk)(first)
        return combine(sums, totals), each

    if start is None:
        start = jax.tree.map(jnp.zeros_like, jax.eval_shape(lambda: part(chunk)(0)[0]))
    sums, each = jax.lax.scan(add, start, jnp.arange(rows // chunk, dtype=jnp.int32) * chunk)
    each = jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), each)
    if rest := rows % chunk:
        totals, last = part(rest)(rows - rest)
        return combine(sums, totals), jax.tree.map(lambda *a: jnp.concatenate(a), each, last)
    return sums, each


def widened(tree: PyTree) -> PyTree:
    """The tree with at least 32 bits in each float, for accumulating sums."""

    def wide(leaf: Any) -> Array:
        array = jnp.asarray(leaf)
        return array.astype(real_dtype(array) if jnp.issubdtype(array.dtype, jnp.floating) else array.dtype)

    return jax.tree.map(wide, tree)
