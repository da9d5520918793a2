"""Tells from the curvature whether a point is a minimum, and how far it is from the stationary point beside it."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp

from gdjax.pytree import PyTree, dot, peak, ratio
from gdjax.results.curvature import EndSpace, curvatures

DENSE_SIZE = 256  # parameters, up to which every direction is measured
REACH = 4  # Newton steps to the minimum, at most: on x**4 it is three
# Machine epsilons of a direction's magnitude within which it is flat, and beyond which it clearly curves down.
FLAT, CONCAVE, LARGEST_SHARE = 100, 1600, 0.02


class Verdict(NamedTuple):
    """What the Hessian shows at a point."""

    saddle: Any  # some direction curves down
    finite: Any  # the curvature exists
    flat: Any  # some direction has no curvature
    step: Any  # the Newton step's largest entry, relative to that parameter's size
    gain: Any  # by which that step would lower the loss
    polished: PyTree  # the trainable parameters after it
    resolution: Any  # the change in the loss that rounding the parameters can make
    distance: PyTree  # a bound on each trainable parameter's distance from the minimum


def judge(space: EndSpace) -> Verdict:
    eps = space.eps
    found = curvatures(space, DENSE_SIZE, min(FLAT * eps, LARGEST_SHARE))
    point, units, before = found.point, found.units, found.curvatures
    # A parameter at 0 has no size of its own, so it takes the distance over which the loss would double.
    height, extent = jnp.sqrt(abs(found.value)), jnp.linalg.norm(ratio(point, units))
    sizes = jnp.maximum(abs(point), units * jnp.maximum(height, eps**0.5 * extent))
    lengths = found.slopes / jnp.maximum(jnp.maximum(abs(before), found.noise), jnp.finfo(point.dtype).tiny)
    newton = abs(jnp.sum(lengths[:, None] * found.directions, 0))
    step = ratio(newton, sizes, jnp.where(newton > 0, jnp.inf, 0)).max()

    # Beside a curved valley, the flat direction has curvature in proportion to the gradient. A Newton step removes it.
    after = jnp.where((step <= 0.1) & jnp.isfinite(found.after).all(), found.after, before)
    error = found.noise + abs(after - before) / 4
    # The step can also add curvature, by moving along a flat direction, so a negative one must show at both points.
    down = (after < -error) & (before < -found.noise - min(CONCAVE * eps, LARGEST_SHARE) * found.magnitudes)
    flat = (after <= error) & ~down & (found.directions != 0).any(1)
    distance = units * (REACH * peak(ratio(found.polished - point, units)) + 16 * eps * (extent + height))
    return Verdict(
        saddle=down.any(),
        finite=jnp.isfinite(after).all(),
        flat=flat.any() | (found.free & (units == 0) & (point.size > DENSE_SIZE)).any(),
        step=step,
        gain=dot(found.slopes, lengths) / 2,
        polished=space.point(found.polished),
        resolution=2 * (4 * eps * extent) ** 2,
        distance=space.tangent(distance),
    )
