"""Wrappers that stabilize a noisy descent: gradient clipping, and iterate averaging."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp

from gdjax.pytree import (
    PyTree,
    Scalar,
    nonnegative,
    number,
    positive,
    real_dtype,
    tree_add_scaled,
    tree_dot,
    tree_scale,
    tree_sub,
    tree_where,
)
from gdjax.rules.base import Rule, Tick, Traits
from gdjax.rules.prox.sums import scaled_term
from gdjax.rules.wrapper import Wrapper, innermost_name, traits_of


class _Stabilizer(Wrapper):
    """A wrapper that changes the path to the optimum, and not the problem."""

    @property
    def traits(self) -> Traits:
        return super().traits._replace(elementwise=traits_of(self.rule).elementwise)

    def solved_by(self, other: Rule) -> Rule:
        return self.rule.solved_by(other)


class Clipped(_Stabilizer):
    """Pascanu, Mikolov and Bengio 2013: g <- g * min(1, max_norm / |g|), with one norm over all that is not frozen.

    A penalty, inside or outside, is scaled by the same factor, so the optimum stays where it was.

    >>> import gdjax as gd
    >>> rule = gd.Clipped(gd.GradientDescent(0.1), max_norm=2)
    >>> x, state = rule.update(1.0, rule.init(1.0), grad=1e25)
    >>> print(f"{x:.3f}")
    0.800
    """

    max_norm: Scalar = positive()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.traits.needs_value or self.traits.searches:
            raise ValueError(
                f"Clipped cannot wrap {innermost_name(self.rule)}, which sizes its steps by comparing the gradient "
                "with the loss and would be misled by a clipped one. Use that rule without Clipped."
            )

    def inward(self, x: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, Tick]:
        limit = self.at(tick.count, real_dtype(g)).max_norm
        # The square of an exploding gradient overflows. In this unit float32 holds norms up to 1e31 times the limit.
        unit = jax.lax.stop_gradient(jnp.minimum(limit, 1e24) * 2.0**40)
        scaled, limit = tree_scale(1 / unit, self.rule.moving(g)), limit / unit
        square = tree_dot(scaled, scaled)
        clips = jnp.sqrt(square) > limit
        factor = jnp.where(clips, limit, 1) / jnp.sqrt(jnp.where(clips, square, 1))
        gain = factor if tick.gain is None else tree_scale(tick.gain, factor)
        return tree_scale(factor, g), tick._replace(term=scaled_term(tick.term, factor), gain=gain)


class Average(NamedTuple):
    inner: PyTree
    point: PyTree  # the point to evaluate next
    mean: PyTree


class Averaged(_Stabilizer):
    """Polyak and Juditsky 1992: the answer is the mean of the iterates, and the descent itself is unchanged.

    The first `after` steps are left out. A `decay` below 1 makes the mean an exponential one, once it holds more than
    1 / (1 - decay) iterates.

    >>> import gdjax as gd
    >>> rule = gd.Averaged(gd.GradientDescent(2.0))
    >>> x, state = 1.0, rule.init(1.0)
    >>> for _ in range(2):
    ...     x, state = rule.update(x, state, grad=x)  # to -1, and back to 1
    >>> print(x, rule.solution(x, state))
    1.0 0.0
    """

    after: Scalar = nonnegative(0)
    decay: Scalar = number(1.0, lambda v: (v >= 0) & (v <= 1), "from 0 to 1")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.traits.searches:
            raise ValueError(
                f"Averaged cannot wrap {innermost_name(self.rule)}, whose last accepted point is already its best: "
                "there is no noise to average. Use that rule without Averaged."
            )

    @property
    def traits(self) -> Traits:
        return super().traits._replace(looks_ahead=True)

    def start(self, x: PyTree) -> Average:
        return Average(super().start(x), jax.tree.map(jnp.copy, x), jax.tree.map(jnp.copy, x))

    def step(self, x: PyTree, memory: Average, g: PyTree, tick: Tick) -> tuple[PyTree, Average]:
        x, inner = super().step(x, memory.inner, g, tick)
        latest, now = super().answer(x, inner), self.at(tick.count, real_dtype(x))
        weight = jnp.maximum(1 / jnp.maximum(tick.count.astype(real_dtype(x)) + 1 - now.after, 1), 1 - now.decay)
        mean = tree_add_scaled(memory.mean, weight, tree_sub(latest, memory.mean))
        return x, Average(inner, x, tree_where(weight == 1, latest, mean))

    def answer(self, x: PyTree, memory: Average) -> PyTree:
        return memory.mean

    def resume(self, answer: PyTree, memory: Average) -> PyTree:
        return memory.point

    def inner_memory(self, memory: Average) -> PyTree:
        return memory.inner
