"""The first phase of the test: the loss's value, slope and curvature at a point, and the Newton step that they give."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from gdjax.core.derivatives import scattered
from gdjax.pytree import Record, dot, ratio, root, tree_where
from gdjax.run.optimality.quadratic import DENSE_SIZE, FLAT, ConjugateGradients, Goal, GramSchmidt
from gdjax.run.optimality.space import Space

DIGITS = 0.7  # the share of its digits to which a parameter counts as exact
MARGIN = 8  # times the loss's rounding, which a few samples underestimate
AT_POINT, AT_ROUNDED, MODELLING = range(3)  # what an expansion evaluates next


class Candidate(NamedTuple):
    """The point to judge."""

    point: Array
    rounded: Array  # with 0 for each parameter that has all but vanished: a minimum at 0 has no digits to converge to
    rounds: Array  # whether that changes any
    sizes: Array  # of the parameters: now or at first, whichever is larger
    effort: Array  # the products that an iterative model may spend

    @classmethod
    def at(cls, space: Space, first_sizes: Array | float, effort: Any) -> Candidate:
        point = space.flat(space.x)
        vanished = (abs(point) <= space.eps**DIGITS * first_sizes) & (point != 0)
        rounded = space.feasible(jnp.where(vanished, 0, point))
        return cls(point, rounded, vanished.any(), jnp.maximum(abs(point), first_sizes), effort)


class Expansion(Record):
    """Evaluates the candidate, then its rounded form, and then builds a model at the better of the two."""

    task: Array
    point: Array
    value: Array  # with any penalty
    grad: Array  # without it
    slope: Array
    scales: Array  # by which the model's vectors are divided, only to keep them within the dtype's range
    first_value: Array  # at the candidate itself
    singular_value: Array  # at its rounded form, if the gradient does not exist there; else infinite
    model: GramSchmidt | ConjugateGradients

    @classmethod
    def empty(cls, like: Array, dense_size: int = DENSE_SIZE) -> Expansion:
        zero, vector = jnp.zeros((), like.dtype), jnp.zeros_like(like)
        model = (GramSchmidt if like.size <= dense_size else ConjugateGradients).empty(like)
        return cls(jnp.zeros((), jnp.int32), vector, zero, vector, vector, vector, zero, zero, model)

    @property
    def done(self) -> Array:
        return self.model.done

    def request(self, space: Space, candidate: Candidate) -> tuple[Array, Array]:
        """Where the loss is needed next, and the vector to multiply its Hessian by."""
        point = jnp.where(self.task == AT_ROUNDED, candidate.rounded, self.point)
        direction = space.along_face(self.point, self.grad, self.scales * self.model.tangent())
        return jnp.where(self.task == AT_POINT, candidate.point, point), direction

    def advanced(self, space: Space, candidate: Candidate, wanted: Array | bool = True) -> Expansion:
        """After one more evaluation, if that is `wanted`."""
        point, direction = self.request(space, candidate)
        value, grad, product = space.derivatives(point, direction, candidate.sizes)
        first, second, modelling = (wanted & (self.task == task) for task in (AT_POINT, AT_ROUNDED, MODELLING))

        value, slope = value + space.penalty(point), space.slope(point, grad)
        flatter = dot(2 * abs(slope) - abs(self.slope), abs(point - self.point)) <= 0
        better = second & flatter & (value <= self.value + 4 * space.eps * abs(self.value))
        # A parameter that is still near its start at 0 may belong far away, so a small slope raises its scale.
        height = jnp.maximum(abs(value), dot(abs(slope), candidate.sizes))
        scales = jnp.maximum(candidate.sizes, jnp.minimum(ratio(height, abs(slope), 1), 1))
        here = self.replace(point=point, value=value, grad=grad, slope=slope, scales=jnp.where(scales > 0, scales, 1))

        goal = Goal(self.scales * self.slope, self.point / self.scales, self.value, space.eps, candidate.effort)
        model = self.model.updated(self.scales * space.curvature(self.point, self.grad, direction, product), goal)
        singular = jnp.where(second & ~jnp.isfinite(grad).all(), value, self.singular_value)
        return tree_where(first | better, here, self).replace(
            task=jnp.where(first & candidate.rounds, AT_ROUNDED, jnp.where(wanted, MODELLING, self.task)),
            first_value=jnp.where(first, value, self.first_value),
            singular_value=jnp.where(first, jnp.inf, singular),
            model=tree_where(modelling, model, self.model),
        )


class Prediction(NamedTuple):
    """What a finished expansion shows."""

    newton: Array  # the step
    gain: Array  # by which it would lower the loss
    height: Array  # by which the loss would rise if each parameter in turn went to 0; unlike the loss, it has no offset
    step_height: Array  # the same for the Newton step
    flatness: Array  # for each of the model's directions, the curvature that may be rounding
    radii: Array  # and how far its slope is then trusted
    doubtful: Array  # whether it is flat or curves down
    flat: Array  # for each parameter, whether it is free to move and has no curvature at all
    least_rounding: Array
    far_rounding: Array  # far points share none of their rounding, and a constraint's own meets the whole gradient

    def rounding(self, noise: Array) -> Array:
        """The gain that working precision cannot resolve, if values a few ulps away err by `noise`."""
        return MARGIN * noise + self.least_rounding

    def resolution(self, noise: Array) -> Array:
        """The change between two points that may be rounding."""
        return self.rounding(noise) + self.far_rounding


def predict(space: Space, expansion: Expansion) -> Prediction:
    eps, point, scales, size = space.eps, expansion.point, expansion.scales, abs(expansion.value)
    directions, curvatures, diagonal, _ = expansion.model.quadratic
    slopes = jnp.sum(directions * (scales * expansion.slope)[None], 1)
    flatness = FLAT * eps * jnp.sum(directions * diagonal[None] * directions, 1)
    height = dot(point / scales * diagonal, point / scales) / 2

    # Where the curvature may be rounding, the slope is trusted only as far as the parameters' own sizes.
    radii, resolved = root(ratio(2 * FLAT * eps * (height + size), flatness, 1)), abs(curvatures) > flatness
    lengths = ratio(abs(slopes), abs(curvatures), jnp.inf)
    bounded = jnp.minimum(lengths, radii)
    idle = abs(slopes) * bounded <= FLAT * eps * size  # a symmetry's slope is rounding too
    lengths = jnp.where(resolved, lengths, jnp.where(idle, 0, bounded))
    step = -jnp.sum((jnp.sign(slopes) * lengths)[:, None] * directions, 0)
    gain = jnp.sum(abs(slopes) * lengths / 2 + 0 * curvatures)  # a curvature that is not finite proves nothing
    free = space.along_face(point, expansion.grad, 1 + scattered(0, point) / 2) != 0
    return Prediction(
        newton=space.along_face(point, expansion.grad, scales * step),
        gain=jnp.where(jnp.any((diagonal == 0) & (expansion.slope != 0)), jnp.inf, gain),
        height=height,
        step_height=dot(step * diagonal, step) / 2,
        flatness=flatness,
        radii=radii,
        doubtful=(curvatures <= flatness) & (flatness > 0),
        flat=(diagonal == 0) & free,
        least_rounding=MARGIN * eps * size / 2 + 4 * float(jnp.finfo(point.dtype).tiny),
        far_rounding=MARGIN * eps * (2 * size + dot(abs(expansion.grad), abs(point))),
    )
