"""What a rule that holds another rule shares: every hook, forwarded."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import Deferred, PyTree, field
from gdjax.rules.base import Evaluation, Objective, Rule, Tick, Traits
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

    def inner_memory(self, memory: PyTree) -> PyTree:
        """The inner rule's part of this rule's memory."""
        return memory

    @property
    def traits(self) -> Traits:
        inner = traits_of(self.rule)
        own = 0 if type(self).evaluate is Wrapper.evaluate else 1
        return inner._replace(elementwise=False, evaluations=inner.evaluations + own)

    def start(self, x: PyTree) -> PyTree:
        return self.rule.start(self.visible(x))

    def evaluate(self, objective: Objective, x: PyTree, memory: PyTree, tick: Tick) -> Evaluation:
        if self.rule.traits.evaluations == 1:
            return objective.value_and_grad(x)

        def inward(part: PyTree, g: PyTree, seen: Tick) -> tuple[PyTree, Tick]:
            whole, g = filled(part, x), or_zeros(g, x)
            g, seen = self.inward(whole, *(g, seen) if tick.inward is None else tick.inward(whole, g, seen))
            return self.visible(g), seen

        part = Restricted(objective, x, self.visible)
        found = self.rule.evaluate(part, self.visible(x), self.inner_memory(memory), tick._replace(inward=inward))
        return found._replace(grad=or_zeros(found.grad, x))

    def step(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, PyTree]:
        g, tick = self.inward(x, g, tick)
        moved, memory = self.rule.step(self.visible(x), memory, self.visible(g), tick)
        return filled(moved, x), memory

    def accepts(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> Array:
        g, tick = self.inward(x, g, tick)
        return self.rule.accepts(self.visible(x), self.inner_memory(memory), self.visible(g), tick)

    def answer(self, x: PyTree, memory: PyTree) -> PyTree:
        return filled(self.rule.answer(self.visible(x), memory), x)

    def resume(self, answer: PyTree, memory: PyTree) -> PyTree:
        return filled(self.rule.resume(self.visible(answer), memory), answer)

    def feasible(self, x: PyTree) -> PyTree:
        return filled(self.rule.feasible(self.visible(x)), x)

    def exhausted(self, memory: PyTree) -> Array:
        return self.rule.exhausted(self.inner_memory(memory))

    def redirected(self, x: PyTree, memory: PyTree, inverse_diagonal: PyTree) -> PyTree:
        return self.rule.redirected(self.visible(x), memory, self.visible(inverse_diagonal))

    def restarted(self, x: PyTree, memory: PyTree) -> PyTree:
        return self.rule.restarted(self.visible(x), memory)

    def penalty(self, x: PyTree) -> Any:
        return self.rule.penalty(self.visible(x))

    def moving(self, tree: PyTree) -> PyTree:
        return self.rule.moving(self.visible(tree))

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        return self.slope_under(x, g, None)

    def slope_under(self, x: PyTree, g: PyTree, term: Term | None) -> PyTree:
        return or_zeros(self.rule.slope_under(self.visible(x), self.visible(g), term), g)

    def solved_by(self, other: Rule) -> Rule:
        return self.replace(rule=self.rule.solved_by(other))

    def check_term(self, term: Term) -> None:
        if not isinstance(self.rule, Deferred):
            self.rule.check_term(term)


class Restricted(NamedTuple):
    """An objective as a function of the leaves that `visible` keeps, with the others as they are in `rest`."""

    objective: Objective
    rest: PyTree
    visible: Callable[[PyTree], PyTree]

    def value_and_grad(self, x: PyTree) -> Evaluation:
        found = self.objective.value_and_grad(filled(x, self.rest))
        return found._replace(grad=self.visible(found.grad))

    def value(self, x: PyTree) -> Array:
        return self.objective.value(filled(x, self.rest))

    def residuals(self, x: PyTree) -> Array:
        return self.objective.residuals(filled(x, self.rest))

    @property
    def whole(self) -> Objective:
        return self._replace(objective=self.objective.whole)


def or_zeros(part: PyTree, like: PyTree) -> PyTree:
    """`part`, with zeros like the leaves of `like` where it has None."""
    return jax.tree.map(lambda leaf, own: jnp.zeros_like(leaf) if own is None else own, like, part)


def traits_of(rule: Rule | Deferred) -> Traits:
    return Traits() if isinstance(rule, Deferred) else rule.traits


def innermost_name(rule: Rule) -> str:
    return innermost_name(rule.rule) if isinstance(rule, Wrapper) else type(rule).__name__


def total_penalty(penalties: list[Any]) -> Any:
    """The sum of those that are not None, or None."""
    known = [penalty for penalty in penalties if penalty is not None]
    with jax.numpy_dtype_promotion("standard"):  # each has the precision of its own leaves
        return sum(known[1:], known[0]) if known else None
