"""The loss, its gradient and a Hessian product where the second-order test asks, from resident or streamed data."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.core.derivatives import differences, directional_derivative
from gdjax.pytree import PyTree
from gdjax.run.measure import tested_loss
from gdjax.run.objective import Inputs
from gdjax.run.optimality.expansion import Candidate
from gdjax.run.problem import Problem


class Request(NamedTuple):
    problem: Problem
    buffers: list[Array]
    candidate: Candidate
    point: Array
    tangent: Array

    def value(self) -> Array:
        if self.problem.streamed:
            return self.derivatives()[0]
        return tested_loss(self.problem).value(*self._arguments(self.point))[0].astype(self.point.dtype)

    def derivatives(self) -> tuple[Array, Array, Array]:
        """The value, the gradient, and the Hessian times the tangent."""
        loss = tested_loss(self.problem)

        def evaluate(point: Array) -> tuple[Array, Array]:
            return self._flat(*loss.value_and_grad(*self._arguments(point)))

        if self.problem.streamed:
            (value, grad), (_, product) = self._from_sums(*self.problem.data.totals)
        else:
            # JAX's second derivative of abs(z) ** 2 is 0 or NaN at 0, which is where a complex fit ends.
            is_complex = any(map(jnp.iscomplexobj, jax.tree.leaves(self.candidate.space.x)))
            derivative = differences if is_complex else directional_derivative
            (value, grad), (_, product) = derivative(evaluate, self.point, self.tangent, self.candidate.sizes)
        return value, grad, product

    def sums(self, rows: PyTree, first: Array) -> tuple[PyTree, PyTree]:
        """What a chunk of streamed rows adds to a pass, and the derivative of that along the tangent."""

        def sums(point: Array) -> PyTree:
            return tested_loss(self.problem).sums(*self._arguments(point), True, rows, first)

        changes = directional_derivative(lambda p: _inexact(sums(p)), self.point, self.tangent, self.candidate.sizes)
        return sums(self.point), changes[1]

    def _from_sums(self, sums: PyTree, changes: PyTree) -> PyTree:
        def finish(at: tuple[Array, PyTree]) -> tuple[Array, Array]:
            moved = jax.tree.map(lambda fixed, moved: fixed if moved is None else moved, sums, at[1])
            return self._flat(*tested_loss(self.problem).from_sums(*self._arguments(at[0]), True, moved))

        return directional_derivative(finish, (self.point, _inexact(sums)), (self.tangent, changes))

    def _arguments(self, point: Array) -> tuple[PyTree, Inputs, PyTree, int | None]:
        problem = self.problem
        return self.candidate.space.point(point), problem.inputs(self.buffers), problem.data, problem.config.pass_chunk

    def _flat(self, value: Array, grad: PyTree) -> tuple[Array, Array]:
        return value.astype(self.point.dtype), self.candidate.space.flat(grad)


def _inexact(tree: PyTree) -> PyTree:
    """With None for the counts, which have no derivative."""
    return jax.tree.map(lambda leaf: leaf if jnp.issubdtype(leaf.dtype, jnp.inexact) else None, tree)
