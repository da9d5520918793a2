"""Gradient descent, with and without momentum."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from gdjax.pytree import Scalar, fraction
from gdjax.rules.elementwise import ElementwiseRule
from gdjax.rules.schedule import Rate, rate


class GradientDescent(ElementwiseRule):
    """x <- x - lr * g. With a `batch_size`, this is stochastic gradient descent.

    >>> rule = GradientDescent(0.5)
    >>> float(rule.update(1.0, rule.init(1.0), 1.0)[0])
    0.5
    """

    lr: Rate = rate()

    def move(self, x: Array, memory: tuple[()], g: Array, t: Array) -> tuple[Array, tuple[()]]:
        return x - self.lr * g, ()


class Momentum(ElementwiseRule):
    """The heavy ball (Polyak 1964): m <- beta * m + g, then x <- x - lr * m."""

    lr: Rate = rate()
    beta: Scalar = fraction(0.9)

    def zero(self, x: Array) -> Array:
        return jnp.zeros_like(x)

    def move(self, x: Array, m: Array, g: Array, t: Array) -> tuple[Array, Array]:
        m = self.beta * m + g
        return x - self.lr * m, m


class Nesterov(Momentum):
    """Nesterov's momentum (Sutskever et al. 2013): m <- beta * m + g, then x <- x - lr * (g + beta * m)."""

    def move(self, x: Array, m: Array, g: Array, t: Array) -> tuple[Array, Array]:
        m = self.beta * m + g
        return x - self.lr * (g + self.beta * m), m
