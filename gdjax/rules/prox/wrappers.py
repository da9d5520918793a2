"""Wrappers that add a constraint or a penalty to the problem, and hand it to the rule inside."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from gdjax.pytree import Deferred, PyTree, field, static, tree_scale
from gdjax.rules.base import Tick
from gdjax.rules.prox.constraints import Projection
from gdjax.rules.prox.stack import Layer, Stack, amplified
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
        if not isinstance(self.term, Deferred) and not self.term.form.smooth:
            super().check_term(self._own())

    def check_term(self, term: Term) -> None:
        unknown = isinstance(self.term, Deferred)
        super().check_term(term if unknown or self.term.form.smooth else Stack.of(self._own(), term))

    def start(self, x: PyTree) -> PyTree:
        if not jax.tree.leaves(Layer(self.term, self.only).part(x)):
            raise ValueError(
                f"only={self.only!r:.200} marks no leaf that trains. Mark those for {self.term.name} True."
            )
        shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), x)
        jax.eval_shape(self.slope, shapes, shapes)  # a term that does not fit fails here, not at some later step
        return super().start(x)

    def inward(self, x: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, Tick]:
        if not self.term.form.smooth:
            return g, tick._replace(term=Stack.of(amplified(self._own(), tick.gain), tick.term))
        pull = self._own().slope(x, jax.tree.map(jnp.zeros_like, g))
        g = jax.tree.map(jnp.add, g, pull if tick.gain is None else tree_scale(tick.gain, pull))
        if tick.value is not None:
            tick = tick._replace(value=tick.value + self._value(x).astype(jnp.result_type(tick.value)))
        return g, tick

    def slope_under(self, x: PyTree, g: PyTree, term: Term | None) -> PyTree:
        g, tick = self.inward(x, g, Tick(jnp.zeros((), jnp.int32), term=term))
        return super().slope_under(x, g, tick.term)

    def feasible(self, x: PyTree) -> PyTree:
        x = super().feasible(x)
        return filled(self._own().project(self.moving(x)), x)

    def _own(self) -> Term:
        return Stack.of(Layer(self.term, self.only))

    def _value(self, x: PyTree) -> jax.Array:
        return jnp.asarray(self._own().value(self.moving(x)))


def _as_constraint(name: str, term: Any) -> Term:
    if is_function(term) and not isinstance(term, type):
        return Projection(term)
    if not isinstance(term, Constraint):
        raise TypeError(
            f"{name} must be a Box(...), Ball(...), Simplex(...) or a function that projects, but is {term!r:.80}. "
            "For a penalty, use Penalized."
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
    """Keeps the parameters, or the leaves that `only` marks True, in a convex set.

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

    def penalty(self, x: PyTree) -> Any:
        return total_penalty([self._value(x), super().penalty(x)])
