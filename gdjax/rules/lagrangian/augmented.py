"""The rule that takes a search through the subproblems of an augmented Lagrangian."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree, field, flatten, peak, real_dtype, static, tree_dot, tree_norm, tree_sub, tree_where
from gdjax.rules.base import Evaluation, Objective, Rule, Tick
from gdjax.rules.lagrangian.conditions import Conditions, ConditionValues
from gdjax.rules.lagrangian.duals import Duals, Observation, Outer
from gdjax.rules.prox.term import Term
from gdjax.rules.wrapper import Wrapper, total_penalty


class Augmented(NamedTuple):
    inner: PyTree
    duals: Duals
    anchor: PyTree  # the point whose violation is `duals.least`


class _Conditioned(Wrapper):
    conditions: Conditions = field()
    eps: float = static()  # of the coarsest parameter

    def outer(self, duals: Duals) -> Outer:
        return Outer(duals, self.conditions.equality, self.eps)


class Subproblem(_Conditioned):
    """The rule's problem, with the smooth penalty of these multipliers and weights added."""

    duals: Duals = field()

    def augmented(self, x: PyTree, g: PyTree) -> PyTree:
        return self.conditions.plus_gradient(x, g, self.outer(self.duals).multipliers(self.conditions.excess(x)))

    def inward(self, x: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, Tick]:
        value = None if tick.value is None else total_penalty([tick.value, self._penalty(x)])
        return self.augmented(x, g), tick._replace(value=value)

    def penalty(self, x: PyTree) -> Any:
        return total_penalty([self._penalty(x), self.rule.penalty(x)])

    def slope_under(self, x: PyTree, g: PyTree, term: Term | None) -> PyTree:
        return self.rule.slope_under(x, self.augmented(x, g), term)

    def _penalty(self, x: PyTree) -> Array:
        return self.outer(self.duals).penalty(self.conditions.excess(x))


class AugmentedLagrangian(_Conditioned):
    """What `constraints=` puts round a search. Its evaluations have the loss's value and the Lagrangian's gradient.

    A local minimum of a subproblem at which the conditions hold is a local minimum of the problem, so the default stop
    tests the subproblem as it would any loss.
    """

    def subproblem(self, memory: Augmented) -> Subproblem:
        return Subproblem(self.rule, self.conditions, self.eps, memory.duals)

    def inner_memory(self, memory: Augmented) -> PyTree:
        return memory.inner

    def start(self, x: PyTree) -> Augmented:
        duals = Duals.empty(len(self.conditions.equality), real_dtype(x))
        return Augmented(self.rule.start(x), duals, jax.tree.map(jnp.copy, x))

    def evaluate(self, objective: Objective, x: PyTree, memory: Augmented, tick: Tick) -> Evaluation:
        subproblem, point = self.subproblem(memory), flatten(x)
        found = subproblem.evaluate(objective, x, memory.inner, tick)
        # A parameter that starts at 0 shows no size. The guess sets only the first weights.
        sizes = jnp.where(memory.duals.unset & (point == 0), 1, point)
        loss_change = tree_norm(sizes * flatten(found.grad))
        seen = Observation(self.conditions.read(x, sizes), found.value.astype(point.dtype), loss_change)
        stationary = found.stationary
        if stationary is not None and found.minimum is not None:  # which speaks only of the subproblem
            stationary |= found.minimum
        grad = subproblem.augmented(x, found.grad)
        return found._replace(grad=grad, extras=(seen, found.extras), stationary=stationary, minimum=None)

    def accepts(self, x: PyTree, memory: Augmented, g: PyTree, tick: Tick) -> Array:
        return self.rule.accepts(x, memory.inner, g, self._inner_tick(memory, tick))

    def step(self, x: PyTree, memory: Augmented, g: PyTree, tick: Tick) -> tuple[PyTree, Augmented]:
        trial, inner = self.rule.step(x, memory.inner, g, self._inner_tick(memory, tick))
        gain = abs(tree_dot(self.rule.slope(x, g), tree_sub(trial, x)))
        advanced = self.outer(memory.duals).advanced(tick.extras[0], gain, self.rule.exhausted(memory.inner))
        unchanged = memory.duals, jnp.asarray(False), jnp.asarray(False)
        duals, changed, is_new = tree_where(self.accepts(x, memory, g, tick), advanced, unchanged)
        anchor = tree_where(duals.least < memory.duals.least, x, memory.anchor)
        again = tree_where(is_new, (anchor, self.rule.start(anchor)), (x, self.rule.restarted(x, memory.inner)))
        trial, inner = tree_where(changed, again, (trial, inner))
        return trial, Augmented(inner, duals, anchor)

    def answer(self, x: PyTree, memory: Augmented) -> PyTree:
        return self.rule.answer(x, memory.inner)

    def resume(self, answer: PyTree, memory: Augmented) -> PyTree:
        return self.rule.resume(answer, memory.inner)

    def redirected(self, x: PyTree, memory: Augmented, inverse_diagonal: PyTree) -> Augmented:
        return memory._replace(inner=self.rule.redirected(x, memory.inner, inverse_diagonal))

    def solved_by(self, other: Rule) -> Rule:
        """Without the conditions, which no rule can keep by itself."""
        return self.rule.solved_by(other)

    def verdict(self, memory: Augmented, values: ConditionValues) -> tuple[Array, Array]:
        """Whether a minimum of the subproblem at this point solves the problem, and whether it shows it infeasible."""
        outer = self.outer(memory.duals)
        return outer.holds(values), outer.is_infeasible(values)

    def multipliers(self, x: PyTree, memory: Augmented) -> Array:
        """As a flat vector. They are NaN while no feasible point is in sight."""
        multipliers = self.outer(memory.duals).multipliers(self.conditions.excess(x))
        return jnp.where(memory.duals.restoring, jnp.nan, multipliers)

    def violation(self, x: PyTree, memory: Augmented) -> Array:
        return peak(self.outer(memory.duals).violation(self.conditions.excess(x)))

    def _inner_tick(self, memory: Augmented, tick: Tick) -> Tick:
        seen, extras = tick.extras
        penalty = self.outer(memory.duals).penalty(seen.values.excess)
        return tick._replace(value=total_penalty([tick.value, penalty]), extras=extras)
