"""Turns data as users hold it into arrays that share a first axis, or says why it cannot.

The frames and series of pandas, polars and Arrow are read through narwhals.
"""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import get_pandas, get_pyarrow

from gdjax.pytree import Column, PyTree, is_key, one_run

ARRAYS_AND_SCALARS = (np.ndarray, jax.Array, np.generic, int, float, complex, str, list, tuple)
MAX_ROWS = 2**31 - 1
WIDEN = "or enable 64-bit numbers with jax.config.update('jax_enable_x64', True)"


class Padded(NamedTuple):
    """A data set whose rows are repeated, to make it as long as others."""

    rows: PyTree
    length: Any  # the number of real rows, which come first. It is repeated for each row


def checked_data(given: PyTree, held_out: PyTree) -> tuple[PyTree, PyTree, int | None]:
    """`data` and `val_data` as arrays that match, and the number of rows in `data`."""
    if given is None:
        return None, None, None
    data = as_arrays(given, "data")
    rows = count_rows(data, "data")
    if held_out is None:
        return data, None, rows
    val_data = as_arrays(held_out, "val_data")
    count_rows(val_data, "val_data")
    if isinstance(data, tuple | list) and isinstance(val_data, tuple | list) and len(data) == len(val_data):
        val_data = jax.tree.structure(data, lambda node: node is not data).unflatten(val_data)
    if (found := jax.tree.structure(val_data)) != (wanted := jax.tree.structure(data)):
        raise ValueError(f"val_data must be arranged like data, {wanted}, but is {found}.")
    tables = [column_names(jax.tree.leaves(tree, is_listed_array)) for tree in (given, held_out)]
    if len(tables[0]) == len(tables[1]) and tables[0] != tables[1]:
        raise ValueError(
            f"val_data needs data's columns in the same order, {tables[0]!r:.200}, but has {tables[1]!r:.200}."
        )
    return data, val_data, rows


def as_arrays(data: PyTree, name: str) -> PyTree:
    """`data` with frames, series and lists of numbers as arrays, in the dtypes that JAX will compute in."""

    def convert(path: Any, leaf: Any) -> Any:
        label = name + jax.tree_util.keystr(path)
        if isinstance(leaf, Column):
            return leaf.converted(lambda values: as_array(values, label, row_axes=2))
        return as_array(leaf, label)

    check_indexes(data, name)
    return jax.tree.map_with_path(convert, data, is_leaf=lambda node: is_listed_array(node) or _is_sparse(node))


def count_rows(data: PyTree, name: str) -> int:
    """The length of the first axis, which every array must share."""
    shapes = {name + jax.tree_util.keystr(path): a.shape for path, a in jax.tree.leaves_with_path(one_run(data))}
    if not shapes:
        raise ValueError(f"{name} holds no arrays.")
    first, *_ = shapes
    for label, shape in shapes.items():
        if not shape:
            raise ValueError(f"{label} is a single number, with no rows. Pass constants in args.")
        if shape[0] != shapes[first][0]:
            raise ValueError(
                f"{first} has {shapes[first][0]} rows but {label} has {shape[0]}. "
                f"Every array in {name} needs the same first axis."
            )
    if (rows := shapes[first][0]) == 0:
        raise ValueError(f"{first} has no rows.")
    if rows > MAX_ROWS:
        raise ValueError(f"{first} has {rows:,} rows, and the limit is {MAX_ROWS:,}.")
    return rows


def check_indexes(data: PyTree, name: str, args: PyTree = None) -> None:
    """Refuses pandas objects whose rows would be paired by position although their labels disagree.

    What is in `args` need not be about the same rows, so it is refused only for the same labels in another order.
    """
    in_data = _indexes(data, name)
    indexes = [*in_data.items(), *_indexes(args, "args").items()]
    for (first_label, first), (label, index) in itertools.combinations(indexes, 2):
        if len(index) == len(first) and not index.equals(first) and (label in in_data or index.isin(first).all()):
            raise ValueError(
                f"{first_label} and {label} have different pandas indexes, so their rows may not belong together. "
                "Align them, as with y.loc[x.index], or pair the rows by position with .to_numpy()."
            )


def _indexes(tree: PyTree, name: str) -> dict[str, Any]:
    indexes = ((path, index_of(leaf)) for path, leaf in jax.tree.leaves_with_path(tree, is_listed_array))
    return {name + jax.tree_util.keystr(path): index for path, index in indexes if index is not None}


def first_nonfinite(data: PyTree, name: str, first_row: int = 0) -> str | None:
    """Names the first array that holds a NaN or an infinity, and its first such row."""
    for path, leaf in jax.tree.leaves_with_path(data.rows if isinstance(data, Padded) else data):
        values = leaf.values if isinstance(leaf, Column) else leaf
        bad = ~np.isfinite(np.atleast_1d(0 if is_key(values) else values))
        if bad.any():
            where = np.unravel_index(bad.argmax(), bad.shape)
            stacked = isinstance(leaf, Column) and bad.ndim > 1
            place = f"row {where[1]} of {leaf.dim} {where[0]}" if stacked else f"row {first_row + where[0]}"
            return f"{name}{jax.tree_util.keystr(path)} has a NaN or an infinity, first in {place}"
    return None


def is_listed_array(node: Any) -> bool:
    """A list of numbers or of rows is one array. A tuple of lists, or a list of arrays, is several."""
    if isinstance(node, list | tuple) and node and isinstance(node[0], numbers.Number | str | np.generic):
        return True
    return isinstance(node, list) and (not node or is_listed_array(node[0]))


def as_array(leaf: Any, name: str, row_axes: int = 1) -> Any:
    """`leaf` in the dtype that JAX will compute in. A stack of data sets has two `row_axes`."""
    if isinstance(leaf, jax.Array):
        return leaf
    if _is_sparse(leaf):
        raise TypeError(f"{name} is sparse. Make it dense, or pass it in args as a BCOO and row numbers as the data.")
    array = to_numpy(leaf, name)
    if array.dtype.kind in "OUSMm":
        raise TypeError(
            f"{name} holds text, dates or objects (dtype {array.dtype}), not numbers. Encode it as numbers, or leave "
            "it out."
        )
    dtype = jax.dtypes.canonicalize_dtype(array.dtype.newbyteorder("="))
    if dtype.itemsize < array.dtype.itemsize and array.size:
        check_narrowing(array.reshape(-1, *array.shape[row_axes:]), dtype, name)
    return array.astype(dtype, copy=False)


def holds_numbers(leaf: Any) -> bool:
    """Whether `leaf` is an array, a series or a frame of numbers."""
    try:
        return isinstance(leaf, jax.Array) or (hasattr(leaf, "shape") and to_numpy(leaf, "").dtype.kind not in "OUSMm")
    except (TypeError, ValueError):
        return False


def is_spread(leaf: Any) -> bool:
    """Whether it is an array that is sharded over several devices."""
    concrete = isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)
    return concrete and len(leaf.sharding.device_set) > 1


def _is_sparse(node: Any) -> bool:
    return hasattr(type(node), "todense")


def to_numpy(leaf: Any, name: str) -> np.ndarray:
    """`leaf` in its own dtype, with NaN for what is missing."""
    if (frame := as_frame(leaf)) is not None:
        leaf = frame_values(frame, name)
    if np.ma.is_masked(leaf):
        return np.ma.filled(leaf.astype(float), np.nan)
    try:
        array = np.asarray(leaf)
        return np.asarray(array.tolist()) if array.dtype == object else array
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths.") from None


def check_narrowing(array: np.ndarray, dtype: np.dtype, name: str) -> None:
    """Refuses a cast to 32 bits that would overflow, or merge values that the user tells apart."""
    if dtype.kind in "iu":
        if array.min() < np.iinfo(dtype).min or array.max() > np.iinfo(dtype).max:
            raise ValueError(f"{name} has integers too large for {dtype}. Renumber or shift them, {WIDEN}.")
    elif dtype.kind == "f":
        table = array.reshape(len(array) if array.ndim else 1, -1)
        resolution = 1e3 * np.finfo(dtype).eps
        if max(-table.min(), table.max()) <= 2**24:  # then a few rows that lie far enough apart clear a column
            sample = table[:: len(table) // 64 | 1]
            table = table[:, np.ptp(sample, axis=0) <= 2 * resolution * abs(sample).max(axis=0)]
        if not table.size:
            return
        finite = np.isfinite(table)
        low, high = table.min(0, where=finite, initial=np.inf), table.max(0, where=finite, initial=-np.inf)
        size, spread = np.maximum(-low, high), high - low
        if (size > np.finfo(dtype).max).any():
            raise ValueError(f"{name} has values too large for {dtype}. Rescale them, {WIDEN}.")
        offset = (spread > 1e-14 * size) & (spread < size / 2)  # far from 0, and more than float64 noise
        narrow = spread < resolution * size
        for column in np.flatnonzero(offset & (narrow | (size > 2**24))):
            values = np.unique(table[:, column])
            if len(np.unique(values.astype(dtype))) < 0.9 * len(values):
                raise ValueError(
                    f"{name} has values near {size[column]:.3g} that {dtype} cannot tell apart. "
                    f"Subtract an offset such as their minimum, {WIDEN}."
                )


def as_frame(leaf: Any) -> Any:
    """A narwhals frame or series, or None for anything else. A lazy frame is collected."""
    if isinstance(leaf, ARRAYS_AND_SCALARS):
        return None
    pandas, arrow = get_pandas(), get_pyarrow()
    if arrow and isinstance(leaf, arrow.Array):
        leaf = arrow.chunked_array([leaf])
    elif arrow and isinstance(leaf, arrow.RecordBatch):
        leaf = arrow.table(leaf)
    elif pandas and isinstance(leaf, pandas.DataFrame) and leaf.columns.has_duplicates:  # which narwhals refuses
        leaf = leaf.set_axis(list(enumerate(leaf.columns)), axis=1)
    frame = nw.from_native(leaf, pass_through=True, allow_series=True)
    if isinstance(frame, nw.LazyFrame):
        return frame.collect()
    return frame if isinstance(frame, nw.DataFrame | nw.Series) else None


def with_shape(leaf: Any) -> Any:
    """`leaf`, but a lazy frame is collected and an Arrow array is read, since neither has a `shape`."""
    if hasattr(leaf, "shape") or (frame := as_frame(leaf)) is None:
        return leaf
    return column_values(frame) if isinstance(frame, nw.Series) else frame.to_native()


def frame_values(frame: Any, name: str) -> np.ndarray:
    """A series as a vector, and a frame as a matrix."""
    if isinstance(frame, nw.Series):
        return column_values(frame)
    if not frame.columns:
        raise ValueError(f"{name} has no columns.")
    columns = []
    for column in frame.iter_columns():
        values = column_values(column)
        if values.dtype.kind not in "biufc" or values.ndim > 1:
            raise TypeError(
                f"Column {column.name!r} of {name} holds text, dates or objects (dtype {column.dtype}), not numbers. "
                "Encode it as numbers, pass it as an array of its own, or leave it out."
            )
        columns.append(values)
    return np.stack(columns, axis=1)


def column_values(column: Any) -> np.ndarray:
    """A null becomes NaN, and a column of lists of one length becomes a matrix."""
    whole = column.dtype.is_integer() or column.dtype == nw.Boolean
    if column.dtype.is_decimal() or (whole and column.null_count()):
        column = column.cast(nw.Float64)
    values = column.to_numpy()
    if values.dtype == object and len({np.shape(row) for row in values}) == 1:
        return np.asarray(values.tolist())
    return values


def column_names(leaves: Iterable[Any]) -> list[list[Any]]:
    """The column names of each frame among `leaves`."""
    return [frame.columns for frame in map(as_frame, leaves) if isinstance(frame, nw.DataFrame)]


def index_of(leaf: Any) -> Any:
    """The row labels of a pandas frame or series, or None."""
    pandas = get_pandas()
    return leaf.index if pandas and isinstance(leaf, pandas.DataFrame | pandas.Series) else None
