"""Finds the step at which a rule's learning rate stops changing, without compiling anything."""

from __future__ import annotations

import bisect
import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.core.numpy_eval import evaluate
from gdjax.pytree import Record
from gdjax.rules.optax_bridge import OptaxRule
from gdjax.rules.schedule import Schedule, as_rate
from gdjax.rules.schedules import Curve

SAMPLES = 129  # steps at which a schedule is read
FLOOR = 0.01  # of its peak, below which a rate that has stopped changing has ended
RATE_NAMES = ("lr", "learning_rate", "step_size_fn")
LIBRARIES = ("optax.", "gdjax.")  # whose closures are searched


class End(NamedTuple):
    step: int  # the first from which the rate stays as it is
    rate: float


def rate_schedules(node: Any, name: str = "") -> Iterator[Schedule]:
    """The schedules of a rule's learning rates, with those that an optax optimizer has closed over."""
    if name in RATE_NAMES and callable(schedule := getattr(node, "schedule_fn", node)):
        yield as_rate(name, schedule)
        return
    children: Any = ()
    if isinstance(node, OptaxRule):
        children = {"factory": node.factory, **node.numbers, **node.options.tree}.items()
    elif isinstance(node, Record | dict):
        children = (vars(node) if isinstance(node, Record) else node).items()
    elif isinstance(node, tuple | list):
        children = (("", child) for child in node)
    elif inspect.isfunction(node) and str(node.__module__).startswith(LIBRARIES) and "init" not in node.__name__:
        children = zip(node.__code__.co_freevars, (cell.cell_contents for cell in node.__closure__ or ()))
    for key, child in children:
        yield from rate_schedules(child, key)


def earliest_end(schedule: Schedule, last: int, by: int | None = None) -> End | None:
    """Where `schedule` falls for good to 0, or to a small floor, up to step `last`, if that can be found out.

    An end after step `by` is not looked for. The schedule's numbers may be vectors, with an entry for each run. A
    rate that is 0 throughout never ends.
    """
    numbers, treedef = jax.tree.flatten(schedule)
    with contextlib.suppress(NotImplementedError, jax.errors.TracerArrayConversionError), np.errstate(all="ignore"):
        closed = (_built_in_jaxpr if _is_built_in(schedule) else _jaxpr)(treedef, jax.enable_x64.value)

        def rates(steps: Any) -> np.ndarray:
            """A row for each run."""
            (values,) = evaluate(closed, steps, *(np.asarray(number).reshape(-1, 1) for number in numbers))
            return np.atleast_2d(abs(values) + np.zeros_like(steps))

        if by is not None and np.ptp(rates(np.array([by, last])), axis=1).all():
            return None
        steps = np.concatenate([np.linspace(0, last, SAMPLES), np.geomspace(1, max(last, 1), SAMPLES).clip(max=last)])
        steps = np.unique(steps.round().astype(np.int32))
        sampled = rates(steps)
        final, peak = sampled[:, -1], sampled.max(axis=1)
        ended = (final <= FLOOR * peak) & (peak > 0)
        if not ended.any():
            return None
        settled = len(steps) - np.argmax(sampled[:, ::-1] != final[:, None], axis=1)
        run = int(np.where(ended, settled, len(steps)).argmin())
        between = range(steps[settled[run] - 1] + 1, steps[settled[run]] + 1)
        place = bisect.bisect_left(between, True, key=lambda step: rates(step)[run, 0] == final[run])
        return End(between[min(place, len(between) - 1)], float(final[run]))
    return None


def _jaxpr(treedef: Any, x64: bool) -> Any:
    number = jax.ShapeDtypeStruct((), np.float64 if x64 else np.float32)
    read = jax.make_jaxpr(lambda count, *numbers: treedef.unflatten(numbers)(count))
    return read(jax.ShapeDtypeStruct((), np.int32), *[number] * treedef.num_leaves)


_built_in_jaxpr = functools.cache(_jaxpr)


def _is_built_in(node: Any) -> bool:
    """Whether it holds no code of the user's, which may change and must not be kept."""
    if not isinstance(node, Schedule):
        return True
    return type(node).__module__ == Curve.__module__ and all(map(_is_built_in, vars(node).values()))
