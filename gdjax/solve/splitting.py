"""Decides how rows are split into chunks, and traces the loss for every shape that this gives it."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gdjax.data.batches import Batches
from gdjax.data.chunks import chunk_sizes, even_chunk, rows_of
from gdjax.data.sampling import Sampler
from gdjax.data.source import Source
from gdjax.engine.cost import Cost
from gdjax.engine.plan import CACHE_BYTES
from gdjax.engine.primitives import spread
from gdjax.pytree import PyTree, one_run, tree_bytes
from gdjax.run.objective import Combined, Loss
from gdjax.run.tracing import Traced
from gdjax.solve import settings
from gdjax.solve.additivity import adds_up
from gdjax.solve.call import Call
from gdjax.solve.functions import Args, Dynamic, Signature, batch_like, scalar_loss, trace_loss
from gdjax.solve.slips import warn_if_flat, warn_of_broadcast, warn_of_stored_keys

PASS_ROWS, PASS_ENTRIES = 2048, 2**19  # in one chunk of a minibatch run's pass over all its data
WHOLE_PASS_BYTES = 2**32  # of intermediate values, up to which a loss that cannot be split is given all its rows


class Rows(NamedTuple):
    """A call's data. If it is streamed, `data` is a few rows of it."""

    data: PyTree
    val_data: PyTree
    length: int | None
    sampler: Sampler | None
    source: Source | None

    @property
    def val_length(self) -> int | None:
        return None if self.val_data is None else rows_of(one_run(self.val_data))

    @property
    def step_sizes(self) -> list[Any]:
        return [self.sampler.batch_size, self.sampler.short_size] if self.sampler else [self.length]


class Split(NamedTuple):
    loss: Loss
    reported_loss: Loss | None
    reporting: Signature
    chunk: int | None
    pass_chunk: int | None
    val_chunk: int | None


def split_loss(call: Call, rows: Rows, signature: Signature, start: PyTree, dynamic: Dynamic) -> Split:
    function, reduction = (
        scalar_loss(call.loss, call.has_aux),
        settings.one_of("reduction", call.reduction, ("mean", "sum")),
    )
    chunk, sampler = settings.optional_count(call, "chunk_size"), rows.sampler
    splits_steps = chunk is not None and chunk < rows.step_sizes[0]
    if chunk is not None and splits_steps:
        chunk = _cached_chunk(rows.data, chunk, signature.x)
    traces = trace_loss(function, signature, _batches(rows.data, rows.step_sizes, chunk))
    first = next(iter(traces.values()))
    warn_if_flat(first, len(jax.tree.leaves(signature.x)))
    warn_of_stored_keys(first, signature.skeleton, len(jax.tree.leaves(signature.x)))
    reporting = signature
    if call.eval_args:
        reporting = dataclasses.replace(signature, args=Args({**(call.args or {}), **call.eval_args}, dynamic))
    splits = sampler is not None or (chunk is not None and chunk < max(rows.length or 0, rows.val_length or 0))
    tried = first, signature
    if splits and not splits_steps and call.eval_args:  # only reports are split, and they may be free of noise
        tried = reporting.trace(function, _batches(rows.data, rows.step_sizes, chunk)[0]), reporting
    additive = not splits or adds_up(function, *tried, start, rows.data, reduction)
    if not additive and not isinstance(rows.source, Batches):
        _check_unsplit(function, signature, rows, chunk, reduction)
    # aux may not be a mean or a sum either, so it is not split unasked.
    unasked = sampler.batch_size if sampler and (rows.source or (additive and not call.has_aux)) else None
    limit = _pass_rows(rows.data, unasked, first, signature) if unasked and not chunk else None
    pass_chunk, val_chunk = (even_chunk(n, limit) if n and limit else chunk for n in (rows.length, rows.val_length))
    if rows.source is not None:
        pass_chunk = rows.source.batch_size if isinstance(rows.source, Batches) else pass_chunk or rows.length
    passed = _batches(rows.data, [rows.length], pass_chunk)
    validated = [] if rows.val_data is None else _batches(rows.val_data, [rows.val_length], val_chunk)

    def loss_of(signature: Signature, batches: list[PyTree], known: dict[str, Traced]) -> Loss:
        traces = trace_loss(function, signature, batches, known)
        warn_of_broadcast(traces, len(jax.tree.leaves(signature.x)))
        in_parts = call.has_aux and pass_chunk is not None and (rows.source or pass_chunk < (rows.length or 0))
        aux = _aux_rules(function, signature, rows, pass_chunk or 0, reduction) if in_parts else ()
        return Loss(traces, signature.args.arrays, reduction, aux)

    if not call.eval_args:
        return Split(loss_of(signature, passed + validated, traces), None, signature, chunk, pass_chunk, val_chunk)
    losses = loss_of(signature, passed, traces), loss_of(reporting, passed + validated, {})
    return Split(*losses, reporting, chunk, pass_chunk, val_chunk)


def _check_unsplit(function: Any, signature: Signature, rows: Rows, chunk: int | None, reduction: str) -> None:
    """A loss that couples its rows, or divides by a weight, must see each batch whole, and if it can all the data."""
    fault = f"The loss of many rows is not the {reduction} of the losses of their parts, as when it normalizes by them"
    if chunk is not None and chunk < rows.step_sizes[0]:
        raise ValueError(f"{fault}, so chunk_size would change its gradient. Leave that out, or rewrite the loss.")
    if chunk is None:
        jaxpr = signature.trace(function, batch_like(rows.data, max(rows.length or 0, rows.val_length or 0))).code.jaxpr
        if rows.source or Cost().add(jaxpr, [True] * len(jaxpr.invars)).scratch > WHOLE_PASS_BYTES:
            raise ValueError(
                f"{fault}, and all {rows.length:,} rows are too many to take at once. Pass chunk_size="
                f"{rows.step_sizes[0]}, or more, to report its {reduction} over chunks of that size."
            )


def _aux_rules(function: Any, signature: Signature, rows: Rows, size: int, reduction: str) -> tuple[Combined, ...]:
    """How each leaf of aux is put together from chunks."""
    traced, larger = (signature.trace(function, batch_like(rows.data, count)) for count in (size, size + 1))
    jaxpr, from_rows = traced.code.jaxpr, _from_rows(traced, signature, rows.data)
    rules = []
    for (path, like), other, varies in zip(
        jax.tree.leaves_with_path(traced.shapes[1]), jax.tree.leaves(larger.shapes[1]), spread(jaxpr, from_rows)[1:]
    ):
        by_row = like.shape[:1] == (size,) and other.shape == (size + 1, *like.shape[1:])
        counts = varies and reduction == "mean" and not jnp.issubdtype(like.dtype, jnp.inexact)
        if (rows.source is not None and by_row) or (not by_row and (like.shape != other.shape or counts)):
            raise ValueError(
                f"aux{jax.tree_util.keystr(path)} ({like.dtype}{list(like.shape)}) cannot be put together from chunks "
                f"of rows. Return a {reduction} over rows{'' if rows.source else ', or one entry a row'}."
            )
        rules.append(Combined.JOINED if by_row else Combined.LIKE_THE_LOSS if varies else Combined.AVERAGED)
    return tuple(rules)


def _from_rows(traced: Traced, signature: Signature, data: PyTree) -> list[bool]:
    """For each input of the traced loss, whether it is part of the batch."""
    first = len(jax.tree.leaves((signature.x, signature.riders)))
    return traced.code.flags(traced.code.arguments[first:][: len(jax.tree.leaves(data))])


def _cached_chunk(data: PyTree, chunk: int, x: PyTree) -> int:
    """A small model's pass is bound by reading its rows, which is quicker if a chunk stays in a core's cache."""
    if jax.default_backend() != "cpu" or tree_bytes(x) > CACHE_BYTES // 64:
        return chunk
    # XLA would split the copy of a larger chunk over cores, which costs more than it saves.
    return even_chunk(chunk, max(256, CACHE_BYTES // 2 // max(1, tree_bytes(batch_like(data, 1)))))


def _pass_rows(data: PyTree, batch_size: int, on_batch: Traced, signature: Signature) -> int:
    """The most rows that a minibatch run's pass over its data takes at once."""
    leaves = jax.tree.leaves(one_run(data))
    rows = min(PASS_ROWS, PASS_ENTRIES // max(1, sum(math.prod(leaf.shape[1:]) for leaf in leaves)))
    if jax.default_backend() == "cpu":
        # What the loss makes of them should stay in the cache, unless large weights would then be read too often.
        scratch = Cost().add(on_batch.code.jaxpr, _from_rows(on_batch, signature, data)).scratch
        rows = min(rows, max(2 * CACHE_BYTES, 4 * tree_bytes(signature.x)) * batch_size // max(1, scratch))
    return max(batch_size, _cached_chunk(data, max(1, rows), signature.x))


def _batches(data: PyTree, sizes: list[Any], chunk: int | None) -> list[PyTree]:
    if data is None:
        return [None]
    return [batch_like(data, rows) for size in sizes if size for rows in chunk_sizes(size, chunk)]
