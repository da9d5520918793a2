"""From the curvature at each fit to its covariance."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax.core.derivatives import directional_derivative, scattered
from gdjax.data.arrays import Padded, checked_data
from gdjax.data.chunks import rows_of
from gdjax.prepare.build import prepare
from gdjax.prepare.call import Call, Keywords, one_of
from gdjax.prepare.functions import most_dynamic
from gdjax.pytree import Column, PyTree, flatten, ratio, unflatten
from gdjax.results.curvature import Curvatures, Ends, EndSpace, curvatures
from gdjax.run.metrics import tested_loss
from gdjax.run.objective import Loss
from gdjax.run.optimality.quadratic import FLAT

MOST_PARAMETERS = 2048  # the work grows with their cube
CLEAR = 4  # times its rounding, for a curvature to count. It is then known to a few percent
NEAR, STEADY = 0.1, 0.25  # over this many standard errors, a curvature that counts changes by at most this share
FAR = 1  # standard errors from its minimum, beyond which a fit is unfinished
INVOLVED = 0.4  # the power of the machine epsilon that a parameter's part in a flat direction must exceed
ROWS_AT_ONCE = 256
SUM_OR_MEAN = (
    "The loss is taken as a negative log-likelihood. Pass reduction='sum' if it adds up its observations, or "
    "reduction='mean' if it is their mean over the rows of data. For least squares, use gd.SumOfSquares."
)


class Estimate(NamedTuple):
    """One entry for each fit. A vector has every number of the parameters that could train."""

    point: np.ndarray
    covariance: np.ndarray
    undetermined: np.ndarray  # for each parameter
    held: np.ndarray  # at a constraint
    saddle: np.ndarray
    distance: np.ndarray  # of the minimum, in standard errors
    degrees_of_freedom: np.ndarray
    steps: np.ndarray  # one a row: uncorrelated moves of one standard error
    scale: np.ndarray  # the loss over this is the negative log-likelihood


class _Measured(NamedTuple):
    found: Curvatures  # its vectors include the frozen leaves
    fixed: Array  # whether each parameter can never move
    observations: Array
    scores: Array | None  # summed over observations, the products of their slopes along each pair of directions


class _GaussNewton(EndSpace):
    """With 2 J^T J for the Hessian, which is what the theory of least squares uses."""

    def derivatives(self, vector: Array, tangent: Array, sizes: Array | None = None) -> tuple[Array, Array, Array]:
        residuals, pull = jax.vjp(self.residuals, vector)
        change = directional_derivative(self.residuals, vector, tangent, sizes)[1]
        return jnp.sum(residuals**2), pull(2 * residuals)[0], pull(2 * change)[0]


def estimate(ends: Ends, call: Callable[[], Keywords], reduction: str | None, sandwich: bool, stated: bool) -> Estimate:
    """`call` gives the job's keywords. Unless `reduction` was `stated`, the loss must show it to be right."""
    if ends.job.problem.constrained:
        raise ValueError(
            "Standard errors are not defined here under constraints that have multipliers. Eliminate the constrained "
            "parameters from the loss, or use a Box."
        )
    problem, size = ends.job.problem, ends.size
    one_of("reduction", reduction, ("mean", "sum", None))
    if problem.streamed:
        raise ValueError("Standard errors need the loss's curvature over all the data, but this data is streamed.")
    if size > MOST_PARAMETERS:
        raise ValueError(f"A covariance of {size:,} parameters is too large. The limit is {MOST_PARAMETERS:,}.")
    squares = problem.loss.shapes.residuals is not None
    row_loss = None if squares else _checked_row_loss(ends, call, reduction, sandwich, stated)
    measured = ends.map(functools.partial(_measure, squares, sandwich), size, row_loss if sandwich else None)
    with np.errstate(all="ignore"):
        return _from_curvatures(measured, problem.config.partition.eps, "squares" if squares else reduction)


def _checked_row_loss(
    ends: Ends, call: Callable[[], Keywords], reduction: str | None, sandwich: bool, stated: bool
) -> Loss | None:
    """The loss of one row, if the whole loss is the sum or the mean of those. Raises if that belies `reduction`."""
    if reduction is None:
        raise ValueError(SUM_OR_MEAN)
    if ends.job.problem.data is None and reduction == "mean":
        raise ValueError(f"A mean's number of observations is unknown without data. {SUM_OR_MEAN}")
    row_loss, shown = None, set[str]()
    if ends.job.problem.data is not None:
        keywords = call()
        with contextlib.suppress(Exception):  # a loss need not take a single row
            row_loss = _row_loss(keywords)
    if row_loss is not None:
        is_sum, is_mean = ends.map(_reductions, 1, row_loss)
        shown = {name for name, holds in (("sum", is_sum), ("mean", is_mean)) if holds.mean() > 0.5}
    if shown and reduction not in shown:
        raise ValueError(f"reduction is {reduction!r}, but the loss is a {min(shown)} over rows. {SUM_OR_MEAN}")
    if not shown and not stated:
        raise ValueError(SUM_OR_MEAN)
    if not shown and sandwich:
        raise ValueError(
            "Sandwich errors need each observation's gradient, so the loss must take data, and be the sum or the mean "
            "of what it gives for each row alone."
        )
    return row_loss


def _row_loss(call: Keywords) -> Loss:
    def first_row(leaf: Any) -> Any:
        return leaf.converted(lambda values: values[:, :1]) if isinstance(leaf, Column) else leaf[:1]

    data = checked_data(call["data"], None)[0]
    row = jax.tree.map(first_row, data.rows if isinstance(data, Padded) else data)
    of_row = Call.of(call | {"data": row, "val_data": None if call["val_data"] is None else row})
    return tested_loss(most_dynamic(lambda dynamic: prepare(of_row, {}, dynamic)).problem)


def _rows(space: EndSpace) -> tuple[PyTree, Array]:
    """The data, and which of its rows are no padding."""
    data = space.problem.data
    places = jnp.arange(rows_of(data), dtype=jnp.int32)
    return (data.rows, places < data.length) if isinstance(data, Padded) else (data, places >= 0)


def _by_row(function: Callable[[EndSpace], Array], space: EndSpace, row_loss: Loss) -> Array:
    """`function` of the loss on each row alone, and 0 for padding."""

    def on_row(pair: tuple[PyTree, Array]) -> Array:
        row = jax.tree.map(lambda array: array[None], pair[0])
        problem = space.problem.replace(loss=row_loss, reported_loss=None, data=row)
        return jnp.where(pair[1], function(space._replace(problem=problem)), 0)

    return lax.map(on_row, _rows(space), batch_size=ROWS_AT_ONCE)


def _reductions(space: EndSpace, row_loss: Loss) -> tuple[Array, Array]:
    """Whether the loss is the sum of its rows' losses, and whether it is their mean."""
    point = space.flat(space.x)
    value, each = space.value(point), _by_row(lambda space: space.value(point), space, row_loss)
    rounding, rows = space.eps**0.5 * abs(each).sum(), _rows(space)[1].sum().astype(value.dtype)
    return abs(each.sum() - value) <= rounding, abs(each.sum() - rows * value) <= rounding


def _measure(squares: bool, sandwich: bool, space: EndSpace, row_loss: Loss | None) -> _Measured:
    if space.penalized:
        raise ValueError(
            "A penalty biases a fit, so it has no standard errors. To use it as a prior, add it to the loss."
        )
    found = curvatures(_GaussNewton(*space) if squares else space, MOST_PARAMETERS, (FLAT * space.eps) ** 2)
    point, slopes = found.point, None
    observations = jnp.ones((), jnp.int32) if space.problem.data is None else _rows(space)[1].sum()
    if squares:
        residuals = space.residuals(point)

        def change(direction: Array) -> Array:
            return directional_derivative(space.residuals, point, direction, abs(point))[1]

        # A residual that is 0 whatever the parameters are is masked or is padding.
        observations = jnp.sum((residuals != 0) | (change(found.units * (1 + scattered(0, point) / 2)) != 0))
        slopes = (2 * residuals[None] * lax.map(change, found.directions)).T if sandwich else None
    elif row_loss is not None:
        slopes = _by_row(lambda row: jnp.sum(found.directions * row.value_and_grad(point)[1][None], 1), space, row_loss)

    def whole(vector: Array) -> Array:
        return flatten(space.tangent(vector.astype(point.dtype)))

    pattern = 1 + scattered(0, flatten(space.x)) / 2
    up, down = (flatten(space.rule.slope(space.x, unflatten(push, space.x))) for push in (pattern, -pattern))
    return _Measured(
        found._replace(
            point=flatten(space.x),
            directions=jax.vmap(whole)(found.directions),
            units=whole(found.units),
            free=whole(found.free),
        ),
        fixed=(up == 0) & (down == 0),
        observations=observations,
        scores=None if slopes is None else _products(slopes, found.curvatures),
    )


def _products(slopes: Array, curvatures: Array) -> Array:
    """Each slope is divided by its curvature, which keeps the products in range."""
    moves = ratio(slopes, curvatures[None])
    return jnp.matmul(moves.T, moves, precision="highest")


def _from_curvatures(measured: _Measured, eps: float, kind: str | None) -> Estimate:
    found = jax.tree.map(lambda array: array.astype(float), measured.found)
    curvatures, directions, observations = found.curvatures, found.directions, measured.observations
    exists, clear = directions.any(2), abs(curvatures) > CLEAR * found.noise

    def spread(curved: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The degrees of freedom, the scale and the distance, if these directions are determined."""
        freedom = observations - curved.sum(1) if kind == "squares" else np.full(len(curved), np.inf)
        scale = 2 * found.value / freedom if kind == "squares" else 1 / (observations if kind == "mean" else 1)
        gain = np.where(curved, found.slopes**2 / abs(curvatures), 0).sum(1)
        rounding = np.where(found.units > 0, FLAT * eps * found.point / found.units, 0) ** 2
        return freedom, scale + 0 * gain, np.where(gain <= rounding.sum(1), 0, np.sqrt(gain / scale))

    # Along a curved valley, or toward a minimum at infinity, the curvature shrinks with the gradient.
    near = spread(exists & clear)[2] < NEAR
    clear &= ~near[:, None] | (abs(found.after - curvatures) <= STEADY * abs(curvatures))
    curved = exists & clear & (curvatures > 0)
    freedom, scale, distance = spread(curved)
    share = np.nan_to_num(abs(directions) / found.units[:, None] / np.sqrt(found.magnitudes)[..., None], nan=0)
    undetermined = ((exists & ~clear)[..., None] & (share > eps**INVOLVED)).any(1)
    undetermined |= (~np.isfinite(curvatures).all(1) | (freedom <= 0))[:, None] & ~measured.fixed

    steps = np.where(curved[..., None], directions * np.sqrt(scale[:, None] / curvatures)[..., None], 0)
    covariance = steps.mT @ steps
    if measured.scores is not None:
        rows = observations[:, None, None] if kind == "mean" else 1
        kept = np.where(curved[..., None], directions / rows, 0)
        covariance = kept.mT @ np.where(curved[:, None] & curved[..., None], measured.scores, 0) @ kept
    held, saddle = (found.free == 0) & ~measured.fixed, (exists & clear & (curvatures < 0)).any(1)
    return Estimate(found.point, covariance, undetermined & ~held, held, saddle, distance, freedom, steps, scale)
