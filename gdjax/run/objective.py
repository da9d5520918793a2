"""The loss of a problem, as a function of the trainable parameters."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.core.tracing import Code, Traced
from gdjax.data.chunks import over_chunks, rows_at, rows_of, widened
from gdjax.data.source import Streamed, whole
from gdjax.pytree import PyTree, Record, Scalar, real_dtype, static, tree_add_scaled, tree_dot
from gdjax.rules.base import Evaluation, uphill
from gdjax.run.split import Split, SplitLoss, part_name


class SumOfSquares(Record):
    """The loss `sum(abs(r) ** 2)`, where `r = residuals(params, ...)` is an array or any tree of them.

    `residuals` takes what a loss takes. Any rule can minimize it, and a least-squares rule uses the residuals too.

    >>> float(SumOfSquares(lambda x: x - jnp.array([1.0, 3.0]))(2.0))
    2.0
    """

    residuals: Callable[..., PyTree] = static(convert=lambda name, value: _as_function(name, value))

    def __call__(self, *args: Any, **keywords: Any) -> Array:
        arrays = residual_arrays(self.residuals(*args, **keywords))
        return tree_dot(arrays, arrays)


class Outputs(NamedTuple):
    """What a traced loss returns."""

    value: Scalar
    aux: PyTree = None
    residuals: list[Array] | None = None  # of a `SumOfSquares`
    buffers: list[Array] | None = None  # if the loss updates any


class Inputs(NamedTuple):
    """What the loss takes besides the parameters that train and a batch."""

    buffers: list[Array]
    key: Array | None

    def folded(self, index: Any) -> Inputs:
        """With a key of its own for this part of a batch."""
        return self if self.key is None else self._replace(key=jax.random.fold_in(self.key, index))


def residual_arrays(residuals: PyTree) -> list[Array]:
    """The leaves as real arrays of at least 32 bits. A complex one gives two."""
    try:
        arrays = [jnp.asarray(leaf) for leaf in jax.tree.leaves(residuals)]
    except (TypeError, ValueError):
        arrays = []
    if not arrays:
        raise TypeError(f"SumOfSquares' residuals must return an array or a tree of them, not {residuals!r:.80}.")
    parts = [part for array in arrays for part in ((array.real, array.imag) if jnp.iscomplexobj(array) else (array,))]
    return [part.astype(real_dtype(arrays)) for part in parts]


def batch_name(batch: PyTree, rows: int | None = None) -> str:
    """A name for the shapes and dtypes of a batch. `rows` stands in for its length."""
    return " ".join(f"{a.dtype.name}{(rows or a.shape[0], *a.shape[1:])}" for a in jax.tree.leaves(batch))


def split_name(batch: PyTree, chunk: int | None, output: str | None = None) -> str:
    """The name of a split that gives the value, and this field of `Outputs` if one is named."""
    return f"{batch_name(whole(batch))} by {chunk}" + (f" with {output}" if output else "")


class Loss(Record):
    """The user's loss under one set of `args`, traced for each shape of batch that it will meet.

    A batch of more than `chunk` rows is evaluated by its split. If it has none, the user has asked for the mean or
    sum of the losses of its chunks.
    """

    traces: dict[str, Traced]  # by `batch_name`: (x, buffers, batch, args, key) -> Outputs; and the splits' parts
    args: list[Any]
    reduction: str = static()
    splits: tuple[Split, ...] = static(())
    rows_sharding: Any = static(None)  # splits each batch across devices
    forward: bool = static(False)  # whether gradients are taken in forward mode
    first: str = static("")  # the name of the trace that was made first

    @property
    def shapes(self) -> Outputs:
        """The shapes of what it returns for its first shape of batch."""
        return Outputs(*self.traces[self.first].shapes)

    def value(self, x: PyTree, inputs: Inputs, batch: PyTree, chunk: int | None) -> tuple[Array, PyTree]:
        """The loss and aux."""
        if isinstance(batch, Streamed):
            assert batch.totals is not None
            return batch.totals.value_and_aux or (batch.totals.value_and_grad[0], None)
        if _fits(batch, chunk):
            return self._call(x, inputs, batch)[:2]
        if split := self.split_of(inputs, batch, chunk, gradient=False):
            return _typed(x, *split.value(x, batch))
        return self._in_one_pass(x, inputs, batch, chunk, gradient=False)

    def value_and_grad(self, x: PyTree, inputs: Inputs, batch: PyTree, chunk: int | None) -> tuple[Array, PyTree]:
        if isinstance(batch, Streamed):
            assert batch.totals is not None
            return batch.totals.value_and_grad
        if _fits(batch, chunk):
            value, grad, _ = self._call_with_gradient(x, inputs, batch)
        elif self.forward:
            value, grad, _ = self._differentiated(lambda x: (self.value(x, inputs, batch, chunk)[0], None), x)
        elif split := self.split_of(inputs, batch, chunk, gradient=True):
            value, grad = _typed(x, *split.value_and_grad(x, batch))
        else:
            return self._in_one_pass(x, inputs, batch, chunk, gradient=True)
        return value, uphill(grad)

    def evaluation(self, x: PyTree, inputs: Inputs, batch: PyTree, chunk: int | None) -> Evaluation:
        """The value and the gradient, with the buffers as the loss leaves them."""
        if self.shapes.buffers is None:
            return Evaluation(*self.value_and_grad(x, inputs, batch, chunk))
        if _fits(batch, chunk) and self.traces[batch_name(batch)].gradient is None:
            value, grad, buffers = self._call_with_gradient(x, inputs, batch)
            return Evaluation(value, uphill(grad), buffers=buffers)
        buffers = self._output("buffers", x, inputs, batch, chunk)
        return Evaluation(*self.value_and_grad(x, inputs, batch, chunk), buffers=buffers)

    def residuals(self, x: PyTree, inputs: Inputs, batch: PyTree, chunk: int | None) -> Array:
        """The vector whose squares add up to the loss."""
        if self.shapes.residuals is None:
            raise TypeError("This rule works on residuals, so the loss must be a gd.SumOfSquares(residuals).")
        return jnp.concatenate([array.ravel() for array in self._output("residuals", x, inputs, batch, chunk)])

    def sums(
        self, x: PyTree, inputs: Inputs, data: PyTree, chunk: int | None, gradient: bool, rows: PyTree, first: Any
    ) -> PyTree:
        """What `rows`, the chunk of `data` that starts at row `first`, adds to a pass. `data` gives only shapes."""
        if split := self.split_of(inputs, data, chunk, gradient):
            return split.sums(x, rows, first, gradient)
        evaluate, share = self._call_with_gradient if gradient else self._call, rows_of(rows) / rows_of(whole(data))
        if share == 1:
            return evaluate(x, inputs, rows)[:2]
        found = widened(evaluate(x, inputs.folded(first), rows)[:2])
        return found if self.reduction == "sum" else jax.tree.map(lambda array: share * array, found)

    def from_sums(
        self, x: PyTree, inputs: Inputs, data: PyTree, chunk: int | None, gradient: bool, sums: PyTree
    ) -> tuple[Array, PyTree]:
        """The loss with its gradient or its aux, from the total of `sums` over all the chunks."""
        if split := self.split_of(inputs, data, chunk, gradient):
            sums = _typed(x, *(split.gradient_from(x, sums) if gradient else split.value_from(x, sums.statistics)))
        return sums[0], uphill(sums[1]) if gradient else sums[1]

    def split_of(self, inputs: Inputs, data: PyTree, chunk: int | None, gradient: bool) -> SplitLoss | None:
        """The split that gives the gradient, or else the one that gives any aux."""
        with_aux = None if gradient else self._split(inputs, data, chunk, "aux")
        return with_aux or self._split(inputs, data, chunk, None)

    def code(self, data: PyTree, rows: int) -> Code:
        """What is computed when `data` is taken this many rows at a time, for estimates of cost."""
        part = self.traces.get(part_name(split_name(data, rows), 0, rows))
        return (part or self.traces[batch_name(data, rows)]).code

    def _split(self, inputs: Inputs, data: PyTree, chunk: int | None, output: str | None) -> SplitLoss | None:
        name = split_name(data, chunk, output)
        split = next((split for split in self.splits if split.name == name), None)
        return split and SplitLoss(split, self.traces, inputs.buffers, self.args, inputs.key, self.rows_sharding)

    def _output(self, name: str, x: PyTree, inputs: Inputs, batch: PyTree, chunk: int | None) -> PyTree:
        """A field of `Outputs` that chunks can give only by a split."""
        if not isinstance(batch, Streamed) and _fits(batch, chunk):
            return getattr(self._call(x, inputs, batch), name)
        if split := self._split(inputs, batch, chunk, name):
            return split.value(x, batch)[1]
        raise ValueError(f"The loss's {name} need all the rows at once, and these are streamed or too many.")

    def _in_one_pass(self, x: PyTree, inputs: Inputs, data: PyTree, chunk: Any, gradient: bool) -> tuple[Array, PyTree]:
        given = x, inputs, data, chunk, gradient
        return self.from_sums(*given, over_chunks(lambda *rows: (self.sums(*given, *rows), None), data, chunk)[0])

    def _call_with_gradient(self, x: PyTree, inputs: Inputs, batch: PyTree) -> tuple[Array, PyTree, PyTree]:
        """The value, the gradient and the buffers."""
        if (gradient := self.traces[batch_name(batch)].gradient) is not None:
            return _typed(x, *gradient(x, inputs.buffers, batch, self.args, inputs.key), None)

        def value_and_buffers(x: PyTree) -> tuple[Array, PyTree]:
            outputs = self._call(x, inputs, batch)
            return outputs.value, outputs.buffers

        return self._differentiated(value_and_buffers, x)

    def _differentiated(self, function: Callable[[PyTree], Any], x: PyTree) -> tuple[Array, PyTree, PyTree]:
        """The value, the gradient and the rest, of a function that returns a value and the rest."""
        if self.forward:
            grad, (value, rest) = jax.jacfwd(lambda x: ((found := function(x))[0], found), has_aux=True)(x)
            return value, jax.tree.map(lambda g, like: g.astype(like.dtype), grad, x), rest
        try:
            (value, rest), grad = jax.value_and_grad(function, has_aux=True)(x)
        except ValueError as error:
            if "while_loop" in str(error):
                error.add_note("For a loss with a while_loop, pass grad='forward'.")
            raise
        return value, grad, rest

    def _call(self, x: PyTree, inputs: Inputs, batch: PyTree) -> Outputs:
        traced = self.traces[batch_name(batch)]
        if self.rows_sharding is not None:
            batch = jax.lax.with_sharding_constraint(batch, self.rows_sharding)
        return Outputs(*_typed(x, *traced(x, inputs.buffers, batch, self.args, inputs.key)))


@dataclasses.dataclass(frozen=True)
class BoundLoss:
    """The `Objective` that a rule is given: a loss with every argument but the parameters."""

    loss: Loss
    inputs: Inputs
    batch: PyTree
    chunk: int | None
    data: PyTree  # that the batch is from
    pass_chunk: int | None

    def value_and_grad(self, x: PyTree) -> Evaluation:
        return self.loss.evaluation(x, self.inputs, self.batch, self.chunk)

    def value(self, x: PyTree) -> Array:
        return self.loss.value(x, self.inputs, self.batch, self.chunk)[0]

    def residuals(self, x: PyTree) -> Array:
        return self.loss.residuals(x, self.inputs, self.batch, self.chunk)

    @property
    def whole(self) -> BoundLoss:
        if isinstance(self.data, Streamed):
            raise ValueError("This rule passes over all the data within a step, so the data cannot be streamed.")
        return BoundLoss(self.loss, self.inputs, self.data, self.pass_chunk, self.data, self.pass_chunk)


class Accumulation(NamedTuple):
    """The batches whose gradients are averaged for one update."""

    batches: int
    size: int | None  # rows in each; None if they differ only in their keys


@dataclasses.dataclass(frozen=True)
class AccumulatedLoss(BoundLoss):
    """The mean of the losses of several batches, which `batch` holds in turn. Each sees the buffers of the last."""

    accumulation: Accumulation

    def value_and_grad(self, x: PyTree) -> Evaluation:
        (count, size), shapes = self.accumulation, self.loss.shapes

        def add(index: Any, total: Evaluation, rows: int | None = size) -> Evaluation:
            batch = self.batch if rows is None else rows_at(self.batch, index * size, rows)
            inputs = Inputs(total.buffers or self.inputs.buffers, self.inputs.key).folded(index)
            found = self.loss.evaluation(x, inputs, batch, self.chunk)
            # A short batch's mean counts for its rows. Its sum is smaller as it is.
            share = 1 / count if rows is None or self.loss.reduction == "sum" else rows / rows_of(self.batch)
            value, grad = tree_add_scaled(total[:2], share, found[:2])
            return Evaluation(value, grad, buffers=found.buffers)

        total = Evaluation(jnp.zeros((), real_dtype((x, shapes.value))), jax.tree.map(jnp.zeros_like, x))
        total = total._replace(buffers=None if shapes.buffers is None else self.inputs.buffers)
        full, rest = (count, 0) if size is None else divmod(rows_of(self.batch), size)
        total = jax.lax.fori_loop(0, full, add, total) if full else total
        return add(full, total, rest) if rest else total

    def value(self, x: PyTree) -> Array:
        return self.value_and_grad(x).value

    def residuals(self, x: PyTree) -> Array:
        raise ValueError("This rule works on one batch's residuals, so it cannot be used with accumulate.")


def _fits(batch: PyTree, chunk: int | None) -> bool:
    return batch is None or chunk is None or rows_of(batch) <= chunk


def _typed(x: PyTree, value: Any, *rest: PyTree) -> Any:
    value = jnp.asarray(value)
    return value.astype(real_dtype((x, value))), *rest


def _as_function(name: str, value: Any) -> Callable[..., PyTree]:
    if not callable(value):
        raise TypeError(f"{name} must be a function of the parameters, but is {value!r:.80}.")
    return value
