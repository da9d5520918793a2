"""Sets that tie together the entries of a block: balls, spheres and simplices."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import (
    PyTree,
    Scalar,
    as_number,
    field,
    flatten,
    number,
    ratio,
    real_dtype,
)
from gdjax.rules.prox.blocks import (
    axis_field,
    blockwise,
    divided,
    length,
    rounding,
    row_total,
    times,
    trust_region_factor,
    unless_inside,
)
from gdjax.rules.prox.constraints import Box
from gdjax.rules.prox.term import Constraint, ProxProperties, is_scalar


def _size(default: float) -> Any:
    return number(default, lambda v: (v > 0) & (v < np.inf), "finite and above 0")


def _as_cap(name: str, cap: Any) -> Any:
    return None if cap is None else as_number(name, cap, lambda v: v > 0, "above 0")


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
        return self._apply(lambda x: unless_inside(self.contains(x), x, self.nearest(x)), x)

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
        return length(x) <= _like(x, self.radius) * (1 + rounding(x))

    def tangent(self, x: Array, g: Array) -> Array:
        normal, touches = divided(x, length(x)), length(x) >= _like(x, self.radius) * (1 - 4 * rounding(x))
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
        return abs(length(x) / _like(x, self.radius) - 1) <= rounding(x)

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
        return inside.all(-1, keepdims=True) & (abs(row_total(x) / _like(x, self.total) - 1) <= rounding(x))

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
        return jnp.where(size * cap < total * (1 - rounding(x)), jnp.nan, jnp.where(full | (rest > cap), cap, rest))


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


def _like(x: Array, number: Scalar) -> Array:
    return jnp.asarray(number).astype(real_dtype(x))
