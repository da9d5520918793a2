"""Criteria that end a run."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import PyTree, Record, Scalar, nonnegative, number, static
from gdjax.run.status import Status

DEFAULT_METRIC = "default"  # val_loss where there is one, and else loss


@dataclasses.dataclass(frozen=True)
class Reading:
    """What a criterion sees at a check. Only what some criterion `needs` is sure to be there."""

    step: Array
    params: PyTree  # the trainable part of the solution
    values: Mapping[str, Any]  # "loss", "grad_norm", "step_size", "val_loss" and the metrics
    costs: Mapping[str, Array]  # those that can rank, signed so that lower is better
    stuck: Array  # working precision allows no further progress
    eps: float  # of the coarsest parameter
    scheduled: bool  # the rule's rate may be small now and larger later

    def __getitem__(self, name: str) -> Any:
        return self.values[name]


class Criterion(Record):
    """A test that can end a run. Subclasses write `fires`, or `start` and `check` if they remember anything."""

    status: ClassVar[Status] = Status.STALLED

    @property
    def needs(self) -> tuple[str, ...]:
        """The names that it looks up in a reading."""
        return ("loss",)

    def fires(self, reading: Reading) -> Array:
        raise NotImplementedError

    def start(self, zero: Array) -> PyTree:
        """The memory before the first check. `zero` has the dtype of the loss."""
        return ()

    def check(self, memory: PyTree, reading: Reading) -> tuple[Array, PyTree]:
        """Whether the run ends here, and the new memory."""
        return self.fires(reading), memory


class GradNorm(Criterion):
    """The gradient's Euclidean norm is at most `tol`."""

    status = Status.CONVERGED
    needs = ("grad_norm",)
    tol: Scalar = nonnegative()

    def fires(self, reading: Reading) -> Array:
        return _at_most(reading["grad_norm"], self.tol)


class LossBelow(Criterion):
    """The loss is at most `value`."""

    status = Status.TARGET_REACHED
    value: Scalar = number()

    def fires(self, reading: Reading) -> Array:
        return _at_most(reading["loss"], self.value)


class StepSize(Criterion):
    """The last step moved the parameters a Euclidean distance of at most `tol`.

    Under a schedule it waits until a step is shorter than an earlier one, so that a warm-up does not end the run.
    """

    needs = ("step_size",)
    tol: Scalar = nonnegative()

    def start(self, zero: Array) -> Array:
        return zero

    def check(self, longest: Array, reading: Reading) -> tuple[Array, Array]:
        size = reading["step_size"]
        warming = (size >= longest) & reading.scheduled
        return _at_most(size, self.tol) & ~warming, jnp.where(size < jnp.inf, jnp.maximum(longest, size), longest)


class Plateau(Criterion):
    """`metric` has not beaten its best by more than `min_delta` for `patience` checks in a row.

    The first `after` checks are a grace period, and are ignored.
    """

    patience: Scalar = number(holds=lambda v: (v >= 1) & (v == np.floor(v)), wanted="a whole number, at least 1")
    min_delta: Scalar = nonnegative(0.0)
    metric: str | None = static(None)
    after: Scalar = number(0, lambda v: (v >= 0) & (v < np.inf) & (v == np.floor(v)), "a whole number, at least 0")

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.metric or DEFAULT_METRIC,)

    def start(self, zero: Array) -> tuple[Array, Array]:
        """The best cost, and the checks since then. Those of the grace period count up to 0."""
        return zero + jnp.inf, zero - jnp.asarray(self.after).astype(zero.dtype)

    def check(self, memory: tuple[Array, Array], reading: Reading) -> tuple[Array, tuple[Array, Array]]:
        best, waited = memory
        cost = reading.costs[self.needs[0]]
        improved = (waited >= 0) & (cost < best - jnp.asarray(self.min_delta).astype(best.dtype))
        waited = jnp.where(improved, 0, waited + 1)
        return ~_at_most(waited + 0.5, self.patience), (jnp.where(improved, cost, best), waited)


class TimeLimit(Criterion):
    """The whole call, compilation included, has lasted `seconds`."""

    status = Status.TIMED_OUT
    seconds: float = static(convert=lambda name, value: _as_seconds(name, value))


class Stationary(Criterion):
    """The run is at a local minimum to working precision. This default needs no tolerance, and has no units.

    When the steps have become too small to matter, the run pauses for a second-order test. It passes if a Newton step
    would gain no more than the loss's rounding, and no direction that is flat or curves down leads lower.
    """

    status = Status.CONVERGED
    needs = ("grad_norm", "loss")

    def fires(self, reading: Reading) -> Array:
        return jnp.asarray(False)  # only the test can end the run


def _at_most(value: Array, limit: Scalar) -> Array:
    return value <= jnp.asarray(limit).astype(value.dtype)


def _as_seconds(name: str, value: Any) -> float:
    if not float(value) >= 0:
        raise ValueError(f"{name} must be at least 0, but is {value}.")
    return float(value)
