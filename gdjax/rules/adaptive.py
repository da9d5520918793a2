"""Rules that scale each coordinate's step by the size of its past gradients."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree, Scalar, fraction, nonnegative, positive
from gdjax.rules.base import Traits
from gdjax.rules.elementwise import ElementwiseRule
from gdjax.rules.schedule import Rate, rate
from gdjax.rules.selection import Pinned, chosen, optional_mask


class Moments(NamedTuple):
    mean: Array
    square: Array


class PeakMoments(NamedTuple):
    mean: Array
    square: Array
    peak: Array


class _MaskedDecay(ElementwiseRule):
    """For rules with the fields `weight_decay` and `mask`."""

    @property
    def traits(self) -> Traits:
        return super().traits._replace(elementwise=vars(self)["mask"] is None)

    def overrides(self, x: PyTree) -> list[dict[str, Any]]:
        if (mask := vars(self)["mask"]) is None:
            return super().overrides(x)
        flags = jax.tree.leaves(chosen(f"{type(self).__name__}'s mask", mask, x))
        return [{} if decays else {"weight_decay": 0} for decays in flags]


class Adagrad(ElementwiseRule):
    """Duchi, Hazan and Singer 2011: v <- v + g^2, then x <- x - lr * g / sqrt(v + eps).

    >>> rule = Adagrad(0.1, initial_accumulator_value=0)
    >>> x, state = rule.update(1.0, rule.init(1.0), grad=3.0)
    >>> x, state = rule.update(x, state, grad=4.0)
    >>> print(f"{x:.3f}")  # steps of 0.1 * 3 / 3 and 0.1 * 4 / 5
    0.820
    """

    lr: Rate = rate()
    initial_accumulator_value: Scalar = nonnegative(0.1)
    eps: Scalar = positive(1e-7)
    timeless = True

    def zero(self, x: Array) -> Array:
        return jnp.full_like(x, self.initial_accumulator_value)

    def move(self, x: Array, v: Array, g: Array, t: Array) -> tuple[Array, Array]:
        v = v + g * g
        return x - self.stride(v, t) * g, v

    def stride(self, v: Array, t: Array) -> Array:
        return self.lr / jnp.sqrt(v + self.eps)


class RMSProp(ElementwiseRule):
    """Tieleman and Hinton 2012: v <- decay * v + (1 - decay) * g^2, then x <- x - lr * g / sqrt(v + eps).

    >>> rule = RMSProp(0.1, decay=0.75)
    >>> x, state = rule.update(1.0, rule.init(1.0), grad=50.0)
    >>> print(f"{x:.3f}")  # v = 50^2 / 4
    0.800
    """

    lr: Rate = rate()
    decay: Scalar = fraction(0.9)
    eps: Scalar = positive(1e-8)
    timeless = True

    def zero(self, x: Array) -> Array:
        return jnp.zeros_like(x)

    def move(self, x: Array, v: Array, g: Array, t: Array) -> tuple[Array, Array]:
        v = self.decay * v + (1 - self.decay) * g * g
        return x - self.stride(v, t) * g, v

    def stride(self, v: Array, t: Array) -> Array:
        return self.lr / jnp.sqrt(v + self.eps)


class _AdamFamily(ElementwiseRule):
    lr: Rate = rate()
    b1: Scalar = fraction(0.9)
    b2: Scalar = fraction(0.999)
    eps: Scalar = positive(1e-8)

    def averaged(self, past: Moments | PeakMoments, g: Array) -> Moments:
        return Moments(self.b1 * past.mean + (1 - self.b1) * g, self.b2 * past.square + (1 - self.b2) * g * g)


class Adam(_AdamFamily):
    """Kingma and Ba 2015: x <- x - lr * m / (sqrt(v) + eps), for unbiased running means m of g and v of g^2.

    >>> rule = Adam(0.1)
    >>> x, state = rule.update(1.0, rule.init(1.0), grad=50.0)
    >>> print(f"{x:.3f}")  # the first step is lr, whatever the gradient's size
    0.900
    """

    def zero(self, x: Array) -> Moments:
        return Moments(jnp.zeros_like(x), jnp.zeros_like(x))

    def move(self, x: Array, past: Moments, g: Array, t: Array) -> tuple[Array, Moments]:
        now = self.averaged(past, g)
        return x - self.stride(now, t) * (unbiasing(self.b1, t) * now.mean), now

    def stride(self, now: Moments, t: Array) -> Array:
        return self.lr / (floored_root(now.square * unbiasing(self.b2, t)) + self.eps)


class AdamW(_MaskedDecay, Adam):
    """Loshchilov and Hutter 2019: Adam's step, and x <- x - lr * weight_decay * x beside it.

    As in optax, only the leaves that `mask` marks True decay. It is a tree of True and False like the parameters or
    their upper levels, or a function that returns one.

    >>> rule = AdamW(0.1, weight_decay=0.5)
    >>> x, state = rule.update(1.0, rule.init(1.0), grad=50.0)
    >>> print(f"{x:.3f}")
    0.850
    """

    weight_decay: Rate = rate(1e-4)
    mask: Pinned | None = optional_mask()

    def move(self, x: Array, past: Moments, g: Array, t: Array) -> tuple[Array, Moments]:
        return super().move(x - self.lr * self.weight_decay * x, past, g, t)


class NAdam(Adam):
    """Dozat 2016: Adam with m taken a step ahead, as b1 * m + (1 - b1) * g, each part unbiased.

    >>> rule = NAdam(0.1)
    >>> x, state = rule.update(1.0, rule.init(1.0), grad=50.0)
    >>> print(f"{x:.3f}")  # Adam gives 0.900
    0.853
    """

    def move(self, x: Array, past: Moments, g: Array, t: Array) -> tuple[Array, Moments]:
        now = self.averaged(past, g)
        return x - super().stride(now, t) * ahead(self.b1, now.mean, g, t), now

    def stride(self, now: Moments, t: Array) -> Array:
        return super().stride(now, t) * ahead(self.b1, bias(self.b1, t), 1, t)


class AMSGrad(_AdamFamily):
    """Reddi, Kale and Kumar 2018: Adam with the largest unbiased v so far, so that its steps never grow back.

    >>> rule = AMSGrad(0.1, b1=0, b2=0.5)
    >>> x, state = rule.update(1.0, rule.init(1.0), grad=50.0)
    >>> x, state = rule.update(x, state, grad=5.0)
    >>> print(f"{x:.3f}")  # the second step is still divided by 50
    0.890
    """

    def zero(self, x: Array) -> PeakMoments:
        return PeakMoments(jnp.zeros_like(x), jnp.zeros_like(x), jnp.zeros_like(x))

    def move(self, x: Array, past: PeakMoments, g: Array, t: Array) -> tuple[Array, PeakMoments]:
        moments = self.averaged(past, g)
        now = PeakMoments(*moments, jnp.maximum(past.peak, moments.square * unbiasing(self.b2, t)))
        return x - self.stride(now, t) * (unbiasing(self.b1, t) * moments.mean), now

    def stride(self, now: PeakMoments, t: Array) -> Array:
        return self.lr / (floored_root(now.peak) + self.eps)


class Lion(_MaskedDecay):
    """Chen et al. 2023: x <- x - lr * (sign(b1 * m + (1 - b1) * g) + weight_decay * x).

    Then m <- b2 * m + (1 - b2) * g. Every entry moves by about lr a step, so the rate must be small, and decay.
    `mask` is as in `AdamW`.

    >>> rule = Lion(0.1, weight_decay=0)
    >>> x, state = rule.update(1.0, rule.init(1.0), grad=1e-6)
    >>> print(f"{x:.3f}")
    0.900
    """

    lr: Rate = rate()
    b1: Scalar = fraction(0.9)
    b2: Scalar = fraction(0.99)
    weight_decay: Rate = rate(1e-3)
    mask: Pinned | None = optional_mask()
    timeless = True

    def zero(self, x: Array) -> Array:
        return jnp.zeros_like(x)

    def move(self, x: Array, m: Array, g: Array, t: Array) -> tuple[Array, Array]:
        direction = jnp.sign(self.b1 * m + (1 - self.b1) * g)
        return x - self.lr * (direction + self.weight_decay * x), self.b2 * m + (1 - self.b2) * g


def ahead(decay: Array, mean: Array, g: Scalar, t: Array) -> Array:
    """The unbiased running mean as it will be after one more step, if the gradient stays `g`."""
    return decay * unbiasing(decay, t + 1) * mean + (1 - decay) * unbiasing(decay, t) * g


def unbiasing(decay: Array, t: Array) -> Array:
    return 1 / bias(decay, t)


def bias(decay: Array, t: Array) -> Array:
    """1 - decay**t, by functions that XLA vectorizes and that lose no digits for a decay near 1."""
    return -jnp.expm1(t * jnp.log(jnp.maximum(decay, 1e-30)))


def floored_root(v: Array) -> Array:
    """A square root whose derivative is finite at 0. Unlike `root` it passes NaN on, and needs no select."""
    return jnp.sqrt(jnp.maximum(v, jnp.finfo(v.dtype).tiny))
