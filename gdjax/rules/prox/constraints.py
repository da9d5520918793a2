"""The simplest sets that `Constrained` keeps the parameters in: a box, and the user's own."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import (
    REQUIRED,
    Column,
    Deferred,
    PyTree,
    one_run,
    static,
)
from gdjax.rules.prox.term import Bounds, Constraint, ProxProperties, clipped, numbers
from gdjax.rules.selection import closest


def function() -> Any:
    """A field for one of the user's functions."""

    def check(name: str, value: Any) -> Any:
        if not callable(value):
            raise TypeError(f"{name} must be a function, but is {value!r:.80}.")
        return value

    return static(REQUIRED, convert=check)


class Box(Constraint):
    """lo <= x <= hi. Each bound is a number, an array, or a tree of those; what is left out is unbounded."""

    lo: PyTree = numbers(None, lambda v: v < np.inf, "below infinity")
    hi: PyTree = numbers(None, lambda v: v > -np.inf, "above minus infinity")

    def __post_init__(self) -> None:
        super().__post_init__()
        for (below, lo), (above, hi) in itertools.product(_known(self.lo), _known(self.hi)):
            # A number bounds everything beneath its place in the tree; an array only what is at that very place.
            low, high = np.shape(one_run(lo)), np.shape(one_run(hi))
            covers = (above[: len(below)] == below and not low) or (below[: len(above)] == above and not high)
            pair = closest(lo, hi) if covers or (below, low) == (above, high) else None
            if pair and np.any(pair[0] > pair[1]):
                raise ValueError(f"Box's lo must not exceed hi, but lo is {pair[0]} where hi is {pair[1]}.")

    @property
    def properties(self) -> ProxProperties:
        return ProxProperties(leafwise=True, weighted=True, piecewise=True, box=True)

    def bounds(self, x: PyTree) -> Bounds:
        self.require_real(x)
        return self.each("lo", x, -np.inf), self.each("hi", x, np.inf)

    def prox(self, x: PyTree, step: PyTree) -> PyTree:
        return clipped(x, *self.bounds(x))

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        def free(x: Array, g: Array, lo: Array, hi: Array) -> Array:
            return jnp.where(((x <= lo) & (g > 0)) | ((x >= hi) & (g < 0)), 0, g)

        return jax.tree.map(free, x, g, *self.bounds(x))

    def piece(self, x: PyTree, slope: PyTree) -> Bounds:
        def edge(x: Array, slope: Array, own: Array, opposite: Array) -> Array:
            return jnp.where((x == opposite) & (slope == 0), opposite, own)  # an entry that a bound holds stays there

        lo, hi = self.bounds(x)
        return jax.tree.map(edge, x, slope, lo, hi), jax.tree.map(edge, x, slope, hi, lo)


def _known(bound: PyTree) -> list[tuple[Any, Any]]:
    pairs = jax.tree.leaves_with_path(bound, is_leaf=lambda node: isinstance(node, Deferred))
    return [(path, leaf) for path, leaf in pairs if isinstance(leaf, Column | np.ndarray | np.generic)]


class Projection(Constraint):
    """The user's own set. `function(params)` returns its nearest point, as `optax.projections` do."""

    function: Callable[[PyTree], PyTree] = function()

    def prox(self, x: PyTree, step: PyTree) -> PyTree:
        return shaped_like("Projection's function", self.function(x), x)


def shaped_like(name: str, result: PyTree, x: PyTree) -> PyTree:
    """What a user's function made of `x`, checked, and in the dtypes of `x`."""
    found, wanted = (jax.tree.map(jnp.shape, tree) for tree in (result, x))
    if jax.tree.flatten(found) != jax.tree.flatten(wanted):
        raise ValueError(f"{name} must return the shapes it is given, {wanted}, but returned {found}.")
    return jax.tree.map(lambda new, old: jnp.asarray(new).astype(old.dtype), result, x)
