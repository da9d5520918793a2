"""Rules that scale each coordinate's step by the size of its past gradients."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from gdjax.pytree import Scalar, fraction, positive
from gdjax.rules.elementwise import ElementwiseRule
from gdjax.rules.schedule import Rate, rate


class Moments(NamedTuple):
    mean: Array
    square: Array


class RMSProp(ElementwiseRule):
    """Tieleman and Hinton 2012: v <- decay * v + (1 - decay) * g^2, then x <- x - lr * g / sqrt(v + eps)."""

    lr: Rate = rate()
    decay: Scalar = fraction(0.9)
    eps: Scalar = positive(1e-8)

    def zero(self, x: Array) -> Array:
        return jnp.zeros_like(x)

    def move(self, x: Array, v: Array, g: Array, t: Array) -> tuple[Array, Array]:
        v = self.decay * v + (1 - self.decay) * g * g
        return x - self.lr * g / jnp.sqrt(v + self.eps), v


class Adam(ElementwiseRule):
    """Kingma and Ba 2015: x <- x - lr * m / (sqrt(v) + eps), for unbiased running means m of g and v of g^2."""

    lr: Rate = rate()
    b1: Scalar = fraction(0.9)
    b2: Scalar = fraction(0.999)
    eps: Scalar = positive(1e-8)

    def zero(self, x: Array) -> Moments:
        return Moments(jnp.zeros_like(x), jnp.zeros_like(x))

    def move(self, x: Array, past: Moments, g: Array, t: Array) -> tuple[Array, Moments]:
        m = self.b1 * past.mean + (1 - self.b1) * g
        v = self.b2 * past.square + (1 - self.b2) * g * g
        step = self.lr * unbiasing(self.b1, t) * m / (root(v * unbiasing(self.b2, t)) + self.eps)
        return x - step, Moments(m, v)


def unbiasing(decay: Array, t: Array) -> Array:
    """1 / (1 - decay**t), by functions that XLA vectorizes and that lose no digits for a decay near 1."""
    return -1 / jnp.expm1(t * jnp.log(jnp.maximum(decay, 1e-30)))


def root(v: Array) -> Array:
    """A square root whose derivative is finite at 0."""
    return jnp.sqrt(jnp.maximum(v, jnp.finfo(v.dtype).tiny))
