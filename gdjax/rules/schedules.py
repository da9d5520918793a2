"""Ready-made schedules. Each is first read at k = 0, and all its numbers can be swept."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import Scalar, as_number, field, nonnegative, number, positive
from gdjax.rules.schedule import NEGLIGIBLE, End, Rate, Schedule, lenient, numbers_at, rate
from gdjax.rules.selection import closest, map_known


class Curve(Schedule):
    """A schedule given by a formula. Subclasses write `formula`."""

    def __call__(self, count: Any) -> Array:
        dtype = jax.dtypes.canonicalize_dtype(float)
        return numbers_at(self, count, dtype).formula(jnp.asarray(count).astype(dtype))

    def formula(self, k: Array) -> Array:
        """The value after `k` updates. `k` and the schedule's numbers are floats of one dtype."""
        raise NotImplementedError


class ScaledRate(Curve):
    """A rate times a factor that stays above 0, so that it ends only if that rate does."""

    lr: Rate = rate()

    def ending(self, last: int) -> End | None:
        return self.lr.ending(last) if isinstance(self.lr, Schedule) else None


class Warmup(ScaledRate):
    """Any rate or schedule, times min(1, (k + 1) / steps). `steps` below 1 is a share of the run's budget.

    >>> schedule = Warmup(1.0, steps=4)
    >>> [round(float(schedule(k)), 2) for k in (0, 1, 3, 9)]
    [0.25, 0.5, 1.0, 1.0]
    """

    steps: Scalar = nonnegative()

    def for_budget(self, steps: Scalar) -> Self:
        def counted(own: Scalar) -> Scalar:
            with lenient():
                xp = (share := own * steps).__array_namespace__()
                return xp.where((own > 0) & (own < 1), xp.maximum(share, 1), own)[()]

        return super().for_budget(steps).replace(steps=map_known(counted, self.steps))

    def __call__(self, count: Any) -> Array:
        if isinstance(self.steps, float) and 0 < self.steps < 1:
            raise _no_budget("Warmup")
        return super().__call__(count)

    def formula(self, k: Array) -> Array:
        return self.lr * (k + 1) / jnp.maximum(self.steps, k + 1)


def _as_length(name: str, steps: Any) -> Any:
    return None if steps is None else as_number(name, steps, lambda v: v > 0, "above 0")


class WarmupCosine(Curve):
    """A line from 0 up to `lr` at k = warmup, half a cosine wave down to `end` at k = steps, and then `end`.

    Without `steps` it spans each run's budget, with any steps that its `state` has made. A `warmup` below 1 is a share.

    >>> schedule = WarmupCosine(1.0, steps=110, warmup=10)
    >>> [round(float(schedule(k)), 2) for k in (0, 10, 60, 110)]
    [0.0, 1.0, 0.5, 0.0]
    """

    lr: Scalar = nonnegative()
    steps: Scalar | None = field(None, convert=_as_length)
    warmup: Scalar = nonnegative(0)
    end: Scalar = nonnegative(0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if (pair := closest(self.warmup, self.steps)) and np.any(pair[0] >= np.maximum(pair[1], 1)):
            raise ValueError(
                f"WarmupCosine's warmup must be below steps, which counts it too and is by default the budget, but "
                f"warmup is {pair[0]} and steps is {pair[1]}. A warmup below 1 is a share of the steps."
            )

    def for_budget(self, steps: Scalar) -> Self:
        if self.steps is not None:
            return self
        return dataclasses.replace(self, steps=steps if isinstance(steps, jax.core.Tracer) else max(steps, 1))

    def ending(self, last: int) -> End | None:
        lr, steps, end = np.broadcast_arrays(self.lr, np.ceil(np.array(self.steps, ndmin=1)), self.end)
        ended = (steps <= last) & (end <= NEGLIGIBLE * lr) & (lr > 0)
        return min(map(End, steps[ended].astype(int).tolist(), end[ended].tolist()), default=None)

    def formula(self, k: Array) -> Array:
        if self.steps is None:
            raise _no_budget("WarmupCosine")
        warmup = jnp.where((self.warmup > 0) & (self.warmup < 1), self.warmup * self.steps, self.warmup)
        rising = k < warmup
        done = jnp.minimum((k - warmup) / jnp.maximum(self.steps - warmup, 1e-6), 1)
        falling = self.end + (self.lr - self.end) * (1 + jnp.cos(np.pi * done)) / 2
        return jnp.where(rising, self.lr * k / jnp.where(rising, warmup, 1), falling)


class ExponentialDecay(ScaledRate):
    """lr * factor^(k / every).

    >>> schedule = ExponentialDecay(1.0, factor=0.5, every=10)
    >>> [round(float(schedule(k)), 2) for k in (0, 10, 20)]
    [1.0, 0.5, 0.25]
    """

    factor: Scalar = number(holds=lambda v: (v > 0) & (v <= 1), wanted="above 0 and at most 1")
    every: Scalar = positive(1)

    def formula(self, k: Array) -> Array:
        return self.lr * jnp.exp(k / self.every * jnp.log(self.factor))


class InverseTime(ScaledRate):
    """lr / (1 + k / timescale): the decay that gives SGD a gap of 1 / k on a strongly convex loss.

    >>> schedule = InverseTime(1.0, timescale=10)
    >>> [round(float(schedule(k)), 2) for k in (0, 10, 30)]
    [1.0, 0.5, 0.25]
    """

    timescale: Scalar = positive(1)

    def formula(self, k: Array) -> Array:
        return self.lr / (1 + k / self.timescale)


class InverseSqrt(ScaledRate):
    """lr / sqrt(1 + k / timescale): with `Averaged`, the decay that gives a gap of 1 / sqrt(k) on a convex loss.

    >>> schedule = InverseSqrt(1.0)
    >>> [round(float(schedule(k)), 2) for k in (0, 3, 15)]
    [1.0, 0.5, 0.25]
    """

    timescale: Scalar = positive(1)

    def formula(self, k: Array) -> Array:
        return self.lr / jnp.sqrt(1 + k / self.timescale)


class Silver(ScaledRate):
    """Altschuler and Parrilo 2023: lr * (1 + rho^(v - 1)), where 2^v is the largest power of two dividing k + 1.

    rho is 1 + sqrt(2). With lr = 1 / L, plain gradient descent has a gap of order N^-1.27 after N = 2^j - 1 steps.
    In between, the loss rises at times.

    >>> schedule = Silver(1.0)
    >>> [round(float(schedule(k)), 2) for k in (0, 1, 2, 3)]
    [1.41, 2.0, 1.41, 3.41]
    """

    def __call__(self, count: Any) -> Array:
        count = jnp.asarray(count).astype(jnp.int32)  # as a float32, a large count would lose its low bits
        return super().__call__(jax.lax.population_count(count & ~(count + 1)))

    def formula(self, v: Array) -> Array:
        return self.lr * (1 + jnp.exp((v - 1) * math.asinh(1)))


def _no_budget(name: str) -> ValueError:
    return ValueError(f"This {name} depends on the budget, which only minimize and sweep know. Give it steps.")
