"""A run's problem near one point, as functions of a flat vector of the parameters that are free to move."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.core.derivatives import directional_derivative
from gdjax.pytree import PyTree, flatten, unflatten
from gdjax.rules.base import Rule
from gdjax.rules.selection import filled

CANCELLED = 32  # machine epsilons of a gradient, within which what a constraint leaves of it is rounding


class Space(NamedTuple):
    """Under a constraint or a penalty, slopes and curvatures are those along the face that the point is on."""

    rule: Rule
    x: PyTree  # supplies the frozen leaves
    eps: float

    def flat(self, tree: PyTree) -> Array:
        return flatten(self.rule.moving(tree))

    def point(self, vector: Array) -> PyTree:
        return filled(unflatten(vector, self.rule.moving(self.x)), self.x)

    def tangent(self, vector: Array) -> PyTree:
        return filled(unflatten(vector, self.rule.moving(self.x)), jax.tree.map(jnp.zeros_like, self.x))

    def feasible(self, vector: Array) -> Array:
        return self.flat(self.rule.feasible(self.point(vector)))

    @property
    def penalized(self) -> bool:
        return self.rule.penalty(self.x) is not None

    def penalty(self, vector: Array) -> Array:
        penalty = self.rule.penalty(self.point(vector))
        return jnp.asarray(0 if penalty is None else penalty).astype(vector.dtype)

    def slope(self, vector: Array, grad: Array) -> Array:
        slope = self._slope((vector, grad))
        return jnp.where(abs(slope) < CANCELLED * self.eps * abs(grad), 0, slope)

    def along_face(self, vector: Array, grad: Array, direction: Array) -> Array:
        """`direction` without the part that constraints and kinks forbid."""
        return directional_derivative(lambda grad: self._slope((vector, grad)), self._raised(grad), direction)[1]

    def curvature(self, vector: Array, grad: Array, direction: Array, product: Array) -> Array:
        """The slope's derivative along `direction`, given the gradient's. It adds how the face and any penalty bend."""
        change = directional_derivative(self._slope, (vector, self._raised(grad)), (direction, product))[1]
        return self.along_face(vector, grad, change)

    def _raised(self, grad: Array) -> Array:
        """So that a parameter which a kink only just holds counts as free."""
        return grad * (1 + 4 * self.eps) if self.penalized else grad

    def _slope(self, at: tuple[Array, Array]) -> Array:
        return self.flat(self.rule.slope(self.point(at[0]), self.tangent(at[1])))
