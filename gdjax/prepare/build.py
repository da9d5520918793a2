"""Turns a call without axes into a job for the engine, or says what is wrong with it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from gdjax.core.partition import Partition
from gdjax.core.tracing import shapes_of
from gdjax.data.batches import Batches
from gdjax.data.source import Source
from gdjax.prepare import functions, settings
from gdjax.prepare.call import Call
from gdjax.prepare.chunking import Rows, split_loss
from gdjax.prepare.functions import Args, CallShapes, Dynamic
from gdjax.prepare.sources import clean_data
from gdjax.pytree import PyTree, one_run, real_dtype
from gdjax.rules import Frozen, Grouped, Muon, Schedule
from gdjax.rules.base import Rule, State
from gdjax.rules.optax_bridge import fitted_to
from gdjax.rules.prox.term import Term
from gdjax.rules.selection import has_user_code, is_function
from gdjax.run.job import Job
from gdjax.run.packing import FEWEST_LEAVES, with_packing
from gdjax.run.problem import KEY_KIND, Origin, Problem, RngStreams, StaticConfig


def prepare(call: Call, choices: dict[str, np.ndarray], dynamic: Dynamic) -> Job:
    if not callable(call.loss):
        raise TypeError(f"The first argument must be the loss, a function, but is {call.loss!r:.80}.")
    source = call.data if isinstance(call.data, Source) else None
    call = call if source is None else _as_streamed(call, source)
    data, val_data, rows = clean_data(call)
    rows = rows if source is None else source.rows
    sampler = settings.sampler_of(call, rows)
    noisy = sampler is not None or bool(call.has_key)
    rule = settings.rule_of(call, noisy)
    stop, seconds = settings.criteria_of(call, noisy)
    metrics, signs = settings.metrics_of(call)
    keep, record_every = settings.kept_metric(call, signs), settings.optional_count(call, "record_every", 0)
    shuffles = sampler is not None and sampler.sampling != "ordered"
    uses = {"A start function": is_function(call.start), "The batch order": shuffles, "has_key=True": call.has_key}
    rngs = settings.rngs_of(call, uses)
    origin, call_shapes = _origin_of(call, rngs, rule, dynamic)
    rule = fitted_to(call_shapes.x, rule)
    budget = settings.budget_of(call, sampler, rule)

    split = split_loss(call, Rows(data, val_data, rows, sampler, source), call_shapes, dynamic)
    held_out = shapes_of(data if val_data is None else val_data)
    recorded = ("loss", "grad_norm", *list(signs)[1:], *["params"] * bool(call.record_params))
    config = StaticConfig(
        partition=call_shapes.partition,
        dtype=real_dtype((call_shapes.x, next(iter(split.loss.traces.values())).shapes[0])),
        sampler=sampler,
        chunk=split.chunk,
        pass_chunk=split.pass_chunk,
        val_chunk=split.val_chunk,
        has_key=bool(call.has_key),
        has_aux=bool(call.has_aux),
        signs=tuple(signs.items()),
        needs=settings.needs_of(stop, keep, signs),
        check_every=settings.check_interval(call, sampler, rule) if stop or keep else 1,
        keep=keep,
        may_pause=has_user_code(rule) or _holds(rule, Schedule),
        recorded=() if record_every == 0 else recorded,
    )
    traced = {name: functions.trace_metric(name, metric, split.reporting, held_out) for name, metric in metrics.items()}
    data = data if source is None else source.placeholder
    offset = settings.offset_of(call)
    problem = Problem(split.loss, split.reported_loss, traced, rule, stop, data, val_data, rngs, offset, config)
    return Job(problem, origin, choices, budget, record_every, seconds, source)


def _as_streamed(call: Call, source: Source) -> Call:
    """The call with a few of the source's rows as its data, which is enough to trace and check the loss."""
    if call.metrics and call.val_data is None:
        raise ValueError("Metrics see all their rows at once, so with streamed data they need val_data.")
    if isinstance(source, Batches):
        if not {call.batch_size, call.chunk_size} <= {None, source.batch_size}:
            raise ValueError(
                f"data yields its own batches of {source.batch_size}. Leave out batch_size and chunk_size."
            )
        return call._replace(data=source.sample, batch_size=source.batch_size, sampling="ordered")
    if call.batch_size is None and call.chunk_size is None:
        raise ValueError("A full batch is never split unasked, so streamed data needs batch_size or chunk_size.")
    return call._replace(data=source.sample)


def _origin_of(call: Call, rngs: RngStreams | None, rule: Rule, dynamic: Dynamic) -> tuple[Origin, CallShapes]:
    for name in ("args", "eval_args"):
        if not isinstance(getattr(call, name), Mapping | None):
            raise TypeError(f"{name} must be a dict of keyword arguments, but is {getattr(call, name)!r:.80}.")
    if call.has_key and "key" in (call.args or {}):
        raise ValueError("has_key=True passes key= to the loss, so args cannot hold a 'key' too.")
    if call.record_params and call.record_every == 0:
        raise ValueError("record_params=True needs a history, and record_every=0 keeps none.")
    key = rngs and jax.ShapeDtypeStruct((), jax.random.key_dtype(KEY_KIND))
    if is_function(call.start):
        draw, partition = functions.trace_start(call.start, key)
        origin, (x, buffers) = Origin(None, draw, call.state), draw.shapes
    else:
        partition = Partition.of(one_run(call.start))
        origin = Origin(functions.split_start(partition, call.start), None, call.state)
        x, buffers = shapes_of(origin.arrays)
    if call.state is not None:
        _check_state(call.state, rule, x)
    if len(partition.roles) >= FEWEST_LEAVES and _can_pack(call, rule, origin):
        partition, x = with_packing(partition, x)
    return origin, CallShapes(partition, x, buffers, Args(call.args or {}, dynamic), key if call.has_key else None)


def _check_state(state: Any, rule: Rule, x: PyTree) -> None:
    if not isinstance(state, State):
        raise TypeError(f"state must be a result's .state, or come from rule.init, but is {state!r:.80}.")
    wanted = jax.eval_shape(lambda rule, x: rule.start(x), one_run(rule), x)
    if jax.tree.map(np.shape, wanted) != jax.tree.map(np.shape, state.memory):
        raise ValueError("state was made by another kind of rule, or for parameters of other shapes.")


def _can_pack(call: Call, rule: Rule, origin: Origin) -> bool:
    """Whether the leaves may be packed into one vector: there is no mask, term, matrix rule, user code or sharding."""
    if has_user_code((rule, call.stop)) or _holds(rule, Term | Frozen | Grouped | Muon):
        return False
    return not any(
        isinstance(a, jax.Array) and jax.typeof(a).sharding.mesh.size > 1 for a in jax.tree.leaves(origin.arrays)
    )


def _holds(rule: Rule, kind: Any) -> bool:
    return any(isinstance(node, kind) for node in jax.tree.leaves(rule, is_leaf=lambda node: isinstance(node, kind)))
