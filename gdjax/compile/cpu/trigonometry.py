"""float32 sine and cosine that fill the CPU's vector units. Before JAX 0.12, XLA takes one number at a time."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

FEWEST = 16  # entries, which fill one vector
LIMIT = 8192  # up to which a count of quarter turns times the first two parts below is exact
QUARTER_TURN = (201 / 2**7, 2029 / 2**22, math.pi / 2 - 201 / 2**7 - 2029 / 2**22)


def by_series(eqn: Any) -> Callable[[Array], Array] | None:
    name = eqn.primitive.name
    if name not in ("sin", "cos") or eqn.outvars[0].aval.dtype != np.float32 or eqn.outvars[0].aval.size < FEWEST:
        return None
    return functools.partial(sine_or_cosine, name)


def sine_or_cosine(name: str, x: Array) -> Array:
    """The sine or cosine of `x`, to about 1e-7. Each entry's value depends on that entry alone."""
    large = abs(x) > LIMIT

    def with_library() -> Array:
        return jnp.where(large, getattr(lax, name)(x), _by_series(name, x))

    return lax.cond(large.any(), with_library, lambda: _by_series(name, x))


def _by_series(name: str, x: Array) -> Array:
    turns = lax.floor(x * np.float32(2 / math.pi) + 0.5)
    for part in QUARTER_TURN:  # Cody and Waite's reduction
        x = x - turns * np.float32(part)
    square, quadrant = x * x, turns.astype(jnp.int32) + (name == "cos") * 1
    sine = x + x * square * _alternating(square, (3, 5, 7, 9))
    cosine = 1 + square * _alternating(square, (2, 4, 6, 8, 10))
    value = jnp.where(quadrant & 1 == 0, sine, cosine)
    return jnp.where(quadrant & 2 == 0, value, -value)


def _alternating(square: Array, orders: tuple[int, ...]) -> Array:
    """-1/a! + square/b! - square^2/c! ..."""
    total = jnp.zeros_like(square)
    for order in reversed(orders):
        total = -(np.float32(1 / math.factorial(order)) + square * total)
    return total
