"""The loss and metrics of a problem, as functions of the trainable parameters."""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.data.chunks import inexact, over_chunks, rows_of
from gdjax.data.source import Streamed
from gdjax.pytree import PyTree, Record, real_dtype, static
from gdjax.rules.base import uphill
from gdjax.run.tracing import Traced


class Combined(enum.Enum):
    """How a leaf of aux is put together from chunks of rows."""

    JOINED = enum.auto()  # it has an entry a row
    LIKE_THE_LOSS = enum.auto()
    AVERAGED = enum.auto()  # it does not depend on the rows


class Inputs(NamedTuple):
    """What the loss takes besides the parameters that train and a batch."""

    riders: list[Array]
    key: Array | None

    def for_chunk(self, first_row: Any) -> Inputs:
        """Chunks of one batch must not share their noise."""
        if self.key is None or first_row is None:
            return self
        return self._replace(key=jax.random.fold_in(self.key, first_row))


def batch_name(batch: PyTree, rows: int | None = None) -> str:
    """Tells batches of different shapes apart. `rows` stands in for the length of this one."""
    return " ".join(f"{a.dtype.name}{(rows or a.shape[0], *a.shape[1:])}" for a in jax.tree.leaves(batch))


class Loss(Record):
    """The user's loss under one set of `args`, traced for each shape of batch that it will meet."""

    traces: dict[str, Traced]  # by `batch_name`: (x, riders, batch, args, key) -> (value, aux)
    args: list[Any]
    reduction: str = static()
    aux_rules: tuple[Combined, ...] = static(())  # for each leaf of aux, if rows are split
    rows_sharding: Any = static(None)  # splits each batch across devices

    def value(self, x: PyTree, inputs: Inputs, batch: PyTree, chunk: int | None) -> tuple[Array, PyTree]:
        """The loss and aux."""
        if isinstance(batch, Streamed):
            assert batch.totals is not None
            return batch.totals.value_and_aux or (batch.totals.value_and_grad[0], None)
        if batch is None or chunk is None or rows_of(batch) <= chunk:
            return self._call(x, inputs, batch)

        def part(rows: PyTree, first: Any) -> tuple[PyTree, PyTree]:
            value, aux = self.part(x, inputs.for_chunk(first), rows, rows_of(batch))
            pairs = list(zip(jax.tree.leaves(aux), self.aux_rules))
            return (value, [a for a, rule in pairs if rule != Combined.JOINED]), [
                a for a, rule in pairs if rule == Combined.JOINED
            ]

        (value, totals), joined = over_chunks(part, batch, chunk, self.reduction)
        aux = [(joined if rule == Combined.JOINED else totals).pop(0) for rule in self.aux_rules]
        return value, jax.tree.unflatten(
            jax.tree.structure(self.traces[batch_name(batch, chunk)].shapes[1]), aux
        ) if aux else None

    def part(self, x: PyTree, inputs: Inputs, rows: PyTree, total_rows: int) -> tuple[Array, PyTree]:
        """The loss and aux of some of the rows, ready to be combined by `reduction`."""
        value, aux = self._call(x, inputs, rows)
        share = rows_of(rows) / total_rows if self.reduction == "sum" else 1
        rules = iter(self.aux_rules)
        return value, jax.tree.map(lambda a: share * inexact(a) if next(rules, None) == Combined.AVERAGED else a, aux)

    def value_and_grad(self, x: PyTree, inputs: Inputs, batch: PyTree, chunk: int | None) -> tuple[Array, PyTree]:
        if isinstance(batch, Streamed):
            assert batch.totals is not None
            return batch.totals.value_and_grad

        def part(rows: PyTree, first: Any) -> tuple[PyTree, None]:
            given = inputs.for_chunk(first)
            if (gradient := self.traces[batch_name(rows)].gradient) is not None:
                value, grad = gradient(x, given.riders, rows, self.args, given.key)
                return (value.astype(real_dtype((x, value))), grad), None
            return jax.value_and_grad(lambda x: self._call(x, given, rows)[0])(x), None

        (value, grad), _ = over_chunks(part, batch, chunk, self.reduction)
        return value, uphill(grad)

    def _call(self, x: PyTree, inputs: Inputs, batch: PyTree) -> tuple[Array, PyTree]:
        traced = self.traces[batch_name(batch)]
        if self.rows_sharding is not None:
            batch = jax.lax.with_sharding_constraint(batch, self.rows_sharding)
        value, aux = traced(x, inputs.riders, batch, self.args, inputs.key)
        return jnp.asarray(value).astype(real_dtype((x, traced.shapes[0]))), aux
