"""Gradient descent that finds its own learning rate by backtracking."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree, dot, flatten, in_range, peak, ratio, unflatten
from gdjax.rules.base import Tick
from gdjax.rules.line_search.backtracking import FIRST_MOVE, Backtracking, Probe, Search, reach, size
from gdjax.rules.prox.term import Term


class Armijo(Backtracking):
    """Armijo 1966: x <- x - t * g, accepted if the loss falls by at least t |g|^2 / 2, else tried with a smaller t.

    With a penalty or constraint the trial is `prox(x - t * g, t)`, and the test is that of Beck and Teboulle 2009.
    After an accepted step t grows again. `update` returns the next trial, and `solution` the last accepted point.

    >>> rule, x = Armijo(), 0.0
    >>> state = rule.init(x)
    >>> for _ in range(30):
    ...     x, state = rule.update(x, state, 2 * (x - 3), value=(x - 3) ** 2)
    >>> round(float(rule.solution(x, state)), 4)
    3.0
    """

    def check_term(self, term: Term) -> None:
        """Accepts every term, since a proximal gradient step is right for all."""

    def blank(self, point: Array) -> tuple[Array, Array]:
        return jnp.zeros_like(point), jnp.zeros_like(point)

    def last_pair(self, model: tuple[Array, Array]) -> tuple[Array, Array]:
        return model

    def allowance(self, memory: Search, probe: Probe) -> Array:
        return probe.slope + _room(memory, probe)

    def retreat(self, memory: Search, probe: Probe) -> Array:
        """The factor on t that would just have passed the test, were the loss a parabola."""
        return ratio(_room(memory, probe), probe.rise - probe.slope)

    def propose(self, x: PyTree, memory: Search, probe: Probe, accepted: Array, restart: Array, tick: Tick) -> Search:
        fit = jnp.where(probe.rise > probe.slope, self.retreat(memory, probe), jnp.inf)
        growth = jnp.where(accepted, jnp.clip(0.8 * fit, 1, reach(memory)), 1)  # all of fit fails half the time
        fresh = ratio(FIRST_MOVE * peak(size(memory.point)), peak(memory.grad), 1)
        # Against a constraint every rate may be accepted, and the point to be projected would soon overflow.
        longest = jnp.where(peak(memory.grad) > 0, fresh / float(jnp.finfo(fresh.dtype).eps), jnp.inf)
        length = in_range(jnp.where(restart, fresh, jnp.minimum(memory.length * growth, longest)))
        trial = memory.point - length * memory.grad
        if tick.term is not None:
            trial = flatten(tick.term.prox(unflatten(trial, x), length))
        pair = tuple(jnp.where(accepted, new, old) for new, old in zip((probe.s, probe.y), memory.model))
        return memory._replace(trial=trial, length=length, model=pair)


def _room(memory: Search, probe: Probe) -> Array:
    """|s|^2 / (2 t): how far the loss may lie above its tangent."""
    return dot(probe.s, probe.s / memory.length) / 2
