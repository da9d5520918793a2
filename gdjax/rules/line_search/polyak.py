"""The step size for a loss whose lowest value is known."""

from __future__ import annotations

import jax.numpy as jnp

from gdjax.pytree import PyTree, Scalar, dot, flatten, number, peak, positive, ratio, unflatten
from gdjax.rules.base import Rule, Tick, Traits
from gdjax.rules.prox.term import Term


class Polyak(Rule):
    """Polyak 1969: x <- x - t * g, with t = (loss - f_min) / |g|^2, at most `max_lr` and never negative.

    `f_min` is the lowest value of the loss, within the box if there is one. With minibatches it is a bound on each
    batch's loss, and `max_lr` should be set (Loizou et al. 2021).

    >>> rule = Polyak(f_min=0)
    >>> float(rule.update(4.0, rule.init(4.0), 8.0, value=16.0)[0])
    2.0
    """

    f_min: Scalar = number()
    max_lr: Scalar = positive(float("inf"))

    @property
    def traits(self) -> Traits:
        return Traits(needs_value=True, elementwise=True)

    def check_term(self, term: Term) -> None:
        if not term.properties.box:
            raise ValueError(
                f"Polyak cannot be combined with {term.name}: the gradient does not vanish at such an optimum, so "
                "the steps would die out before they reach it. It takes a Box; for the rest use Armijo."
            )

    def start(self, x: PyTree) -> tuple[()]:
        return ()

    def step(self, x: PyTree, memory: tuple[()], g: PyTree, tick: Tick) -> tuple[PyTree, tuple[()]]:
        # Less what a bound holds back, g is a subgradient of the constrained problem, so Polyak's proof carries over.
        grad = flatten(g if tick.term is None else tick.term.slope(x, g))
        rule = self.at(tick.count, grad.dtype)
        gap = jnp.maximum(jnp.asarray(tick.value).astype(grad.dtype) - rule.f_min, 0)
        largest = peak(grad)
        unit = ratio(grad, largest)  # |g|^2 itself would overflow or vanish far sooner than the loss does
        lr = jnp.minimum(ratio(ratio(gap, largest), largest * dot(unit, unit)), rule.max_lr)
        moved = unflatten(flatten(x) - lr * grad, x)
        return moved if tick.term is None else tick.term.project(moved), memory
