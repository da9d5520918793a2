"""Directional derivatives, such as products with the Hessian, of functions that may have no forward mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.core.tracing import equations
from gdjax.core.unstable import eval_jaxpr, opened
from gdjax.pytree import PyTree, real_dtype, tree_add_scaled, tree_max, tree_scale, tree_sub

Function = Callable[[PyTree], PyTree]


def directional_derivative(function: Function, x: PyTree, v: PyTree, sizes: PyTree = None) -> tuple[PyTree, PyTree]:
    """`jax.jvp`, or central differences where there is no forward mode, as for the gradient of a `custom_vjp`.

    A difference moves no entry by more than a small share of its size. By default all have the size of the largest.
    """
    if (traced := _forward_mode(function, x)) is None:
        return differences(function, x, v, sizes)
    closed, shapes = traced
    return jax.tree.structure(shapes).unflatten(eval_jaxpr(closed, *jax.tree.leaves((x, v))))


def linearized(function: Function, x: PyTree, sizes: PyTree = None) -> tuple[PyTree, Function]:
    """`jax.linearize`, or differences as in `directional_derivative`."""
    if _forward_mode(function, x) is None:
        return function(x), lambda v: differences(function, x, v, sizes)[1]
    return jax.linearize(function, x)


def scattered(index: Any, like: Array) -> Array:
    """A fixed pseudo-random vector with entries from -1 to 1.

    It has no pattern that a problem's symmetry could share.
    """
    places = jnp.arange(1, like.size + 1, dtype=like.dtype)
    return jnp.sin(places * (places % 97 + jnp.asarray(index).astype(like.dtype) + 2**0.5))


def _forward_mode(function: Function, x: PyTree) -> tuple[Any, PyTree] | None:
    """The trace of `jax.jvp` and the shapes of its outputs, if it can be compiled."""
    try:
        closed, shapes = jax.make_jaxpr(lambda x, v: jax.jvp(function, (x,), (v,)), return_shape=True)(x, x)
    except (TypeError, ValueError, NotImplementedError):
        return None
    return None if any(eqn.primitive.name == "custom_lin" for eqn in equations(opened(closed))) else (closed, shapes)


def differences(function: Function, x: PyTree, v: PyTree, sizes: PyTree) -> tuple[PyTree, PyTree]:
    """`directional_derivative` by central differences."""
    dtype = real_dtype(x)
    if sizes is None:
        sizes = jax.tree.map(lambda _: tree_max(jax.tree.map(abs, x)), x)
    relative = tree_max(jax.tree.map(lambda a, size: abs(a) / jnp.where(size > 0, size, 1), v, sizes))
    length = float(jnp.finfo(dtype).eps) ** (1 / 3) / jnp.where(relative > 0, relative, 1)
    found = jax.lax.map(lambda sign: function(tree_add_scaled(x, sign * length, v)), jnp.array([0, 1, -1], dtype))
    here, ahead, behind = (jax.tree.map(lambda a, i=i: a[i], found) for i in range(3))
    return here, tree_scale(0.5 / length, tree_sub(ahead, behind))
