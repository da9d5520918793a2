"""Takes a paused run through the second-order test, and then ends it or sends it on.

Each phase asks for the loss at one point at a time, so the test can be interrupted, and fed from streamed data.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.pytree import PyTree, tree_where
from gdjax.run.optimality.evaluation import Request
from gdjax.run.optimality.expansion import DIGITS, Candidate, Expansion
from gdjax.run.optimality.prediction import Prediction, predict
from gdjax.run.optimality.probes import Probes
from gdjax.run.optimality.space import Space
from gdjax.run.optimality.trigger import postponed
from gdjax.run.problem import Problem
from gdjax.run.status import PAUSED, RUNNING, Status
from gdjax.run.step import RunState, is_stuck, solution

# The most of the loss that a very short Newton step may gain. One very stiff parameter would excuse much more.
LARGEST_SHARE = 1e-3
LOSS_DIGITS = 0.625  # the share of its digits that the loss must have in any other case; float64 needs only seven
# Machine epsilons of the height. A larger gain counts even if a constant in the loss hides it, so a run that can still
# move gets half of its parameters' digits right.
HEIGHT_SHARE, STUCK_HEIGHT_SHARE = 1 / 8, 128


class Verification(NamedTuple):
    """How far a test has come. All of it is 0 at first."""

    expansion: Expansion
    probes: Probes


def unverified(problem: Problem, run: RunState) -> Verification:
    like = candidate_of(problem, run).point
    return Verification(Expansion.empty(like), Probes.empty(like))


def verify(
    problem: Problem, run: RunState, state: Verification, evaluations: Any, lift: Callable = lambda function: function
) -> tuple[RunState, Verification]:
    """Goes on for at most so many evaluations. `lift` is that of `Loop`."""

    def phase(name: str, advance: Callable[..., Any], state: Verification, count: Array, *known: Any) -> tuple:
        def wanted(run: RunState, state: Verification) -> Array:
            return (run.status < RUNNING) & ~getattr(state, name).done & (name == "expansion" or state.expansion.done)

        def one(problem: Problem, run: RunState, state: Verification, own: Any, *known: Any) -> tuple[Any, Array]:
            state = state._replace(**{name: own})
            own = tree_where(wanted(run, state), advance(problem, run, state, *known), own)
            return own, wanted(run, state._replace(**{name: own}))

        def goes_on(carry: tuple) -> Array:
            return jnp.any(*jax.tree.leaves(carry[1])) & (carry[2] < evaluations)

        def next_evaluation(carry: tuple) -> tuple:
            return *lift(one)(problem, run, state, carry[0], *known), carry[2] + 1

        first: tuple = getattr(state, name), lift(wanted)(run, state), count
        own, _, count = lax.while_loop(goes_on, next_evaluation, first)
        return state._replace(**{name: own}), count

    state, count = phase("expansion", _expanded, state, jnp.zeros((), jnp.int32))
    prediction = lift(lambda problem, run, state: predict(candidate_of(problem, run), state.expansion))(
        problem, run, state
    )
    state, _ = phase("probes", _probed, state, count, prediction)
    return lift(_decided)(problem, run, state, prediction), state


def candidate_of(problem: Problem, run: RunState) -> Candidate:
    assert run.trigger is not None
    x = solution(problem, run)
    space = Space(problem.rule, x, problem.config.partition.eps)
    first = run.trigger.first_sizes
    sizes = jax.tree.map(lambda size, leaf: lax.complex(size, size) if jnp.iscomplexobj(leaf) else size, first, x)
    return Candidate(space, space.flat(x), space.flat(sizes), run.steps)


def next_request(problem: Problem, run: RunState, state: Verification) -> Request:
    """What `verify` will ask for first. A pass over streamed data must be made for it beforehand."""
    candidate, (expansion, probes) = candidate_of(problem, run), state
    point, tangent = expansion.request(candidate)
    probe = probes.request(candidate, expansion, predict(candidate, expansion))
    return Request(problem, run.buffers, candidate, jnp.where(expansion.done, probe, point), tangent)


def _expanded(problem: Problem, run: RunState, state: Verification) -> Expansion:
    candidate = candidate_of(problem, run)
    request = Request(problem, run.buffers, candidate, *state.expansion.request(candidate))
    return state.expansion.updated(candidate, *request.derivatives())


def _probed(problem: Problem, run: RunState, state: Verification, prediction: Prediction) -> Probes:
    known = candidate_of(problem, run), state.expansion, prediction
    point = state.probes.request(*known)
    return state.probes.updated(*known, Request(problem, run.buffers, known[0], point, jnp.zeros_like(point)).value())


def _is_minimum(candidate: Candidate, state: Verification, prediction: Prediction, stuck: Array, exact: bool) -> Array:
    """`exact` is for a search. Other rules may stop a little short of a loss of 0, where rounding halts them."""
    (expansion, probes), eps = state, candidate.space.eps
    gain, height, value = prediction.gain, prediction.height, expansion.value
    rounding, resolution = probes.rounding(candidate, expansion), probes.resolution(candidate, expansion)
    # With every parameter near 0 there is no height, and a stuck run's slope is then the gradient's own rounding.
    last_resort = jnp.maximum(STUCK_HEIGHT_SHARE * eps * height, (4 * eps) ** 2 * abs(value))
    small = gain <= jnp.where(stuck, last_resort, HEIGHT_SHARE * eps * height)
    # Rounding across a narrow valley can dwarf the gain along it, so it excuses only a short step or an exact fit.
    short = (prediction.step_height <= eps ** (2 * DIGITS) * height) & (gain <= LARGEST_SHARE * abs(value))
    excused = short | (abs(value) <= rounding)
    spent = (gain <= rounding) & small & (excused | (gain <= max(eps**LOSS_DIGITS, 1e-7) * abs(value)))
    if not exact:
        spent |= (gain <= eps ** (2 * DIGITS) * height) & (abs(value - gain) <= rounding + gain / 16)
    # A squared norm has no gradient at 0, so there the model must show that its own minimum is that point.
    spent |= abs(value - gain - expansion.singular_value) <= rounding + gain / 16
    level = ~prediction.shaped & ~probes.rose & (value != 0)  # as where a narrow well's tails have underflowed
    lower = (probes.drop > resolution + 2 * gain) | prediction.concave
    return spent & prediction.complete & ~lower & ~level & jnp.isfinite(value)


def _decided(problem: Problem, run: RunState, state: Verification, prediction: Prediction) -> RunState:
    """The run, if its test is over: converged, stalled, or running again. A search goes to any lower point found."""
    assert run.trigger is not None
    rule, candidate, (expansion, probes) = problem.rule, candidate_of(problem, run), state
    due, stuck, searches = (run.status < RUNNING) & probes.done, is_stuck(problem, run), rule.traits.searches
    passed = _is_minimum(candidate, state, prediction, stuck, searches)
    redirected, trigger = jnp.asarray(False), run.trigger
    if searches:
        drop = expansion.first_value - expansion.value + probes.drop
        # The loss must have fallen since the last test, or a point that the search rejects would be tried for ever.
        redirected = (drop > probes.resolution(candidate, expansion) / 2) & (run.loss < trigger.last_loss)
        redirected &= due & ~passed & ((run.status == PAUSED) | stuck)
        space = candidate.space
        trial = space.point(jnp.where(probes.drop > 0, probes.lowest, expansion.point))
        memory = rule.redirected(trial, run.memory, space.tangent(prediction.inverse_diagonal))
        x, memory = tree_where(redirected, (trial, memory), (run.x, run.memory))
        run, trigger = run.replace(x=x, memory=memory), trigger._replace(last_loss=run.loss)
    goes_on = redirected | (run.status == PAUSED)
    status = jnp.where(passed, Status.CONVERGED, jnp.where(goes_on, RUNNING, Status.STALLED))
    return run.replace(
        status=jnp.where(due, status, run.status).astype(jnp.int32),
        trigger=tree_where(due, postponed(trigger, run.steps, redirected), run.trigger),
    )


def verified(problem: Problem, run: RunState) -> PyTree:
    """The whole test of one run, under the user's trace."""
    return verify(problem, run, unverified(problem, run), jnp.iinfo(jnp.int32).max)[0]
