"""Collects the traces and splits of one loss, for each shape of data that it will meet."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

from gdjax.core.tracing import Traced
from gdjax.data.chunks import rows_of
from gdjax.prepare.call import DataOptions, LossOptions
from gdjax.prepare.functions import CallShapes, batch_like, scalar_loss
from gdjax.pytree import PyTree, Record, one_run, real_dtype, static
from gdjax.run.objective import Loss, Outputs, SumOfSquares, batch_name, split_name
from gdjax.run.split import Split
from gdjax.split.row_axis import Coupled
from gdjax.split.statistics import RowFunction


class LossTracer:
    """The traces of one loss. `batch` is the first shape that `function` is called on. Data is given by its shapes."""

    differentiated = True
    subject = "loss"

    def __init__(
        self, function: Callable[..., Any], call_shapes: CallShapes, batch: PyTree, forward: bool = False
    ) -> None:
        self.function, self.call_shapes, self.forward = function, call_shapes, forward
        groups = call_shapes.x, call_shapes.buffers, batch, call_shapes.args.shapes, call_shapes.key
        names = "x", "", "rows", "", "key"
        self.sources = tuple(name for name, group in zip(names, groups) for _ in jax.tree.leaves(group))
        self.called: dict[str, Traced] = {}  # every trace of the function itself
        self.traces: dict[str, Traced] = {}  # what the `Loss` evaluates
        self.splits: dict[str, Split] = {}
        self._row_functions: dict[str, RowFunction] = {}
        self.first = self.add_call(batch)

    @property
    def shapes(self) -> Outputs:
        return Outputs(*self.first.shapes)

    def loss(self, reduction: str) -> Loss:
        args, splits = self.call_shapes.args.arrays, tuple(self.splits.values())
        return Loss(self.traces, args, reduction, splits, forward=self.forward, first=next(iter(self.traces)))

    def traced(self, batch: PyTree) -> Traced:
        if (name := batch_name(batch)) not in self.called:
            # Differentiating one shape is enough to detect an edited custom derivative.
            differentiated = self.differentiated and (not self.called or self.first.gradient is not None)
            try:
                self.called[name] = self.call_shapes.trace(self.function, batch, differentiated)
            except Exception as error:
                if self.called:
                    error.add_note(
                        f"The {self.subject} works on the first shape of batch, but not on {name}. It must take any "
                        "number of rows: it is also given an epoch's short last batch, and all the data."
                    )
                elif isinstance(error, TypeError):
                    error.add_note(_how_it_is_called(self.subject, self.call_shapes, batch))
                raise
        return self.called[name]

    def of_rows(self, data: PyTree) -> RowFunction:
        function = RowFunction(
            lambda rows: self.traced(batch_like(data, rows)), rows_of(data), self.sources, self.first
        )
        return self._row_functions.setdefault(batch_name(data), function)

    def add_call(self, batch: PyTree) -> Traced:
        """Prepares for one call on all of `batch`."""
        traced = self.traces[batch_name(batch)] = self.traced(batch)
        return traced

    def add_step(self, batch: PyTree, chunk: int | None, streamed: bool = False) -> None:
        """Prepares for the gradient on `batch`, from at most `chunk` rows at a time."""
        if batch is None or chunk is None or rows_of(batch) <= chunk:
            self.add_call(batch)
            return
        try:
            self.add_split(batch, chunk, gradient=True)
            for output in ("residuals", "buffers"):
                if getattr(self.shapes, output) is not None and not streamed:
                    self.add_split(batch, chunk, output)
        except Coupled as error:
            raise ValueError(
                f"The loss {error}, so chunk_size would change its gradient. Leave that out, or rewrite the loss with "
                "sums or means over rows."
            ) from None

    def add_split(
        self, data: PyTree, chunk: int, output: str | None = None, gradient: bool = False, streamed: bool = False
    ) -> None:
        """Prepares for the loss on `data` in chunks, with one more of its `Outputs`, or raises `Coupled`."""
        name = split_name(data, chunk, output)
        if name not in self.splits:
            self.splits[name], parts = self.of_rows(data).split(chunk, name, output, gradient and not self.forward)
            self.traces |= parts
        split = self.splits[name]
        if streamed and (not split.adds_up or (gradient and split.roles is None)):
            part = "has aux that needs" if output else "needs"
            raise Coupled(f"{part} more than the sums that one pass over streamed data gives")

    def check_reduction(self, data: PyTree, size: int, reduction: str) -> None:
        """Raises if the operations of the loss show that it combines rows in the other way."""
        if reduction == "mean" and self.of_rows(data).grows_with(1, size):
            raise ValueError(
                "reduction is 'mean', but the loss is a sum over rows. Pass reduction='sum', or take a mean."
            )
        if reduction == "sum" and self.of_rows(data).grows_with(0, size):
            raise ValueError("reduction is 'sum', but the loss is not a sum over rows. Pass reduction='mean'.")


class Untraced(Record):
    """Stands in for a `Traced`, and calls the user's function itself, for `jax.disable_jit` and `jax.debug_nans`."""

    function: Callable[..., Outputs] = static()
    shapes: Outputs = static()  # only of the value, and whether there are residuals and buffers
    gradient: None = None

    def __call__(self, *arguments: PyTree) -> Outputs:
        return self.function(*arguments)


def untraced_loss(loss: LossOptions, rows: DataOptions, call_shapes: CallShapes) -> Loss:
    """A loss that takes each batch whole, and has not been called yet."""
    has_state = call_shapes.model_state is not None
    shapes = Outputs(
        value=jax.ShapeDtypeStruct((), real_dtype(call_shapes.x)),
        residuals=[] if isinstance(loss.function, SumOfSquares) else None,
        buffers=[] if has_state or call_shapes.partition.mutable else None,
    )
    function = functools.partial(call_shapes.call, scalar_loss(loss.function, loss.has_aux, has_state))
    batches = [(rows.data, size) for size in [*rows.step_sizes, rows.length]] + [(rows.val_data, None)]
    names = [batch_name(one_run(data), size) for data, size in batches]
    traces: dict[str, Any] = dict.fromkeys(names, Untraced(function, shapes))
    return Loss(traces, call_shapes.args.arrays, loss.reduction, forward=loss.forward, first=names[0])


class MetricTracer(LossTracer):
    differentiated = False
    subject = "metric"


def _how_it_is_called(subject: str, call_shapes: CallShapes, batch: PyTree) -> str:
    names = [*call_shapes.args.keywords(call_shapes.args.shapes), *["key"] * (call_shapes.key is not None)]
    positions = {"params": True, "model_state": call_shapes.model_state, "batch": batch is not None}
    given = ", ".join([*filter(positions.get, positions), *(f"{name}=..." for name in names)])
    shapes = jax.tree.map(lambda like: f"{like.dtype}{list(like.shape)}", batch)
    return (
        f"gdjax calls {subject}({given}){'' if batch is None else f', where batch is {shapes}'}. A batch comes from "
        "data=, other keywords from args=, and key= from has_key=True. For a table's columns by name, pass "
        "dict(table) or, in polars, table.to_dict()."
    )
