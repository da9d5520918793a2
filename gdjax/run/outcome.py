"""What a run reports once it has stopped stepping."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree, tree_max, tree_where
from gdjax.run.measure import measure
from gdjax.run.problem import Problem
from gdjax.run.status import RUNNING, Status
from gdjax.run.step import Run, blown_up, observe, review, solution


class Outcome(NamedTuple):
    x: PyTree
    status: Array
    values: dict[str, Any]  # "loss", and where there are any "grad_norm", "aux", "val_loss" and the metrics


def needs_final_pass(problem: Problem) -> bool:
    """Whether `conclude` computes anything. If not, it can be applied to parked runs without compiling."""
    form = problem.form
    return not problem.knows_loss or form.has_aux or len(form.signs) > 1 or bool(form.keep)


def conclude(problem: Problem, run: Run) -> Outcome:
    """The point to report, with every value measured there."""
    form = problem.form
    if not needs_final_pass(problem):
        return Outcome(run.point, run.status, {"loss": run.loss, "grad_norm": run.sizes["grad_norm"]})
    if form.check_every > 1:
        run = review(problem, run, run.steps % form.check_every != 0)
    names = [name for name, _ in form.signs] + ["aux"] * form.has_aux
    names += ["grad_norm"] * (not form.noisy or not form.needs.isdisjoint({"grad_norm", "steepness"}))
    x, status = solution(problem, run), run.status
    if run.best is None:
        values = observe(problem, run, names)
    else:
        x, status = _best_point(problem, run, x)
        values = measure(problem, x, run.riders, names)
    if form.noisy:
        finite = jnp.isfinite(values["loss"]) & jnp.isfinite(tree_max(jax.tree.map(abs, run.x)))
        status = jnp.where(finite | (status == Status.DIVERGED), status, Status.NONFINITE).astype(jnp.int32)
    return Outcome(x, status, {name: values[name] for name in names})


def looks_diverged(status: Any, loss: Any, first_loss: Any) -> Any:
    """Whether a run that did not fail on the way ended far above its start. Takes NumPy or JAX arrays."""
    return ((status == RUNNING) | (status == Status.STALLED)) & blown_up(loss, first_loss)


def _best_point(problem: Problem, run: Run, last: PyTree) -> tuple[PyTree, Array]:
    assert run.best is not None
    earlier = (run.best.step != run.steps) & (run.best.cost < jnp.inf)
    converged = run.status == Status.CONVERGED
    if problem.form.keep == "loss" and problem.knows_loss:
        rounding = 16 * problem.form.skeleton.eps * abs(run.loss)
        earlier &= ~(converged & (run.loss <= run.best.cost + rounding))
    # The gradient test passed at the last point, which says nothing of an earlier one.
    status = jnp.where(earlier & converged, Status.STALLED, run.status).astype(jnp.int32)
    return tree_where(earlier, run.best.x, last), status
