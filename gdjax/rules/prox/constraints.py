"""Sets that `Constrained` keeps the parameters in."""

from __future__ import annotations

import functools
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
    Scalar,
    as_number,
    field,
    flatten,
    number,
    one_run,
    ratio,
    real_dtype,
    static,
)
from gdjax.rules.prox.blocks import axis_field, blockwise, divided, length, row_total, times, trust_region_factor
from gdjax.rules.prox.term import Bounds, Constraint, ProxProperties, clipped, is_scalar, numbers
from gdjax.rules.selection import closest


def _size(default: float) -> Any:
    return number(default, lambda v: (v > 0) & (v < np.inf), "finite and above 0")


def _as_cap(name: str, cap: Any) -> Any:
    return None if cap is None else as_number(name, cap, lambda v: v > 0, "above 0")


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


class _Blockwise(Constraint):
    """A set for all the parameters together, or for each line along `axis`. Its hooks work along the last axis."""

    @property
    def properties(self) -> ProxProperties:
        return ProxProperties(leafwise=self._axis is not None, weighted=True)

    def nearest(self, x: Array) -> Array:
        raise NotImplementedError

    def nearest_weighted(self, x: Array, step: Array) -> Array:
        """The z in the set that minimizes sum((z - x)^2 / step)."""
        raise NotImplementedError

    def contains(self, x: Array) -> Array:
        """To rounding."""
        raise NotImplementedError

    def tangent(self, x: Array, g: Array) -> Array:
        """`g`, less the part that the set holds back at `x`."""
        raise NotImplementedError

    def measure(self, x: Array) -> tuple[Array, Scalar]:
        """The `sides` of each block."""
        raise NotImplementedError

    def sides(self, x: PyTree) -> tuple[Array, Array]:
        axis = self._axis
        blocks = [flatten(x)] if axis is None else [jnp.moveaxis(leaf, axis, -1) for leaf in jax.tree.leaves(x)]
        values, limits = zip(*map(self.measure, blocks))
        return flatten(values), jnp.full_like(flatten(values), limits[0])

    def prox(self, x: PyTree, step: PyTree) -> PyTree:
        def weighted(x: Array, step: Array) -> Array:
            # Only the ratios of the steps matter, and they are all 0 when the learning rate is.
            return self.nearest_weighted(x, jnp.maximum(divided(step, step.max(-1, keepdims=True)), 1e-12))

        return self._apply(self.nearest, x) if is_scalar(step) else self._apply(weighted, x, self.steps(x, step))

    def project(self, x: PyTree) -> PyTree:
        return self._apply(lambda x: _unless(self.contains(x), x, self.nearest(x)), x)

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        return self._apply(self.tangent, x, g)

    @property
    def _axis(self) -> int | None:
        return vars(self)["axis"]

    def _apply(self, hook: Callable[..., Array], x: PyTree, *others: PyTree) -> PyTree:
        return blockwise(self.name, hook, self._axis, x, *others)


class _Round(_Blockwise):
    radius: Scalar = _size(1.0)
    axis: int | None = axis_field()

    def measure(self, x: Array) -> tuple[Array, Scalar]:
        return row_total((x * x.conj()).real), self.radius**2


class Ball(_Round):
    """|x| <= radius in the Euclidean norm: of all the parameters together, or of each line along `axis`."""

    equality = False

    @property
    def properties(self) -> ProxProperties:
        return super().properties._replace(shrinks=True)

    def nearest(self, x: Array) -> Array:
        radius = _like(x, self.radius)
        return times(radius / jnp.maximum(length(x), radius), x)

    def nearest_weighted(self, x: Array, step: Array) -> Array:
        return self.nearest(x * trust_region_factor(x / step / _like(x, self.radius), 1 / step))

    def contains(self, x: Array) -> Array:
        return length(x) <= _like(x, self.radius) * (1 + _rounding(x))

    def tangent(self, x: Array, g: Array) -> Array:
        normal, touches = divided(x, length(x)), length(x) >= _like(x, self.radius) * (1 - 4 * _rounding(x))
        return g - times(jnp.where(touches, jnp.minimum(row_total((normal.conj() * g).real), 0), 0), normal)


class Sphere(_Round):
    """|x| = radius in the Euclidean norm: of all the parameters together, or of each line along `axis`.

    It is not convex, so a run finds a local minimum.
    """

    equality = True

    @property
    def properties(self) -> ProxProperties:
        return super().properties._replace(weighted=False)

    def nearest(self, x: Array) -> Array:
        x = jnp.where(length(x) == 0, 1, x)  # every point is as near to the centre
        return times(_like(x, self.radius) / length(x), x)

    def contains(self, x: Array) -> Array:
        return abs(length(x) / _like(x, self.radius) - 1) <= _rounding(x)

    def tangent(self, x: Array, g: Array) -> Array:
        normal = divided(x, length(x))
        return g - times(row_total((normal.conj() * g).real), normal)


class Simplex(_Blockwise):
    """0 <= x <= cap and sum(x) = total: for all the parameters together, or for each line along `axis`."""

    total: Scalar = _size(1.0)
    axis: int | None = axis_field()
    cap: Scalar | None = field(None, convert=_as_cap)
    equality = True

    @property
    def enclosure(self) -> Box:
        return Box(0).replace(hi=self.cap)

    def measure(self, x: Array) -> tuple[Array, Scalar]:
        return row_total(x), self.total

    def nearest(self, x: Array) -> Array:
        return self._nearest(x, jnp.ones_like(x), centred=True)

    def nearest_weighted(self, x: Array, step: Array) -> Array:
        return self._nearest(x, step, centred=False)

    def contains(self, x: Array) -> Array:
        inside = x >= 0 if self.cap is None else (x >= 0) & (x <= self._cap(x))
        return inside.all(-1, keepdims=True) & (abs(row_total(x) / _like(x, self.total) - 1) <= _rounding(x))

    def tangent(self, x: Array, g: Array) -> Array:
        """Minus the nearest direction to -g that sums to 0 and crosses no bound."""
        ones, lo, full = jnp.ones_like(g), jnp.where(x > 0, -jnp.inf, jnp.zeros_like(g)), None
        if self.cap is not None:
            full = _at_upper_bound(-g, ones, lo, jnp.where(x < self._cap(x), jnp.inf, jnp.zeros_like(g)), 0)
        return -_cut(-g, ones, 0, unbounded=x > 0, absent=full)

    def _apply(self, hook: Callable[..., Array], x: PyTree, *others: PyTree) -> PyTree:
        self.require_real(x)
        return super()._apply(hook, x, *others)

    def _cap(self, x: Array) -> Array:
        size = x.shape[-1]
        if isinstance(self.cap, float) and isinstance(self.total, float) and size * self.cap < self.total * (1 - 1e-15):
            raise ValueError(f"{self!r} is empty: {size} entries of at most cap cannot add up to total. Raise cap.")
        return _like(x, self.cap)

    def _nearest(self, x: Array, step: Array, centred: bool) -> Array:
        def filled_up(x: Array, total: Array, full: Array | None) -> Array:
            if centred:  # or a far point would swallow the total
                x = x - (x if full is None else jnp.where(full, x.min(-1, keepdims=True), x)).max(-1, keepdims=True)
            z = _cut(x, step, total, unbounded=np.False_, absent=full)
            return z * ratio(total, row_total(z))

        total, size = _like(x, self.total), x.shape[-1]
        if self.cap is None:
            return filled_up(x, total, None)
        cap = jnp.minimum(self._cap(x), total)
        full = _at_upper_bound(x, step, 0, cap, total)
        rest = filled_up(x, jax.nn.relu(total - row_total(jnp.where(full, cap, 0))), full)
        return jnp.where(size * cap < total * (1 - _rounding(x)), jnp.nan, jnp.where(full | (rest > cap), cap, rest))


def _cut(x: Array, step: Array, total: Scalar, unbounded: Any, absent: Array | None) -> Array:
    """max(x - level * step, 0), at the level where that adds up to `total` (Held, Wolfe and Crowder 1974).

    The `unbounded` entries may fall below 0, and the `absent` ones are 0.
    """
    order = jnp.where(unbounded, -jnp.inf, -x / step)
    if absent is not None:
        x, step, order = jnp.where(absent, 0, x), jnp.where(absent, 0, step), jnp.where(absent, jnp.inf, order)
    order, xs, steps = jax.lax.sort((order, x, step), num_keys=1)
    levels = ratio(xs.cumsum(-1) - total, steps.cumsum(-1))  # if the entries up to each were the ones that are free
    leaves_none_out = (jnp.roll(order, -1, -1) > -jnp.inf).at[..., -1].set(True)
    z = x - jnp.where(leaves_none_out, levels, -jnp.inf).max(-1, keepdims=True) * step
    return jnp.where(unbounded | (z > 0), z, 0)


def _at_upper_bound(x: Array, step: Array, lo: Scalar, hi: Array, total: Scalar) -> Array:
    """The entries of clip(x - level * step, lo, hi) that are at `hi` when it adds up to `total`, by bisection."""
    x, step, hi = jax.lax.stop_gradient((x, step, jnp.broadcast_to(hi, x.shape)))
    # An entry is at its bound while the level is below (x - hi) / step. Kept in two parts, so that x cannot swallow hi.
    _, _, places, rooms, entries = jax.lax.sort(
        ((hi - x) / step, -x / step, x / step, hi / step, jax.lax.broadcasted_iota(int, x.shape, x.ndim - 1)),
        num_keys=2,
    )

    def halve(_: Array, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        least, most = bracket  # the number of entries at their bound
        middle = (least + most + 1) // 2
        place, room = (jnp.take_along_axis(a, jnp.maximum(middle - 1, 0), -1) for a in (places, rooms))
        is_full = (room < jnp.inf) & (row_total(jnp.clip(x - place * step + room * step, lo, hi)) <= total)
        return jnp.where(is_full, middle, least), jnp.where(is_full, most, jnp.maximum(middle - 1, least))

    none = jnp.zeros_like(entries[..., :1])
    count, _ = jax.lax.fori_loop(0, x.shape[-1].bit_length(), halve, (none, none + x.shape[-1]))
    return jnp.argsort(entries, -1).astype(count.dtype) < count


class Orthogonal(Constraint):
    """Each matrix, in the last two axes of a leaf, has orthonormal columns, or rows if it is wide.

    It is not convex, so a run finds a local minimum.
    """

    equality = True

    @property
    def properties(self) -> ProxProperties:
        return ProxProperties(leafwise=True)

    def sides(self, x: PyTree) -> tuple[Array, Array]:
        return flatten(self._apply(_gram, x)), flatten(self._apply(_identity, x))

    def prox(self, x: PyTree, step: PyTree) -> PyTree:
        return self._apply(_polar, x)

    def project(self, x: PyTree) -> PyTree:
        def project(x: Array) -> Array:
            error = abs(_gram(x) - _identity(x))
            return _unless(error.max((-2, -1), keepdims=True) <= x.shape[-2] * _rounding(x), x, _polar(x))

        return self._apply(project, x)

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        return self._apply(lambda x, g: g - _product(x, _product(x.mT, g) + _product(g.mT, x)) / 2, x, g)

    def _apply(self, of_tall: Callable[..., Array], x: PyTree, *others: PyTree) -> PyTree:
        def apply(*arrays: Array) -> Array:
            if len(shape := arrays[0].shape) < 2:
                raise ValueError(
                    f"Orthogonal takes matrices, but a parameter has shape {shape}. Leave it out with only=."
                )
            return of_tall(*arrays) if shape[-2] >= shape[-1] else of_tall(*(a.mT for a in arrays)).mT

        self.require_real(x)
        return jax.tree.map(apply, x, *others)


_product = functools.partial(jnp.matmul, precision="highest")


def _gram(x: Array) -> Array:
    return _product(x.mT, x)


def _identity(x: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(x.shape[-1], dtype=x.dtype), (*x.shape[:-2], x.shape[-1], x.shape[-1]))


@jax.custom_jvp
def _polar(x: Array) -> Array:
    """The orthogonal factor of a tall matrix."""
    u, _, vt = jnp.linalg.svd(x, full_matrices=False)
    return _product(u, vt)


@_polar.defjvp
def _polar_derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """The SVD's own derivative is infinite where singular values are equal, as they are at every orthogonal matrix."""
    u, s, vt = jnp.linalg.svd(primals[0], full_matrices=False)
    change = _product(tangents[0], vt.mT)
    within = _product(u.mT, change)
    turn = _product(u, (within - within.mT) / (s[..., None] + s[..., None, :]))
    return _product(u, vt), _product(turn + (change - _product(u, within)) / s[..., None, :], vt)


def _like(x: Array, number: Scalar) -> Array:
    return jnp.asarray(number).astype(real_dtype(x))


def _rounding(x: Array) -> float:
    return 4 * float(jnp.finfo(x.dtype).eps)


def _unless(inside: Array, x: Array, projected: Array) -> Array:
    """`projected`, or `x` itself if it is inside but for rounding, so that a continued run equals an unbroken one."""
    return jnp.where(inside, jax.lax.stop_gradient(x) + (projected - jax.lax.stop_gradient(projected)), projected)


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
