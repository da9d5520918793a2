"""Looks for two common mistakes in a loss, either of which would give a wrong answer with no sign."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal

from gdjax.engine.blueprint import cached
from gdjax.engine.primitives import ELEMENTWISE, called_jaxpr
from gdjax.pytree import PyTree, one_run
from gdjax.run.objective import Loss
from gdjax.run.problem import Origin
from gdjax.run.tracing import Code, Traced
from gdjax.solve.functions import Signature

PROBE_ROWS = 16


def check_reduction(
    function: Callable[..., Any], signature: Signature, loss: Loss, origin: Origin, data: PyTree
) -> None:
    """Refuses a loss that does not combine its rows as `reduction` says, from its values on 1, 2 and 3 copies."""
    codes = tuple(traced.code for traced in loss.traces.values())
    one, two, three = cached(("copies", codes), lambda: _on_copies(function, signature, origin, data))
    gain, slack = two - one, 0.25 if signature.key is not None else 0.02
    adds_up = abs(gain) > 0.02 * abs(one) and abs(three - two - gain) < slack * abs(gain)
    if loss.reduction == "mean" and adds_up and abs(gain) > (0.5 if signature.key is not None else 0) * abs(one):
        raise ValueError(
            f"The loss grows with the number of rows ({one:.4g} on a batch, {two:.4g} on that batch doubled), but "
            "reduction is 'mean'. Pass reduction='sum', or take the mean over rows."
        )
    if loss.reduction == "sum" and abs(two - 2 * one) > 2 * slack * max(abs(one), abs(gain)):
        raise ValueError(
            f"The loss is not a sum over rows ({one:.4g} on a batch, {two:.4g} on that batch doubled), but reduction "
            "is 'sum'. Use reduction='mean' for a mean, and Penalized for a term that does not depend on the rows."
        )


def _on_copies(function: Callable[..., Any], signature: Signature, origin: Origin, data: PyTree) -> list[float]:
    """NaN if the loss cannot be tried this way, which refuses nothing."""
    rng = np.random.default_rng(0)

    def known(leaf: Any, rows: slice | tuple[()] = ()) -> Any:
        """A stand-in where the value is random or traced, since drawing it would cost a compilation."""
        if not isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer):
            return np.asarray(leaf)[rows] if rows != () else leaf
        shape = leaf.shape if rows == () else (min(len(leaf), PROBE_ROWS), *leaf.shape[1:])
        return (rng.uniform(0.1, 1, shape) / math.prod(shape[:-1])).astype(leaf.dtype)

    def values(x: PyTree, riders: Any, args: Any, copies: list[PyTree]) -> list[Any]:
        key = None if signature.key is None else jax.random.key(0, impl=jax.random.key_impl(signature.key))
        return [signature.trace(function, batch)(x, riders, batch, args, key)[0] for batch in copies]

    with jax.core.eval_context():
        given = (signature.x, signature.riders) if origin.arrays is None else one_run(origin.arrays)
        x, riders, args = jax.tree.map(known, (*given, one_run(signature.args.arrays)))
        batch = jax.tree.map(lambda leaf: known(leaf, slice(PROBE_ROWS)), one_run(data))
        copies = [jax.tree.map(lambda rows, n=n: np.concatenate([rows] * n), batch) for n in (1, 2, 3)]
        try:
            quick = jax.jit(values, compiler_options={"xla_backend_optimization_level": 0})
            return [float(value) for value in quick(x, riders, args, copies)]
        except Exception:
            return [math.nan] * 3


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


@functools.lru_cache(maxsize=256)
def _accidental_square(code: Code, parameters: int) -> int:
    marks = {var: {"model"} for var in code.jaxpr.invars[:parameters]}
    return _scan_for_square(code.jaxpr, marks)


def _scan_for_square(jaxpr: Any, marks: dict[Any, set[str]]) -> int:
    """Marks what depends on the "model", and what was "widened" from a vector, as a deliberate column is."""

    def of(var: Any) -> set[str]:
        return set() if isinstance(var, Literal) else marks.get(var, set())

    for eqn in jaxpr.eqns:
        name, found = eqn.primitive.name, set().union(*map(of, eqn.invars))
        if (inner := called_jaxpr(eqn)) is not None:
            marks.update(zip(inner.jaxpr.invars, map(of, eqn.invars)))
            if rows := _scan_for_square(inner.jaxpr, marks):
                return rows
            marks.update(zip(eqn.outvars, map(of, inner.jaxpr.outvars)))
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
