"""What a rule that holds another rule shares: every hook, forwarded."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import Deferred, PyTree, field
from gdjax.rules.base import Rule, Tick, Traits
from gdjax.rules.optax_bridge import as_rule
from gdjax.rules.prox.term import Term
from gdjax.rules.selection import filled


class Wrapper(Rule):
    """A rule that does what `rule` does, except as `visible` and `inward` say."""

    rule: Rule = field(convert=lambda name, rule: as_rule(rule, name))

    def visible(self, tree: PyTree) -> PyTree:
        """The part of a tree like the parameters that the inner rule works on."""
        return tree

    def inward(self, x: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, Tick]:
        """The gradient and tick that the inner rule is given."""
        return g, tick

    @property
    def traits(self) -> Traits:
        return traits_of(self.rule)

    def start(self, x: PyTree) -> PyTree:
        return self.rule.start(self.visible(x))

    def step(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, PyTree]:
        g, tick = self.inward(x, g, tick)
        moved, memory = self.rule.step(self.visible(x), memory, self.visible(g), tick)
        return filled(moved, x), memory

    def accepts(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> Array:
        g, tick = self.inward(x, g, tick)
        return self.rule.accepts(self.visible(x), memory, self.visible(g), tick)

    def answer(self, x: PyTree, memory: PyTree) -> PyTree:
        return filled(self.rule.answer(self.visible(x), memory), x)

    def resume(self, answer: PyTree, memory: PyTree) -> PyTree:
        return filled(self.rule.resume(self.visible(answer), memory), answer)

    def feasible(self, x: PyTree) -> PyTree:
        return filled(self.rule.feasible(self.visible(x)), x)

    def exhausted(self, memory: PyTree) -> Array:
        return self.rule.exhausted(memory)

    def redirected(self, x: PyTree, memory: PyTree, inverse_diagonal: PyTree) -> PyTree:
        return self.rule.redirected(self.visible(x), memory, self.visible(inverse_diagonal))

    def penalty(self, x: PyTree) -> Any:
        return self.rule.penalty(self.visible(x))

    def moving(self, tree: PyTree) -> PyTree:
        return self.rule.moving(self.visible(tree))

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        return self.slope_under(x, g, None)

    def slope_under(self, x: PyTree, g: PyTree, term: Term | None) -> PyTree:
        return filled(self.rule.slope_under(self.visible(x), self.visible(g), term), jax.tree.map(jnp.zeros_like, g))

    def check_term(self, term: Term) -> None:
        if not isinstance(self.rule, Deferred):
            self.rule.check_term(term)


def traits_of(rule: Rule | Deferred) -> Traits:
    return Traits() if isinstance(rule, Deferred) else rule.traits


def innermost_name(rule: Rule) -> str:
    return innermost_name(rule.rule) if isinstance(rule, Wrapper) else type(rule).__name__


def total_penalty(penalties: list[Any]) -> Any:
    """The sum of those that are not None, or None."""
    known = [penalty for penalty in penalties if penalty is not None]
    with jax.numpy_dtype_promotion("standard"):  # each has the precision of its own leaves
        return sum(known[1:], known[0]) if known else None
