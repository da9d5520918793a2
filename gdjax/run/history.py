"""The steps at which a run is recorded, and what is recorded there."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import PyTree, tree_norm, tree_where
from gdjax.run.metrics import as_floats
from gdjax.run.problem import Problem
from gdjax.run.status import RUNNING
from gdjax.run.step import RunState, observe, solution

LAST_STEP = 2**31 - 2


class Spacing(NamedTuple):
    """The marks, or steps at which history is recorded, `stride` steps apart.

    With a `density`, the stride doubles after `2 * density` marks, and again after each `density` more: runs that stop
    early and late both get a curve, and the count grows with log(budget).
    """

    stride: int
    density: int | None = None

    def count(self, budget: int) -> int:
        return -(-budget // self.stride) + 1 if self.density is None else len(self.marks(budget))

    def marks(self, budget: int) -> np.ndarray:
        """The marks up to the first that is at or past `budget`, so that a larger budget only adds to them."""
        if self.density is None:
            return np.minimum(self.stride * np.arange(self.count(budget)), LAST_STEP).astype(np.int32)
        marks = _thinning_marks(self.stride, self.density)
        return marks[: marks.searchsorted(budget) + 1]


@functools.cache
def _thinning_marks(stride: int, density: int) -> np.ndarray:
    octaves = np.arange(density, 2 * density) << np.arange(33 - stride.bit_length())[:, None]
    return np.minimum(stride * np.append(np.arange(density), octaves), LAST_STEP).astype(np.int32)


def is_costly(problem: Problem) -> bool:
    """Whether recording takes passes over the data."""
    free = {"grad_norm", "params", *problem.config.last_only}
    if problem.knows_loss or _sums_losses(problem):
        free.add("loss")
    return problem.rule.traits.looks_ahead or not free.issuperset(problem.config.recorded)


def record(problem: Problem, run: RunState) -> dict[str, PyTree]:
    """One point of history. A noisy run gives its mean batch loss since the last point, and one batch's gradient."""
    names, values = problem.config.recorded, {}
    if problem.config.last_only:
        values = {name: blank for name, blank in blank_record(problem, run).items() if name in problem.config.last_only}
    if problem.config.noisy:
        norm = tree_norm(problem.rule.slope(run.x, run.grad)).astype(problem.config.dtype)
        values["grad_norm"] = jnp.where(run.status == RUNNING, norm, jnp.nan)  # an ended run's gradient is stale
    if run.loss_sum is not None and _sums_losses(problem):
        total, weight = run.loss_sum
        values["loss"] = jnp.where(weight > 0, total / jnp.where(weight > 0, weight, 1), run.loss)
    if problem.streamed:  # a pass for each point would cost too much, so these are of the point last evaluated
        values = {"loss": run.loss, **run.sizes} | values
    if "params" in names:
        values["params"] = problem.config.partition.narrow(solution(problem, run))
    values = observe(problem, run, [name for name in names if name not in values]) | values
    if "aux" in names:
        values["aux"] = as_floats(values["aux"], problem.config.dtype)
    return {name: values[name] for name in names}


def record_shapes(problem: Problem, run: RunState) -> dict[str, PyTree]:
    """The shapes of one point of history. The arguments may be shapes too."""

    def shapes(name: str) -> PyTree:
        if name in ("params", "aux"):
            only = problem.replace(config=dataclasses.replace(problem.config, recorded=(name,), last_only=()))
            return jax.eval_shape(record, only, run)[name]
        like = problem.metrics[name].shapes.aux if name in problem.metrics else run.loss
        return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, problem.config.dtype), like)

    return {name: shapes(name) for name in problem.config.recorded}


def blank_record(problem: Problem, run: RunState) -> dict[str, PyTree]:
    return jax.tree.map(lambda like: jnp.full(like.shape, jnp.nan, like.dtype), record_shapes(problem, run))


def restart_loss_sum(run: RunState, due: Array) -> RunState:
    """Resets `loss_sum` if `due`. A run that has ended keeps it, since its last point may be recorded later."""
    due = due & (run.status == RUNNING)
    due &= run.status >= RUNNING  # a paused run has not reached the mark
    return run.replace(loss_sum=tree_where(due, jax.tree.map(jnp.zeros_like, run.loss_sum), run.loss_sum))


def finished_history(records: Mapping[str, PyTree], marks: np.ndarray, steps: Any) -> dict[str, PyTree]:
    """Adds "step", and blanks what was never reached. The slot in which a run ended holds its last point.

    `steps` is a NumPy or JAX array: one number, or one for each row of `records`.
    """
    if not records:
        return {}
    xp = steps.__array_namespace__()
    steps, slots = steps[..., None], marks.reshape((1,) * steps.ndim + (-1,))
    reached = np.append(np.int32(-1), marks[:-1]).reshape(slots.shape) < steps

    def blanked(values: Any) -> Any:
        mask = reached.reshape(reached.shape + (1,) * (values.ndim - reached.ndim))
        return xp.where(mask, values, xp.asarray(np.nan, values.dtype))

    exact = np.float32 if marks[-1] <= 2**24 else float
    return jax.tree.map(blanked, {"step": xp.minimum(slots, steps).astype(exact), **records})


def with_last_values(history: dict[str, PyTree], values: Mapping[str, PyTree], steps: Any) -> dict[str, PyTree]:
    """A finished history with `values` at its last point. It takes NumPy or JAX arrays, of one run or many."""

    def filled(curve: Any, value: Any) -> Any:
        xp = curve.__array_namespace__()
        last = history["step"] == xp.asarray(steps, history["step"].dtype)[..., None]
        value = xp.expand_dims(xp.asarray(value, curve.dtype), last.ndim - 1)
        return xp.where(last.reshape(last.shape + (1,) * (curve.ndim - last.ndim)), value, curve)

    return history | {name: jax.tree.map(filled, history[name], value) for name, value in values.items()}


def _sums_losses(problem: Problem) -> bool:
    return problem.config.noisy and (problem.streamed or not problem.rule.traits.looks_ahead)
