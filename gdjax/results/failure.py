"""Finds where a run stopped being finite, by evaluating its last steps again."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.compile.mapping import at_rows
from gdjax.compile.standalone import compiled
from gdjax.data.chunks import rows_of
from gdjax.data.sampling import gathered
from gdjax.pytree import PyTree
from gdjax.run.job import Job
from gdjax.run.objective import Loss
from gdjax.run.packing import unpacked
from gdjax.run.problem import Problem
from gdjax.run.result import Failure, Result
from gdjax.run.status import Status
from gdjax.run.step import RunState, buffers_at


def explained(job: Job, run: RunState, result: Result) -> Result:
    """`result`, with its `failure` if it is one run that ended NONFINITE. `run` is the state that it ended in.

    Under `jax.debug_nans`, the first run that failed raises JAX's own error instead.
    """
    statuses = [Status.NONFINITE, Status.DIVERGED] if job.untraced else [Status.NONFINITE]
    if not (job.runs == 1 or job.untraced) or (job.source and not job.problem.config.sampler):
        return result
    failed = np.flatnonzero(np.isin(run.status, statuses))
    if not len(failed):
        return result
    run = jax.tree.map(lambda leaf: leaf[failed[0]], run) if np.ndim(result.status) else run
    problem, untraced = at_rows(job, (job.problem, job.untraced), failed[0])
    failure = _failure(job, problem, untraced, run)
    if job.runs > 1:
        return result
    remarks = copy.copy(result.remarks)
    remarks.failure = failure
    return result.replace(remarks=remarks)


def _failure(job: Job, problem: Problem, untraced: Loss | None, run: RunState) -> Failure | None:
    """A noisy run does not look at its gradient, so the fault may lie at its last finite point or at the next."""
    config, last = problem.config, jnp.asarray(run.steps)
    problem, eager = jax.tree.map(jnp.asarray, problem), jax.config.jax_disable_jit  # type: ignore[attr-defined]
    places = [(run.point, run.buffers, last), (run.x, buffers_at(problem, run, last + 1), last + 1)]
    for x, buffers, step in places[1:] if config.skip_nonfinite else places:
        rows, batch = _batch(job, problem, step)
        arguments = problem, x, buffers, problem.data if batch is None else batch, step
        evaluate = _loss_and_slope if eager else compiled(_loss_and_slope, *arguments)
        value, grad = evaluate(*arguments)
        found = {"parameters": _nonfinite(x), "loss": () if np.isfinite(value) else ("",), "gradient": _nonfinite(grad)}
        if cause := next(filter(found.get, found), None):
            if untraced:
                objective = dataclasses.replace(
                    problem.objective(buffers, arguments[3], step), loss=untraced, chunk=None
                )
                with jax.debug_nans(True), jax.disable_jit():
                    objective.value_and_grad(jax.tree.map(jnp.asarray, x))
            return Failure(
                step=int(step),
                cause=cause,
                leaves=tuple(filter(None, found[cause])),
                params=config.partition.join(x, buffers),
                model_state=config.model_state_in(buffers),
                batch=batch,
                rows=rows,
                key=problem.inputs(buffers, step).key,
            )
    return None


def _loss_and_slope(problem: Problem, x: PyTree, buffers: list[Array], batch: PyTree, step: Array) -> Any:
    found = problem.objective(buffers, batch, step).value_and_grad(x)
    return found.value, problem.rule.slope(x, found.grad)


def _batch(job: Job, problem: Problem, step: Array) -> tuple[np.ndarray | None, PyTree]:
    """The numbers of a step's rows where they are known, and the rows. Both are None without minibatches."""
    sampler, count = problem.config.sampler, problem.offset + step
    if sampler is None:
        return None, None
    size = sampler.short_size if sampler.short_size and sampler.is_short(count) else sampler.batch_size
    if job.source:
        block, _ = job.source.block(job.order, int(count), ahead=False)
        index = int(count) % sampler.steps_per_epoch % rows_of(block)
        return None, jax.tree.map(lambda array: array[index, :size].copy(), block)
    word = jnp.uint32(0) if problem.rngs is None else problem.rngs.order_word()
    rows = jax.jit(sampler.indices)(word, count[None])[0, :size]
    return np.asarray(rows), gathered(problem.data, rows)


def _nonfinite(x: PyTree) -> tuple[str, ...]:
    leaves = jax.tree.leaves_with_path(unpacked(x))
    return tuple("params" + jax.tree_util.keystr(path) for path, leaf in leaves if not np.isfinite(leaf).all())
