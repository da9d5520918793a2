"""The loss of a problem, as a function of the trainable parameters."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.core.tracing import Traced
from gdjax.data.chunks import over_chunks, rows_of, widened
from gdjax.data.source import Streamed, whole
from gdjax.pytree import PyTree, Record, real_dtype, static
from gdjax.rules.base import uphill
from gdjax.run.split import Split, SplitLoss


class Inputs(NamedTuple):
    """What the loss takes besides the parameters that train and a batch."""

    buffers: list[Array]
    key: Array | None


def batch_name(batch: PyTree, rows: int | None = None) -> str:
    """A name for the shapes and dtypes of a batch. `rows` stands in for its length."""
    return " ".join(f"{a.dtype.name}{(rows or a.shape[0], *a.shape[1:])}" for a in jax.tree.leaves(batch))


def split_name(batch: PyTree, chunk: int | None, with_aux: bool) -> str:
    return f"{batch_name(whole(batch))} by {chunk}" + (" with aux" if with_aux else "")


class Loss(Record):
    """The user's loss under one set of `args`, traced for each shape of batch that it will meet.

    A batch of more than `chunk` rows is evaluated by its split. If it has none, the user has asked for the mean or
    sum of the losses of its chunks.
    """

    traces: dict[str, Traced]  # by `batch_name`: (x, buffers, batch, args, key) -> (value, aux); and the splits' parts
    args: list[Any]
    reduction: str = static()
    splits: tuple[Split, ...] = static(())
    rows_sharding: Any = static(None)  # splits each batch across devices

    def value(self, x: PyTree, inputs: Inputs, batch: PyTree, chunk: int | None) -> tuple[Array, PyTree]:
        """The loss and aux."""
        if isinstance(batch, Streamed):
            assert batch.totals is not None
            return batch.totals.value_and_aux or (batch.totals.value_and_grad[0], None)
        if batch is None or chunk is None or rows_of(batch) <= chunk:
            return self._call(x, inputs, batch)
        if split := self.split_of(inputs, batch, chunk, gradient=False):
            return self._typed(x, *split.value(x, batch, chunk))
        return self._in_one_pass(x, inputs, batch, chunk, gradient=False)

    def value_and_grad(self, x: PyTree, inputs: Inputs, batch: PyTree, chunk: int | None) -> tuple[Array, PyTree]:
        if isinstance(batch, Streamed):
            assert batch.totals is not None
            return batch.totals.value_and_grad
        if batch is None or chunk is None or rows_of(batch) <= chunk:
            value, grad = self._call_with_gradient(x, inputs, batch)
        elif split := self.split_of(inputs, batch, chunk, gradient=True):
            value, grad = self._typed(x, *split.value_and_grad(x, batch, chunk))
        else:
            return self._in_one_pass(x, inputs, batch, chunk, gradient=True)
        return value, uphill(grad)

    def sums(
        self, x: PyTree, inputs: Inputs, data: PyTree, chunk: int | None, gradient: bool, rows: PyTree, first: Any
    ) -> PyTree:
        """What `rows`, the chunk of `data` that starts at row `first`, adds to a pass. `data` gives only shapes."""
        if split := self.split_of(inputs, data, chunk, gradient):
            return split.sums(x, rows, first, gradient)
        evaluate, share = self._call_with_gradient if gradient else self._call, rows_of(rows) / rows_of(whole(data))
        if share == 1:
            return evaluate(x, inputs, rows)
        key = None if inputs.key is None else jax.random.fold_in(inputs.key, first)
        found = widened(evaluate(x, inputs._replace(key=key), rows))
        return found if self.reduction == "sum" else jax.tree.map(lambda array: share * array, found)

    def from_sums(
        self, x: PyTree, inputs: Inputs, data: PyTree, chunk: int | None, gradient: bool, sums: PyTree
    ) -> tuple[Array, PyTree]:
        """The loss with its gradient or its aux, from the total of `sums` over all the chunks."""
        if split := self.split_of(inputs, data, chunk, gradient):
            sums = self._typed(x, *(split.gradient_from(x, sums) if gradient else split.value_from(x, sums.statistics)))
        return sums[0], uphill(sums[1]) if gradient else sums[1]

    def split_of(self, inputs: Inputs, data: PyTree, chunk: int | None, gradient: bool) -> SplitLoss | None:
        splits = {split.name: split for split in self.splits}
        split = splits.get(split_name(data, chunk, not gradient)) or splits.get(split_name(data, chunk, False))
        return split and SplitLoss(split, self.traces, inputs.buffers, self.args, inputs.key, self.rows_sharding)

    def _in_one_pass(self, x: PyTree, inputs: Inputs, data: PyTree, chunk: int, gradient: bool) -> tuple[Array, PyTree]:
        given = x, inputs, data, chunk, gradient
        return self.from_sums(*given, over_chunks(lambda *rows: (self.sums(*given, *rows), None), data, chunk)[0])

    def _call_with_gradient(self, x: PyTree, inputs: Inputs, batch: PyTree) -> tuple[Array, PyTree]:
        if (gradient := self.traces[batch_name(batch)].gradient) is not None:
            return self._typed(x, *gradient(x, inputs.buffers, batch, self.args, inputs.key))
        return jax.value_and_grad(lambda x: self._call(x, inputs, batch)[0])(x)

    def _call(self, x: PyTree, inputs: Inputs, batch: PyTree) -> tuple[Array, PyTree]:
        traced = self.traces[batch_name(batch)]
        if self.rows_sharding is not None:
            batch = jax.lax.with_sharding_constraint(batch, self.rows_sharding)
        return self._typed(x, *traced(x, inputs.buffers, batch, self.args, inputs.key))

    @staticmethod
    def _typed(x: PyTree, value: Any, rest: PyTree) -> tuple[Array, PyTree]:
        value = jnp.asarray(value)
        return value.astype(real_dtype((x, value))), rest
