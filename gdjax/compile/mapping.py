"""Applies a function to many runs of a job at once, outside the engine."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gdjax.compile.standalone import compiled
from gdjax.pytree import Column, PyTree
from gdjax.run.job import Job


def at_rows(job: Job, tree: PyTree, rows: Any) -> PyTree:
    """A part of `job`, with each `Column` replaced by its value for one row, or its values for an array of rows."""

    def value(leaf: Any) -> Any:
        return leaf.values[leaf.index[job.places[leaf.dim][rows]]] if isinstance(leaf, Column) else leaf

    return jax.tree.map(value, tree)


def map_runs(
    function: Callable[..., PyTree],
    job: Job | None,
    tree: PyTree,
    rows: np.ndarray,
    *arrays: PyTree,
    batch: int | None = None,
) -> PyTree:
    """`function(tree, *arrays)` for each of these rows of `job`, as NumPy arrays with one entry a row.

    `tree` is a part of the job, such as its problem; with no `Column` in it, no job is needed. `arrays` have one entry
    a row. At most `batch` rows are computed at once.
    """
    leaves, treedef = jax.tree.flatten(tree)
    columns = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Column)}
    shared = jax.device_put({place: leaf for place, leaf in enumerate(leaves) if place not in columns})

    def one(shared: dict[int, Any], own: dict[int, Any], arrays: PyTree) -> PyTree:
        given = shared | (own or {})
        return function(treedef.unflatten(given[place] for place in range(len(leaves))), *arrays)

    size = min(batch or len(rows), 1 << (len(rows) - 1).bit_length())  # few sizes, since each one compiles

    def from_row(first: int) -> tuple[PyTree, ...]:
        at = np.minimum(np.arange(first, first + size), len(rows) - 1)
        return shared, job and at_rows(job, columns, rows[at]), jax.tree.map(lambda a: a[at], arrays)

    mapped = compiled(jax.vmap(one, (None, 0, 0), axis_size=size), *from_row(0))
    batches = [jax.device_get(mapped(*from_row(first))) for first in range(0, len(rows), size)]
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *batches)
