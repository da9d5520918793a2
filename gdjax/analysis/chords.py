"""A search for a chord that passes below the loss, which proves that the loss is not convex."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Unpack

import numpy as np
from jax import Array

from gdjax.analysis.flat_loss import FlatLoss, Options, generator
from gdjax.analysis.lanczos import BLOCK, NotFinite, extremes, lowest_direction
from gdjax.engine.mesh import without_mesh
from gdjax.pytree import PyTree, as_count, as_number

CHORDS = 100
MARGIN = 16  # roundings by which a chord must pass below the loss


@dataclasses.dataclass(frozen=True)
class Witness:
    """Two sets of parameters whose `middle` has a loss higher than the mean of theirs, by `excess`."""

    a: PyTree
    b: PyTree
    middle: PyTree
    excess: float


@dataclasses.dataclass(frozen=True, repr=False)
class Convexity:
    """A `witness` disproves convexity. No number of chords proves it."""

    witness: Witness | None
    chords: int  # tried, and finite at both ends and the middle
    radius: float

    def __bool__(self) -> NoReturn:
        raise TypeError("A search cannot show that a loss is convex. Test `.witness is None` instead.")

    def __repr__(self) -> str:
        if self.witness is None:
            return (
                f"No sign of non-convexity on {self.chords} chords out to radius {self.radius:.3g}. "
                "That is a sample, not a proof"
            )
        return f"Not convex: midway between .witness.a and .b, the loss is {self.witness.excess:.3g} above their mean"


@without_mesh()
def convexity(
    loss: Callable[..., Any],
    params: PyTree,
    data: PyTree = None,
    *,
    key: Array,
    radius: float | None = None,
    chords: int = CHORDS,
    **options: Unpack[Options],
) -> Convexity:
    """Looks around `params` for two points between which the loss bulges upward.

    It tries random `chords` of many lengths, and then chords along the direction of lowest curvature, which chance
    would miss in many dimensions. `radius` is the largest typical change to each parameter: by default twice the
    parameters' root mean square, and at least 2. Points where the loss is not finite are passed over.
    """
    if radius is not None:
        radius = float(as_number("radius", radius, lambda v: (v > 0) & (v < np.inf), "finite and above 0"))
    return measure_convexity(
        FlatLoss.of(loss, params, data, options), generator(key), radius, as_count("chords", chords)
    )


def measure_convexity(flat: FlatLoss, rng: np.random.Generator, radius: float | None, count: int) -> Convexity:
    flat.finite_gradient()
    x, tried = flat.x.astype(float), 0
    radius = 2 * max(1.0, float(np.sqrt(np.mean(x * x)))) if radius is None else radius
    # A loss near 0 is often a difference of larger numbers, whose rounding its own size does not show.
    nearby = [flat.evaluate(x + radius * rng.standard_normal(x.size))[0] for _ in range(5)]
    usual = min((abs(value) for value in nearby if np.isfinite(value)), default=0.0)
    for middle, half in _candidates(flat, rng, radius, count):
        excess = _bulge(flat, middle, half, usual)
        tried += int(np.isfinite(excess))
        if excess > 0:
            a, b, middle = (flat.params_at(middle + side * half) for side in (-1, 1, 0))
            return Convexity(Witness(a, b, middle, excess), tried, radius)
    return Convexity(None, tried, radius)


def _candidates(
    flat: FlatLoss, rng: np.random.Generator, radius: float, count: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Chords, each as its middle and half its length."""
    x, eps = flat.x.astype(float), flat.partition.eps

    def offset(scale: float) -> np.ndarray:
        return scale * radius * rng.standard_normal(x.size)

    for scale in 100 ** -(rng.random(count) ** 2):
        yield x + offset(scale), offset(scale * rng.random())
    for centre in (x + offset(scale) for scale in (0, 0.1, 1)):
        product, start = flat.hessian_at(centre), rng.standard_normal(x.size)
        try:
            ends = extremes(product, start, eps, 0.1, 3 * BLOCK)
        except NotFinite:
            continue
        if ends.values[0] < 0:
            direction = lowest_direction(product, start, ends)
            yield from ((centre, length * direction) for length in radius * np.geomspace(4, 1e-4, 16))


def _bulge(flat: FlatLoss, middle: np.ndarray, half: np.ndarray, usual: float) -> float:
    """How far the loss is above the chord: 0 if rounding could explain it, and NaN if anything is not finite."""
    points = [middle + side * half for side in (-1, 0, 1)]
    values, grads = zip(*map(flat.evaluate, points))
    if not all(np.isfinite(a).all() for a in values + grads):
        return np.nan
    excess = values[1] - (values[0] + values[2]) / 2
    rounding = usual + max(abs(v) + np.linalg.norm(g * p) for v, g, p in zip(values, grads, points))
    # Slopes round differently from values, and along a convex chord they never fall.
    falls = (np.diff([g @ half for g in grads]) < 0).any()
    return excess if falls and excess > MARGIN * flat.partition.eps * rounding else 0.0
