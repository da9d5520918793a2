"""The set of matrices with orthonormal columns or rows."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import (
    PyTree,
    flatten,
)
from gdjax.rules.prox.blocks import (
    rounding,
    unless_inside,
)
from gdjax.rules.prox.term import Constraint, ProxProperties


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
            return unless_inside(error.max((-2, -1), keepdims=True) <= x.shape[-2] * rounding(x), x, _polar(x))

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
