"""A loss together with what is known about it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import PyTree, as_number


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """Solve it with `gd.minimize(p.loss, p.start, data=p.data)`, or restart it with `gd.sweep(p.loss, p.init, ...)`.

    The facts are held in float64 on the host, and the loss computes in the dtype of its argument.
    """

    name: str
    loss: Callable[..., Array]
    start: PyTree  # the customary starting point
    minimum: float | None  # the global minimum's value; None for a size that nobody tabulated
    minimizers: tuple[PyTree, ...] = ()  # where it is reached; empty if those points form a continuum
    data: PyTree = None
    box: tuple[Any, Any] | None = None  # the customary region, as (low, high)
    smoothness: float | None = None  # L: no curvature exceeds it
    strong_convexity: float | None = None  # mu: no curvature is below it. 0 if only convex, None if not even that
    lipschitz: float | None = None  # G: no gradient is longer

    def init(self, key: Array) -> PyTree:
        """A random start: uniform in `box` if there is one, and else standard normal."""
        leaves, treedef = jax.tree.flatten(self.start)
        keys = jax.random.split(key, len(leaves))
        if self.box is None:
            return jax.tree.unflatten(treedef, [jax.random.normal(k, np.shape(a)) for k, a in zip(keys, leaves)])
        low, high = (np.broadcast_to(np.asarray(side, float), np.shape(self.start)) for side in self.box)
        return jax.random.uniform(keys[0], low.shape, minval=low, maxval=high)

    @property
    def distance(self) -> float:
        """R: how far `start` is from the nearest minimizer."""
        if not self.minimizers:
            raise ValueError(f"{self.name} lists no minimizer to measure a distance to.")
        squares = (jax.tree.map(lambda a, b: np.sum((a - b) ** 2), self.start, x) for x in self.minimizers)
        return float(np.sqrt(min(sum(jax.tree.leaves(square)) for square in squares)))

    def __repr__(self) -> str:
        facts = {name: getattr(self, name) for name in ("minimum", "smoothness", "strong_convexity", "lipschitz")}
        shown = (f", {name}={value:.9g}" for name, value in facts.items() if value is not None)
        return f"Problem({self.name!r}{''.join(shown)})"


def of_array(name: str, formula: Callable[..., Array], start: Any, minimum: float | None, **facts: Any) -> Problem:
    """A problem in one array. Its loss refuses another shape, which would broadcast or be clipped in silence."""
    start = np.asarray(start, float)

    def loss(x: Any, *batch: PyTree) -> Array:
        x = as_float(x)
        if x.shape != start.shape:
            raise ValueError(f"{name} takes an array of shape {start.shape}, but was given {x.shape}.")
        return formula(x, *batch)

    minimizers = tuple(np.asarray(x, float) for x in facts.pop("minimizers", ()))
    return Problem(name, loss, start, minimum, minimizers, **facts)


def as_float(x: Any) -> Array:
    x = jnp.asarray(x)
    return x if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(float)


def at_least(name: str, value: Any, least: float) -> float:
    return float(as_number(name, value, lambda v: (v >= least) & (v < np.inf), f"finite and at least {least:g}"))


def above_zero(name: str, value: Any) -> float:
    return float(as_number(name, value, lambda v: (v > 0) & (v < np.inf), "finite and above 0"))
