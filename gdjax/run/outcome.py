"""What a run reports once it has stopped stepping, and the `Result` made from it."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import PyTree, all_finite, tree_where
from gdjax.rules.base import State
from gdjax.rules.lagrangian.augmented import AugmentedLagrangian
from gdjax.run.feasibility import concluded
from gdjax.run.history import with_last_values
from gdjax.run.metrics import measure
from gdjax.run.packing import unpacked
from gdjax.run.problem import Problem
from gdjax.run.result import Result
from gdjax.run.status import HALTED, PAUSED, RUNNING, Status, looks_diverged
from gdjax.run.step import Best, RunState, as_best, observe, review, solution


class Outcome(NamedTuple):
    x: PyTree
    status: Any
    values: dict[str, Any]  # "loss", and where there are any "grad_norm", "aux", "val_loss" and the metrics
    kept_step: Any = None
    kept: Best | None = None  # the rest of the run at that step
    multipliers: Any = None  # as one vector
    violation: Any = None


def needs_final_pass(problem: Problem) -> bool:
    """Whether `finalize` computes anything. If not, it can be applied to parked runs without compiling."""
    config = problem.config
    measures = not problem.knows_loss or config.has_aux or len(config.signs) > 1 or problem.constrained
    return measures or bool(config.keep) or config.check_every > 1


def finalize(problem: Problem, run: RunState) -> Outcome:
    """The point to report, with every value measured there."""
    config = problem.config
    if not needs_final_pass(problem):
        return Outcome(run.point, _untested(run.status), {"loss": run.loss, "grad_norm": run.sizes["grad_norm"]})
    run = last_reviewed(problem, run)
    names, (point, status) = reported_names(problem), reported_point(problem, run)
    x, buffers = point.x, point.buffers or run.buffers
    values = observe(problem, run, names) if run.best is None else measure(problem, x, buffers, names)
    if config.noisy:  # the rows that were skipped still count in the loss
        finite = (jnp.isfinite(values["loss"]) | bool(config.skip_nonfinite)) & all_finite(run.x)
        status = jnp.where(finite | (status == Status.DIVERGED), status, Status.NONFINITE).astype(jnp.int32)
    outcome = Outcome(x, status, {name: values[name] for name in names})
    if isinstance(problem.rule, AugmentedLagrangian):
        status, multipliers, violation = concluded(problem.rule, x, run.memory, status)
        return outcome._replace(status=status, multipliers=multipliers, violation=violation)
    return outcome if run.best is None else outcome._replace(kept_step=point.step, kept=point._replace(x=None))


def last_reviewed(problem: Problem, run: RunState) -> RunState:
    """The run after the extra check that it gets if it ends between two checks. That may change its best point."""
    checks = problem.config.check_every > 1 and not problem.reviews_by_pass
    run = review(problem, run, last_review_due(problem, run)) if checks else run
    return run.replace(status=_untested(run.status))


def last_review_due(problem: Problem, run: RunState) -> Array:
    return run.steps % problem.config.check_every != 0


def reported_names(problem: Problem) -> list[str]:
    config = problem.config
    paid_for = not config.noisy or "grad_norm" in config.needs
    return [name for name, _ in config.signs] + ["aux"] * config.has_aux + ["grad_norm"] * paid_for


def last_loss(problem: Problem, outcome: Outcome, run: RunState) -> Any:
    """The loss at the run's last point, even if it reports an earlier one. A noisy run knows only the reported loss."""
    if problem.constrained:  # its loss may rightly rise by any amount, so it is never judged by that
        return run.first_loss
    return outcome.values["loss"] if run.best is None or problem.config.noisy else run.loss


def judged_status(problem: Problem, outcome: Outcome, run: RunState, first_loss: Any) -> np.ndarray:
    """The outcome's status on the host, with DIVERGED where it `looks_diverged`."""
    status, loss, first_loss = map(np.asarray, (outcome.status, last_loss(problem, outcome, run), first_loss))
    with np.errstate(all="ignore"):
        diverged = looks_diverged(status, loss, first_loss, *jax.device_get((run.x, run.grad)))
    return np.where(diverged, np.int32(Status.DIVERGED), status)


def reported_point(problem: Problem, run: RunState) -> tuple[Best, Array]:
    """The last point or the best, and the status that holds there."""
    last = as_best(problem, run, solution(problem, run), run.loss)
    if run.best is None:
        return last, run.status
    earlier = (run.best.step != run.steps) & (run.best.cost < jnp.inf)
    converged = run.status == Status.CONVERGED
    if problem.config.keep == "loss" and problem.knows_loss:
        rounding = 16 * problem.config.partition.eps * abs(run.loss)
        earlier &= ~(converged & (run.loss <= run.best.cost + rounding))
    # A test passed at the last point, which says nothing of an earlier one.
    passed = converged | ((run.status == Status.TARGET_REACHED) & (problem.config.keep != "loss"))
    status = jnp.where(earlier & passed, Status.STALLED, run.status).astype(jnp.int32)
    return tree_where(earlier, run.best, last), status


def _untested(status: Any) -> Any:
    """The status to report for a run that still awaits its second-order test. Takes NumPy or JAX arrays."""
    xp = status.__array_namespace__()
    return xp.where(status == HALTED, int(Status.STALLED), xp.where(status == PAUSED, RUNNING, status))


def buffers_of(problem: Problem, result: Result) -> list[Array]:
    """The buffers at a result's point."""
    config = problem.config
    state = config.model_state.buffers(result.model_state) if config.model_state else []
    return [*config.partition.buffers(result.params), *state, *([result.state.count] if config.scheduled else [])]


def assemble(problem: Problem, run: RunState, outcome: Outcome, history: dict[str, PyTree]) -> Result:
    partition, rule, values = problem.config.partition, problem.rule, dict(outcome.values)
    history = with_last_values(history, {name: values[name] for name in problem.config.last_only}, run.steps)
    loss: Any = values.pop("loss")
    point = outcome.kept or as_best(problem, run, None, loss)
    buffers = point.buffers or run.buffers
    return Result(
        params=partition.join(outcome.x, buffers),
        model_state=problem.config.model_state_in(buffers),
        loss=loss,
        grad_norm=values.pop("grad_norm") if "grad_norm" in values else np.full(np.shape(loss), np.nan, loss.dtype),
        steps=run.steps,
        status=outcome.status,
        aux=values.pop("aux", None),
        val_loss=values.pop("val_loss", None),
        multipliers=rule.conditions.as_listed(outcome.multipliers) if isinstance(rule, AugmentedLagrangian) else None,
        violation=outcome.violation,
        metrics=values,
        state=State(problem.offset + point.step, unpacked(point.memory), partition.residual(outcome.x), point.skipped),
        history=unpacked(history),
        kept_step=outcome.kept_step,
    )
