"""The stores in which runs are parked between calls, and the packing of runs into tile sets."""

from __future__ import annotations

import copy
import math
from typing import Any

import jax
import numpy as np

from gdjax.compile.plan import Plan
from gdjax.pytree import PyTree


class TileSet:
    """The runs that one compiled call advances. `tiles[i]` holds the row numbers of the runs in tile i."""

    def __init__(self, tiles: np.ndarray, plan: Plan) -> None:
        self.tiles, self.rows, self.plan = tiles, tiles.ravel(), plan
        self._leading = plan.leading()

    def pack(self, values: np.ndarray, index: np.ndarray, by_tile: bool = False) -> np.ndarray:
        """`values[index]` in the shape that programs take. They never read the tiles beyond those in use."""
        leading = self.plan.leading(by_tile) if by_tile else self._leading
        packed = np.empty((math.prod(leading), *values.shape[1:]), values.dtype)
        values.take(index, axis=0, out=packed[: len(index)], mode="clip")
        return packed.reshape((*leading, *values.shape[1:]))

    def unpack(self, array: Any) -> np.ndarray:
        """A program's output on the host, with one entry for each of `rows`."""
        array = np.asarray(array)
        return array.reshape(math.prod(self._leading), *array.shape[len(self._leading) :])[: len(self.rows)]


def tile_sets_of(rows: np.ndarray, cohort: int, plan: Plan, workers: int) -> list[TileSet]:
    """Packs the sorted `rows` into equal tile sets.

    A part-filled tile repeats its last run, which changes no result.
    """
    firsts = np.flatnonzero(np.diff(rows // cohort, prepend=-1)) if plan.shares else np.zeros(1, int)
    ends = np.append(firsts[1:], len(rows))
    counts = -(-(ends - firsts) // plan.width)
    within = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    starts = np.repeat(firsts, counts) + plan.width * within
    tiles = rows[np.minimum(starts[:, None] + np.arange(plan.width), np.repeat(ends - 1, counts)[:, None])]
    count = min(len(tiles), workers * -(-len(tiles) // (workers * plan.tiles)))
    return [TileSet(tiles[first::count], plan) for first in range(count)]


class HostStore:
    """A pytree for each of many runs, kept on the host as one array a leaf. A typed PRNG key is kept as its data."""

    def __init__(self, like: PyTree, runs: int) -> None:
        shapes, self.treedef = jax.tree.flatten(like)
        self._keys = {i: shape.dtype for i, shape in enumerate(shapes) if not isinstance(shape.dtype, np.dtype)}
        raw = [jax.eval_shape(jax.random.key_data, a) if i in self._keys else a for i, a in enumerate(shapes)]
        self.leaves: list[Any] = [np.zeros(self._shape(runs, shape.shape), shape.dtype) for shape in raw]

    @property
    def tree(self) -> PyTree:
        return self.treedef.unflatten(self._typed(self.leaves))

    def columns(self) -> PyTree:
        """The tree of host arrays with one entry a run. They are not copies."""
        return self.treedef.unflatten(self.leaves)

    def blank(self) -> HostStore:
        """Another store of the same shapes."""
        store = copy.copy(self)
        store.leaves = [np.zeros(leaf.shape, leaf.dtype) for leaf in self.leaves]
        return store

    def take(self, tile_set: TileSet) -> list[Any]:
        return self._typed([tile_set.pack(leaf, tile_set.rows) for leaf in self.leaves])

    def put(self, tile_set: TileSet, tree: PyTree) -> None:
        for leaf, new in zip(self.leaves, self._raw(jax.tree.leaves(tree))):
            _as_items(leaf)[tile_set.rows] = _as_items(tile_set.unpack(new))

    def _shape(self, runs: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        return runs, *shape

    def _raw(self, leaves: list[Any]) -> list[Any]:
        return [jax.random.key_data(a) if i in self._keys else a for i, a in enumerate(leaves)]

    def _typed(self, leaves: list[Any]) -> list[Any]:
        return [
            jax.random.wrap_key_data(a, dtype=self._keys[i]) if i in self._keys else a for i, a in enumerate(leaves)
        ]


class DeviceStore(HostStore):
    """The pytree of a lone run, which stays on its device and keeps its sharding."""

    def columns(self) -> PyTree:
        return self.treedef.unflatten(np.asarray(leaf)[None] for leaf in self.leaves)

    def take(self, tile_set: TileSet) -> list[Any]:
        return self._typed(self.leaves)

    def put(self, tile_set: TileSet, tree: PyTree) -> None:
        self.leaves = self._raw(jax.tree.leaves(tree))

    def _shape(self, runs: int, shape: tuple[int, ...]) -> tuple[int, ...]:
        return shape


def _as_items(array: np.ndarray) -> np.ndarray:
    """A view with each row as one opaque item, which NumPy scatters several times faster."""
    if array.ndim == 1 or not array.size:
        return array
    return array.reshape(len(array), -1).view(f"V{array.nbytes // len(array)}")[:, 0]
