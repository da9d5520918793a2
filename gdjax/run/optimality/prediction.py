"""What the quadratic model predicts, and the lines along which only the loss itself can tell."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.core.derivatives import scattered
from gdjax.pytree import dot, ratio, root
from gdjax.run.optimality.expansion import Candidate, Expansion
from gdjax.run.optimality.quadratic import FLAT

SAMPLES = 3  # pairs of points that measure the loss's rounding (More and Wild 2011)
FLAT_LINES = 4  # through the parameters that have no curvature at all
NEWTON = SAMPLES  # the row of the Newton step
FARTHEST = 2.0**32  # a line through parameters that have never had a size spans lengths from its reciprocal to it


class Lines(NamedTuple):
    """One row each: the samples of rounding, the Newton step, and every direction that is flat or curves down."""

    directions: Array
    wanted: Array
    curvatures: Array  # a bound on each one's size
    first: Array  # the longest length to begin with
    last: Array


class Prediction(NamedTuple):
    gain: Array  # by which a Newton step would lower the loss
    height: Array  # by which the loss would rise if each parameter in turn went to 0; unlike the loss, it has no offset
    step_height: Array  # the same for the Newton step
    complete: Array
    concave: Array  # some direction curves down by far more than the slope can explain
    shaped: Array  # some parameter has a curvature, or is held by a constraint
    inverse_diagonal: Array
    lines: Lines


def predict(candidate: Candidate, expansion: Expansion) -> Prediction:
    space, point, scales, sizes = candidate.space, expansion.point, expansion.scales, candidate.sizes
    directions, curvatures, diagonal, complete = expansion.model.quadratic
    slopes = jnp.sum(directions * (scales * expansion.slope)[None], 1)
    rounding = FLAT * space.eps * jnp.sum(directions * diagonal[None] * directions, 1)
    height = dot(point / scales * diagonal, point / scales) / 2
    span = height + abs(expansion.value)

    # Where the curvature may be rounding, the slope is trusted only as far as the parameters' own sizes.
    radii = root(ratio(2 * FLAT * space.eps * span, rounding, 1))
    lengths = ratio(abs(slopes), abs(curvatures), jnp.inf)
    lengths = jnp.where(abs(curvatures) > rounding, lengths, jnp.minimum(lengths, radii))
    idle = (abs(curvatures) <= rounding) & (abs(slopes) * lengths <= FLAT * space.eps * abs(expansion.value))
    lengths = jnp.where(idle, 0, lengths)  # a symmetry's slope is rounding too
    newton = -scales * jnp.sum((jnp.sign(slopes) * lengths)[:, None] * directions, 0)
    unbounded = jnp.any((diagonal == 0) & (expansion.slope != 0))
    gain = dot(abs(slopes), lengths) / 2 + 0 * jnp.sum(curvatures)  # a curvature that is not finite proves nothing

    def along_face(direction: Array) -> Array:
        return space.along_face(point, expansion.grad, direction)

    flat = (diagonal == 0) & (along_face(1 + scattered(0, point) / 2) != 0)
    known = jnp.where(sizes > 0, sizes, 1)
    directions = scales[None] * directions
    relative = jnp.max(abs(directions) / known[None], 1)
    falls = -curvatures - rounding > 256 * relative**2 * (dot(abs(expansion.slope), known) + space.eps * height)

    def group(rows: list[Array] | Array, wanted: Array | bool, curvature: Array | float, last: Array | float) -> Lines:
        stacked = jnp.asarray(rows)
        # A first move is a small share of each parameter's size.
        first = ratio(1 / 16, jnp.max(ratio(abs(stacked), sizes[None]), 1), jnp.inf)
        full = [jnp.broadcast_to(jnp.asarray(a, point.dtype), first.shape) for a in (curvature, last)]
        return Lines(stacked, jnp.broadcast_to(wanted, first.shape), full[0], first, full[1])

    ulps = [space.eps * point * (jnp.sign(s) + s) for s in (scattered(k, point) for k in range(SAMPLES))]
    flat_rows = [jnp.where(flat, known * scattered(k, point), 0) for k in range(FLAT_LINES)]
    sizeless = jnp.any(flat & (sizes == 0))
    flat_lines = group(flat_rows, flat.any(), 0.0, jnp.where(sizeless, FARTHEST, 4))
    # A walk along a flat direction stays near the parameters' sizes. Far out, rounding would excuse any loss.
    reach = ratio(16, jnp.max(jnp.where(sizes[None] > 0, abs(directions) / scales[None], 0), 1), FARTHEST)
    reach = jnp.where(span > 0, jnp.minimum(radii, reach), reach)
    bent = group(directions, (curvatures <= rounding) & (rounding > 0), jnp.maximum(-curvatures, rounding), reach)
    groups = [
        group(ulps, True, 0.0, 1.0),
        group([newton], jnp.any(newton != 0), 2 * gain, root(ratio(span, gain, 1))),
        bent._replace(first=jnp.minimum(bent.first, reach / 64)),
        flat_lines._replace(first=jnp.where(sizeless, 1 / FARTHEST, flat_lines.first)),
        group([jnp.where(flat, -point, 0)], jnp.any(flat & (point != 0)), 0.0, FARTHEST),  # back from a plateau
    ]
    lines = jax.tree.map(lambda *parts: jnp.concatenate(parts), *groups)
    return Prediction(
        gain=jnp.where(unbounded, jnp.inf, gain),
        height=height,
        step_height=dot(newton / scales * diagonal, newton / scales) / 2,
        complete=complete,
        concave=falls.any(),
        shaped=~flat.all(),
        inverse_diagonal=ratio(scales, diagonal) * scales,
        lines=lines._replace(directions=jax.vmap(along_face)(lines.directions)),
    )
