"""Evaluates a function where each run of a table ended, in bounded memory."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from gdjax.compile.cost import Cost
from gdjax.compile.mapping import map_runs
from gdjax.core.partition import Partition
from gdjax.core.tracing import shapes_of
from gdjax.data.arrays import checked_data
from gdjax.data.chunks import rows_of
from gdjax.prepare.call import Keywords
from gdjax.prepare.chunking import split_metric
from gdjax.prepare.expand import first_swept
from gdjax.prepare.functions import Args, CallShapes, Dynamic, holds_schedule, metric_as_aux, most_dynamic
from gdjax.prepare.sources import held_in_memory
from gdjax.pytree import PyTree, tree_bytes
from gdjax.results.replay import Part
from gdjax.results.table import Table, joined_columns, rows_at
from gdjax.rules.schedule import with_budget
from gdjax.run.job import Job
from gdjax.run.metrics import Minimize
from gdjax.run.objective import Inputs, Loss
from gdjax.run.problem import KEY_KIND, Purpose, RngStreams
from gdjax.run.result import Result

BATCH_BYTES = 2**27  # of the parameters and intermediate values of the runs that are evaluated at once


def evaluate(table: Table, function: Callable[..., PyTree], data: PyTree, again: Mapping[str, Any]) -> PyTree:
    function = function.function if isinstance(function, Minimize) else function
    if not callable(function):
        raise TypeError(f"evaluate takes a function like a metric, and then data, but got {function!r:.80}.")
    if not len(table):
        raise ValueError("The table has no runs to evaluate.")
    data = held_in_memory(data, "data")
    if first_swept(data, "data"):
        raise TypeError("evaluate gives every run the same data, so it cannot hold an Axis. Select runs with sel.")
    data, prepared = checked_data(data, None)[0], functools.cache(lambda recipe: recipe.prepared(again)[1])

    def of_part(part: Part, rows: np.ndarray) -> PyTree:
        result, job, args = rows_at(part.result, rows), None, {}
        if _takes_keywords(function, part.recipe.call):
            job, call, _ = prepared(part.recipe)[part.job]
            args = with_budget({**(call["args"] or {}), **(call["eval_args"] or {})}, job.problem.offset + job.budget)
        return most_dynamic(functools.partial(_evaluated, function, data, result, job, part.in_job(rows), args))

    return joined_columns([(places, of_part(part, rows)) for part, places, rows in table._pieces()])


def _takes_keywords(function: Callable[..., PyTree], call: Keywords) -> bool:
    """Whether it may name some of the loss's keywords, which only the sweep's jobs can give."""
    args, parameters = [call["args"] or {}, call["eval_args"] or {}], inspect.signature(function).parameters
    if not all(isinstance(each, Mapping) for each in args):  # an axis of them
        return True
    names = {*args[0], *args[1], *(["key"] if call["has_key"] else [])}
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return bool(names if takes_all else names & parameters.keys())


def _evaluated(
    function: Callable[..., PyTree],
    data: PyTree,
    result: Result,
    job: Job | None,
    rows: np.ndarray,
    args: Mapping[str, Any],
    dynamic: Dynamic,
) -> PyTree:
    partition, state = (
        Partition.of(result.params),
        None if result.model_state is None else Partition.of_buffers(result.model_state),
    )
    x, buffers = partition.trainable(result.params), partition.buffers(result.params)
    buffers += state.buffers(result.model_state) if state else []
    buffers += [result.state.count] if holds_schedule(args) else []
    rngs = job.problem.rngs if job and job.problem.config.has_key else None
    key = rngs and jax.ShapeDtypeStruct((), jax.random.key_dtype(KEY_KIND))
    like = x_like, buffers_like = shapes_of(rows_at((x, buffers), 0))
    shapes = CallShapes(partition, x_like, buffers_like, Args(args, dynamic), key, state)
    metric = split_metric(metric_as_aux("to evaluate", function, ranks=False), shapes, shapes_of(data))
    chunk = metric.splits[0].chunk if metric.splits else None

    def one(shared: tuple[Loss, PyTree, RngStreams | None], x: PyTree, buffers: list[Array]) -> PyTree:
        metric, data, rngs = shared
        return metric.value(x, Inputs(buffers, rngs.key(Purpose.REPORT) if rngs else None), data, chunk)[1]

    jaxpr, chunks = metric.traces[metric.first].code.jaxpr, rows_of(data) // chunk if chunk else 1
    each = Cost().add(jaxpr, [True] * len(jaxpr.invars)).scratch // chunks + tree_bytes(like)
    shared = metric.replace(args=shapes.args.arrays), data, rngs
    return map_runs(one, job, shared, rows, x, buffers, batch=max(1, BATCH_BYTES // each))
