"""The arrays of a group of runs, by their stored names."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from gdjax.engine.group import RunGroup
from gdjax.run.job import Job
from gdjax.run.packing import unpacked
from gdjax.storage.schema import named_leaves

Arrays = dict[str, np.ndarray]


def arrays_of(group: RunGroup) -> Arrays:
    """Every array that changes as the runs advance, with one entry a run. They are not copies."""
    # Packing small leaves into a vector is a matter of speed, so the file does not depend on it.
    leaves = (pair for name, tree in group.stored_columns().items() for pair in named_leaves(unpacked(tree), name))
    return {name: array for name, array in leaves if array.size}


def without_outcome(arrays: Arrays) -> Arrays:
    return {name: array for name, array in arrays.items() if not name.startswith("outcome")}


def fill(job: Job, arrays: Arrays, saved: Arrays, dims: Sequence[str]) -> None:
    """Copies `saved`, whose runs are ordered along `dims`, into `arrays`.

    Names, shapes and dtypes must agree, except that another budget has another number of history slots.
    """
    rows = np.arange(job.runs).reshape([len(job.choices[dim]) for dim in dims])
    rows = rows.transpose([dims.index(dim) for dim in job.places]).ravel()
    if strays := sorted(arrays.keys() ^ saved.keys()):
        raise ValueError(f"it {'has' if strays[0] in saved else 'lacks'} {strays[0]}")
    for name, array in arrays.items():
        found = saved[name]
        if name.startswith("history"):
            slots = min(array.shape[1], found.shape[1])
            array, found = array[:, :slots], found[:, :slots]
        if (found.shape, found.dtype) != (array.shape, array.dtype):
            raise ValueError(f"its {name} is {found.dtype}{list(found.shape)}, not {array.dtype}{list(array.shape)}")
        array[...] = found[rows]
