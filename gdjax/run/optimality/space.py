"""A problem's loss over all its data, as a function of a flat vector of the parameters that are free to move."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.core.derivatives import differences, directional_derivative
from gdjax.pytree import PyTree, flatten, unflatten
from gdjax.rules.base import Rule
from gdjax.rules.selection import filled
from gdjax.run.metrics import tested_loss
from gdjax.run.objective import Inputs
from gdjax.run.problem import Problem

CANCELLED = 32  # machine epsilons of a gradient, within which what a constraint leaves of it is rounding


class Space(NamedTuple):
    """Under a constraint or a penalty, slopes and curvatures are those along the face that the point is on."""

    problem: Problem
    x: PyTree  # supplies the shapes, and the frozen leaves
    buffers: list[Array]

    @property
    def rule(self) -> Rule:
        return self.problem.rule

    @property
    def eps(self) -> float:
        return self.problem.config.partition.eps

    def flat(self, tree: PyTree) -> Array:
        return flatten(self.rule.moving(tree))

    def point(self, vector: Array) -> PyTree:
        return filled(unflatten(vector, self.rule.moving(self.x)), self.x)

    def tangent(self, vector: Array) -> PyTree:
        return filled(unflatten(vector, self.rule.moving(self.x)), jax.tree.map(jnp.zeros_like, self.x))

    def feasible(self, vector: Array) -> Array:
        return self.flat(self.rule.feasible(self.point(vector)))

    def value(self, vector: Array) -> Array:
        """Without any penalty."""
        if self.problem.streamed:
            return self.derivatives(vector, jnp.zeros_like(vector))[0]
        return tested_loss(self.problem).value(*self._arguments(vector))[0].astype(vector.dtype)

    def residuals(self, vector: Array) -> Array:
        return tested_loss(self.problem).residuals(*self._arguments(vector)).astype(vector.dtype)

    def value_and_grad(self, vector: Array) -> tuple[Array, Array]:
        value, grad = tested_loss(self.problem).value_and_grad(*self._arguments(vector))
        return value.astype(vector.dtype), self.flat(grad)

    def derivatives(self, vector: Array, tangent: Array, sizes: Array | None = None) -> tuple[Array, Array, Array]:
        """The value, the gradient, and the Hessian times `tangent`. `sizes` scale any finite difference."""
        if self.problem.streamed:
            (value, grad), (_, product) = self._from_sums(vector, tangent, *self.problem.data.totals)
        else:
            # JAX's second derivative of abs(z) ** 2 is 0 or NaN at 0, which is where a complex fit ends.
            is_complex = any(map(jnp.iscomplexobj, jax.tree.leaves(self.x)))
            derivative = differences if is_complex else directional_derivative
            (value, grad), (_, product) = derivative(self.value_and_grad, vector, tangent, sizes)
        return value, grad, product

    def sums(self, vector: Array, tangent: Array, sizes: Array, rows: PyTree, first: Array) -> tuple[PyTree, PyTree]:
        """What a chunk of streamed rows adds to a pass, and the derivative of that along `tangent`."""

        def sums(vector: Array) -> PyTree:
            return tested_loss(self.problem).sums(*self._arguments(vector), True, rows, first)

        return sums(vector), directional_derivative(lambda v: _inexact(sums(v)), vector, tangent, sizes)[1]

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

    def _arguments(self, vector: Array) -> tuple[PyTree, Inputs, PyTree, int | None]:
        problem = self.problem
        return self.point(vector), problem.inputs(self.buffers), problem.data, problem.config.pass_chunk

    def _from_sums(self, vector: Array, tangent: Array, sums: PyTree, changes: PyTree) -> PyTree:
        def finish(at: tuple[Array, PyTree]) -> tuple[Array, Array]:
            moved = jax.tree.map(lambda fixed, moved: fixed if moved is None else moved, sums, at[1])
            value, grad = tested_loss(self.problem).from_sums(*self._arguments(at[0]), True, moved)
            return value.astype(vector.dtype), self.flat(grad)

        return directional_derivative(finish, (vector, _inexact(sums)), (tangent, changes))


def _inexact(tree: PyTree) -> PyTree:
    """With None for the counts, which have no derivative."""
    return jax.tree.map(lambda leaf: leaf if jnp.issubdtype(leaf.dtype, jnp.inexact) else None, tree)
