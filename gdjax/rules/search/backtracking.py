"""A line search turned inside out: each step judges one trial and proposes the next."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree
from gdjax.rules.base import Rule, Tick, Traits
from gdjax.rules.search.flat import dot, flatten, peak, ratio, unflatten

PATIENCE = 36  # the doubt at which a search is exhausted
K = dict(tol=0.6, sym=0.1, first=0.1)


class Search(NamedTuple):
    """The memory of a search. Its vectors are flat."""

    point: Array  # the last accepted point
    value: Array  # the loss there; infinite until a point is accepted
    grad: Array
    trial: Array  # the point that awaits evaluation
    length: Array  # the multiple of the direction that gave the trial
    streak: Array  # rejections in a row
    lowest: Array  # the objective when it last fell by more than rounding
    doubt: Array  # rises with each step that shows no progress
    model: Any  # what the rule has learnt about curvature


class Probe(NamedTuple):
    """What a trial revealed about the segment from the accepted point to it."""

    s: Array  # the change of the point
    y: Array  # the change of the gradient
    slope: Array  # the change of the loss that the old gradient predicts
    bend: Array  # s . y
    rise: Array  # the change of the loss
    finite: Array
    first: Array  # no point was accepted before


class Backtracking(Rule):
    """What `LBFGS` and `Armijo` share: judging a trial, backing off, and knowing when to give up."""

    @property
    def traits(self) -> Traits:
        return Traits(needs_value=True, searches=True)

    def blank(self, point: Array) -> Any:
        """The model before the first step."""
        raise NotImplementedError

    def allowance(self, memory: Search, probe: Probe) -> Array:
        """The largest change of the loss that counts as enough progress."""
        raise NotImplementedError

    def start(self, x: PyTree) -> Search:
        point = flatten(x)
        inf, one, zero = (jnp.full((), value, point.dtype) for value in (jnp.inf, 1, 0))
        return Search(point, inf, jnp.zeros_like(point), point, one, zero, inf, zero, self.blank(point))

    def answer(self, x: PyTree, memory: Search) -> PyTree:
        return unflatten(memory.point, x)

    def resume(self, answer: PyTree, memory: Search) -> PyTree:
        return unflatten(memory.trial, answer)

    def accepts(self, x: PyTree, memory: Search, g: PyTree, tick: Tick) -> Array:
        return self.judge(x, memory, g, tick)[0]

    def exhausted(self, memory: Search) -> Array:
        return memory.doubt >= PATIENCE

    def judge(self, x: PyTree, memory: Search, g: PyTree, tick: Tick) -> tuple[Array, Probe]:
        point = flatten(x)
        value = jnp.asarray(tick.value).astype(point.dtype)
        s, y = point - memory.point, flatten(g) - memory.grad
        slope, bend, rise = dot(memory.grad, s), dot(s, y), value - memory.value
        finite = jnp.isfinite(value) & jnp.isfinite(bend)  # any NaN or infinity in x or g ends up in bend
        # Where the values cannot be told apart, the two slopes still give the change (Hager and Zhang 2005).
        blurred = abs(rise) <= epsilon(x) ** K["tol"] * abs(value)
        probe = Probe(s, y, slope, bend, jnp.where(blurred, slope + bend / 2, rise), finite, jnp.isinf(memory.value))
        return finite & (probe.first | (probe.rise <= self.allowance(memory, probe))), probe

    def moved(self, x: PyTree, memory: Search, g: PyTree, tick: Tick, accepted: Array, smooth: Array) -> Search:
        """The memory with the trial taken or left, and the doubt brought up to date."""
        value = jnp.asarray(tick.value).astype(memory.value.dtype)
        objective = value if tick.term is None else value + jnp.asarray(tick.term.value(x)).astype(value.dtype)
        fell = accepted & (objective + 4 * epsilon(x) * abs(objective) < memory.lowest)
        doubt = jnp.where(accepted & smooth, jnp.maximum(memory.doubt - 2, 0), memory.doubt + 1)
        return memory._replace(
            point=jnp.where(accepted | jnp.isinf(memory.value), flatten(x), memory.point),
            value=jnp.where(accepted, value, memory.value),
            grad=jnp.where(accepted, flatten(g), memory.grad),
            streak=jnp.where(accepted, 0, memory.streak + 1),
            lowest=jnp.where(fell, objective, memory.lowest),
            doubt=jnp.where(fell, 0, jnp.where(self.exhausted(memory), memory.doubt, doubt)),
        )


def epsilon(x: PyTree) -> float:
    return max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(x))


def retreat(probe: Probe, streak: Array) -> Array:
    """The fraction of a rejected step to try next: the minimum of a parabola, within limits that widen."""
    best = ratio(-probe.slope, 2 * (probe.rise - probe.slope))
    return jnp.clip(jnp.where(probe.finite & jnp.isfinite(best), best, 0), 0.1 / (1 + streak * streak * streak), 0.5)


def symmetric(probe: Probe, s: Array, y: Array) -> Array:
    """Whether the probe and an earlier pair fit one symmetric Hessian, as gradients made of rounding do not."""
    return abs(dot(probe.s, y) - dot(s, probe.y)) < K["sym"] * jnp.sqrt(probe.bend) * jnp.sqrt(dot(s, y))
