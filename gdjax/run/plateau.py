"""A learning rate that falls when a metric stops improving."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import PyTree, Scalar, nonnegative, number, real_dtype, static
from gdjax.rules.base import Evaluation, Objective, Rule, Tick, Traits
from gdjax.rules.schedule import numbers_at
from gdjax.rules.schedules import ScaledRate
from gdjax.rules.wrapper import Wrapper
from gdjax.run.stopping import DEFAULT_METRIC


class Waiting(NamedTuple):
    """The state of one `ReduceOnPlateau`."""

    scale: Array  # the product of its reductions
    best: Array
    waited: Array  # checks since `best` or the last reduction
    cooldown: Array  # checks that are still to pass before it waits again


class ReduceOnPlateau(ScaledRate):
    """`lr`, times `factor` whenever `metric` has not beaten its best by more than `min_delta` for `patience` checks.

    As in Keras, it then rests for `cooldown` checks, and reduces nothing below `min_lr`. The default metric is
    `val_loss` where there is one, and else `loss`. With minibatches a check comes once an epoch.

    >>> import gdjax as gd
    >>> rule = gd.GradientDescent(gd.ReduceOnPlateau(1.0, factor=0.5, patience=2))
    >>> print(gd.minimize(lambda x: x**2, 1.0, rule, steps=10).params)  # at a rate of 1 it only changes sign
    0.0
    """

    factor: Scalar = number(0.1, lambda v: (v > 0) & (v < 1), "above 0 and below 1")
    patience: Scalar = number(10, lambda v: (v >= 0) & (v == np.floor(v)), "a whole number, at least 0")
    min_delta: Scalar = nonnegative(0.0)
    cooldown: Scalar = nonnegative(0)
    min_lr: Scalar = nonnegative(0.0)
    metric: str | None = static(None)

    def formula(self, k: Array) -> Array:
        raise ValueError("ReduceOnPlateau watches a run's checks, so it works only in the rule of minimize or sweep.")


class Reduced(ReduceOnPlateau):
    """A `ReduceOnPlateau` in a run, which knows how far it has fallen."""

    scale: Scalar = number(1.0)

    def formula(self, k: Array) -> Array:
        return jnp.maximum(self.lr * self.scale, jnp.minimum(self.lr, self.min_lr))

    def checked(self, state: Waiting, costs: Mapping[str, Array]) -> Waiting:
        dtype = state.best.dtype
        now, cost = (
            numbers_at(self, jnp.zeros((), jnp.int32), dtype),
            costs[self.metric or DEFAULT_METRIC].astype(dtype),
        )
        improved, cooldown = cost < state.best - now.min_delta, jnp.maximum(state.cooldown - 1, 0)
        waited = jnp.where(improved | (cooldown > 0), 0, state.waited + 1)
        reduces = waited >= jnp.maximum(now.patience, 1)
        return Waiting(
            scale=jnp.where(reduces, state.scale * now.factor, state.scale),
            best=jnp.where(improved, cost, state.best),
            waited=jnp.where(reduces, 0, waited),
            cooldown=jnp.where(reduces, now.cooldown, cooldown),
        )


class Reductions(NamedTuple):
    inner: PyTree
    plateaus: tuple[Waiting, ...]


class Reducing(Wrapper):
    """Keeps the state of a rule's `ReduceOnPlateau` schedules beside its own, so that `state=` continues them."""

    @property
    def needs(self) -> tuple[str, ...]:
        """The metrics that it reads at a check."""
        return tuple(plateau.metric or DEFAULT_METRIC for plateau in _plateaus(self.rule))

    @property
    def traits(self) -> Traits:
        return self.rule.traits

    def checked(self, memory: Reductions, costs: Mapping[str, Array]) -> Reductions:
        pairs = zip(_plateaus(self.rule), memory.plateaus)
        return memory._replace(plateaus=tuple(plateau.checked(state, costs) for plateau, state in pairs))

    def inner_memory(self, memory: Reductions) -> PyTree:
        return memory.inner

    def start(self, x: PyTree) -> Reductions:
        def first() -> Waiting:
            return Waiting(*(jnp.full((), value, real_dtype(x)) for value in (1, np.inf, 0, 0)))

        return Reductions(self.rule.start(x), tuple(first() for _ in _plateaus(self.rule)))

    def evaluate(self, objective: Objective, x: PyTree, memory: Reductions, tick: Tick) -> Evaluation:
        return self._reduced(memory).evaluate(objective, x, memory.inner, tick)

    def step(self, x: PyTree, memory: Reductions, g: PyTree, tick: Tick) -> tuple[PyTree, Reductions]:
        x, inner = self._reduced(memory).step(x, memory.inner, g, tick)
        return x, memory._replace(inner=inner)

    def answer(self, x: PyTree, memory: Reductions) -> PyTree:
        return self.rule.answer(x, memory.inner)

    def resume(self, answer: PyTree, memory: Reductions) -> PyTree:
        return self.rule.resume(answer, memory.inner)

    def redirected(self, x: PyTree, memory: Reductions, inverse_diagonal: PyTree) -> Reductions:
        return memory._replace(inner=self.rule.redirected(x, memory.inner, inverse_diagonal))

    def _reduced(self, memory: Reductions) -> Rule:
        pairs = zip(_plateaus(self.rule), memory.plateaus)
        return _with_plateaus(self.rule, [plateau.replace(scale=state.scale) for plateau, state in pairs])


def with_reductions(rule: Rule) -> Rule:
    """`rule`, made ready to run if it holds a `ReduceOnPlateau`."""
    plateaus = [Reduced(**vars(plateau)) for plateau in _plateaus(rule)]
    return Reducing(_with_plateaus(rule, plateaus)) if plateaus else rule


def _is_plateau(node: Any) -> bool:
    return isinstance(node, ReduceOnPlateau)


def _plateaus(rule: Rule) -> list[Any]:
    return list(filter(_is_plateau, jax.tree.leaves(rule, _is_plateau)))


def _with_plateaus(rule: Rule, plateaus: list[Reduced]) -> Rule:
    given = iter(plateaus)
    return jax.tree.map(lambda node: next(given) if _is_plateau(node) else node, rule, is_leaf=_is_plateau)
