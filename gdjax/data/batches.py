"""Streams ready-made batches, from Grain or any other source that can be iterated again."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from gdjax.data.arrays import MAX_ROWS, as_arrays, count_rows
from gdjax.data.chunks import rows_of
from gdjax.data.source import BLOCK_BYTES, Order, Source, SourceError
from gdjax.pytree import PyTree

ENDLESS = "One pass over it must be one epoch: leave out .repeat()"


class Batches(Source):
    """A source whose every iteration is one epoch of batches, all of one shape but for a shorter last one.

    It may also be a function from the epoch's number to that epoch's batches. Either is taken this way when given as
    `data`. A list of batches needs this wrapper, to tell it from a list of arrays.
    """

    def __init__(
        self, batches: Iterable[PyTree] | Callable[[int], Iterable[PyTree]], block_bytes: int = BLOCK_BYTES
    ) -> None:
        if isinstance(batches, Iterator):
            raise TypeError(
                "data is an iterator, which can be read only once, and gdjax needs to go through it again. Pass the "
                "object that made it, or any object whose __iter__ starts a new epoch."
            )
        super().__init__(block_bytes)
        self._of_epoch: Any = (lambda _: batches) if isinstance(batches, Iterable) else batches

    def open(self, most_batches: int | None) -> None:
        """Finds the length of an epoch: by `len` if batches can be looked up, and else by reading one through."""
        self._x64 = jax.enable_x64.value
        self._cursors: dict[Order, Any] = {}
        source = self._of_epoch(0)
        indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
        if indexed and len(source) > MAX_ROWS:
            raise ValueError(f"data has {len(source):,} batches. {ENDLESS}.")
        count, last = 0, None
        for count, last in enumerate(self._cleaned(0), 1):
            self.sample = last if count == 1 else self.sample
            if indexed:
                count, last = len(source), self._clean(source[len(source) - 1], len(source) - 1, 0)
                break
            if most_batches and count > most_batches:
                raise ValueError(f"data has over {most_batches:,} batches. {ENDLESS}, or give the budget in epochs.")
        if last is None:
            raise ValueError("data yields no batches.")
        self.batch_size = rows_of(self.sample)
        self.rows = (count - 1) * self.batch_size + min(rows_of(last), self.batch_size)

    def read(self, order: Order, epoch: int, first: int, count: int) -> PyTree:
        epoch_length = math.ceil(self.rows / self.batch_size)
        # A step may take several of the source's batches: to accumulate them, or all for a loss that cannot be split.
        each = math.ceil(order.sampler.batch_size / self.batch_size)
        first, count = first * each, min(count * each, epoch_length - first * each)
        position, batches = self._cursors.pop(order, (None, None))
        if position != (epoch, first):
            batches = itertools.islice(itertools.chain(self._cleaned(epoch), [None]), first, None)
        block, size = self.blank(order.sampler), self.batch_size
        with jax.enable_x64(self._x64):
            for index in range(first, first + count):
                batch = self._expected(next(batches, None), index, epoch, min(size, self.rows - index * size))
                for rows, new in zip(jax.tree.leaves(block), jax.tree.leaves(batch)):
                    rows[(index - first) * size :][: len(new)] = new
            if first + count == epoch_length and next(batches, None) is not None:
                raise SourceError(f"Batch {first + count:,} of epoch {epoch} is one more than data had at first.")
        self._cursors[order] = (epoch, first + count), batches
        return block

    def _cleaned(self, epoch: int) -> Iterator[PyTree]:
        batches = iter(self._of_epoch(epoch))
        for index in itertools.count():
            try:
                batch = next(batches)
            except StopIteration:
                return
            except Exception as error:
                raise SourceError(f"data failed at batch {index:,} of epoch {epoch}: {error!r}") from error
            yield self._clean(batch, index, epoch)

    def _clean(self, batch: Any, index: int, epoch: int) -> PyTree:
        name = f"batch {index:,} of epoch {epoch}: data"
        try:
            count_rows(batch := jax.tree.map(np.asarray, as_arrays(batch, name)), name)
        except (TypeError, ValueError) as error:
            raise SourceError(f"In {error}") from None
        return batch

    def _expected(self, batch: PyTree, index: int, epoch: int, rows: int) -> PyTree:
        if batch is None:
            raise SourceError(f"data ended at batch {index:,} of epoch {epoch}, sooner than it did at first.")
        wanted = jax.tree.map(lambda a: f"{a.dtype}{[rows, *a.shape[1:]]}", self.sample)
        if (found := jax.tree.map(lambda a: f"{a.dtype}{list(a.shape)}", batch)) != wanted:
            raise SourceError(
                f"In batch {index:,} of epoch {epoch}, data is {found}, not {wanted}. Every batch needs the same "
                "arrangement, dtypes and shapes, except that the last may be shorter."
            )
        return batch
