"""Warns of mistakes in a loss that would give a wrong answer with no other sign."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp

from gdjax.core.jaxpr import ELEMENTWISE, called_jaxpr, flags_of, spread
from gdjax.core.partition import Buffer, Partition
from gdjax.core.tracing import Code, Traced
from gdjax.core.unstable import Literal, opened
from gdjax.core.weak import memoized
from gdjax.run.objective import Outputs

FLAT = ("stop_gradient", "sign", "floor", "ceil", "round")


def warn_if_flat(traced: Traced, parameters: int) -> None:
    if not _has_slope(traced.code, parameters):
        warnings.warn(
            "The loss depends on the parameters only through whole numbers or comparisons, or not at all, so its "
            "gradient is 0 everywhere. Minimize a smooth loss, and pass a measure such as accuracy in metrics.",
            stacklevel=2,
        )


@memoized(lambda code, parameters: (code.fingerprint, parameters))
def _has_slope(code: Code, parameters: int) -> bool:
    reached = set(code.arguments[:parameters])
    for eqn in code.jaxpr.eqns:
        if eqn.primitive.name not in FLAT and any(flags_of(eqn.invars, reached)):
            reached.update(var for var in eqn.outvars if jnp.issubdtype(getattr(var.aval, "dtype", int), jnp.inexact))
    return flags_of(code.jaxpr.outvars, reached)[0] or any(eqn.effects for eqn in code.jaxpr.eqns)


def warn_of_stored_keys(traced: Traced, partition: Partition, parameters: int) -> None:
    buffers = [role for role in partition.roles if isinstance(role, Buffer)]
    keys = [var for var, role in zip(traced.code.arguments[parameters:], buffers) if role.key_impl]
    if keys and spread(traced.code.jaxpr, traced.code.flags(keys))[0]:
        warnings.warn(
            "The loss draws from a key that is stored in the parameters, which never changes, so every step and every "
            "reported loss has the same noise. For dropout, use has_key=True and pass that key to the model.",
            stacklevel=2,
        )


def warn_of_statistics(traced: Traced, partition: Partition, parameters: int) -> None:
    """Warns of running statistics among the parameters, unless the loss updates those in place."""
    statistics, written = (
        partition.running_statistics(),
        Outputs(*traced.code.out_tree.unflatten(traced.code.jaxpr.outvars)).buffers,
    )
    given = traced.code.arguments[parameters:][: partition.buffer_count]
    if statistics and all(map(operator.is_, written or (), given)):
        warnings.warn(
            f"start{statistics[0]} is a running statistic of batch normalization, and the loss does not update it, so "
            "it will not suit the trained weights. With Flax linen or Equinox, pass such statistics as model_state=. "
            "If they are meant to stay fixed, let the loss close over them.",
            stacklevel=2,
        )


def warn_of_broadcast(traces: Mapping[str, Traced], parameters: int) -> None:
    """Warns if a column of shape (n, 1) meets a vector of shape (n,), one from the model and one from the data."""
    for traced in traces.values():
        if rows := _accidental_square(traced.code, parameters):
            warnings.warn(
                f"The loss combines an array of shape ({rows}, 1) with one of shape ({rows},), which compares every "
                f"row with every other in a ({rows}, {rows}) array. If that is a mistake, give the predictions and "
                "the targets one shape, with .ravel() on the column.",
                stacklevel=2,
            )
            return


@memoized(lambda code, parameters: (code.fingerprint, parameters))
def _accidental_square(code: Code, parameters: int) -> int:
    marks = {var: {"model"} for var in code.arguments[:parameters]}
    return _scan_for_square(code.jaxpr, marks)


def _scan_for_square(jaxpr: Any, marks: dict[Any, set[str]]) -> int:
    """Marks what depends on the "model", and what was "widened" from a vector, as a deliberate column is."""

    def of(var: Any) -> set[str]:
        return set() if isinstance(var, Literal) else marks.get(var, set())

    for eqn in jaxpr.eqns:
        name, found = eqn.primitive.name, set().union(*map(of, eqn.invars))
        if (inner := called_jaxpr(eqn)) is not None:
            marks.update(zip(opened(inner).invars, map(of, eqn.invars)))
            if rows := _scan_for_square(opened(inner), marks):
                return rows
            marks.update(zip(eqn.outvars, map(of, opened(inner).outvars)))
            continue
        if name in ("sub", "add", "mul", "div"):
            column, row = sorted(eqn.invars, key=lambda var: var.aval.shape, reverse=True)
            shape = column.aval.shape
            if len(shape) == 2 and shape[0] > 1 == shape[1] and row.aval.shape == shape[::-1]:
                natural = "widened" not in of(column) and "widened" in of(row)
                if natural and ("model" in of(column)) != ("model" in of(row)):
                    return int(shape[0])
        found = found if name in ELEMENTWISE and eqn.outvars[0].aval.ndim == 2 else found - {"widened"}
        if name in ("broadcast_in_dim", "reshape") and eqn.invars[0].aval.ndim == 1 and eqn.invars[0].aval.size > 1:
            found = found | {"widened"}
        marks.update(dict.fromkeys(eqn.outvars, found))
    return 0
