"""Prodigy, which finds Adam's learning rate as it runs."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import (
    PyTree,
    Scalar,
    fraction,
    positive,
    ratio,
    real_dtype,
    tree_add_scaled,
    tree_dot,
    tree_scale,
    tree_sub,
    tree_sum,
)
from gdjax.rules.adaptive import bias, floored_root
from gdjax.rules.base import PlainRule, Tick, Traits, counted
from gdjax.rules.elementwise import as_real, like
from gdjax.rules.schedule import Rate, rate


class Estimate(NamedTuple):
    origin: PyTree
    mean: PyTree
    square: PyTree
    drift: PyTree  # a weighted sum of the gradients
    progress: Array  # the same weighted sum of <g, origin - x>
    distance: Array  # d


class Prodigy(PlainRule):
    """Mishchenko and Defazio 2023: AdamW at the rate lr * d, where d estimates the distance to the solution.

    d starts at `estim_lr0` and grows to sum(w * <g, x0 - x>) / |sum(w * g)|_1, with weights w that favour late steps.
    Leave `lr` at 1, or let a schedule decay it from 1.

    >>> rule = Prodigy()
    >>> x, state, update = 0.0, rule.init(0.0), jax.jit(rule.update)
    >>> for _ in range(300):
    ...     x, state = update(x, state, grad=x - 1000)
    >>> print(f"{x:.0f}")
    1000
    """

    lr: Rate = rate(1.0)
    b1: Scalar = fraction(0.9)
    b2: Scalar = fraction(0.999)
    eps: Scalar = positive(1e-8)
    estim_lr0: Scalar = positive(1e-6)
    estim_lr_coef: Scalar = positive(1.0)
    weight_decay: Rate = rate(0.0)

    @property
    def traits(self) -> Traits:
        return Traits(elementwise=True)

    def start(self, x: PyTree) -> Estimate:
        dtype, x = real_dtype(x), jax.tree.map(as_real, x)
        mean, square, drift = (jax.tree.map(jnp.zeros_like, x) for _ in range(3))
        first = jnp.array(self.estim_lr0, dtype)
        return Estimate(jax.tree.map(jnp.copy, x), mean, square, drift, jnp.zeros((), dtype), first)

    def advance(self, x: PyTree, past: Estimate, g: PyTree, tick: Tick) -> tuple[PyTree, Estimate]:
        rule, t, d = self.at(tick.count, real_dtype(x)), counted(tick.count).astype(real_dtype(x)), past.distance
        point, g = jax.tree.map(as_real, (x, g))
        lr = d * rule.lr * (jnp.sqrt(bias(rule.b2, t)) / bias(rule.b1, t))

        def decayed(decay: Array, old: PyTree, weight: Array, new: PyTree) -> PyTree:
            return tree_add_scaled(tree_scale(decay, old), weight, new)

        mean = decayed(rule.b1, past.mean, (1 - rule.b1) * d, g)
        square = decayed(rule.b2, past.square, 1 - rule.b2, jax.tree.map(jnp.square, tree_scale(d, g)))
        b3, weight = floored_root(rule.b2), lr * d / rule.estim_lr0
        drift = decayed(b3, past.drift, weight, g)
        progress = b3 * past.progress + weight * tree_dot(g, tree_sub(past.origin, point))
        total = tree_sum(jax.tree.map(jnp.abs, drift))
        # In float32 a step of 1e-6 is lost on a parameter of 100, and the estimate would wait for ever.
        unmoved = (progress == 0) & (total > 0) & (t > 2) & (t < 40)
        d = jnp.maximum(jnp.where(unmoved, 2 * d, d), rule.estim_lr_coef * ratio(progress, total))

        direction = jax.tree.map(lambda m, v: m / (floored_root(v) + (d * rule.eps).astype(v.dtype)), mean, square)
        point = tree_add_scaled(point, -lr, tree_add_scaled(direction, rule.weight_decay, point))
        return jax.tree.map(like, x, point), Estimate(past.origin, mean, square, drift, progress, d)
