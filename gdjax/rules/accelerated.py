"""Methods whose gap on a smooth convex loss provably falls as 1 / k^2. Both want lr = 1 / L."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree, as_count, real_dtype, static, tree_add_scaled, tree_dot, tree_sub
from gdjax.rules.base import Rule, Tick, Traits
from gdjax.rules.prox.term import Term
from gdjax.rules.schedule import Rate, rate
from gdjax.rules.selection import as_flag


class Sequences(NamedTuple):
    landed: PyTree  # where the last gradient step ended
    ahead: PyTree  # the point to evaluate next
    theta: Array


class FastGradient(Rule):
    """Nesterov 1983: z' = x - lr * g, then x <- z' + (theta - 1) / theta' * (z' - z).

    Here theta' = (1 + sqrt(1 + 4 theta^2)) / 2, and the answer is z. After N steps its gap is at most
    2 L R^2 / (N + 1)^2. Under a penalty this is FISTA (Beck and Teboulle 2009). `restart` drops the momentum whenever
    it points uphill (O'Donoghue and Candes 2015), which gives a geometric rate on strongly convex losses.

    >>> rule = FastGradient(0.5)
    >>> x, state = 1.0, rule.init(1.0)
    >>> for _ in range(2):
    ...     x, state = rule.update(x, state, grad=x)  # the loss is x^2 / 2
    >>> print(f"{rule.solution(x, state):.3f}, with the next gradient taken at {x:.3f}")
    0.250, with the next gradient taken at 0.180
    """

    lr: Rate = rate()
    restart: bool = static(False, convert=as_flag)

    @property
    def traits(self) -> Traits:
        return Traits(looks_ahead=True, elementwise=True)

    def start(self, x: PyTree) -> Sequences:
        return Sequences(jax.tree.map(jnp.copy, x), jax.tree.map(jnp.copy, x), jnp.ones((), real_dtype(x)))

    def step(self, x: PyTree, past: Sequences, g: PyTree, tick: Tick) -> tuple[PyTree, Sequences]:
        lr, theta = self.at(tick.count, real_dtype(x)).lr, past.theta
        z = tree_add_scaled(x, -lr, g)
        if tick.term is not None:
            z = tick.term.prox(z, lr)
        gained = tree_sub(z, past.landed)
        if self.restart:
            theta = jnp.where(tree_dot(tree_sub(x, z), gained) > 0, 1, theta)
        following = _following(theta, 4)
        x = tree_add_scaled(z, (theta - 1) / following, gained)
        if tick.term is not None:
            x = tick.term.project(x)  # the loss may not exist outside a constraint
        return x, Sequences(z, x, following)

    def answer(self, x: PyTree, memory: Sequences) -> PyTree:
        return memory.landed

    def resume(self, answer: PyTree, memory: Sequences) -> PyTree:
        return memory.ahead

    def check_term(self, term: Term) -> None:
        pass


class OptimizedGradient(Rule):
    """Kim and Fessler 2016: x <- z' + (theta - 1) / theta' * (z' - z) + theta / theta' * (z' - x).

    z' and theta' are as in FastGradient, with 8 for 4 in the last step. The gap after exactly `steps` steps is at most
    half FastGradient's bound, and no first-order method can promise less. Beyond `steps` it begins again.

    >>> rule = OptimizedGradient(1.0, steps=1)
    >>> x, state = rule.update(1.0, rule.init(1.0), grad=1.0)
    >>> print(x**2 / 2)  # this loss is its worst case
    0.125
    """

    lr: Rate = rate()
    steps: int = static(convert=as_count)

    @property
    def traits(self) -> Traits:
        return Traits(budget=self.steps, elementwise=True)

    def start(self, x: PyTree) -> tuple[PyTree, Array]:
        return jax.tree.map(jnp.copy, x), jnp.ones((), real_dtype(x))

    def step(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, PyTree]:
        lr, (landed, theta) = self.at(tick.count, real_dtype(x)).lr, memory
        last = tick.count % self.steps == self.steps - 1
        following = jnp.where(last, _following(theta, 8), _following(theta, 4))
        z = tree_add_scaled(x, -lr, g)
        x = tree_add_scaled(z, (theta - 1) / following, tree_sub(z, landed))
        return tree_add_scaled(x, -lr * theta / following, g), (z, jnp.where(last, 1, following))

    def check_term(self, term: Term) -> None:
        raise ValueError(
            f"OptimizedGradient cannot be combined with {term.name}: its longer steps are sound only on a smooth "
            "loss. Use FastGradient."
        )


def _following(theta: Array, weight: int) -> Array:
    return (1 + jnp.sqrt(1 + weight * theta * theta)) / 2
