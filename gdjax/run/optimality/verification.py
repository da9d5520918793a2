"""Takes a paused run through the second-order test, and then ends it or sends it on.

Each phase asks for the loss at one point at a time, so the test can be interrupted, and fed from streamed data. Most
minima curve up in every direction and pass after the first phase, so the second can be a program of its own.

`lift` is that of `Loop`. `evaluations` is the most that a call may make.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.pytree import PyTree, dot, ratio, root, tree_where, underflows
from gdjax.run.optimality.expansion import DIGITS, Candidate, Expansion, Prediction, predict
from gdjax.run.optimality.lines import Lines, Walk, lines_through
from gdjax.run.optimality.space import Space
from gdjax.run.optimality.trigger import postponed
from gdjax.run.problem import Problem
from gdjax.run.status import PAUSED, RUNNING, Status
from gdjax.run.step import RunState, is_stuck, solution

LEAST_EFFORT = 512  # products, for a run that has taken few steps since it began near its answer
# The most of the loss that a very short Newton step may gain. One very stiff parameter would excuse much more.
LARGEST_SHARE = 1e-3
LOSS_DIGITS = 0.625  # the share of its digits that the loss must have in any other case; float64 needs only seven
# Machine epsilons of the height. A larger gain counts even if a constant in the loss hides it, so a run that can still
# move gets half of its parameters' digits right.
HEIGHT_SHARE, STUCK_HEIGHT_SHARE = 1 / 8, 128
CLEAR_RISE = 64  # times the loss's rounding: enough to carry a step eight times as far as the model's minimum
Lift = Callable[[Callable[..., Any]], Callable[..., Any]]


class Verification(NamedTuple):
    """How far a test has come. All of it is 0 at first."""

    expansion: Expansion
    walk: Walk


def unverified(problem: Problem, run: RunState) -> Verification:
    like = _space(problem, run).flat(run.x)
    return Verification(Expansion.empty(like), Walk.empty(like))


def expand(
    problem: Problem, run: RunState, expansion: Expansion, evaluations: Any, lift: Lift
) -> tuple[Expansion, Array]:
    """The first phase, and the evaluations that are left."""
    candidate = lift(_candidate)(problem, run)
    return _repeated(problem, run, expansion, (candidate,), evaluations, lift, lambda _: True)


def status_if_clear(problem: Problem, run: RunState, expansion: Expansion) -> Array:
    """The run's status: CONVERGED if the first phase and one more value leave no doubt, and else as it was.

    Every direction must curve up, a Newton step must gain less than the least rounding that the loss can have, and
    well beyond that step the loss must have risen as the model predicts, which it does not at an inflection.
    """
    space = _space(problem, run)
    prediction = predict(space, expansion)
    gain, height = prediction.gain, prediction.height
    noise = space.eps**2 * height  # what an ulp of each parameter costs
    cancellation = space.eps * root(abs(expansion.value)) * root(height)  # as in the residuals of a close fit
    rise = CLEAR_RISE * (prediction.resolution(noise) + cancellation)
    beyond = space.feasible(expansion.point + ratio(root(rise), root(gain)) * prediction.newton)
    risen = space.value(beyond) + space.penalty(beyond) - expansion.value
    as_predicted = ((risen > rise / 2) & (risen < 2 * rise)) | jnp.all(prediction.newton == 0)
    curved = ~prediction.doubtful.any() & ~prediction.flat.any()
    clear = expansion.done & curved & as_predicted & _is_spent(problem, run, expansion, prediction, noise)
    return jnp.where((run.status < RUNNING) & clear, Status.CONVERGED, run.status).astype(jnp.int32)


def walk_and_decide(
    problem: Problem, run: RunState, state: Verification, evaluations: Any, lift: Lift
) -> tuple[RunState, Walk]:
    """The second phase, for runs that have finished the first."""
    expansion, prediction, lines = known = state.expansion, *lift(_planned)(problem, run, state.expansion)
    walk, _ = _repeated(problem, run, state.walk, known, evaluations, lift, lambda expansion: expansion.done)
    return lift(_decided)(problem, run, expansion, prediction, walk), walk


def verify(
    problem: Problem, run: RunState, state: Verification, evaluations: Any, lift: Lift = lambda function: function
) -> tuple[RunState, Verification]:
    """Both phases."""
    expansion, left = expand(problem, run, state.expansion, evaluations, lift)
    run, walk = walk_and_decide(problem, run, state._replace(expansion=expansion), left, lift)
    return run, Verification(expansion, walk)


def verified(problem: Problem, run: RunState) -> RunState:
    """The whole test of one run, under the user's trace."""
    return verify(problem, run, unverified(problem, run), jnp.iinfo(jnp.int32).max)[0]


def next_sums(problem: Problem, run: RunState, state: Verification) -> Callable[[PyTree, Array], PyTree]:
    """What a pass over streamed data must add up for the evaluation that `verify` will make first."""
    space, candidate, (expansion, walk) = _space(problem, run), _candidate(problem, run), state
    point, tangent = expansion.request(space, candidate)
    on_line, _ = walk.request(space, expansion, *_planned(problem, run, expansion))
    return functools.partial(space.sums, jnp.where(expansion.done, on_line, point), tangent, candidate.sizes)


def _repeated(
    problem: Problem, run: RunState, phase: Any, known: tuple, evaluations: Any, lift: Lift, ready: Callable
) -> tuple[Any, Array]:
    """Advances a phase until it is done for each paused run that is `ready`, which is asked of `known[0]`."""

    def wanted(run: RunState, phase: Any, known: tuple) -> Array:
        return (run.status < RUNNING) & ~phase.done & ready(known[0])

    def advanced(problem: Problem, run: RunState, phase: Any, known: tuple, active: Array) -> tuple[Any, Array]:
        phase = phase.advanced(_space(problem, run), *known, active)
        return phase, active & ~phase.done

    def goes_on(carry: tuple) -> Array:
        _, active, left = carry
        return jnp.any(*jax.tree.leaves(active)) & (left > 0)

    def evaluate(carry: tuple) -> tuple:
        phase, active, left = carry
        return *lift(advanced)(problem, run, phase, known, active), left - 1

    first: tuple = phase, lift(wanted)(run, phase, known), jnp.asarray(evaluations, jnp.int32)
    phase, _, left = lax.while_loop(goes_on, evaluate, first)
    return phase, left


def _space(problem: Problem, run: RunState) -> Space:
    return Space(problem.subproblem(run.memory), solution(problem, run), run.buffers)


def _candidate(problem: Problem, run: RunState) -> Candidate:
    assert run.trigger is not None
    space, first = _space(problem, run), run.trigger.first_sizes
    sizes = space.flat(jax.tree.map(lambda a, leaf: lax.complex(a, a) if jnp.iscomplexobj(leaf) else a, first, run.x))
    effort = 2 * jnp.minimum(run.steps, min(4 * sizes.size, 2**29)) + min(2 * sizes.size, LEAST_EFFORT)
    return Candidate.at(space, sizes, effort)


def _planned(problem: Problem, run: RunState, expansion: Expansion) -> tuple[Prediction, Lines]:
    space = _space(problem, run)
    prediction = predict(space, expansion)
    return prediction, lines_through(space, _candidate(problem, run), expansion, prediction)


def _is_spent(problem: Problem, run: RunState, expansion: Expansion, prediction: Prediction, noise: Array) -> Array:
    """Whether a Newton step would gain nothing in working precision."""
    eps, rounding = problem.config.partition.eps, prediction.rounding(noise)
    gain, height, value = prediction.gain, prediction.height, expansion.value
    # With every parameter near 0 there is no height, and a stuck run's slope is then the gradient's own rounding.
    last_resort = jnp.maximum(STUCK_HEIGHT_SHARE * eps * height, (4 * eps) ** 2 * abs(value))
    small = gain <= jnp.where(is_stuck(problem, run), last_resort, HEIGHT_SHARE * eps * height)
    # Rounding across a narrow valley can dwarf the gain along it, so it excuses only a short step or an exact fit.
    short = (prediction.step_height <= eps ** (2 * DIGITS) * height) & (gain <= LARGEST_SHARE * abs(value))
    excused = short | (abs(value) <= rounding)
    spent = (gain <= rounding) & small & (excused | (gain <= max(eps**LOSS_DIGITS, 1e-7) * abs(value)))
    if (
        not problem.rule.traits.searches
    ):  # other rules may stop a little short of a loss of 0, where rounding halts them
        spent |= (gain <= eps ** (2 * DIGITS) * height) & (abs(value - gain) <= rounding + gain / 16)
    # A squared norm has no gradient at 0, so there the model must show that its own minimum is that point.
    spent |= abs(value - gain - expansion.singular_value) < rounding + gain / 16
    # A loss that has been within underflow from the start says nothing of the parameters that it depends on.
    unresolved = underflows(jnp.maximum(jnp.maximum(abs(value), height), abs(run.first_loss).astype(value.dtype)))
    may_matter = (expansion.model.quadratic.diagonal > 0) | underflows(expansion.point**2)
    spent &= ~(unresolved & jnp.any((expansion.point != 0) & may_matter))
    return spent & expansion.model.quadratic.complete & jnp.isfinite(value)


def _is_concave(space: Space, candidate: Candidate, expansion: Expansion, prediction: Prediction) -> Array:
    """Whether some direction curves down by far more than the slope can explain."""
    model, sizes = expansion.model.quadratic, jnp.where(candidate.sizes > 0, candidate.sizes, 1)
    relative = jnp.max(abs(model.directions) * (expansion.scales / sizes)[None], 1)
    explained = 256 * relative**2 * (dot(abs(expansion.slope), sizes) + space.eps * prediction.height)
    return jnp.any(-model.curvatures - prediction.flatness > explained)


def _decided(problem: Problem, run: RunState, expansion: Expansion, prediction: Prediction, walk: Walk) -> RunState:
    """The run, if its test is over: converged, stalled, or running again. A search goes to any lower point found."""
    assert run.trigger is not None
    space, due = _space(problem, run), (run.status < RUNNING) & walk.done
    resolution = prediction.resolution(walk.noise)
    level = prediction.flat.all() & ~walk.rose & (expansion.value != 0)  # as where a well's tails have underflowed
    lower = walk.drop > resolution + 2 * prediction.gain
    lower |= _is_concave(space, _candidate(problem, run), expansion, prediction)
    passed = _is_spent(problem, run, expansion, prediction, walk.noise) & ~lower & ~level
    redirected, trigger = jnp.asarray(False), run.trigger
    if problem.rule.traits.searches:
        drop = expansion.first_value - expansion.value + walk.drop
        # The loss must have fallen since the last test, or a point that the search rejects would be tried for ever.
        redirected = (drop > resolution / 2) & (run.loss < trigger.last_loss)
        redirected &= due & ~passed & ((run.status == PAUSED) | is_stuck(problem, run))
        trial = space.point(jnp.where(walk.drop > 0, walk.lowest, expansion.point))
        inverse_diagonal = ratio(expansion.scales, expansion.model.quadratic.diagonal) * expansion.scales
        memory = problem.rule.redirected(trial, run.memory, space.tangent(inverse_diagonal))
        x, memory = tree_where(redirected, (trial, memory), (run.x, run.memory))
        run, trigger = run.replace(x=x, memory=memory), trigger._replace(last_loss=run.loss)
    goes_on = redirected | (run.status == PAUSED)
    status = jnp.where(passed, Status.CONVERGED, jnp.where(goes_on, RUNNING, Status.STALLED))
    return run.replace(
        status=jnp.where(due, status, run.status).astype(jnp.int32),
        trigger=tree_where(due, postponed(trigger, run.steps, redirected), run.trigger),
    )
