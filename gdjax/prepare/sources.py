"""Prepares a call's data: as a source to stream, or as checked arrays."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from gdjax.core.unstable import is_tracing
from gdjax.data.arrays import as_arrays, check_indexes, count_rows, is_listed_array
from gdjax.data.batches import Batches
from gdjax.data.frames import column_names, with_shape
from gdjax.data.source import Source
from gdjax.data.stream import Stream
from gdjax.engine.memory import total_memory
from gdjax.engine.workers import Workers
from gdjax.prepare.call import Call, local_devices
from gdjax.prepare.settings import DEFAULT_STEPS
from gdjax.pytree import PyTree, tree_bytes

MAPPED_BYTES = 2**28  # a smaller memmap is simply read
COUNTED_BATCHES = 10_000  # or ten budgets, if that is more; a longer source is taken to be endless
MAY_HOLD_FRAMES = ("start", "args", "eval_args", "data", "val_data")


def with_sources(call: Call) -> Call:
    """The call with its data as an open `Source` if it is to be streamed, and its `val_data` in memory."""
    call = call._replace(**{name: collected(getattr(call, name)) for name in MAY_HOLD_FRAMES})
    data, val_data = (_as_dict(given) for given in (call.data, call.val_data))
    data = _as_source(data, call)
    check_indexes(data, "data", call.args)
    steps = call.steps if isinstance(call.steps, int) else DEFAULT_STEPS
    most = None if call.epochs is not None else max(COUNTED_BATCHES, 10 * steps)
    if isinstance(data, Source):
        if is_tracing():
            raise TypeError("Streamed data needs Python between blocks, so it cannot be used inside jit, vmap or grad.")
        data.close()
        data.open(most)
    if isinstance(val_data, Source):
        raise TypeError("val_data is held in memory. Pass its arrays or its batches as they are.")
    if _yields_batches(val_data):
        val_data = jax.tree.map(lambda *rows: np.concatenate(rows), *(as_arrays(b, "val_data") for b in val_data))
    return call._replace(data=data, val_data=val_data)


def clean_data(call: Call) -> tuple[PyTree, PyTree, int | None]:
    """`data` and `val_data` as arrays that match, and the number of rows in `data`."""
    if call.data is None:
        return None, None, None
    data = as_arrays(call.data, "data")
    rows = count_rows(data, "data")
    if call.val_data is None:
        return data, None, rows
    val_data = as_arrays(call.val_data, "val_data")
    count_rows(val_data, "val_data")
    if isinstance(data, tuple | list) and isinstance(val_data, tuple | list) and len(data) == len(val_data):
        val_data = jax.tree.structure(data, lambda node: node is not data).unflatten(val_data)
    if (found := jax.tree.structure(val_data)) != (wanted := jax.tree.structure(data)):
        raise ValueError(f"val_data must be arranged like data, {wanted}, but is {found}.")
    tables = [column_names(jax.tree.leaves(given, is_listed_array)) for given in (call.data, call.val_data)]
    if len(tables[0]) == len(tables[1]) and tables[0] != tables[1]:
        raise ValueError(
            f"val_data needs data's columns in the same order, {tables[0]!r:.200}, but has {tables[1]!r:.200}."
        )
    return data, val_data, rows


def collected(tree: PyTree) -> PyTree:
    """`tree` with its lazy frames and Arrow arrays read into memory, or `tree` itself if it has none."""
    leaves, treedef = jax.tree.flatten(tree, lambda node: is_listed_array(node) or _yields_batches(node))
    shaped = [with_shape(leaf) for leaf in leaves]
    return tree if all(map(operator.is_, leaves, shaped)) else treedef.unflatten(shaped)


def _as_dict(data: Any) -> Any:
    """A dict in place of a mapping that is no pytree, such as an .npz file."""
    return dict(data) if isinstance(data, Mapping) and not jax.tree_util.is_tree_node(type(data)) else data


def _as_source(data: PyTree, call: Call) -> PyTree:
    if _yields_batches(data) or (callable(data) and not jax.tree_util.is_tree_node(type(data))):
        return Batches(data)
    leaves = jax.tree.leaves(data, is_leaf=is_listed_array)
    size = tree_bytes([leaf for leaf in leaves if isinstance(leaf, np.ndarray)])
    if size <= MAPPED_BYTES or is_tracing() or not all(hasattr(leaf, "shape") for leaf in leaves):
        return data
    too_large = size > _room() // 3
    if call.batch_size is None and call.chunk_size is None and size > _room():
        raise MemoryError(
            f"data holds {size / 1e9:.1f} GB, more than the device has, and a full batch is never split unasked. "
            "Pass batch_size or chunk_size, and it will be streamed."
        )
    splits = call.batch_size is not None or call.chunk_size is not None
    return Stream(data) if splits and (too_large or any(isinstance(leaf, np.memmap) for leaf in leaves)) else data


def _room() -> int:
    return Workers(local_devices()).hardware.memory or total_memory()


def _yields_batches(data: Any) -> bool:
    opaque = (
        not jax.tree_util.is_tree_node(type(data)) and not hasattr(data, "shape") and not isinstance(data, str | range)
    )
    return opaque and isinstance(data, Iterable)
