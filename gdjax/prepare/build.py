"""Turns a call without axes into a job for the engine, or says what is wrong with it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from gdjax.compile.spacing import with_affordable_history
from gdjax.core.partition import Partition
from gdjax.core.tracing import Traced, shapes_of
from gdjax.prepare.call import Call, LossOptions
from gdjax.prepare.chunking import split_loss, split_metric, untraced_losses
from gdjax.prepare.functions import (
    Args,
    CallShapes,
    Dynamic,
    holds_schedule,
    metric_as_aux,
    split_model_state,
    split_start,
    trace_draw,
)
from gdjax.prepare.tracer import untraced_loss
from gdjax.pytree import PyTree, one_run, real_dtype
from gdjax.rules.base import Rule, State
from gdjax.rules.optax_bridge import fitted_to
from gdjax.rules.schedule import with_budget
from gdjax.rules.selection import has_user_code, is_function
from gdjax.rules.wrapper import innermost_name
from gdjax.run.job import Job
from gdjax.run.packing import FEWEST_LEAVES, with_packing
from gdjax.run.problem import KEY_KIND, Origin, Problem, StaticConfig


def prepare(call: Call, choices: dict[str, np.ndarray], dynamic: Dynamic, traced: bool = True) -> Job:
    call = call._replace(loss=_with_budget(call))
    origin, call_shapes, rule = _origin_of(call, dynamic)
    call = call._replace(rule=fitted_to(call_shapes.x, rule))
    evaluating = call_shapes
    if call.loss.eval_args:
        evaluating = dataclasses.replace(call_shapes, args=Args({**call.loss.args, **call.loss.eval_args}, dynamic))
    split = (split_loss if traced else untraced_losses)(call, call_shapes, evaluating)
    stateful, scheduled = split.loss.shapes.buffers is not None, _is_scheduled(call)
    if stateful or scheduled:
        call = _for_changing_loss(call, "updates the model's state" if stateful else "takes a schedule as an argument")
    rows, reporting, stopping, rule = call.rows, call.reporting, call.stopping, call.rule
    held_out = shapes_of(rows.data if rows.val_data is None else rows.val_data)
    metrics = {name: metric_as_aux(name, f, bool(reporting.signs[name])) for name, f in reporting.metrics.items()}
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
        may_pause=has_user_code(rule) or holds_schedule(rule),
        recorded=reporting.recorded,
        model_state=call_shapes.model_state,
        stateful=stateful,
        scheduled=scheduled,
        accumulation=rows.accumulation,
        skip_nonfinite=rows.skip_nonfinite,
    )
    problem = Problem(
        loss=split.loss,
        reported_loss=split.reported_loss,
        metrics={name: split_metric(metric, evaluating, held_out) for name, metric in metrics.items()},
        rule=rule,
        stop=stopping.criteria,
        data=rows.data if rows.source is None else rows.source.placeholder,
        val_data=rows.val_data,
        rngs=call.start.rngs,
        offset=call.start.offset,
        config=config,
    )
    _check_supported(problem)
    untraced = untraced_loss(call.loss, rows, call_shapes) if jax.debug_nans.value else None
    job = Job(problem, origin, choices, call.budget, reporting.record_every, stopping.seconds, rows.source, untraced)
    return with_affordable_history(job) if traced else job


def _with_budget(call: Call) -> LossOptions:
    if not _is_scheduled(call):
        return call.loss
    args, eval_args = with_budget((dict(call.loss.args), dict(call.loss.eval_args)), call.start.offset + call.budget)
    return call.loss._replace(args=args, eval_args=eval_args)


def _is_scheduled(call: Call) -> bool:
    return holds_schedule([*call.loss.args.values(), *call.loss.eval_args.values()])


def _for_changing_loss(call: Call, reason: str) -> Call:
    """The call for a loss that differs from step to step, and so has no minimum for the default stop to find."""
    if call.rule.traits.searches:
        raise ValueError(
            f"{innermost_name(call.rule)} compares the losses of trial points, and this loss {reason}, so each step "
            "sees another loss. Name a rule such as gd.Adam(1e-3)."
        )
    return call._replace(stopping=call.stopping._replace(criteria=())) if call.stopping.default else call


def _check_supported(problem: Problem) -> None:
    """Refuses what a pass over streamed data cannot give."""
    if not problem.streamed:
        return
    config, full_batch = problem.config, problem.config.sampler is None
    needs = {
        f"{innermost_name(problem.rule)} evaluates the loss more than once a step": (
            full_batch and problem.rule.traits.evaluations > 1
        ),
        "The loss updates the model's state from a full batch": full_batch and config.stateful,
        "accumulate evaluates a full batch several times": full_batch and config.accumulation,
        "grad='forward' needs a pass for each parameter": problem.loss.forward,
        "record_aux needs a pass for each point of history": "aux" in config.recorded,
    }
    if reason := next(filter(needs.get, needs), None):
        raise ValueError(f"{reason}, which cannot be done with streamed data. Hold the data in memory.")


def _origin_of(call: Call, dynamic: Dynamic) -> tuple[Origin, CallShapes, Rule]:
    """The start, its shapes, and the rule with the constraints traced for those shapes."""
    start, key = call.start, call.start.rngs and jax.ShapeDtypeStruct((), jax.random.key_dtype(KEY_KIND))
    partition, arrays, (x, buffers) = _given_or_drawn(start.params, key, split_start)
    origin = Origin(None, arrays, start.state) if isinstance(arrays, Traced) else Origin(arrays, None, start.state)
    rule = call.constraints.around(call.rule, partition, x, buffers) if call.constraints else call.rule
    model_state, scheduled = None, _is_scheduled(call)
    if start.model_state is not None or scheduled:
        split = functools.partial(split_model_state, scheduled=scheduled)
        model_state, arrays, more = _given_or_drawn(start.model_state, key, split)
        origin, buffers = origin.replace(model_state=arrays), buffers + more
    if start.state is not None:
        _check_state(start.state, rule, x)
    if len(partition.roles) >= FEWEST_LEAVES and _can_pack(call._replace(rule=rule), origin):
        partition, x = with_packing(partition, x)
    shapes = CallShapes(
        partition=partition,
        x=x,
        buffers=buffers,
        args=Args(call.loss.args, dynamic),
        key=key if call.loss.has_key else None,
        model_state=None if start.model_state is None else model_state,
        takes_batch="val_loss" in call.reporting.signs,
    )
    return origin, shapes, rule


def _given_or_drawn(tree: PyTree, key: Any, split: Callable[[PyTree], Any]) -> tuple[Partition, Any, PyTree]:
    """The partition of a tree, its arrays or the traced function that draws them, and their shapes."""
    if is_function(tree):
        draw, partition = trace_draw(tree, key, split)
        return partition, draw, draw.shapes
    partition, arrays = split(tree)
    return partition, arrays, shapes_of(arrays)


def _check_state(state: State, rule: Rule, x: PyTree) -> None:
    wanted = jax.eval_shape(lambda rule, x: rule.start(x), one_run(rule), x)
    shapes = [(jax.tree.structure(tree), [*map(np.shape, jax.tree.leaves(tree))]) for tree in (wanted, state.memory)]
    if shapes[0] != shapes[1]:  # as trees they would not do, since NNX modules compare by identity
        raise ValueError("state was made by another kind of rule, or for parameters of other shapes.")


def _can_pack(call: Call, origin: Origin) -> bool:
    """Whether the leaves may be packed into one vector: the rule allows it, and there is no user code or sharding."""
    if not call.rule.traits.elementwise or has_user_code((call.rule, call.stopping.criteria)):
        return False
    return not any(
        isinstance(a, jax.Array) and jax.typeof(a).sharding.mesh.size > 1 for a in jax.tree.leaves(origin.arrays)
    )
