"""Stochastic variance-reduced gradients, which give minibatch descent the linear rate of full-batch descent."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gdjax.pytree import PyTree, as_count, real_dtype, static, tree_add_scaled, tree_sub
from gdjax.rules.base import Evaluation, Objective, Rule, Tick, Traits
from gdjax.rules.prox.term import Term
from gdjax.rules.schedule import Rate, rate


class Snapshot(NamedTuple):
    point: PyTree
    grad: PyTree  # over all the data


class SVRG(Rule):
    """Johnson and Zhang 2013: x <- x - lr * (g(x) - g(z) + G(z)), where g is a batch's gradient and G that of all rows.

    The snapshot z moves to x `every` so many steps, by default each epoch. The noise vanishes as both near the optimum,
    so a constant rate converges to it. Under a penalty or constraint this is Prox-SVRG (Xiao and Zhang 2014).

    >>> import gdjax as gd
    >>> loss = lambda x, rows: jnp.mean((x - rows) ** 2)
    >>> result = gd.minimize(loss, 0.0, SVRG(0.1), data=jnp.arange(10.0), batch_size=1, sampling="ordered", epochs=9)
    >>> print(f"{result.params:.4f}")
    4.5000
    """

    lr: Rate = rate()
    every: int | None = static(None, convert=lambda name, every: None if every is None else as_count(name, every))

    @property
    def traits(self) -> Traits:
        return Traits(elementwise=True, evaluations=3)

    def start(self, x: PyTree) -> Snapshot:
        return Snapshot(jax.tree.map(jnp.copy, x), jax.tree.map(jnp.zeros_like, x))

    def evaluate(self, objective: Objective, x: PyTree, memory: Snapshot, tick: Tick) -> Evaluation:
        due = tick.count % (self.every or tick.epoch) == 0
        snapshot = jax.lax.cond(due, lambda: Snapshot(x, objective.whole.value_and_grad(x).grad), lambda: memory)
        found = objective.value_and_grad(x)
        change = tree_sub(found.grad, objective.value_and_grad(snapshot.point).grad)
        share = 1 if tick.gain is None else tick.gain  # a summed batch is only part of the loss
        return found._replace(grad=tree_add_scaled(change, share, snapshot.grad), extras=snapshot)

    def step(self, x: PyTree, memory: Snapshot, g: PyTree, tick: Tick) -> tuple[PyTree, Snapshot]:
        lr = self.at(tick.count, real_dtype(x)).lr
        moved = tree_add_scaled(x, -lr, g)
        return moved if tick.term is None else tick.term.prox(moved, lr), tick.extras

    def check_term(self, term: Term) -> None:
        """Accepts every term, since a proximal gradient step is right for all."""
