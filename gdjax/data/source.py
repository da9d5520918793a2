"""Data that stays on the host, or on disk, and reaches the device a block at a time."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.data.arrays import first_nonfinite
from gdjax.data.sampling import Sampler
from gdjax.pytree import PyTree, Record, as_count, static

BLOCK_BYTES = 2**25
KEPT_BLOCKS = 3  # the one in use, the next, and one for runs that lag
ALIGNMENT = 64  # XLA on a CPU uses an aligned array in place, and copies any other


class SourceError(RuntimeError):
    """A source of data failed, or gave something other than before."""


class Order(NamedTuple):
    """An order of batches. Runs with equal orders are fed by one pass."""

    sampler: Sampler
    entropy: tuple[int, ...] = ()  # the key and the seed, or what else tells this pass from another


class Totals(NamedTuple):
    """What a pass over streamed data added up to at one point."""

    value_and_grad: PyTree
    value_and_aux: PyTree


class Streamed(Record):
    """Stands for streamed data in a compiled program, which is given one block of it or the totals of a pass."""

    treedef: Any = static()
    shapes: tuple[jax.ShapeDtypeStruct, ...] = static()
    block: PyTree = None  # batches, stacked on a first axis
    totals: Totals | None = None

    @classmethod
    def like(cls, data: PyTree, rows: int | None = None) -> Streamed:
        leaves, treedef = jax.tree.flatten(whole(data))
        return cls(treedef, tuple(jax.ShapeDtypeStruct((rows or a.shape[0], *a.shape[1:]), a.dtype) for a in leaves))


def whole(data: PyTree) -> PyTree:
    """`data`, or the shapes of all of it if it is streamed."""
    return data.treedef.unflatten(data.shapes) if isinstance(data, Streamed) else data


class Source:
    """Reads blocks in a thread of its own, so that the next is on its way while this one computes."""

    rows: int
    sample: PyTree  # a few rows, the same each time, as clean arrays

    def __init__(self, block_bytes: int) -> None:
        self.block_bytes = as_count("block_bytes", block_bytes)
        self._blocks: OrderedDict[tuple[Order, int, int], Any] = OrderedDict()
        self._reader, self._lock = ThreadPoolExecutor(1, thread_name_prefix="gdjax-reader"), threading.Lock()

    def open(self, most_batches: int | None) -> None:
        """Sets `rows` and `sample` for a new call. A source with over `most_batches` is refused as endless."""
        raise NotImplementedError

    def read(self, order: Order, epoch: int, first: int, count: int) -> PyTree:
        """`count` batches of this epoch from the `first` on, their rows in turn, in the arrays from `blank`."""
        raise NotImplementedError

    @property
    def placeholder(self) -> Streamed:
        return Streamed.like(self.sample, self.rows)

    def block_length(self, sampler: Sampler) -> int:
        """Batches in a block. Each epoch starts a new block, so its last may be part-filled."""
        batch_bytes = sampler.batch_size * sum(a[:1].nbytes for a in jax.tree.leaves(self.sample))
        period = sampler.steps_per_epoch
        length = -(-period // -(-period // max(1, self.block_bytes // max(1, batch_bytes))))  # so the last is not small
        aligned = 16 // math.gcd(16, sampler.batch_size)  # batches that keep a slice of 32-bit rows aligned
        return min(period, length + -length % aligned) if length >= 16 else length

    def block(self, order: Order, batch: int, ahead: bool) -> tuple[PyTree, int]:
        """The block that holds this batch, counting on through the epochs, and the first batch after that block."""
        length, period = self.block_length(order.sampler), order.sampler.steps_per_epoch
        epoch, within = divmod(batch, period)
        first = within - within % length
        end = min(first + length, period)
        wanted = self._request(order, epoch, first)
        if ahead:
            self._request(order, epoch + end // period, end % period)
        return wanted.result(), epoch * period + end

    def blank(self, sampler: Sampler) -> PyTree:
        rows = self.block_length(sampler) * sampler.batch_size
        return jax.tree.map(lambda like: _aligned((rows, *like.shape[1:]), like.dtype), self.sample)

    def close(self) -> None:
        """Drops the blocks that were read, which frees their memory and lets a later call see changed data."""
        with self._lock:
            for future in self._blocks.values():
                future.cancel()
            self._blocks.clear()

    def first_nonfinite(self, order: Order) -> str | None:
        return next(filter(None, (first_nonfinite(rows, "data", first) for first, rows in self._in_turn(order))), None)

    def blocks(self, order: Order) -> Iterator[tuple[int, PyTree]]:
        """One epoch's blocks, each with the number of its first row."""
        length, period = self.block_length(order.sampler), order.sampler.steps_per_epoch
        for batch in range(0, period, length):
            yield batch * order.sampler.batch_size, self.block(order, batch, ahead=batch + length < period)[0]

    def _in_turn(self, order: Order) -> Iterator[tuple[int, PyTree]]:
        for first, block in self.blocks(order):
            yield first, jax.tree.map(lambda a, left=self.rows - first: a.reshape(-1, *a.shape[2:])[:left], block)

    def _request(self, order: Order, epoch: int, first: int) -> Future[PyTree]:
        sampler, key = order.sampler, (order, epoch, first)
        length = self.block_length(sampler)

        def read() -> PyTree:
            rows = self.read(order, epoch, first, min(length, sampler.steps_per_epoch - first))
            return jax.tree.map(lambda a: a.reshape(length, sampler.batch_size, *a.shape[1:]), rows)

        with self._lock:
            future = self._blocks[key] = self._blocks.pop(key, None) or self._reader.submit(read)
            if len(self._blocks) > KEPT_BLOCKS:
                self._blocks.popitem(last=False)
            return future


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % ALIGNMENT :][:size].view(dtype).reshape(shape)
