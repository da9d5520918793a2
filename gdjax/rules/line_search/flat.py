"""A tree of arrays as one real vector, and the little arithmetic that the searches do on it."""

from __future__ import annotations

import itertools

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree, Scalar, real_dtype


def flatten(tree: PyTree) -> Array:
    """Every number of `tree` in its widest real dtype. A complex leaf gives its real parts, then its imaginary."""
    dtype = real_dtype(tree)
    parts = [(leaf.real, leaf.imag) if jnp.iscomplexobj(leaf) else (leaf,) for leaf in jax.tree.leaves(tree)]
    return jnp.concatenate([jnp.ravel(part).astype(dtype) for part in itertools.chain(*parts)])


def unflatten(vector: Array, like: PyTree) -> PyTree:
    """The inverse of `flatten`, with the structure and dtypes of `like`."""
    end = 0

    def take(leaf: Array) -> Array:
        nonlocal end
        end += leaf.size
        return vector[end - leaf.size : end].reshape(leaf.shape).astype(real_dtype(leaf))

    return jax.tree.map(lambda a: jax.lax.complex(take(a), take(a)) if jnp.iscomplexobj(a) else take(a), like)


def dot(a: Array, b: Array) -> Array:
    """The dot product as a sum. Under `vmap` a matrix product would become many tiny ones that nothing fuses with."""
    return jnp.sum(a * b)


def peak(a: Array) -> Array:
    return jnp.max(abs(a), initial=0)


def root(a: Array) -> Array:
    """The square root of what is positive and 0 for the rest, with a finite derivative."""
    return jnp.where(a > 0, jnp.sqrt(jnp.where(a > 0, a, 1)), 0)


def in_range(a: Array) -> Array:
    """Positive numbers, held where neither they nor their reciprocals overflow."""
    tiny = float(jnp.finfo(a.dtype).tiny)
    return jnp.clip(a, 4 * tiny, 0.25 / tiny)


def ratio(top: Scalar, bottom: Array, otherwise: Scalar = 0) -> Array:
    """`top / bottom` where `bottom` is positive. Elsewhere neither the result nor its derivative is NaN."""
    usable = bottom > 0
    return jnp.where(usable, top / jnp.where(usable, bottom, 1), otherwise)


@jax.custom_jvp
def derivative_from(when: Array, tree: PyTree, other: PyTree) -> PyTree:
    """`tree`, but with the derivative of `other` if `when`. It costs nothing unless it is differentiated."""
    return tree


@derivative_from.defjvp
def _chosen_derivative(primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]) -> tuple[PyTree, PyTree]:
    def choose(own: Array, other: Array) -> Array:
        return own if own.dtype == jax.dtypes.float0 else jnp.where(primals[0], other, own)

    return derivative_from(*primals), jax.tree.map(choose, *tangents[1:])
