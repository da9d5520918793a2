"""Tries a loss on a few rows, to see whether it combines them as `reduction` says."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.engine.blueprint import cached
from gdjax.engine.kernel import throwaway_options
from gdjax.engine.primitives import spread
from gdjax.engine.site import undebugged
from gdjax.pytree import PyTree, is_key, one_run
from gdjax.run.problem import KEY_KIND
from gdjax.run.tracing import Traced
from gdjax.solve.functions import Signature, batch_like

PIECE = 8  # rows


class Trial(NamedTuple):
    """The loss on two pieces of the data, on the first one doubled, and on the two together."""

    first: float
    second: float
    doubled: float
    joined: float
    eps: float

    def adds_up(self, reduction: str) -> bool:
        first, second, doubled, joined, eps = self
        factor, rounding = 2 if reduction == "sum" else 1, max(1e-5, 4 * eps) * (abs(first) + abs(second))
        return abs(doubled - factor * first) <= rounding >= abs(joined - factor * (first + second) / 2)


def trial_rows(count: int) -> np.ndarray:
    """The numbers of the rows in the two pieces, which come from all over the data."""
    return np.linspace(0, count - 1, 2 * PIECE).round().astype(int)


def adds_up(
    function: Callable[..., Any], traced: Traced, signature: Signature, start: PyTree, data: PyTree, reduction: str
) -> bool:
    """Whether the loss of many rows follows from those of their parts. Raises if `reduction` is the wrong one."""
    first, _, doubled, joined, _ = trial = _trial(function, traced, signature, start, data)
    if not math.isfinite(joined):
        return True  # nothing can be told, and the run itself will report the NaN
    said = f"({first:.4g} on a batch, {doubled:.4g} on that batch doubled), but reduction is {reduction!r}"
    noisy = signature.key is not None and spread(traced.code.jaxpr, traced.code.flags(traced.code.arguments[-1:]))[0]
    if reduction == "mean" and abs(doubled - 2 * first) < (0.3 if noisy else 0.1) * abs(first):
        raise ValueError(f"The loss grows with the number of rows {said}. Pass reduction='sum', or take a mean.")
    if reduction == "sum" and abs(doubled - first) < 0.1 * abs(first):
        raise ValueError(f"The loss is not a sum over rows {said}. Pass reduction='mean'.")
    return noisy or trial.adds_up(reduction)


def _trial(function: Callable[..., Any], traced: Traced, signature: Signature, start: PyTree, data: PyTree) -> Trial:
    rng = np.random.default_rng(0)

    def stand_in(like: Any) -> np.ndarray:
        return (rng.uniform(0.1, 1, like.shape) / math.prod(like.shape[:-1]) ** 0.5).astype(like.dtype)

    def known(leaf: Any) -> Any:
        """Drawing a random start would cost a compilation, and a traced value cannot be had at all."""
        return stand_in(leaf) if isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer) else leaf

    def pieces(array: Any) -> Any:
        if isinstance(array, jax.core.Tracer):
            return stand_in(batch_like(array, 2 * PIECE))
        rows = trial_rows(len(array))
        if is_key(array):
            return array[rows]
        on_host = not isinstance(array, jax.Array) or next(iter(array.devices())).platform == "cpu"
        return np.asarray(array)[rows] if on_host else np.asarray(array[rows])

    def trial(x: PyTree, riders: Any, args: Any, rows: PyTree) -> Any:
        key = None if signature.key is None else jax.random.key(0, impl=KEY_KIND)
        x = jax.tree.map(lambda leaf: leaf + 0.1 * jnp.asarray(stand_in(leaf)), x)  # at 0 all rows may look alike

        def on(picks: np.ndarray) -> Any:
            loss = signature.trace(function, batch_like(rows, picks.shape[1]))
            return jax.lax.map(
                lambda batch: loss(x, riders, batch, args, key)[0], jax.tree.map(lambda a: a[picks], rows)
            )

        order = np.arange(2 * PIECE)
        return jnp.concatenate([on(order.reshape(2, PIECE)), on(np.stack([order % PIECE, order]))])

    with jax.core.eval_context(), undebugged():
        given = jax.tree.map(known, (*one_run(start), one_run(signature.args.arrays)))
        arguments = *given, batch_like(data, 2 * PIECE)
        program = cached(("trial", traced.code, jax.tree.structure(arguments)), lambda: _compiled(trial, arguments))
        if program is None:
            return Trial(*[math.nan] * 5)
        values = np.asarray(program(*given, jax.tree.map(pieces, one_run(data))))
    return Trial._make([*values.astype(float).tolist(), float(jnp.finfo(values.dtype).eps)])


def _compiled(trial: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """None if the loss takes only some numbers of rows, or holds the user's own tracers."""
    try:
        traced = jax.jit(trial, compiler_options=throwaway_options()).trace(*arguments)
        return None if any(isinstance(c, jax.core.Tracer) for c in traced.jaxpr.consts) else traced.lower().compile()
    except Exception:
        return None
