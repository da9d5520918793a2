"""Prepares a call's data: as a source to stream, or as checked arrays."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from gdjax.core.unstable import is_tracing
from gdjax.data.arrays import as_arrays, check_indexes, is_listed_array, with_shape
from gdjax.data.batches import Batches
from gdjax.data.source import Source
from gdjax.data.stream import Stream
from gdjax.engine.memory import total_memory
from gdjax.engine.workers import Workers
from gdjax.prepare.call import DEFAULT_STEPS, Keywords, local_devices
from gdjax.pytree import PyTree, tree_bytes

MAPPED_BYTES = 2**28  # a smaller memmap is simply read
COUNTED_BATCHES = 10_000  # or ten budgets, if that is more; a longer source is taken to be endless
MAY_HOLD_FRAMES = ("start", "args", "eval_args", "data", "val_data")


def with_sources(given: Keywords) -> Keywords:
    """The keywords with `data` as an open `Source` if it is to be streamed, and `val_data` in memory."""
    given = given | {name: collected(given[name]) for name in MAY_HOLD_FRAMES}
    splits = given["batch_size"] is not None or given["chunk_size"] is not None
    data = _as_source(_as_dict(given["data"]), splits)
    check_indexes(data, "data", given["args"])
    steps = given["steps"] if isinstance(given["steps"], int) else DEFAULT_STEPS
    most = None if given["epochs"] is not None else max(COUNTED_BATCHES, 10 * steps)
    if isinstance(data, Source):
        if is_tracing():
            raise TypeError("Streamed data needs Python between blocks, so it cannot be used inside jit, vmap or grad.")
        data.close()
        data.open(most)
    return given | {"data": data, "val_data": held_in_memory(given["val_data"], "val_data")}


def held_in_memory(data: PyTree, name: str) -> PyTree:
    """Held-out data with its frames read, and its batches joined if it yields any."""
    data = _as_dict(collected(data))
    if isinstance(data, Source):
        raise TypeError(f"{name} is held in memory. Pass its arrays or its batches as they are.")
    if _yields_batches(data):
        return jax.tree.map(lambda *rows: np.concatenate(rows), *(as_arrays(batch, name) for batch in data))
    return data


def collected(tree: PyTree) -> PyTree:
    """`tree` with its lazy frames and Arrow arrays read into memory, or `tree` itself if it has none."""
    leaves, treedef = jax.tree.flatten(tree, lambda node: is_listed_array(node) or _yields_batches(node))
    shaped = [with_shape(leaf) for leaf in leaves]
    return tree if all(map(operator.is_, leaves, shaped)) else treedef.unflatten(shaped)


def _as_dict(data: Any) -> Any:
    """A dict in place of a mapping that is no pytree, such as an .npz file."""
    return dict(data) if isinstance(data, Mapping) and not jax.tree_util.is_tree_node(type(data)) else data


def _as_source(data: PyTree, splits: bool) -> PyTree:
    if _yields_batches(data) or (callable(data) and not jax.tree_util.is_tree_node(type(data))):
        return Batches(data)
    leaves = jax.tree.leaves(data, is_leaf=is_listed_array)
    size = tree_bytes([leaf for leaf in leaves if isinstance(leaf, np.ndarray)])
    if size <= MAPPED_BYTES or is_tracing() or not all(hasattr(leaf, "shape") for leaf in leaves):
        return data
    too_large = size > _room() // 3
    if not splits and size > _room():
        raise MemoryError(
            f"data holds {size / 1e9:.1f} GB, more than the device has, and a full batch is never split unasked. "
            "Pass batch_size or chunk_size, and it will be streamed."
        )
    return Stream(data) if splits and (too_large or any(isinstance(leaf, np.memmap) for leaf in leaves)) else data


def _room() -> int:
    return Workers(local_devices()).hardware.memory or total_memory()


def _yields_batches(data: Any) -> bool:
    opaque = (
        not jax.tree_util.is_tree_node(type(data)) and not hasattr(data, "shape") and not isinstance(data, str | range)
    )
    return opaque and isinstance(data, Iterable)
