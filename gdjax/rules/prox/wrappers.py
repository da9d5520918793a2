"""Wrappers that add a constraint or a penalty to the problem, and hand it to the rule inside."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from gdjax.pytree import Deferred, PyTree, field, static, tree_scale, tree_sub, tree_where
from gdjax.rules.base import Rule, Tick
from gdjax.rules.prox.constraints import Box, Projection
from gdjax.rules.prox.sums import Summand, TermSum, scaled_term
from gdjax.rules.prox.term import Constraint, Term
from gdjax.rules.selection import Pinned, as_mask, filled, is_function
from gdjax.rules.wrapper import Wrapper, total_penalty


def _only() -> Any:
    return static(None, convert=lambda name, mask: None if mask is None else as_mask(name, mask))


class _Composite(Wrapper):
    term: Term = field()
    only: Pinned | None = _only()

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self._in_gradient:
            super().check_term(self._own())

    def check_term(self, term: Term) -> None:
        super().check_term(term if self._in_gradient else TermSum.of(self._own(), term))

    def start(self, x: PyTree) -> PyTree:
        if not jax.tree.leaves(Summand(self.term, self.only).part(x)):
            raise ValueError(
                f"only={self.only!r:.200} marks no leaf that trains. Mark those for {self.term.name} True."
            )
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), x)
        jax.eval_shape(self.slope, shapes, shapes)  # a term that does not fit fails here, not at some later step
        return super().start(x)

    def inward(self, x: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, Tick]:
        if not self._in_gradient:
            return g, tick._replace(term=TermSum.of(scaled_term(self._own(), tick.gain), tick.term))
        if tick.value is not None:
            tick = tick._replace(value=tick.value + self._value(x).astype(jnp.result_type(tick.value)))
        if not self.term.properties.smooth:
            return self._own().slope(x, g), tick
        pull = self._own().slope(x, jax.tree.map(jnp.zeros_like, g))
        return jax.tree.map(jnp.add, g, pull if tick.gain is None else tree_scale(tick.gain, pull)), tick

    def slope_under(self, x: PyTree, g: PyTree, term: Term | None) -> PyTree:
        g, tick = self.inward(x, g, Tick(jnp.zeros((), jnp.int32), term=term))
        return super().slope_under(x, g, tick.term)

    def feasible(self, x: PyTree) -> PyTree:
        x = super().feasible(x)
        return filled(self._own().project(self.moving(x)), x)

    @property
    def _in_gradient(self) -> bool:
        """Whether the term is added to the loss and its gradient, so that the rule inside never sees it."""
        return isinstance(self.term, Deferred) or self.term.properties.smooth or self._orthantwise

    @property
    def _orthantwise(self) -> bool:
        """Whether the rule is a search that takes the term only as a smooth function on one orthant at a time."""
        properties = self.term.properties
        kinked = properties.piecewise and not properties.box and not properties.smooth
        return kinked and self.traits.searches and not takes(self.rule, self.term)

    def _own(self) -> Term:
        return TermSum.of(Summand(self.term, self.only))

    def _value(self, x: PyTree) -> jax.Array:
        return jnp.asarray(self._own().value(self.moving(x)))


def takes(rule: Rule, term: Term) -> bool:
    try:
        rule.check_term(term)
    except ValueError:
        return False
    return True


def _as_constraint(name: str, term: Any) -> Term:
    if is_function(term) and not isinstance(term, type):
        return Projection(term)
    if not isinstance(term, Constraint):
        raise TypeError(
            f"{name} must be a Box(...), Ball(...), Simplex(...) or a function that projects, but is {term!r:.80}. "
            "For a penalty use Penalized, and for Equal, AtMost or AtLeast pass constraints= to minimize or sweep."
        )
    return term


def _as_penalty(name: str, term: Any) -> Term:
    if not isinstance(term, Term) or isinstance(term, Constraint):
        raise TypeError(
            f"{name} must be an L1(...), L2(...), ElasticNet(...), GroupLasso(...) or Proximal(...), but is "
            f"{term!r:.80}. For a constraint, use Constrained."
        )
    return term


class Constrained(_Composite):
    """Keeps the parameters, or the leaves that `only` marks True, in a set.

    For gradient descent this is x <- project(x - lr * g) (Goldstein 1964). Other rules project in their own metric,
    so they settle at the true constrained optimum; a rule that cannot is refused.

    >>> import gdjax as gd
    >>> rule = gd.Constrained(gd.GradientDescent(0.1), gd.Box(lo=0.5))
    >>> x, state = rule.update(1.0, rule.init(1.0), grad=50.0)
    >>> print(f"{x:.3f}")
    0.500
    """

    term: Term = field(convert=_as_constraint)


class Penalized(_Composite):
    """Adds a convex penalty on the parameters, or on the leaves that `only` marks True, to the loss.

    For gradient descent this is x <- prox(x - lr * g, lr) (Combettes and Wajs 2005). Other rules use their own metric
    and effective step, so they settle at the true optimum; a rule that cannot is refused.

    >>> import gdjax as gd
    >>> rule = gd.Penalized(gd.Adam(0.1), gd.L1(1.0))
    >>> x, state, update = 0.0, rule.init(0.0), jax.jit(rule.update)
    >>> for _ in range(300):
    ...     x, state = update(x, state, grad=x - 3)
    >>> print(f"{x:.3f}")  # the minimum of (x - 3)^2 / 2 + |x|
    2.000
    """

    term: Term = field(convert=_as_penalty)

    def step(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, PyTree]:
        if self._orthantwise:
            # The next trial keeps to the orthant of a new point, or of the rejected trial (Andrew and Gao 2007).
            own, last = self._own(), self.answer(x, memory)
            new, old = own.piece(x, own.slope(x, g)), own.piece(last, tree_sub(last, x))
            lo, hi = tree_where(self.accepts(x, memory, g, tick), new, old)
            tick = tick._replace(term=TermSum.of(Box().replace(lo=lo, hi=hi), tick.term))
        return super().step(x, memory, g, tick)

    def penalty(self, x: PyTree) -> Any:
        return total_penalty([self._value(x), super().penalty(x)])
