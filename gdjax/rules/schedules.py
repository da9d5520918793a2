"""Ready-made schedules. Each is first read at k = 0, and all its numbers can be swept."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import Scalar, nonnegative, number, positive
from gdjax.rules.schedule import Rate, Schedule, numbers_at, rate
from gdjax.rules.selection import closest


class Curve(Schedule):
    """A schedule given by a formula. Subclasses write `formula`."""

    def __call__(self, count: Any) -> Array:
        dtype = jax.dtypes.canonicalize_dtype(float)
        return numbers_at(self, count, dtype).formula(jnp.asarray(count).astype(dtype))

    def formula(self, k: Array) -> Array:
        """The value after `k` updates. `k` and the schedule's numbers are floats of one dtype."""
        raise NotImplementedError


class Warmup(Curve):
    """Any rate or schedule, times min(1, (k + 1) / steps).

    >>> schedule = Warmup(1.0, steps=4)
    >>> [round(float(schedule(k)), 2) for k in (0, 1, 3, 9)]
    [0.25, 0.5, 1.0, 1.0]
    """

    lr: Rate = rate()
    steps: Scalar = nonnegative()

    def formula(self, k: Array) -> Array:
        return self.lr * (k + 1) / jnp.maximum(self.steps, k + 1)


class WarmupCosine(Curve):
    """A line from 0 up to `lr` at k = warmup, half a cosine wave down to `end` at k = steps, and then `end`.

    >>> schedule = WarmupCosine(1.0, steps=110, warmup=10)
    >>> [round(float(schedule(k)), 2) for k in (0, 10, 60, 110)]
    [0.0, 1.0, 0.5, 0.0]
    """

    lr: Scalar = nonnegative()
    steps: Scalar = positive()
    warmup: Scalar = nonnegative(0)
    end: Scalar = nonnegative(0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (pair := closest(self.warmup, self.steps)) and np.any(pair[0] >= pair[1]):
            raise ValueError(
                f"WarmupCosine's warmup must be below steps, which counts it too, but warmup is {pair[0]} and "
                f"steps is {pair[1]}."
            )

    def formula(self, k: Array) -> Array:
        rising = k < self.warmup
        done = jnp.minimum((k - self.warmup) / jnp.maximum(self.steps - self.warmup, 1e-6), 1)
        falling = self.end + (self.lr - self.end) * (1 + jnp.cos(np.pi * done)) / 2
        return jnp.where(rising, self.lr * k / jnp.where(rising, self.warmup, 1), falling)


class ExponentialDecay(Curve):
    """lr * factor^(k / every).

    >>> schedule = ExponentialDecay(1.0, factor=0.5, every=10)
    >>> [round(float(schedule(k)), 2) for k in (0, 10, 20)]
    [1.0, 0.5, 0.25]
    """

    lr: Scalar = nonnegative()
    factor: Scalar = number(holds=lambda v: (v > 0) & (v <= 1), wanted="above 0 and at most 1")
    every: Scalar = positive(1)

    def formula(self, k: Array) -> Array:
        return self.lr * jnp.exp(k / self.every * jnp.log(self.factor))


class InverseTime(Curve):
    """lr / (1 + k / timescale): the decay that gives SGD a gap of 1 / k on a strongly convex loss.

    >>> schedule = InverseTime(1.0, timescale=10)
    >>> [round(float(schedule(k)), 2) for k in (0, 10, 30)]
    [1.0, 0.5, 0.25]
    """

    lr: Scalar = nonnegative()
    timescale: Scalar = positive(1)

    def formula(self, k: Array) -> Array:
        return self.lr / (1 + k / self.timescale)


class InverseSqrt(Curve):
    """lr / sqrt(1 + k / timescale): with `Averaged`, the decay that gives a gap of 1 / sqrt(k) on a convex loss.

    >>> schedule = InverseSqrt(1.0)
    >>> [round(float(schedule(k)), 2) for k in (0, 3, 15)]
    [1.0, 0.5, 0.25]
    """

    lr: Scalar = nonnegative()
    timescale: Scalar = positive(1)

    def formula(self, k: Array) -> Array:
        return self.lr / jnp.sqrt(1 + k / self.timescale)


class Silver(Curve):
    """Altschuler and Parrilo 2023: lr * (1 + rho^(v - 1)), where 2^v is the largest power of two dividing k + 1.

    rho is 1 + sqrt(2). With lr = 1 / L, plain gradient descent has a gap of order N^-1.27 after N = 2^j - 1 steps.
    In between, the loss rises at times.

    >>> schedule = Silver(1.0)
    >>> [round(float(schedule(k)), 2) for k in (0, 1, 2, 3)]
    [1.41, 2.0, 1.41, 3.41]
    """

    lr: Scalar = nonnegative()

    def __call__(self, count: Any) -> Array:
        count = jnp.asarray(count).astype(jnp.int32)  # as a float32, a large count would lose its low bits
        return super().__call__(jax.lax.population_count(count & ~(count + 1)))

    def formula(self, v: Array) -> Array:
        return self.lr * (1 + jnp.exp((v - 1) * math.asinh(1)))
