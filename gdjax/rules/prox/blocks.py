"""Arithmetic for terms that couple the entries of a block: a whole tree, a leaf, or a line along one axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import PyTree, as_count, static

Total: TypeAlias = Callable[[Array], Array]  # gives each entry the sum over its block
NEWTON_STEPS = 16


def axis_field() -> Any:
    return static(None, convert=lambda name, axis: None if axis is None else as_count(name, axis, least=-64))


def blockwise(name: str, fn: Callable[..., Array], axis: int | None, x: PyTree, *others: PyTree) -> PyTree:
    """Applies `fn`, which works along the last axis, to each leaf along `axis`, or with None to all of `x` at once.

    The `others` are trees like `x` whose leaves are scalars or have its shapes.
    """

    def along(axis: int, *arrays: Array) -> Array:
        shape = arrays[0].shape
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"{name} has axis={axis}, but a parameter has shape {shape}. Leave it out with only=.")
        return jnp.moveaxis(fn(*(jnp.moveaxis(jnp.broadcast_to(a, shape), axis, -1) for a in arrays)), -1, axis)

    if axis is not None:
        return jax.tree.map(lambda *arrays: along(axis, *arrays), x, *others)
    leaves = jax.tree.leaves(x)

    def flat(tree: PyTree) -> Array:
        arrays = [jnp.broadcast_to(a, leaf.shape).ravel() for a, leaf in zip(jax.tree.leaves(tree), leaves)]
        dtype = np.result_type(*(a.dtype for a in arrays))
        return jnp.concatenate([a.astype(dtype) for a in arrays])

    pieces = jnp.split(fn(*map(flat, (x, *others))), np.cumsum([leaf.size for leaf in leaves])[:-1])
    pieces = [piece if jnp.iscomplexobj(leaf) else piece.real for piece, leaf in zip(pieces, leaves)]
    pieces = [piece.astype(leaf.dtype).reshape(leaf.shape) for piece, leaf in zip(pieces, leaves)]
    return jax.tree.unflatten(jax.tree.structure(x), pieces)


def row_total(a: Array) -> Array:
    return a.sum(-1, keepdims=True)


def length(x: Array, total: Total = row_total) -> Array:
    """The Euclidean norm of each block, with a finite derivative at 0."""
    square = total((x * x.conj()).real)
    return jnp.where(square == 0, 0, jnp.sqrt(jnp.where(square == 0, 1, square)))


def share(a: Array, b: Array) -> Array:
    """a / b, or 0 where b is 0."""
    return jnp.where(b == 0, 0, a / jnp.where(b == 0, 1, b).astype(a.dtype))


def times(factor: Array, x: Array) -> Array:
    """A real factor times an array that may be complex."""
    return factor.astype(x.dtype) * x


def kept(a: Array, b: Array, total: Total = row_total) -> Array:
    """b / (b + mu), for the least mu >= 0 at which each block of a / (b + mu) has a norm of at most 1.

    This is the trust-region equation. Newton's method on the reciprocal of the norm rises to its root from
    below, and quickly (More and Sorensen 1983).
    """
    size = length(a, total)
    a, b = share(a, size), jnp.maximum(share(b, size), 1e-12)  # the floor keeps cubes within float32

    def newton(_: Array, mu: Array) -> Array:
        p = a / (b + mu)
        norm = length(p, total)
        return mu + share(jnp.maximum(norm - 1, 0), total(share(p, norm) ** 2 / (b + mu)))

    return b / (b + jax.lax.fori_loop(0, NEWTON_STEPS, newton, jnp.zeros_like(size)))
