"""Sets that `Constrained` keeps the parameters in."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import REQUIRED, Column, Deferred, PyTree, Scalar, number, one_run, real_dtype, static
from gdjax.rules.prox.blocks import axis_field, blockwise, kept, length, row_total, share, times
from gdjax.rules.prox.term import Constraint, ProxProperties, is_scalar, numbers
from gdjax.rules.selection import closest


def _size(default: float) -> Any:
    return number(default, lambda v: (v > 0) & (v < np.inf), "finite and above 0")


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
    def form(self) -> ProxProperties:
        return ProxProperties(leafwise=True, weighted=True, piecewise=True, box=True)

    def bounds(self, x: PyTree) -> tuple[PyTree, PyTree]:
        self.require_real(x)
        return self.each("lo", x, -np.inf), self.each("hi", x, np.inf)

    def prox(self, x: PyTree, step: PyTree) -> PyTree:
        # Unlike `clip`, this does not halve the derivative of a point that sits on a bound.
        return jax.tree.map(lambda x, lo, hi: jnp.where(x <= lo, lo, jnp.where(x >= hi, hi, x)), x, *self.bounds(x))

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        def free(x: Array, g: Array, lo: Array, hi: Array) -> Array:
            return jnp.where(((x <= lo) & (g > 0)) | ((x >= hi) & (g < 0)), 0, g)

        return jax.tree.map(free, x, g, *self.bounds(x))

    def confine(self, x: PyTree, slope: PyTree, moved: PyTree) -> PyTree:
        def hold(x: Array, slope: Array, moved: Array, lo: Array, hi: Array) -> Array:
            return jnp.where(((x <= lo) | (x >= hi)) & (slope == 0), x, moved)

        return self.project(jax.tree.map(hold, x, slope, moved, *self.bounds(x)))


def _known(bound: PyTree) -> list[tuple[Any, Any]]:
    pairs = jax.tree.leaves_with_path(bound, is_leaf=lambda node: isinstance(node, Deferred))
    return [(path, leaf) for path, leaf in pairs if isinstance(leaf, Column | np.ndarray | np.generic)]


class Ball(Constraint):
    """|x| <= radius in the Euclidean norm: of all the parameters together, or of each line along `axis`."""

    radius: Scalar = _size(1.0)
    axis: int | None = axis_field()

    @property
    def form(self) -> ProxProperties:
        return ProxProperties(leafwise=self.axis is not None, weighted=True, shrinks=True)

    def prox(self, x: PyTree, step: PyTree) -> PyTree:
        def radial(x: Array) -> Array:
            radius = self._radius(x)
            return times(radius / jnp.maximum(length(x), radius), x)

        def weighted(x: Array, step: Array) -> Array:
            stiffness = 1 / _relative(step)
            return radial(x * kept(x * stiffness / self._radius(x), stiffness))

        if is_scalar(step):
            return blockwise(self.name, radial, self.axis, x)
        return blockwise(self.name, weighted, self.axis, x, self.steps(x, step))

    def project(self, x: PyTree) -> PyTree:
        def settle(x: Array, z: Array) -> Array:
            return _unless(length(x) <= self._radius(x) * (1 + _rounding(x)), x, z)

        return blockwise(self.name, settle, self.axis, x, super().project(x))

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        def tangent(x: Array, g: Array) -> Array:
            norm = length(x)
            normal = share(x, norm)
            touches = norm >= self._radius(x) * (1 - 4 * _rounding(x))
            return g - times(jnp.where(touches, jnp.minimum(row_total((normal.conj() * g).real), 0), 0), normal)

        return blockwise(self.name, tangent, self.axis, x, g)

    def _radius(self, x: Array) -> Array:
        return jnp.asarray(self.radius).astype(real_dtype(x))


class Simplex(Constraint):
    """x >= 0 and sum(x) = total: for all the parameters together, or for each line along `axis`."""

    total: Scalar = _size(1.0)
    axis: int | None = axis_field()

    @property
    def form(self) -> ProxProperties:
        return ProxProperties(leafwise=self.axis is not None, weighted=True)

    def prox(self, x: PyTree, step: PyTree) -> PyTree:
        def cut(x: Array, s: Array) -> Array:
            """max(x - level * s, 0), at the level where that has the right sum (Held, Wolfe and Crowder 1974)."""
            total = jnp.asarray(self.total).astype(x.dtype)
            _, xs, ss = jax.lax.sort((-x / s, x, s), num_keys=1)
            level = jnp.max((xs.cumsum(-1) - total) / ss.cumsum(-1), -1, keepdims=True)
            z = jax.nn.relu(x - level * s)
            return z * (total / row_total(z))

        def even(x: Array) -> Array:
            return cut(x - x.max(-1, keepdims=True), jnp.ones_like(x))  # or a far point would swallow the total

        self.require_real(x)
        if is_scalar(step):
            return blockwise(self.name, even, self.axis, x)
        return blockwise(self.name, lambda x, s: cut(x, _relative(s)), self.axis, x, self.steps(x, step))

    def project(self, x: PyTree) -> PyTree:
        def settle(x: Array, z: Array) -> Array:
            close = abs(row_total(x) / jnp.asarray(self.total).astype(x.dtype) - 1) <= _rounding(x)
            return _unless(close & (x >= 0).all(-1, keepdims=True), x, z)

        return blockwise(self.name, settle, self.axis, x, super().project(x))

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        def tangent(x: Array, g: Array) -> Array:
            # The level is the mean of g over the support and over the zero entries that lie below that mean.
            inside = x > 0
            ranked = jax.lax.sort((jnp.where(inside, -jnp.inf, g), g), num_keys=1)[1]
            count = jnp.ones_like(g).cumsum(-1)
            means = jnp.where(count >= row_total(inside.astype(g.dtype)), ranked.cumsum(-1) / count, jnp.inf)
            excess = g - means.min(-1, keepdims=True)
            return jnp.where(inside, excess, jnp.minimum(excess, 0))

        return blockwise(self.name, tangent, self.axis, x, g)


def _rounding(x: Array) -> float:
    return 4 * float(jnp.finfo(x.dtype).eps)


def _unless(inside: Array, x: Array, projected: Array) -> Array:
    """`projected`, or `x` itself if it is inside but for rounding, so that a continued run equals an unbroken one."""
    return jnp.where(inside, jax.lax.stop_gradient(x) + (projected - jax.lax.stop_gradient(projected)), projected)


def _relative(step: Array) -> Array:
    """The steps, normalized.

    A projection depends only on their ratios, and they are all 0 when the learning rate is.
    """
    return jnp.maximum(share(step, step.max(-1, keepdims=True)), 1e-12)


class Projection(Constraint):
    """The user's own convex set. `function(params)` returns its nearest point, as `optax.projections` do."""

    function: Callable[[PyTree], PyTree] = function()

    def prox(self, x: PyTree, step: PyTree) -> PyTree:
        return shaped_like("Projection's function", self.function(x), x)


def shaped_like(name: str, result: PyTree, x: PyTree) -> PyTree:
    """What a user's function made of `x`, checked, and in the dtypes of `x`."""
    found, wanted = (jax.tree.map(jnp.shape, tree) for tree in (result, x))
    if jax.tree.flatten(found) != jax.tree.flatten(wanted):
        raise ValueError(f"{name} must return the shapes it is given, {wanted}, but returned {found}.")
    return jax.tree.map(lambda new, old: jnp.asarray(new).astype(old.dtype), result, x)
