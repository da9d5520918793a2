"""What a learning rate may be: a number, or a function of the step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from jax import Array

from gdjax.pytree import REQUIRED, Record, as_number, field, static

Rate: TypeAlias = Any  # a number, a Schedule, a function of the step, or an Axis of those


class Schedule(Record):
    """A value that changes with the step. Its own numbers are leaves, so they can be swept."""

    def __call__(self, count: Array) -> Array:
        """The value for the update that follows `count` earlier ones."""
        raise NotImplementedError


class FunctionSchedule(Schedule):
    function: Callable[[Array], Array] = static()

    def __call__(self, count: Array) -> Array:
        return self.function(count)


def rate(default: Any = REQUIRED) -> Any:
    """A field for a learning rate."""
    return field(default, convert=_as_rate)


def _as_rate(name: str, value: Any) -> Any:
    if isinstance(value, Schedule):
        return value
    if callable(value):
        return FunctionSchedule(value)
    return as_number(name, value, lambda v: (v >= 0) & (v < np.inf), "finite and at least 0")
