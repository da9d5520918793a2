"""The arrays of a group of runs, by their stored names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from gdjax.engine.fleet import Fleet
from gdjax.engine.job import Job
from gdjax.run.packing import unpacked
from gdjax.storage.schema import named_leaves


def arrays_of(fleet: Fleet) -> dict[str, np.ndarray]:
    """All that changes as the runs advance, with one entry a run. Writing to the arrays changes the runs."""
    trees = {
        "clock": fleet.clock,
        "status": fleet.status,
        "pruned": fleet.pruned,
        "concluded": fleet.concluded,
        "rung_cost": fleet.rung_cost,
        "run": fleet.state.treedef.unflatten(fleet.state.columns()),
        "outcome": fleet.outcomes and fleet.outcomes.treedef.unflatten(fleet.outcomes.columns()),
        "history": fleet.records,
    }
    # Whether small leaves share a vector is a matter of speed, and no business of the file's.
    leaves = (pair for name, tree in trees.items() for pair in named_leaves(unpacked(tree), name))
    return {name: array for name, array in leaves if array.size}


def stored_rows(job: Job, dims: Sequence[str]) -> np.ndarray:
    """Each run's row in arrays whose runs are ordered along `dims`."""
    rows = np.arange(job.runs).reshape([len(job.choices[dim]) for dim in dims])
    return rows.transpose([dims.index(dim) for dim in job.places]).ravel()


def fill(arrays: Mapping[str, np.ndarray], saved: Mapping[str, np.ndarray], rows: np.ndarray) -> None:
    """Copies `saved` into `arrays`. Names, shapes and dtypes must agree, but another budget has other history slots."""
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
