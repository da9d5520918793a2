"""A tree of arrays as one real vector, and the little arithmetic that the searches do on it."""

from __future__ import annotations

import itertools

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree, Scalar, real_dtype
from gdjax.rules.term import Term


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


def flat_bounds(term: Term | None, x: PyTree) -> tuple[Array, Array] | None:
    """The lower and upper bounds of a box, laid out like `flatten(x)`."""
    if term is None or (bounds := term.bounds(x)) is None:
        return None

    def spread(leaf: Array, bound: Array) -> Array:
        return jnp.broadcast_to(jnp.asarray(bound).astype(leaf.dtype), leaf.shape)

    lower, upper = (flatten(jax.tree.map(spread, x, side)) for side in bounds)
    return lower, upper


def dot(a: Array, b: Array) -> Array:
    """A sum and not a matrix product, which under `vmap` would become many tiny ones that nothing fuses with."""
    return jnp.sum(a * b)


def peak(a: Array) -> Array:
    return jnp.max(abs(a), initial=0)


def ratio(top: Scalar, bottom: Array, otherwise: Scalar = 0) -> Array:
    """`top / bottom` where `bottom` is positive. Elsewhere neither the result nor its derivative is NaN."""
    usable = bottom > 0
    return jnp.where(usable, top / jnp.where(usable, bottom, 1), otherwise)
