"""A table's runs and histories as tidy pandas frames."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from gdjax.pytree import PyTree
from gdjax.results.table import Table
from gdjax.run.result import flat_entries
from gdjax.run.status import Status

if TYPE_CHECKING:
    import pandas

MAX_COLUMNS = 1000  # of parameters


def runs_frame(table: Table, params: bool) -> pandas.DataFrame:
    pd = _pandas()
    status = pd.Categorical.from_codes(table.status - min(Status), [status.name for status in Status])
    names = dict.fromkeys(["steps", "loss", "grad_norm", *table.signs])
    values = {"status": status} | _flattened({name: table.metric(name) for name in names}, 1)
    values |= _entries(table.params, 1) if params else {}
    return pd.DataFrame(_axes(table, values) | values, index=pd.RangeIndex(len(table), name="run"))


def history_frame(table: Table, params: bool) -> pandas.DataFrame:
    pd = _pandas()
    steps = table.curve("step")
    reached = ~np.isnan(steps)
    run = np.nonzero(reached)[0]
    curves = _flattened({name: table.curve(name) for name in table.recorded if name not in ("step", "params")}, 2)
    curves |= _entries(table.curve("params"), 2) if params else {}
    values = {"step": steps[reached].astype(np.int64)} | {name: curve[reached] for name, curve in curves.items()}
    axes = {name: labels[run] for name, labels in _axes(table, {"run": run} | values).items()}
    return pd.DataFrame({"run": run} | axes | values)


def _axes(table: Table, values: dict[str, Any]) -> dict[str, np.ndarray]:
    """A column for each axis. One named like a measured column, as a budget "steps" is, gets the suffix "_axis"."""
    columns: dict[str, np.ndarray] = {}
    for name, labels in table.coords.items():
        free = name
        while free in values or free in columns or (free != name and free in table.coords):
            free += "_axis"
        columns[free] = _plain(labels)
    return columns


def _flattened(trees: dict[str, PyTree], leading: int) -> dict[str, np.ndarray]:
    """A column for each number in the metrics, which may be trees of arrays."""
    return {key: column for name, tree in trees.items() for key, column in flat_entries(name, tree, leading).items()}


def _entries(params: PyTree, leading: int) -> dict[str, np.ndarray]:
    """A column for each number in the parameters."""
    pairs = jax.tree.leaves_with_path(params)
    arrays = [(path, a) for path, a in pairs if hasattr(a, "shape") and jax.numpy.issubdtype(a.dtype, np.number)]
    if (count := sum(int(np.prod(array.shape[leading:])) for _, array in arrays)) > MAX_COLUMNS:
        raise ValueError(
            f"params=True would make {count:,} columns, and the limit is {MAX_COLUMNS:,}. Use runs.params."
        )
    columns = {}
    for path, array in arrays:
        values = _plain(np.asarray(array))
        for index in np.ndindex(array.shape[leading:]):
            columns[f"params{jax.tree_util.keystr(path)}{list(index) or ''}"] = values[(..., *index)]
    return columns


def _plain(array: np.ndarray) -> np.ndarray:
    """Widens 16-bit floats, since pandas lacks bfloat16 and supports float16 only in part."""
    narrow = array.itemsize < 4 and jax.numpy.issubdtype(array.dtype, np.floating)
    return array.astype(np.float32) if narrow else array


def _pandas() -> Any:
    try:
        import pandas
    except ImportError as error:
        raise ImportError("Frames need pandas. Install it with: pip install 'gdjax[pandas]'") from error
    return pandas
