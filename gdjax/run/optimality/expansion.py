"""The first phase of the test: the point to judge, and the loss's value, slope and curvature there."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from gdjax.pytree import Record, all_finite, dot, ratio, tree_where
from gdjax.run.optimality.quadratic import Goal, Model, empty_model
from gdjax.run.optimality.space import Space

DIGITS = 0.7  # the share of its digits to which a parameter counts as exact
LEAST_EFFORT = 512  # products, for a run that has taken few steps since it began near its answer


class Candidate(NamedTuple):
    """The point that a run has reached."""

    space: Space
    point: Array
    first_sizes: Array  # of the parameters, from the start or from their first move
    steps: Array

    @property
    def sizes(self) -> Array:
        return jnp.maximum(abs(self.point), self.first_sizes)

    @property
    def rounded(self) -> Array:
        """With 0 for each parameter that has all but vanished. A minimum at 0 has no digits to converge to."""
        vanished = abs(self.point) <= self.space.eps**DIGITS * self.first_sizes
        return self.space.feasible(jnp.where(vanished, 0, self.point))


class Expansion(Record):
    """Evaluates the candidate, then its rounded form, and then builds a model at the better of the two."""

    count: Array
    point: Array
    value: Array  # with any penalty
    grad: Array  # without it
    slope: Array
    scales: Array  # by which the model's vectors are divided, only to keep them within the dtype's range
    first_value: Array  # at the candidate itself
    singular_value: Array  # at its rounded form, if the gradient does not exist there; else NaN
    model: Model

    @classmethod
    def empty(cls, like: Array) -> Expansion:
        zero, vector = jnp.zeros((), like.dtype), jnp.zeros_like(like)
        return cls(jnp.zeros((), jnp.int32), vector, zero, vector, vector, vector, zero, zero, empty_model(like))

    @property
    def done(self) -> Array:
        return self.model.done

    def request(self, candidate: Candidate) -> tuple[Array, Array]:
        """Where the loss is needed next, and the vector to multiply its Hessian by."""
        point = jnp.where(self.count == 0, candidate.point, jnp.where(self.count == 1, candidate.rounded, self.point))
        return point, candidate.space.along_face(self.point, self.grad, self.scales * self.model.tangent())

    def updated(self, candidate: Candidate, value: Array, grad: Array, product: Array) -> Expansion:
        space, (point, direction) = candidate.space, self.request(candidate)
        value, slope = value + space.penalty(point), space.slope(point, grad)
        moved = abs(point - self.point)
        flatter = 2 * dot(abs(slope), moved) <= dot(abs(self.slope), moved)
        better = (self.count == 1) & flatter & (value <= self.value + 4 * space.eps * abs(self.value))
        # A parameter that is still near its start at 0 may belong far away, so a small slope raises its scale.
        height = jnp.maximum(abs(value), dot(abs(slope), candidate.sizes))
        scales = jnp.maximum(candidate.sizes, jnp.minimum(ratio(height, abs(slope), 1), 1))
        here = self.replace(point=point, value=value, grad=grad, slope=slope, scales=jnp.where(scales > 0, scales, 1))

        effort = 2 * jnp.minimum(candidate.steps, min(4 * point.size, 2**29)) + min(2 * point.size, LEAST_EFFORT)
        goal = Goal(self.scales * self.slope, ratio(self.point, self.scales), self.value, space.eps, effort)
        model = self.model.updated(self.scales * space.curvature(self.point, self.grad, direction, product), goal)
        return tree_where((self.count == 0) | better, here, self).replace(
            count=self.count + 1,
            first_value=jnp.where(self.count == 0, value, self.first_value),
            singular_value=jnp.where(self.count == 1, jnp.where(all_finite(grad), jnp.nan, value), self.singular_value),
            model=tree_where(self.count > 1, model, self.model),
        )
