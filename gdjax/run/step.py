"""The one definition of a step, written for a single run.

Step k updates the parameters (unless k is 0), evaluates the loss there, and accepts or rejects the point. So between
steps a run's parameters, optimizer state, gradient and loss all belong together, and it can be parked at any step.
"""

from __future__ import annotations

import functools
from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.core.tracing import Traced
from gdjax.data.source import Totals
from gdjax.pytree import PyTree, Record, all_finite, tree_norm, tree_sub, tree_where
from gdjax.rules.base import Evaluation, Tick, restored
from gdjax.rules.lagrangian.augmented import AugmentedLagrangian
from gdjax.run.feasibility import permitted
from gdjax.run.masking import updated_if
from gdjax.run.metrics import MEASURED, gradient_sizes, measure, ranking_metric, with_penalty
from gdjax.run.optimality.trigger import Move, Trigger, after_noisy_check, after_step, fires, first_trigger
from gdjax.run.packing import packed_like
from gdjax.run.plateau import Reducing
from gdjax.run.problem import Origin, Problem, Purpose
from gdjax.run.status import HALTED, PAUSED, RUNNING, Status, failure_status
from gdjax.run.stopping import DEFAULT_METRIC, Reading

IDLE_STEPS = 32  # this many steps in a row that move no coordinate beyond rounding mean that precision has run out


class Best(NamedTuple):
    """The best point at any check, with what a run needs to go on from there."""

    x: PyTree
    cost: Array
    step: Array
    memory: PyTree = None
    buffers: list[Array] | None = None  # None if they never change
    skipped: Array | None = None


class RunState(Record):
    """A run between steps. Fields that its problem has no use for are None."""

    x: PyTree  # the point last evaluated
    buffers: list[Array]  # at point
    memory: PyTree
    grad: PyTree  # at x
    value: Array | None  # at x, for rules that need it
    point: PyTree  # the last point that was finite and accepted
    loss: Array  # at point
    sizes: dict[str, Array]  # of the gradient at point
    step_size: Array | None
    first_loss: Array  # or, unless the rule searches, the first that was not 0
    steps: Array
    status: Array
    idle: Array | None
    stop_state: tuple[PyTree, ...]  # each criterion's state
    trigger: Trigger | None  # of the second-order test
    best: Best | None
    loss_sum: tuple[Array, Array] | None  # the sum and weight of batch losses since the last history point
    extras: PyTree = None  # at x, from a rule's own `evaluate`
    written: list[Array] | None = None  # the buffers as the loss left them at point, which the next step is given
    skipping: Array | None = None  # bad batches in a row, up to the last
    skipped: Array | None = None  # updates that were left out for bad batches


def begin(problem: Problem, origin: Origin) -> RunState:
    """The run before step 0."""
    config, rule = problem.config, problem.rule
    if origin.draw is not None and problem.rngs is not None:
        x, buffers = origin.draw(problem.rngs.key(Purpose.START))
    else:
        x, buffers = jax.tree.map(jnp.asarray, origin.arrays)
    if isinstance(origin.model_state, Traced) and problem.rngs is not None:
        buffers = buffers + origin.model_state(problem.rngs.key(Purpose.START))
    elif origin.model_state is not None:
        buffers = buffers + jax.tree.map(jnp.asarray, origin.model_state)
    if origin.state is None:
        x = rule.feasible(packed_like(config.partition, x))
        memory = rule.start(x)
    else:
        x = packed_like(config.partition, restored(x, origin.state.residual))
        memory = packed_like(
            config.partition, jax.tree.map(jnp.asarray, origin.state.memory), jax.eval_shape(rule.start, x)
        )
        x = rule.feasible(rule.resume(x, memory))
    zero, count = jnp.zeros((), config.dtype), jnp.zeros((), jnp.int32)
    skipped = None if origin.state is None else origin.state.skipped
    run = RunState(
        x=x,
        buffers=buffers,
        memory=memory,
        grad=jax.tree.map(jnp.zeros_like, x),
        value=zero if rule.traits.needs_value else None,
        point=x,
        loss=zero + jnp.nan,
        sizes={} if config.noisy else dict.fromkeys(gradient_sizes(problem, x, x), zero + jnp.nan),
        step_size=zero + jnp.inf if "step_size" in config.needs else None,
        first_loss=zero,
        steps=count,
        status=count + RUNNING,
        idle=count if problem.stop and not config.noisy and not rule.traits.searches else None,
        stop_state=tuple(criterion.start(zero) for criterion in problem.stop),
        trigger=first_trigger(x, zero) if problem.verifies else None,
        best=None,
        loss_sum=(zero, zero) if config.noisy and "loss" in config.recorded else None,
        written=buffers if config.stateful else None,
        skipping=count if config.skip_nonfinite else None,
        skipped=jnp.asarray(skipped) if skipped is not None else count if config.skip_nonfinite else None,
    )
    run = run.replace(best=as_best(problem, run, x, zero + jnp.inf)) if config.keep else run
    if rule.traits.evaluations == 1:
        return run
    extras = jax.eval_shape(lambda batch: evaluate(problem, run, batch, count).extras, problem.batch_shapes)
    return run.replace(extras=jax.tree.map(jnp.zeros_like, extras))


def move(problem: Problem, run: RunState, step: Array) -> RunState:
    part = _summed_share(problem, step - 1)
    tick = Tick(jnp.maximum(_updates(problem, run, step) - 1, 0), run.value, gain=part, extras=run.extras)
    update = functools.partial(problem.rule.step, run.x, run.memory, run.grad, tick)
    moves = (run.status == RUNNING) & (step > 0)
    if run.trigger is not None and problem.rule.traits.searches:
        moves &= ~run.trigger.redirected
    if run.skipping is not None:
        moves &= run.skipping == 0
    x, memory = updated_if(moves, update, (run.x, run.memory))
    return run.replace(x=x, memory=memory)


def evaluate(problem: Problem, run: RunState, batch: PyTree, step: Array) -> Evaluation:
    objective = problem.objective(buffers_at(problem, run, step), batch, step)
    if problem.rule.traits.evaluations == 1:
        return objective.value_and_grad(run.x)
    epoch = problem.config.sampler.steps_per_epoch if problem.config.sampler else 1
    tick = Tick(_updates(problem, run, step), gain=_summed_share(problem, step), epoch=epoch)
    return problem.rule.evaluate(objective, run.x, run.memory, tick)


def _summed_share(problem: Problem, step: Array) -> Array | None:
    """A summed batch is only part of the loss, so it is set against that part of any penalty."""
    return problem.batch_share(step) if problem.config.sampler and problem.loss.reduction == "sum" else None


def accept(problem: Problem, run: RunState, evaluation: Evaluation, step: Array) -> RunState:
    """Accepts or rejects `run.x`, given its loss and gradient, and ends the run if it has failed or is done."""
    config, rule, (value, grad, extras, written) = problem.config, problem.rule, evaluation[:4]
    live, first, loss = run.status == RUNNING, step == 0, with_penalty(problem, run.x, value)
    # A noisy run saves the pass over its gradient, unless it may skip the batch: a NaN there shows in the next loss.
    sizes = {} if config.noisy else gradient_sizes(problem, run.x, grad)
    slope = None if config.noisy and run.skipping is None else rule.slope(run.x, grad)
    finite = jnp.isfinite(loss) & all_finite(slope)
    if run.skipping is not None:
        skips = live & ~finite & (run.skipping < config.skip_nonfinite)
        run, live = _skipped_if(skips, problem, run, step), live & ~skips
    replaces = first if rule.traits.searches else first | ((run.first_loss == 0) & finite)  # a trial sets no scale
    first_loss = jnp.where(live & replaces, loss, run.first_loss)
    if rule.traits.searches:
        tick = Tick(problem.offset + step, value, extras=extras)
        accepted = finite & (first | rule.accepts(run.x, run.memory, grad, tick))
        counted, failure = live, jnp.where(first & ~finite, Status.NONFINITE, RUNNING)
        failure = jnp.where(loss == -jnp.inf, jnp.where(first, Status.NONFINITE, Status.DIVERGED), failure)
    else:
        accepted, counted = finite, live & finite
        failure = jnp.where(finite, RUNNING, failure_status(loss, run.loss, first_loss, first, config.noisy))
    taken = live & (accepted | first)
    if run.trigger is not None and not config.noisy:
        moved = Move(step, run.point, run.x, slope, loss, live & finite, taken, evaluation.stationary)
        trigger = after_step(run.trigger, moved, config.partition.eps, rule.traits.searches)
        run = run.replace(trigger=trigger._replace(redirected=trigger.redirected & ~live))
    run = _note_movement(problem, run, taken & ~first)
    run = run.replace(
        # Other runs go on to new batches, so one that may resume or be tested later keeps its own gradient.
        grad=tree_where(live, grad, run.grad) if config.noisy and problem.stop else grad,
        value=None if run.value is None else jnp.where(live, value, run.value),
        extras=tree_where(live, extras, run.extras),
        point=tree_where(taken, run.x, run.point),
        buffers=tree_where(taken, buffers_at(problem, run, step), run.buffers),
        written=run.written if written is None else tree_where(taken, written, run.written),
        loss=jnp.where(taken, loss, run.loss),
        sizes=tree_where(taken, sizes, run.sizes),
        first_loss=first_loss,
        steps=jnp.where(counted, step, run.steps),
        status=jnp.where(live, failure, run.status).astype(jnp.int32),
        loss_sum=run.loss_sum and _with_batch_loss(problem, run.loss_sum, loss, value, taken, step),
    )
    if config.check_every > 1 or problem.reviews_by_pass:
        return run
    run = review(problem, run, taken)
    if evaluation.minimum is None or not problem.verifies:
        return run
    proven = taken & evaluation.minimum & (run.status <= RUNNING)
    return run.replace(status=jnp.where(proven, Status.CONVERGED, run.status).astype(jnp.int32))


def dry_step(problem: Problem, run: RunState) -> PyTree:
    """A step and a check that call every hook of the rule and the criteria, to be traced and fingerprinted."""
    if problem.streamed:
        problem = problem.replace(data=problem.data.replace(totals=Totals((run.loss, run.grad), (run.loss, None))))
    run, found = move(problem, run, run.steps), Evaluation(run.loss, run.grad)
    if problem.rule.traits.evaluations > 1:
        found = evaluate(problem, run, jax.tree.map(jnp.zeros_like, problem.batch_shapes), run.steps)
    run = accept(problem, run, found, run.steps)
    return review(problem, run, jnp.asarray(True)), solution(problem, run)


def review(problem: Problem, run: RunState, due: Array) -> RunState:
    """One check, if `due`: keeps the best point and applies the criteria."""
    config, running = problem.config, run.status == RUNNING
    if not problem.stop and not config.needs:
        return run
    due, stuck = due & running, is_stuck(problem, run)
    x = solution(problem, run)
    values = observe(problem, run, config.needs)
    costs = {name: values[name] for name in MEASURED if name in values}
    costs |= {name: sign * values[name] for name, sign in config.signs if sign and name in values}
    if (default := ranking_metric(None, dict(config.signs))) in costs:
        costs[DEFAULT_METRIC] = costs[default]
    if isinstance(problem.rule, Reducing):  # step 0 repeats the last check of a run that is continued
        run = run.replace(memory=tree_where(due & (run.steps > 0), problem.rule.checked(run.memory, costs), run.memory))
    if run.best is not None and config.keep:
        better = due & (costs[config.keep] <= run.best.cost)
        run = run.replace(best=tree_where(better, as_best(problem, run, x, costs[config.keep]), run.best))
    if not problem.stop or config.persists:
        return run
    reading = Reading(run.steps, x, values, costs, stuck, config.partition.eps, config.may_pause)
    fired, stop_state = zip(
        *(criterion.check(memory, reading) for criterion, memory in zip(problem.stop, run.stop_state))
    )
    ends = stuck & running & (problem.rule.traits.searches or not config.may_pause)
    status = jnp.where(ends, Status.STALLED, run.status)
    for criterion, has_fired in sorted(zip(problem.stop, fired), key=lambda pair: -pair[0].status):
        status = jnp.where((due | ends) & has_fired, criterion.status, status)
    if (trigger := run.trigger) is not None:
        if config.noisy:
            checked = after_noisy_check(trigger, x, values["loss"], run.first_loss, config.partition.eps)
            run = run.replace(trigger=(trigger := tree_where(due, checked, trigger)))
        pauses = due & (status == RUNNING) & fires(trigger, run.steps, values["grad_norm"])
        status = jnp.where(running & (status == Status.STALLED), HALTED, jnp.where(pauses, PAUSED, status))
    if isinstance(problem.rule, AugmentedLagrangian):
        status = permitted(problem.rule, run, status, stuck)
    return run.replace(status=status.astype(jnp.int32), stop_state=tree_where(due, stop_state, run.stop_state))


def paused_at_budget(problem: Problem, run: RunState) -> RunState:
    """Gives the second-order test to a run whose budget ends between two checks. Takes NumPy or JAX arrays."""
    config = problem.config
    if run.trigger is None or config.check_every == 1 or config.noisy or config.keep:
        return run
    due = (run.status == RUNNING) & (run.steps % config.check_every != 0)
    pauses = due & fires(run.trigger, run.steps, run.sizes["grad_norm"])
    return run.replace(status=run.status.__array_namespace__().where(pauses, PAUSED, run.status))


def solution(problem: Problem, run: RunState) -> PyTree:
    if not problem.rule.traits.looks_ahead:
        return run.point
    answer = problem.rule.answer(run.x, run.memory)
    finite = all_finite(answer)
    return tree_where(finite & (run.status < Status.DIVERGED), answer, run.point)


def observe(problem: Problem, run: RunState, names: Collection[str]) -> dict[str, Any]:
    """The named values at the solution, taken from the run where its last step found them."""
    known: dict[str, Any] = {"step_size": run.step_size} if run.step_size is not None else {}
    if problem.knows_loss:
        known["loss"] = run.loss
    if problem.knows_gradient:
        known |= run.sizes
    missing = [name for name in names if name not in known]
    return (measure(problem, solution(problem, run), run.buffers, missing) if missing else {}) | known


def as_best(problem: Problem, run: RunState, x: PyTree, cost: Array) -> Best:
    """The run as it stands, whose solution is `x`."""
    return Best(x, cost, run.steps, run.memory, run.buffers if problem.config.moves_buffers else None, run.skipped)


def _updates(problem: Problem, run: RunState, step: Array) -> Array:
    """The rule's count of updates at this step."""
    return problem.offset + step if run.skipped is None else problem.offset + step - run.skipped


def buffers_at(problem: Problem, run: RunState, step: Array) -> list[Array]:
    """The buffers that the loss is given at this step."""
    buffers = run.buffers if run.written is None else run.written
    return [*buffers[:-1], problem.offset + step] if problem.config.scheduled else buffers


def _skipped_if(skips: Array, problem: Problem, run: RunState, step: Array) -> RunState:
    """Counts the skips. A run that skips this step's batch stands at `run.x`, and has learnt nothing there."""
    assert run.skipping is not None and run.skipped is not None
    live = run.status == RUNNING
    return run.replace(
        point=tree_where(skips, run.x, run.point),
        buffers=tree_where(skips, buffers_at(problem, run, step), run.buffers),
        steps=jnp.where(skips, step, run.steps),
        skipping=jnp.where(skips, run.skipping + 1, jnp.where(live, 0, run.skipping)),
        skipped=jnp.where(live & (run.skipping > 0), run.skipped + 1, run.skipped),
    )


def _note_movement(problem: Problem, run: RunState, moved: Array) -> RunState:
    change = tree_sub(run.x, run.point)
    if run.step_size is not None:
        run = run.replace(step_size=jnp.where(moved, tree_norm(change).astype(run.loss.dtype), run.step_size))
    if run.idle is not None:
        pairs = list(zip(jax.tree.leaves(change), jax.tree.leaves(run.x)))
        if problem.rule.traits.looks_ahead:  # an average still moves after the iterate has stopped
            lag = tree_sub(problem.rule.answer(run.x, run.memory), run.x)
            pairs += zip(jax.tree.leaves(lag), jax.tree.leaves(run.x))
        beyond = [jnp.any(abs(d) > float(jnp.finfo(x.dtype).eps) * abs(x)) for d, x in pairs]
        run = run.replace(idle=jnp.where(functools.reduce(jnp.logical_or, beyond) | ~moved, 0, run.idle + 1))
    return run


def is_stuck(problem: Problem, run: RunState) -> Array:
    if problem.rule.traits.searches:
        return problem.rule.exhausted(run.memory) & (run.steps > 0)  # an earlier call may have had another loss
    return jnp.asarray(False) if run.idle is None else run.idle >= IDLE_STEPS


def _with_batch_loss(
    problem: Problem, loss_sum: tuple[Array, Array], loss: Array, value: Array, taken: Array, step: Array
) -> tuple[Array, Array]:
    """Adds a batch's loss to `loss_sum`, scaled to estimate the loss over all the data."""
    share = problem.batch_share(step)
    total = share * loss if problem.loss.reduction == "mean" else value + share * (loss - value)
    return tree_where(taken, (loss_sum[0] + total, loss_sum[1] + share), loss_sum)
