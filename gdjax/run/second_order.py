"""Products with the Hessian, for any loss that has a gradient."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from gdjax.pytree import PyTree, real_dtype, tree_add_scaled, tree_max, tree_scale, tree_sub
from gdjax.run.tracing import equations


def hessian_product(gradient: Callable[[PyTree], PyTree], x: PyTree, v: PyTree) -> PyTree:
    """The derivative of `gradient` at `x` along `v`."""
    return directional_derivative(gradient, x, v)[1]


def directional_derivative(function: Callable[[PyTree], PyTree], x: PyTree, v: PyTree) -> tuple[PyTree, PyTree]:
    """`jax.jvp`, or central differences where there is no forward mode, as for the gradient of a `custom_vjp`."""
    try:
        closed, shapes = jax.make_jaxpr(lambda x, v: jax.jvp(function, (x,), (v,)), return_shape=True)(x, v)
    except (TypeError, ValueError, NotImplementedError):
        return _differences(function, x, v)
    if any(eqn.primitive.name == "custom_lin" for eqn in equations(closed.jaxpr)):  # it would fail only when compiled
        return _differences(function, x, v)
    outputs = jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *jax.tree.leaves((x, v)))
    return jax.tree.structure(shapes).unflatten(outputs)


def _differences(function: Callable[[PyTree], PyTree], x: PyTree, v: PyTree) -> tuple[PyTree, PyTree]:
    dtype = real_dtype(x)
    share = float(jnp.finfo(dtype).eps) ** (1 / 3)
    # The parameters that `v` moves set the length, each by its weight in `v`, so one that is near 0 does not.
    peak = tree_max(jax.tree.map(abs, v))
    unit = tree_scale(1 / jnp.where(peak > 0, peak, 1), v)
    size = tree_max(jax.tree.map(lambda a, b: abs(a) * abs(b), x, unit))
    length = share * jnp.where(size > 0, size, 1)
    signs = jnp.array([0, 1, -1], dtype)
    found = jax.lax.map(lambda sign: function(tree_add_scaled(x, sign * length, unit)), signs)
    here, ahead, behind = (jax.tree.map(lambda a, i=i: a[i], found) for i in range(3))
    return here, tree_scale(peak / (2 * length), tree_sub(ahead, behind))
