"""Limited-memory BFGS, with or without box bounds."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree, as_count, dot, flatten, in_range, peak, ratio, root, static
from gdjax.rules.base import Tick
from gdjax.rules.line_search.backtracking import FIRST_MOVE, Backtracking, Probe, Search, reach, size
from gdjax.rules.line_search.inverse_hessian import Curvature, updated_diagonal


class LBFGS(Backtracking):
    """L-BFGS (Liu and Nocedal 1989): x <- x - t * H g, where H estimates the inverse Hessian from `history` steps.

    H starts from a diagonal that learns each parameter's scale, and a line search that costs one evaluation a step
    sets t. `update` returns the next trial, and `solution` the last accepted point.

    >>> rule, x = LBFGS(), 0.0
    >>> state = rule.init(x)
    >>> for _ in range(8):
    ...     x, state = rule.update(x, state, 2 * (x - 3), value=(x - 3) ** 2)
    >>> round(float(rule.solution(x, state)), 4)
    3.0
    """

    history: int = static(10, convert=as_count)

    def blank(self, point: Array) -> Curvature:
        return Curvature.empty(self.history, point)

    def redirected(self, x: PyTree, memory: Search, inverse_diagonal: PyTree) -> Search:
        measured = flatten(inverse_diagonal)
        diagonal = jnp.where(measured > 0, in_range(measured), memory.model.diagonal)
        model = memory.model.forget(jnp.asarray(True), diagonal)
        return (
            super().redirected(x, memory, inverse_diagonal)._replace(model=model, length=jnp.ones_like(memory.length))
        )

    def restarted(self, x: PyTree, memory: Search) -> Search:
        return self.start(x)._replace(model=memory.model)

    def last_pair(self, model: Curvature) -> tuple[Array, Array]:
        return model.row(0)[:2]

    def retreat(self, memory: Search, probe: Probe) -> Array:
        """The minimum of a cubic through both ends, drawn back toward a parabola's (More and Thuente 1994)."""
        # Dividing by the excess keeps the squares below from overflowing.
        excess = probe.rise - probe.slope
        drop, bend = ratio(-probe.slope, excess), ratio(probe.bend, excess)
        cubic = ratio(drop, 3 - bend + root((3 - bend) ** 2 + 3 * (bend - 2) * drop))
        return jnp.minimum(cubic, (cubic + drop / 2) / 2)

    def propose(self, x: PyTree, memory: Search, probe: Probe, accepted: Array, restart: Array, tick: Tick) -> Search:
        point, grad, model = memory.point, memory.grad, memory.model
        box = None if tick.term is None else tick.term.bounds(x)
        seen = probe.y if box is None else jnp.where(probe.s == 0, 0, probe.y)  # a held parameter shows no curvature
        diagonal, square = updated_diagonal(model.diagonal, probe.s, seen, probe.bend)
        curved = accepted & ~restart & (probe.bend > in_range(1e-6 * abs(probe.slope))) & jnp.isfinite(square)
        # A restart trusts the sizes that parameters have come to, as one far below 1 may be what stalled the search.
        scale = jnp.where(probe.first | (point == 0), size(point), abs(point))
        gradient_step = in_range(scale * ratio(FIRST_MOVE * scale, peak(scale * grad), 1))
        forgets = restart & ~(probe.first & jnp.any(model.rho > 0))  # a changed loss may well curve as it did
        model = model.remember(curved, probe.s, probe.y, probe.bend, diagonal).forget(forgets, gradient_step)

        if box is None:
            direction = newton = model.times(grad)
        else:
            # Two-metric projection (Bertsekas 1982): what a diagonal step would carry to a bound takes that step.
            lower, upper = map(flatten, box)
            plain = model.diagonal * grad
            free = (point - plain > lower) & (point - plain < upper)
            newton = model.times(grad, free)
            direction = jnp.where(free, newton, plain)

        # A step that found no positive curvature does not update the model, and the next one just goes further.
        growth = root(ratio(dot(newton, newton / model.diagonal), dot(probe.s, probe.s / model.diagonal)))
        wanted = jnp.where(curved, 1, memory.length * reach(memory))
        length = jnp.where(growth * wanted > reach(memory), ratio(reach(memory), growth), wanted)
        length = jnp.where(restart, 1, jnp.where(accepted, length, memory.length))
        trial = point - length * direction
        if box is not None:
            trial = jnp.where(trial <= lower, lower, jnp.where(trial >= upper, upper, trial))
        return memory._replace(trial=trial, length=length, model=model)
