"""The steps at which a run is recorded, and what is recorded there."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import PyTree, tree_norm, tree_where
from gdjax.run.problem import Problem
from gdjax.run.step import Run, observe, solution


def even_marks(budget: int, every: int) -> np.ndarray:
    return np.append(np.arange(0, budget, every), budget).astype(np.int32)


def thinning_marks(budget: int, stride: int, density: int) -> np.ndarray:
    """`2 * density` steps `stride` apart, then `density` more each time the stride doubles.

    Runs that stop early and late both get a curve, their points line up, and the count grows with log(budget).
    """
    doublings = max(0, (budget // (stride * density)).bit_length())
    octaves = np.arange(density, 2 * density) << np.arange(doublings)[:, None]
    marks = stride * np.append(np.arange(density), octaves)
    return np.append(marks[marks < budget], budget).astype(np.int32)


def is_costly(problem: Problem) -> bool:
    """Whether recording takes passes over the data."""
    free = {"grad_norm", "params"} | ({"loss"} if problem.knows_loss or _tallies(problem) else set())
    return problem.rule.traits.looks_ahead or not free.issuperset(problem.form.recorded)


def record(problem: Problem, run: Run) -> dict[str, PyTree]:
    """One point of history. A noisy run gives its mean batch loss since the last point, and its last gradient's norm."""
    names, values = problem.form.recorded, {}
    if problem.form.noisy:
        values["grad_norm"] = tree_norm(problem.rule.slope(run.x, run.grad)).astype(problem.form.dtype)
    if run.tally is not None and _tallies(problem):
        total, weight = run.tally
        values["loss"] = jnp.where(weight > 0, total / jnp.where(weight > 0, weight, 1), run.loss)
    if "params" in names:
        values["params"] = problem.form.skeleton.narrow(solution(problem, run))
    values = observe(problem, run, [name for name in names if name not in values]) | values
    return {name: values[name] for name in names}


def restart_tally(run: Run, due: Array) -> Run:
    return run.replace(tally=tree_where(due, jax.tree.map(jnp.zeros_like, run.tally), run.tally))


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


def _tallies(problem: Problem) -> bool:
    return problem.form.noisy and not problem.rule.traits.looks_ahead
