"""Simple landscapes, each with one difficulty that can be dialled."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.problems.base import Problem, above_zero, at_least, of_array
from gdjax.pytree import Scalar, as_count, as_number


def quadratic(condition: float = 10, dim: int = 2, *, smoothness: float = 1, key: Array | None = None) -> Problem:
    """x' H x / 2, where H's eigenvalues fall geometrically from `smoothness` to `smoothness / condition`.

    H is diagonal, unless `key` gives it a random rotation. The start is 1 from the optimum, with an equal part along
    each eigenvector. With a huge condition number some direction is always just beginning to converge, so the gap
    follows the rates for merely convex losses: 1 / k, or 1 / k^2 with acceleration.
    """
    curvatures = above_zero("smoothness", smoothness) * _scales(condition, dim)
    start, rotation = np.full(len(curvatures), dim**-0.5), None
    if key is not None:
        rotation = np.linalg.qr(np.asarray(jax.random.normal(key, 2 * start.shape), float))[0]
        start = start @ rotation

    def loss(x: Array) -> Array:
        x = x if rotation is None else jnp.asarray(rotation, x.dtype) @ x
        return jnp.sum(jnp.asarray(curvatures, x.dtype) * x * x) / 2

    extremes = {"smoothness": float(curvatures[0]), "strong_convexity": float(curvatures[-1])}
    return of_array("quadratic", loss, start, 0.0, minimizers=[np.zeros_like(start)], **extremes)


def valley(condition: float = 50) -> Problem:
    """(x^2 + y^2 / condition) / 2, from far along its floor and a little way up one wall."""
    narrow = quadratic(condition)
    return dataclasses.replace(narrow, name="valley", start=np.array([1.0, -10.0]), box=((-1.5, -11), (1.5, 3)))


def absolute(condition: float = 1, dim: int = 1) -> Problem:
    """The sum of w[i] |x[i]|, where w has length 1 and its entries fall geometrically by a factor of `condition`.

    It is convex with a kink in every direction. The start is 1 from the optimum. With a huge condition number,
    steps that decay as 1 / sqrt(k) close the gap at that same rate.
    """
    slopes = _scales(condition, dim)
    slopes, start = slopes / np.linalg.norm(slopes), np.full(len(slopes), dim**-0.5)

    def loss(x: Array) -> Array:
        return jnp.sum(jnp.asarray(slopes, x.dtype) * jnp.abs(x))

    return of_array("absolute", loss, start, 0.0, minimizers=[0 * start], strong_convexity=0.0, lipschitz=1.0)


def plateau(slope: float = 0.01) -> Problem:
    """1 - exp(-x^2 / 2) + slope * (sqrt(1 + x^2) - 1) for a scalar x: a well at 0, in a plain of that slope."""
    slope = above_zero("slope", slope)

    def loss(x: Array) -> Array:
        return -jnp.expm1(-x * x / 2) + slope * x * x / (jnp.sqrt(1 + x * x) + 1)

    return of_array("plateau", loss, -8, 0.0, minimizers=[0], box=(-9, 4), smoothness=1 + slope)


def double_well(tilt: float = 0.25) -> Problem:
    """(x^2 - 1)^2 / 4 - tilt * x for a scalar x, from the left: a shallow minimum lies on the way to the deep one."""
    tilt = float(as_number("tilt", tilt, lambda v: (v > 0) & (27 * v * v < 4), "between 0 and 0.3849, for two wells"))
    best = float(np.roots([1, 0, -1, -tilt]).real.max())

    def loss(x: Scalar) -> Scalar:
        return (x * x - 1) ** 2 / 4 - tilt * x

    return of_array("double_well", loss, -1.8, float(loss(best)), minimizers=[best], box=(-2, 2))


def _scales(condition: float, dim: int) -> np.ndarray:
    condition, dim = at_least("condition", condition, 1), as_count("dim", dim)
    if dim == 1 and condition != 1:
        raise ValueError(f"A condition of {condition:g} needs dim of at least 2, but dim is 1.")
    return np.geomspace(1, 1 / condition, dim)
