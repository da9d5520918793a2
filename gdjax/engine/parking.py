"""The stores in which runs are parked between calls, and the packing of runs into tile sets."""

from __future__ import annotations

import copy
import math
from typing import Any

import jax
import numpy as np

from gdjax.compile.plan import Plan
from gdjax.pytree import PyTree

ALIGNMENT = 64  # bytes


class TileSet:
    """The runs that one compiled call advances.

    `tiles[i]` holds the row numbers of the runs in tile i. Where `used` is false it repeats one, as padding.
    """

    def __init__(self, tiles: np.ndarray, plan: Plan, used: np.ndarray | None = None) -> None:
        self.tiles, self.plan, self.used = tiles, plan, np.ones(tiles.shape, bool) if used is None else used
        self._slots = slice(tiles.size) if self.used.all() else np.flatnonzero(self.used)
        self.rows, self._leading = tiles.ravel()[self._slots], plan.leading()

    def singly(self) -> list[TileSet]:
        """A tile set for each tile."""
        return [TileSet(tile[None], self.plan, used[None]) for tile, used in zip(self.tiles, self.used)]

    def pack(self, values: np.ndarray, index: np.ndarray, by_tile: bool = False) -> np.ndarray:
        """`values[index]`, with an entry for each of `tiles` or for each tile, in the shape that programs take.

        They never read the tiles beyond those in use.
        """
        leading = self.plan.leading(by_tile) if by_tile else self._leading
        packed = _aligned((math.prod(leading), *values.shape[1:]), values.dtype)
        values.take(index.ravel(), axis=0, out=packed[: index.size], mode="clip")
        return packed.reshape((*leading, *values.shape[1:]))

    def unpack(self, array: Any) -> np.ndarray:
        """A program's output on the host, with one entry for each of `rows`."""
        array = np.asarray(array)
        return array.reshape(math.prod(self._leading), *array.shape[len(self._leading) :])[self._slots]


def tile_sets_of(rows: np.ndarray, cohort: int, plan: Plan, workers: int, first_row: int = 0) -> list[TileSet]:
    """Packs the sorted `rows` into equal tile sets. Row 0 takes the slot that `first_row` has in its own sweep."""
    cohorts = rows // cohort if plan.shares else np.zeros_like(rows)
    if plan.keeps_slots:
        slots = (rows - cohorts * cohort + first_row) % plan.width
        order = np.argsort(cohorts * plan.width + slots, kind="stable")
        levels = np.empty_like(rows)
        levels[order] = _ranks_among_equals((cohorts * plan.width + slots)[order])
    else:
        levels, slots = np.divmod(_ranks_among_equals(cohorts), plan.width)
    firsts = np.flatnonzero(np.diff(cohorts, prepend=-1))
    counts = np.maximum.reduceat(levels, firsts) + 1
    places = np.repeat(counts.cumsum() - counts, np.diff(firsts, append=len(rows))) + levels
    tiles = np.full((counts.sum(), plan.width), -1, rows.dtype)
    tiles[places, slots] = rows
    used = tiles >= 0
    tiles = np.where(used, tiles, tiles.max(axis=1, keepdims=True))
    count = min(len(tiles), workers * -(-len(tiles) // (workers * plan.tiles)))
    return [TileSet(tiles[first::count], plan, used[first::count]) for first in range(count)]


def _ranks_among_equals(keys: np.ndarray) -> np.ndarray:
    """For sorted keys, how many equal ones come before each."""
    firsts = np.flatnonzero(np.diff(keys, prepend=-1))
    return np.arange(len(keys)) - np.repeat(firsts, np.diff(firsts, append=len(keys)))


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that XLA's CPU backend can read in place. It would copy any other at every call."""
    size = math.prod(shape) * dtype.itemsize
    room = np.empty(size + ALIGNMENT, np.uint8)
    first = -room.ctypes.data % ALIGNMENT
    return room[first : first + size].view(dtype).reshape(shape)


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
        return self._typed([tile_set.pack(leaf, tile_set.tiles) for leaf in self.leaves])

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
