"""Decides how rows are split into chunks, and traces the loss for every shape that this gives it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gdjax.compile.cost import Cost
from gdjax.compile.plan import CACHE_BYTES
from gdjax.core.tracing import Traced
from gdjax.core.weak import memoized
from gdjax.data.batches import Batches
from gdjax.data.chunks import chunk_sizes, even_chunk, rows_of
from gdjax.prepare.call import Call, DataOptions, LossOptions
from gdjax.prepare.functions import CallShapes, batch_like, scalar_loss
from gdjax.prepare.tracer import LossTracer, MetricTracer, untraced_loss
from gdjax.prepare.warnings import warn_if_flat, warn_of_broadcast, warn_of_statistics, warn_of_stored_keys
from gdjax.pytree import PyTree, one_run, tree_bytes
from gdjax.run.objective import Loss, Outputs
from gdjax.split.row_axis import Coupled

PASS_ROWS, PASS_ENTRIES = 2048, 2**19  # in one chunk of a minibatch run's pass over all its data
WHOLE_PASS_BYTES = 2**32  # of intermediate values, up to which a loss that cannot be split is given all its rows
WHOLE_STREAM_BYTES = 2**28  # of streamed data, likewise
METRIC_BYTES = 2**25  # of intermediate values in one chunk of a metric; a smaller metric is not worth analysing


class Splitting(NamedTuple):
    loss: Loss
    reported_loss: Loss | None
    chunk: int | None
    pass_chunk: int | None
    val_chunk: int | None


def untraced_losses(call: Call, call_shapes: CallShapes, evaluating: CallShapes) -> Splitting:
    reported = None if evaluating is call_shapes else untraced_loss(call.loss, call.rows, evaluating)
    return Splitting(untraced_loss(call.loss, call.rows, call_shapes), reported, None, None, None)


def split_loss(call: Call, call_shapes: CallShapes, evaluating: CallShapes) -> Splitting:
    """Traces the loss for training, and for reports if `evaluating` has other args."""
    loss, rows, with_val_loss = call.loss, call.rows, "val_loss" in call.reporting.signs
    function, reduction = scalar_loss(loss.function, loss.has_aux, call_shapes.model_state is not None), loss.reduction
    chunk, step_sizes = rows.chunk_size, rows.step_sizes
    if chunk is not None and step_sizes and chunk < step_sizes[0]:
        chunk = _cached_chunk(rows.data, chunk, call_shapes.x)
    if loss.forward and any(jnp.iscomplexobj(leaf) for leaf in jax.tree.leaves(call_shapes.x)):
        raise ValueError("grad='forward' needs real parameters. Give the real and imaginary parts as two arrays.")
    at_once = min(step_sizes[0], chunk or step_sizes[0]) if step_sizes else 0
    training = reporting = LossTracer(function, call_shapes, batch_like(rows.data, at_once), loss.forward)
    parameters = len(jax.tree.leaves(call_shapes.x))
    warn_if_flat(training.first, parameters)
    if training.shapes.buffers is None:
        warn_of_stored_keys(training.first, call_shapes.partition, parameters)
    warn_of_statistics(training.first, call_shapes.partition, parameters)
    if evaluating is not call_shapes:
        reporting = LossTracer(function, evaluating, batch_like(rows.data, at_once), loss.forward)
    passes, pass_chunk = _Passes(loss, rows, chunk, training, reporting), None
    if rows.length:
        if at_once < rows.length:
            reporting.check_reduction(batch_like(rows.data, rows.length), at_once, reduction)
        for size in step_sizes:
            training.add_step(batch_like(rows.data, size), chunk, rows.source is not None)
        pass_chunk = passes.over_data()
    val_chunk = passes.over_val_data() if with_val_loss else None
    for tracer in (training, reporting):
        warn_of_broadcast(tracer.called, parameters)
    if rows.accumulation and rows.accumulation.size:  # a step's rows are several batches
        chunk = at_once
    reported = None if reporting is training else reporting.loss(reduction)
    return Splitting(training.loss(reduction), reported, chunk, pass_chunk, val_chunk)


def split_metric(function: Callable[..., Outputs], call_shapes: CallShapes, data: PyTree) -> Loss:
    """A metric on all of `data`, which is taken in chunks if it is large and that gives the same value."""
    tracer = MetricTracer(function, call_shapes, data)
    if data is not None and (scratch := _scratch(tracer.first)) > METRIC_BYTES and rows_of(data) > 1:
        with contextlib.suppress(Coupled):
            tracer.add_split(data, even_chunk(rows_of(data), max(1, rows_of(data) * METRIC_BYTES // scratch)), "aux")
    return tracer.loss("mean").replace(args=[])


@dataclasses.dataclass(frozen=True)
class _Passes:
    """Prepares the losses for passes over all the rows, and chooses how many to take at once."""

    loss: LossOptions
    rows: DataOptions
    asked: int | None  # the user's chunk_size
    training: LossTracer
    reporting: LossTracer

    def over_data(self) -> int | None:
        rows, source = self.rows, self.rows.source
        assert rows.length is not None
        data = batch_like(rows.data, rows.length)
        chunk = source.batch_size if isinstance(source, Batches) else self._chunk(rows.length)
        # With noise or model state, eval_args apply to every pass. Otherwise the training loss's gradient is tested.
        trains_otherwise = self.loss.has_key or self.training.shapes.buffers is not None
        trains = self.training is not self.reporting and not (trains_otherwise and rows.sampler)
        tracers = [self.reporting, self.training] if trains else [self.reporting]

        def split(chunk: int) -> None:
            for tracer in tracers:
                tracer.add_split(data, chunk, gradient=True, streamed=source is not None)
            if self.loss.has_aux:
                self.reporting.add_split(data, chunk, "aux", streamed=source is not None)
            if self.training in tracers and self.training.shapes.residuals and source is None:
                self.training.add_split(data, chunk, "residuals")

        chunk = self._prepared(data, chunk, tracers, split, source is not None)
        return chunk if source is None else chunk or rows.length

    def over_val_data(self) -> int | None:
        if not (length := self.rows.val_length):
            return None
        data = batch_like(self.rows.val_data, length)
        return self._prepared(
            data, self._chunk(length), [self.reporting], lambda chunk: self.reporting.add_split(data, chunk), False
        )

    def _chunk(self, length: int) -> int | None:
        if self.asked or self.rows.sampler is None:
            return self.asked
        return even_chunk(length, _pass_rows(self.rows.data, self.rows.step_sizes[0], self.training))

    def _prepared(
        self, data: PyTree, chunk: int | None, tracers: list[LossTracer], split: Any, streamed: bool
    ) -> int | None:
        """Traces a pass. Returns `chunk` if `split` succeeds with it, and None if the rows are taken whole instead."""
        if chunk is not None and chunk < rows_of(data):
            before = [(dict(tracer.traces), dict(tracer.splits)) for tracer in tracers]
            try:
                split(chunk)
                return chunk
            except Coupled as error:
                for tracer, kept in zip(tracers, before):
                    tracer.traces, tracer.splits = kept
                if not all(_fits_whole(tracer, data, streamed) for tracer in tracers):
                    return self._averaged(data, chunk, tracers, str(error))
            chunk = None
        for tracer in tracers:
            tracer.add_call(data)
        return chunk

    def _averaged(self, data: PyTree, chunk: int, tracers: list[LossTracer], reason: str) -> int:
        """Falls back to combining the chunks' losses, which a minibatch run may ask for if the rows are too many.

        A model that updates its state is defined on batches, so it needs no asking.
        """
        size, reduction, advice = self.rows.step_sizes[0], self.loss.reduction, ""
        fault = f"The loss {reason}, so it needs all {rows_of(data):,} rows at once, and they are too many."
        if self.rows.sampler is None:
            raise ValueError(f"{fault} Rewrite it with sums or means over rows, or pass fewer rows.")
        if self.asked is None and self.reporting.shapes.buffers is not None:
            chunk, advice = size, " Pass eval_args to report the model in its evaluation mode."
        elif self.asked is None or self.asked < size:
            raise ValueError(
                f"{fault} Pass chunk_size={size}, or more, to report the {reduction} of the losses of "
                "chunks of that size instead."
            )
        for tracer in tracers:
            for rows in chunk_sizes(rows_of(data), chunk):
                tracer.add_call(batch_like(data, rows))
        auxes = [jax.tree.leaves(self.reporting.traced(batch_like(data, n)).shapes[1]) for n in (chunk, chunk + 1)]
        if any(a != b or reduction == "sum" or not jnp.issubdtype(a.dtype, jnp.inexact) for a, b in zip(*auxes)):
            raise ValueError(f"{fault} Only means over rows can be taken from chunks, so return those in aux.")
        warnings.warn(
            f"{fault} What is reported is the {reduction} of the losses of chunks of {chunk:,}.{advice}", stacklevel=2
        )
        return chunk


def _fits_whole(tracer: LossTracer, data: PyTree, streamed: bool) -> bool:
    if streamed and tree_bytes(data) > WHOLE_STREAM_BYTES:
        return False
    try:
        return _scratch(tracer.of_rows(data).whole) <= WHOLE_PASS_BYTES
    except Coupled:
        return False


@memoized(lambda traced: traced.code.fingerprint)
def _scratch(traced: Traced) -> int:
    """The bytes of its intermediate values."""
    return int(Cost().add(traced.code.jaxpr, [True] * len(traced.code.jaxpr.invars)).scratch)


def _cached_chunk(data: PyTree, chunk: int, x: PyTree) -> int:
    """The chunk size, reduced to fit a core's cache for a small model, whose pass is bound by reading its rows."""
    if jax.default_backend() != "cpu" or tree_bytes(x) > CACHE_BYTES // 64:
        return chunk
    # XLA would split the copy of a larger chunk over cores, which costs more than it saves.
    return even_chunk(chunk, max(256, CACHE_BYTES // 2 // max(1, tree_bytes(batch_like(data, 1)))))


def _pass_rows(data: PyTree, batch_size: int, tracer: LossTracer) -> int:
    """The most rows that a minibatch run's pass over its data takes at once."""
    leaves, code, x = jax.tree.leaves(one_run(data)), tracer.first.code, tracer.call_shapes.x
    rows = min(PASS_ROWS, PASS_ENTRIES // max(1, sum(math.prod(leaf.shape[1:]) for leaf in leaves)))
    if jax.default_backend() == "cpu":
        # The loss's intermediate values should fit the cache, unless large weights would then be read too often.
        batch = [var for var, source in zip(code.arguments, tracer.sources) if source == "rows"]
        scratch = Cost().add(code.jaxpr, code.flags(batch)).scratch
        rows = min(rows, max(2 * CACHE_BYTES, 4 * tree_bytes(x)) * batch_size // max(1, scratch))
    return max(batch_size, _cached_chunk(data, max(1, rows), x))
