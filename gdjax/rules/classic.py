"""Gradient descent, with and without momentum."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from gdjax.pytree import Scalar, fraction
from gdjax.rules.adaptive import bias
from gdjax.rules.elementwise import ElementwiseRule
from gdjax.rules.schedule import Rate, rate


class GradientDescent(ElementwiseRule):
    """Cauchy 1847: x <- x - lr * g. With a `batch_size`, this is stochastic descent (Robbins and Monro 1951).

    >>> rule = GradientDescent(0.1)
    >>> x, state = rule.update(1.0, rule.init(1.0), grad=2.0)
    >>> print(f"{x:.3f}")
    0.800
    """

    lr: Rate = rate()
    even = timeless = True

    def move(self, x: Array, memory: tuple[()], g: Array, t: Array) -> tuple[Array, tuple[()]]:
        return x - self.lr * g, ()

    def stride(self, memory: Any, t: Array) -> Array:
        return self.lr


class Momentum(ElementwiseRule):
    """The heavy ball (Polyak 1964): m <- beta * m + g, then x <- x - lr * m.

    >>> rule = Momentum(0.1, beta=0.5)
    >>> x, state = rule.update(1.0, rule.init(1.0), grad=1.0)
    >>> x, state = rule.update(x, state, grad=1.0)
    >>> print(f"{x:.3f}")  # steps of 0.1 and 0.15
    0.750
    """

    lr: Rate = rate()
    beta: Scalar = fraction(0.9)
    even = timeless = True

    def zero(self, x: Array) -> Array:
        return jnp.zeros_like(x)

    def move(self, x: Array, m: Array, g: Array, t: Array) -> tuple[Array, Array]:
        m = self.beta * m + g
        return x - self.lr * m, m

    def stride(self, memory: Any, t: Array) -> Array:
        return self.lr * bias(self.beta, t) / (1 - self.beta)  # lr * (1 + beta + ... + beta^(t - 1))


class Nesterov(Momentum):
    """Nesterov's momentum (Sutskever et al. 2013): m <- beta * m + g, then x <- x - lr * (g + beta * m).

    >>> rule = Nesterov(0.1, beta=0.5)
    >>> x, state = rule.update(1.0, rule.init(1.0), grad=1.0)
    >>> x, state = rule.update(x, state, grad=1.0)
    >>> print(f"{x:.3f}")  # steps of 0.15 and 0.175
    0.675
    """

    timeless = True

    def move(self, x: Array, m: Array, g: Array, t: Array) -> tuple[Array, Array]:
        m = self.beta * m + g
        return x - self.lr * (g + self.beta * m), m

    def stride(self, memory: Any, t: Array) -> Array:
        return super().stride(memory, t + 1)
