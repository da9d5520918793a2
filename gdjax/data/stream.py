"""Streams arrays that are too large to hold on the device."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np

from gdjax.data.arrays import as_array, as_arrays, check_indexes, check_narrowing, count_rows, is_listed_array
from gdjax.data.source import BLOCK_BYTES, Order, Source, SourceError
from gdjax.pytree import PyTree

STRATA = 256  # parts of the data that each block draws from
SAMPLE_ROWS = 1024


class Stream(Source):
    """Arrays, such as `np.memmap`s, read about `block_bytes` at a time. Large ones are streamed without asking.

    To shuffle, a block takes one random stretch of rows from each of 256 equal parts of the data, and mixes their
    rows. Reads are long, every row is used once an epoch, and each block of a sorted file is a fair sample of it.
    """

    def __init__(self, data: PyTree, block_bytes: int = BLOCK_BYTES) -> None:
        super().__init__(block_bytes)
        check_indexes(data, "data")
        self._arrays = jax.tree.map_with_path(_unread, data, is_leaf=is_listed_array)
        self.rows = count_rows(self._arrays, "data")

    def open(self, most_batches: int | None) -> None:
        spread = np.linspace(0, self.rows - 1, min(self.rows, SAMPLE_ROWS)).astype(int)
        self.sample = as_arrays(jax.tree.map(lambda array: array[spread], self._arrays), "data")

    def read(self, order: Order, epoch: int, first: int, count: int) -> PyTree:
        sampler, size = order.sampler, order.sampler.batch_size
        rng = np.random.default_rng([*order.entropy, epoch, first])
        picked: Any = slice(first * size, min((first + count) * size, self.rows))
        if sampler.sampling == "replacement":
            picked = rng.integers(self.rows, size=count * size)
        elif sampler.sampling == "shuffle":
            stretch = max(1, self.block_length(sampler) * size // STRATA)
            picked = rng.permutation(_rows_at(picked, *_stretches(order, epoch, stretch)))
        try:
            return jax.tree.map_with_path(functools.partial(_filled, picked), self._arrays, self.blank(sampler))
        except (OSError, ValueError) as error:
            raise SourceError(f"Batches {first:,} to {first + count - 1:,} of epoch {epoch} failed: {error}") from error


def _unread(path: Any, leaf: Any) -> np.ndarray:
    plain = isinstance(leaf, np.ndarray) and not np.ma.is_masked(leaf)
    return np.asarray(leaf if plain else as_array(leaf, "data" + jax.tree_util.keystr(path)))


def _filled(picked: Any, path: Any, array: np.ndarray, block: np.ndarray) -> np.ndarray:
    ready = array.dtype == block.dtype and array.flags.c_contiguous
    if ready and not isinstance(picked, slice):
        np.take(array, picked, axis=0, out=block[: len(picked)], mode="clip")
        return block
    rows = array[picked]
    if ready and len(rows) == len(block):
        return rows
    if rows.dtype.kind in "iu" and rows.dtype != block.dtype:
        check_narrowing(rows, block.dtype, "data" + jax.tree_util.keystr(path))
    block[: len(rows)] = rows
    return block


@functools.lru_cache(maxsize=4)
def _stretches(order: Order, epoch: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    """The first row of each stretch in the order they are read, and how many rows come before each."""
    rows = order.sampler.rows
    count, rng = -(-rows // length), np.random.default_rng([*order.entropy, epoch])
    stratum = np.arange(count) * STRATA // count
    shuffled = np.lexsort((rng.random(count), stratum))
    turn = np.arange(count) - np.searchsorted(stratum, stratum)
    firsts = length * shuffled[np.lexsort((rng.random(count), (turn + 0.5) / np.bincount(stratum)[stratum]))]
    sizes = np.minimum(length, rows - firsts)
    return firsts, np.cumsum(sizes) - sizes


def _rows_at(places: slice, firsts: np.ndarray, before: np.ndarray) -> np.ndarray:
    low, high = np.searchsorted(before, places.start, "right") - 1, np.searchsorted(before, places.stop)
    counts = np.diff(np.append(before[low:high], places.stop).clip(min=places.start))
    return np.arange(places.start, places.stop) + np.repeat(firsts[low:high] - before[low:high], counts)
