"""Criteria that end a run."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import PyTree, Record, Scalar, nonnegative, number, static, tree_max
from gdjax.run.status import Status

DEFAULT_METRIC = "default"  # val_loss where there is one, and else loss


@dataclasses.dataclass(frozen=True)
class Reading:
    """What a criterion sees at a check. Only what some criterion `needs` is sure to be there."""

    step: Array
    params: PyTree  # the trainable part of the solution
    values: Mapping[str, Any]  # "loss", "grad_norm", "steepness", "step_size", "val_loss" and the metrics
    costs: Mapping[str, Array]  # those that can rank, signed so that lower is better
    stuck: Array  # working precision allows no further progress
    eps: float  # of the coarsest parameter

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
    """The last step moved the parameters a Euclidean distance of at most `tol`."""

    needs = ("step_size",)
    tol: Scalar = nonnegative()

    def fires(self, reading: Reading) -> Array:
        return _at_most(reading["step_size"], self.tol)


class Plateau(Criterion):
    """`metric` has not beaten its best by more than `min_delta` for `patience` checks in a row."""

    patience: Scalar = number(holds=lambda v: (v >= 1) & (v == np.floor(v)), wanted="a whole number, at least 1")
    min_delta: Scalar = nonnegative(0.0)
    metric: str | None = static(None)

    @property
    def needs(self) -> tuple[str, ...]:
        return (self.metric or DEFAULT_METRIC,)

    def start(self, zero: Array) -> tuple[Array, Array]:
        return zero + jnp.inf, zero

    def check(self, memory: tuple[Array, Array], reading: Reading) -> tuple[Array, tuple[Array, Array]]:
        best, waited = memory
        cost = reading.costs[self.needs[0]]
        improved = cost < best - jnp.asarray(self.min_delta).astype(best.dtype)
        waited = jnp.where(improved, 0, waited + 1)
        return ~_at_most(waited + 0.5, self.patience), (jnp.where(improved, cost, best), waited)


class TimeLimit(Criterion):
    """The whole call, compilation included, has lasted `seconds`."""

    status = Status.TIMED_OUT
    seconds: float = static(convert=lambda name, value: _as_seconds(name, value))


class Stationary(Criterion):
    """The default gradient test, which needs no tolerance. It reads the steepness, max |g_i| * max(1, |x_i|).

    No one yardstick can be trusted. The number 1 suits only a loss of that scale, the loss may hold a constant, and
    the steepest gradient so far is huge after a bad start. So a run that still improves must be flat by all three,
    to about eps**0.7. One that has stopped improving may pass by two, to about sqrt(eps).
    """

    status = Status.CONVERGED
    needs = ("steepness", "loss")

    def start(self, zero: Array) -> tuple[Array, ...]:
        return zero + jnp.nan, zero, zero + jnp.inf, zero + jnp.inf, zero

    def check(self, memory: tuple[Array, ...], reading: Reading) -> tuple[Array, tuple[Array, ...]]:
        first_loss, steepest, flattest, lowest, waited = memory
        steepness, loss = reading["steepness"], reading["loss"]
        first_loss, steepest = jnp.where(jnp.isnan(first_loss), loss, first_loss), jnp.maximum(steepest, steepness)
        # Momentum and Adam jitter at a minimum for ever, and so are never stuck.
        waited = jnp.where((steepness < flattest) | (loss < lowest), 0, waited + 1)
        settled = reading.stuck | (waited >= 64 + jnp.asarray(reading.step).astype(waited.dtype) / 16)

        def flat_for_loss(tol: Scalar) -> Array:
            """A move of 1 would change the loss by this share at most, or a move of `tol` would bring it to 0."""
            return (steepness <= tol * abs(loss)) | ((loss > 0) & (loss <= tol * steepness))

        fine, coarse = sorted((reading.eps, float(jnp.finfo(jnp.float32).eps)))
        loose, unit = reading.eps**0.5, jnp.minimum(steepest, 1)
        early = (steepness <= fine**0.7 * unit) & flat_for_loss(reading.eps**0.6)
        # An entry whose slope has never halved may only be in large units, and a search can still find that out.
        early &= ~jnp.asarray(reading.values.get("lagging", False))
        # A large loss sets the scale only as far as the run has seen it fall.
        seen = jnp.maximum(loose, coarse**0.5 * jnp.minimum(steepest, first_loss - loss))
        share = jnp.where(reading.stuck, coarse**0.7, reading.eps**0.7)  # a hard fit loses half of float64's digits
        late = (steepness <= loose * unit) | ((steepness <= seen) & flat_for_loss(share))
        memory = first_loss, steepest, jnp.minimum(flattest, steepness), jnp.minimum(lowest, loss), waited
        # Far enough out the gradient of a loss such as -log(x) underflows to 0.
        extent = tree_max(jax.tree.map(abs, reading.params))
        return (early | (settled & late)) & (extent < float(jnp.finfo(extent.dtype).max) ** 0.5), memory


def _at_most(value: Array, limit: Scalar) -> Array:
    return value <= jnp.asarray(limit).astype(value.dtype)


def _as_seconds(name: str, value: Any) -> float:
    if not float(value) >= 0:
        raise ValueError(f"{name} must be at least 0, but is {value}.")
    return float(value)
