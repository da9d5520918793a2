"""Turns a call without axes into a job for the engine, or says what is wrong with it."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from gdjax.core.partition import Partition
from gdjax.core.tracing import shapes_of
from gdjax.prepare import functions
from gdjax.prepare.call import Call
from gdjax.prepare.chunking import split_loss
from gdjax.prepare.functions import Args, CallShapes, Dynamic
from gdjax.pytree import PyTree, one_run, real_dtype
from gdjax.rules import Schedule
from gdjax.rules.base import Rule, State
from gdjax.rules.optax_bridge import fitted_to
from gdjax.rules.selection import has_user_code, is_function
from gdjax.rules.wrapper import innermost_name
from gdjax.run.job import Job
from gdjax.run.packing import FEWEST_LEAVES, with_packing
from gdjax.run.problem import KEY_KIND, Origin, Problem, StaticConfig


def prepare(call: Call, choices: dict[str, np.ndarray], dynamic: Dynamic) -> Job:
    rows, reporting, stopping = call.rows, call.reporting, call.stopping
    origin, call_shapes = _origin_of(call, dynamic)
    call = call._replace(rule=fitted_to(call_shapes.x, call.rule))
    rule, budget = call.rule, call.budget

    if rule.traits.evaluations > 1 and rows.source and not rows.sampler:
        raise ValueError(
            f"{innermost_name(rule)} evaluates the loss more than once a step, and a pass over streamed data gives one "
            "gradient. Hold the data in memory, or use a rule such as gd.LBFGS()."
        )

    split = split_loss(call.loss, rows, call_shapes, dynamic)
    held_out = shapes_of(rows.data if rows.val_data is None else rows.val_data)
    config = StaticConfig(
        partition=call_shapes.partition,
        dtype=real_dtype((call_shapes.x, split.loss.shapes.value)),
        sampler=rows.sampler,
        chunk=split.chunk,
        pass_chunk=split.pass_chunk,
        val_chunk=split.val_chunk,
        has_key=call.loss.has_key,
        has_aux=call.loss.has_aux,
        signs=tuple(reporting.signs.items()),
        needs=call.needs,
        check_every=call.check_every,
        keep=reporting.keep,
        may_pause=has_user_code(rule) or _holds(rule, Schedule),
        recorded=reporting.recorded,
    )
    problem = Problem(
        loss=split.loss,
        reported_loss=split.reported_loss,
        metrics={
            name: functions.trace_metric(name, f, split.reporting, held_out) for name, f in reporting.metrics.items()
        },
        rule=rule,
        stop=stopping.criteria,
        data=rows.data if rows.source is None else rows.source.placeholder,
        val_data=rows.val_data,
        rngs=call.start.rngs,
        offset=call.start.offset,
        config=config,
    )
    return Job(problem, origin, choices, budget, reporting.record_every, stopping.seconds, rows.source)


def _origin_of(call: Call, dynamic: Dynamic) -> tuple[Origin, CallShapes]:
    start, state, rngs = call.start.params, call.start.state, call.start.rngs
    key = rngs and jax.ShapeDtypeStruct((), jax.random.key_dtype(KEY_KIND))
    if is_function(start):
        draw, partition = functions.trace_start(start, key)
        origin, (x, buffers) = Origin(None, draw, state), draw.shapes
    else:
        partition = Partition.of(one_run(start))
        origin = Origin(functions.split_start(partition, start), None, state)
        x, buffers = shapes_of(origin.arrays)
    if state is not None:
        _check_state(state, call.rule, x)
    if len(partition.roles) >= FEWEST_LEAVES and _can_pack(call, origin):
        partition, x = with_packing(partition, x)
    return origin, CallShapes(partition, x, buffers, Args(call.loss.args, dynamic), key if call.loss.has_key else None)


def _check_state(state: State, rule: Rule, x: PyTree) -> None:
    wanted = jax.eval_shape(lambda rule, x: rule.start(x), one_run(rule), x)
    if jax.tree.map(np.shape, wanted) != jax.tree.map(np.shape, state.memory):
        raise ValueError("state was made by another kind of rule, or for parameters of other shapes.")


def _can_pack(call: Call, origin: Origin) -> bool:
    """Whether the leaves may be packed into one vector: the rule allows it, and there is no user code or sharding."""
    if not call.rule.traits.elementwise or has_user_code((call.rule, call.stopping.criteria)):
        return False
    return not any(
        isinstance(a, jax.Array) and jax.typeof(a).sharding.mesh.size > 1 for a in jax.tree.leaves(origin.arrays)
    )


def _holds(rule: Rule, kind: Any) -> bool:
    return any(isinstance(node, kind) for node in jax.tree.leaves(rule, is_leaf=lambda node: isinstance(node, kind)))
