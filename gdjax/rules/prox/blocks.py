"""Arithmetic for terms that couple the entries of a block: a whole tree, a leaf, or a line along one axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree, as_count, flatten, root, static, unflatten

Total: TypeAlias = Callable[[Array], Array]  # gives each entry the sum over its block
NEWTON_STEPS = 16  # enough for float64 when the steps of a block span twelve decades


def axis_field() -> Any:
    return static(None, convert=lambda name, axis: None if axis is None else as_count(name, axis, least=-64))


def blockwise(name: str, fn: Callable[..., Array], axis: int | None, x: PyTree, *others: PyTree) -> PyTree:
    """Applies `fn`, which works along the last axis, to each leaf along `axis`, or with None to all of `x` at once.

    The `others` are trees like `x`.
    """

    def along(axis: int, *arrays: Array) -> Array:
        shape = arrays[0].shape
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"{name} has axis={axis}, but a parameter has shape {shape}. Leave it out with only=.")
        return jnp.moveaxis(fn(*(jnp.moveaxis(a, axis, -1) for a in arrays)), -1, axis)

    if axis is not None:
        return jax.tree.map(lambda *arrays: along(axis, *arrays), x, *others)
    return unflatten(fn(*map(flatten, (x, *others))), x)


def row_total(a: Array) -> Array:
    return a.sum(-1, keepdims=True)


def length(x: Array, total: Total = row_total) -> Array:
    """The Euclidean norm of each block, with a finite derivative at 0."""
    return root(total((x * x.conj()).real))


def divided(a: Array, b: Array) -> Array:
    """An array that may be complex over a real one, or 0 where that is 0."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b).astype(a.dtype))


def times(factor: Array, x: Array) -> Array:
    """A real factor times an array that may be complex."""
    return factor.astype(x.dtype) * x


def trust_region_factor(a: Array, b: Array, total: Total = row_total) -> Array:
    """b / (b + mu), for the least mu >= 0 at which each block of a / (b + mu) has a norm of at most 1.

    This is the trust-region equation. Newton's method on the reciprocal of the norm rises to its root from
    below, and quickly (More and Sorensen 1983).
    """
    size = length(a, total)
    a, b = divided(a, size), jnp.maximum(divided(b, size), 1e-12)  # the floor keeps cubes within float32

    def newton(_: Array, mu: Array) -> Array:
        p = a / (b + mu)
        norm = length(p, total)
        return mu + divided(jnp.maximum(norm - 1, 0), total(divided(p, norm) ** 2 / (b + mu)))

    return b / (b + jax.lax.fori_loop(0, NEWTON_STEPS, newton, jnp.zeros_like(size)))


def rounding(x: Array) -> float:
    return 4 * float(jnp.finfo(x.dtype).eps)


def unless_inside(inside: Array, x: Array, projected: Array) -> Array:
    """`projected`, or `x` itself if it is inside but for rounding, so that a continued run equals an unbroken one."""
    return jnp.where(inside, jax.lax.stop_gradient(x) + (projected - jax.lax.stop_gradient(projected)), projected)
