"""What a learning rate may be: a number, or a function of the step."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import REQUIRED, Record, as_number, field, static

Rate: TypeAlias = Any  # a number, a Schedule, a function of the step, or an Axis of those
R = TypeVar("R", bound=Record)


class Schedule(Record):
    """A value that changes with the step. Its own numbers are leaves, so they can be swept."""

    def __call__(self, count: Array) -> Array:
        """The value for the update that follows `count` earlier ones."""
        raise NotImplementedError


class FunctionSchedule(Schedule):
    function: Callable[[Array], Array] = static()

    def __call__(self, count: Array) -> Array:
        with lenient():
            return self.function(count)


@contextlib.contextmanager
def lenient() -> Iterator[None]:
    """For calls into optax, which mixes dtypes and ranks freely. Its results are cast back afterwards."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def rate(default: Any = REQUIRED) -> Any:
    """A field for a learning rate, or for another number that may follow a schedule."""
    return field(default, convert=lambda name, value: None if value is default is None else as_rate(name, value))


def as_rate(name: str, value: Any) -> Any:
    if isinstance(value, Schedule):
        return value
    if isinstance(value, type):
        raise TypeError(f"{name} is the class {value.__name__}. Call it to make a schedule.")
    if callable(value):
        return FunctionSchedule(value)
    return as_number(name, value, lambda v: (v >= 0) & (v < np.inf), "finite and at least 0")


def numbers_at(record: R, count: Array, dtype: np.dtype) -> R:
    """`record` with its schedules read at `count`, and its own numbers as arrays of `dtype`."""
    values = {name: getattr(record, name) for name in record.child_names}
    values = {name: value(count) if isinstance(value, Schedule) else value for name, value in values.items()}
    numbers = (jax.Array, np.ndarray, np.generic, float, int)
    values = {name: value for name, value in values.items() if isinstance(value, numbers)}
    for name, value in values.items():
        if np.ndim(value) > np.ndim(count):  # it would be spread over the parameters' last axis, if it happened to fit
            raise ValueError(
                f"{type(record).__name__}'s {name} must be one number, but has shape {np.shape(value)}. To try several "
                "values, use gd.sweep with a gd.Axis; for one value a leaf, use gd.Grouped."
            )
    return record.replace(**{name: jnp.asarray(value).astype(dtype) for name, value in values.items()})
