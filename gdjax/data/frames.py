"""Reads the frames and series of pandas, polars and Arrow, through narwhals."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import get_pandas, get_pyarrow

ARRAYS_AND_SCALARS = (np.ndarray, jax.Array, np.generic, int, float, complex, str, list, tuple)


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
