"""What a learning rate may be: a number, or a function of the step."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.core.tracing import Traced, trace
from gdjax.pytree import REQUIRED, PyTree, Record, Scalar, as_number, field, static
from gdjax.rules.selection import Pinned

Rate: TypeAlias = Any  # a number, a Schedule, a function of the step, or an Axis of those
R = TypeVar("R", bound=Record)

NEGLIGIBLE = 0.01  # of its peak. A rate that rests below this has ended; one above it is a chosen floor
SAMPLES = 128  # steps at which a function is read, in each of two spacings
RATE_NAMES = ("lr", "learning_rate", "step_size_fn")  # gdjax's and optax's


class End(NamedTuple):
    step: int  # the first from which the rate stays as it is
    rate: float


class Schedule(Record):
    """A value that changes with the step. Its own numbers are leaves, so they can be swept."""

    def __call__(self, count: Array) -> Array:
        """The value for the update that follows `count` earlier ones."""
        raise NotImplementedError

    def for_budget(self, steps: Scalar) -> Self:
        """This schedule for a run that will have made `steps` updates at its end."""
        return self.replace(**{name: with_budget(getattr(self, name), steps) for name in self.child_names})

    def ending(self, last: int) -> End | None:
        """Where it first falls for good to 0, or to a negligible rate, if that is by step `last`.

        Its numbers may be vectors, with an entry for each run.
        """
        steps, rates = _sampled(self, 0, last)
        final, peak = rates[:, -1:], rates.max(axis=1)
        ended = (final[:, 0] <= NEGLIGIBLE * peak) & (peak > 0)
        while ended.any():
            settled = len(steps) - np.argmax(rates[:, ::-1] != final, axis=1)
            run = np.where(ended, settled, len(steps)).argmin()
            before, after = steps[settled[run] - 1], steps[settled[run]]
            if after - before <= 1:
                rounding = np.finfo(rates.dtype).eps * peak[run]  # a fused multiply and add leaves this much of a 0
                return End(int(after), float(final[run, 0]) if final[run, 0] > rounding else 0.0)
            steps, rates = _sampled(self, before, after)
            ended = np.arange(len(ended)) == run
        return None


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


def with_budget(tree: PyTree, steps: Scalar) -> PyTree:
    """`tree`, with each schedule in it made for a run that will have made `steps` updates at its end."""

    def is_schedule(node: Any) -> bool:
        return isinstance(node, Schedule)

    return jax.tree.map(lambda node: node.for_budget(steps) if is_schedule(node) else node, tree, is_leaf=is_schedule)


def rate_schedules(node: Any, name: str = "") -> Iterator[Schedule]:
    """The schedules of a rule's learning rates, with those that an optax optimizer has closed over."""
    if name in RATE_NAMES and callable(schedule := getattr(node, "schedule_fn", node)):
        yield as_rate(name, schedule)
        return
    node = node.tree if isinstance(node, Pinned) else node
    children: Any = ()
    if isinstance(node, Record | dict):
        children = (vars(node) if isinstance(node, Record) else node).items()
    elif isinstance(node, tuple | list):
        children = (("", child) for child in node)
    elif inspect.isfunction(node) and str(node.__module__).startswith("optax.") and "init" not in node.__name__:
        children = zip(node.__code__.co_freevars, (cell.cell_contents for cell in node.__closure__ or ()))
    for key, child in children:
        yield from rate_schedules(child, key)


def _sampled(schedule: Schedule, first: int, last: int) -> tuple[np.ndarray, np.ndarray]:
    """Some steps from `first` to `last`, and a row of the rates at those steps for each run."""
    offsets = np.concatenate([np.linspace(0, last - first, SAMPLES), np.geomspace(1, last - first + 1, SAMPLES) - 1])
    steps = np.sort(first + offsets.round()).astype(np.int32)
    leaves, treedef = jax.tree.flatten(schedule)
    runs, *numbers = np.broadcast_arrays(np.zeros(1), *leaves)

    def read(numbers: list[Array], steps: Array) -> Array:
        return jax.vmap(lambda numbers: jax.vmap(treedef.unflatten(numbers))(steps), axis_size=len(runs))(numbers)

    traced = trace(read, numbers, steps)
    with jax.ensure_compile_time_eval():
        return steps, abs(np.asarray(_evaluate(traced, numbers, steps)))


_evaluate = jax.jit(Traced.__call__)  # which compiles once for all functions that compute the same thing
