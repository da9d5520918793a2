"""Tells from the Hessian whether a point is a minimum, and how far it is from the stationary point beside it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax.compile.options import jit
from gdjax.compile.signature import GRADIENT_PASSES
from gdjax.core.derivatives import linearized, scattered
from gdjax.core.tracing import equations
from gdjax.prepare.recipe import at_rows
from gdjax.pytree import Column, PyTree, flatten, ratio, tree_bytes, tree_sub, unflatten
from gdjax.results.minima.units import PROBES, Product, descended, takes_rates, units
from gdjax.rules import GradientDescent, Rule, Tick
from gdjax.rules.selection import filled
from gdjax.run.implicit import as_descent
from gdjax.run.job import Job
from gdjax.run.measure import tested_loss
from gdjax.run.problem import Problem

DENSE_SIZE = 256  # parameters, up to which the whole Hessian is formed
KRYLOV_SIZE = 96  # the dimension of the Krylov space for a larger one
REACH = 4  # Newton steps to the minimum, at most: on x**4 it is three
BATCH_BYTES, BATCH_SIZES = 2**26, (4096, 32, 4, 1)  # few sizes, since each one compiles


class Verdict(NamedTuple):
    """What the Hessian shows at each point. Each array has one entry a point."""

    saddle: Any  # some direction curves down
    finite: Any  # the curvature exists
    flat: Any  # some direction has no curvature
    step: Any  # the Newton step's largest entry, relative to that parameter's size
    gain: Any  # by which that step would lower the loss
    polished: PyTree  # the trainable parameters after it
    resolution: Any  # the change in the loss that rounding the parameters can make
    blur: PyTree  # the error bound on each trainable parameter's distance from the minimum


def examine(job: Job, rows: np.ndarray, x: PyTree, buffers: list[Any]) -> Verdict:
    """Classifies the points `x`, each under the loss, data and constraints of its row of `job`."""
    if job.source is not None:
        raise ValueError("minima needs the loss's curvature over all the data at once, but this data is streamed.")
    problem = job.problem
    problem = problem.replace(rule=as_descent(problem.rule, jnp.ones(())), stop=(), metrics={}, val_data=None)
    columns = [leaf for leaf in jax.tree.leaves(problem) if isinstance(leaf, Column)]
    leaves, treedef = jax.tree.flatten(problem)
    shared = jax.device_put([None if isinstance(leaf, Column) else leaf for leaf in leaves])
    size = _batch_size(problem, columns, x, len(rows))
    judge = jit(functools.partial(_judge_all, treedef))  # made for this call, so that no cache keeps its loss

    def batch(first: int) -> Verdict:
        at = np.minimum(np.arange(first, first + size), len(rows) - 1)
        own = at_rows(job, columns, rows[at])
        return jax.device_get(judge(shared, own, *jax.tree.map(lambda a: a[at], (x, buffers))))

    with jax.default_matmul_precision("highest"):
        batches = list(map(batch, range(0, len(rows), size)))
    return jax.tree.map(lambda *parts: np.concatenate(parts)[: len(rows)], *batches)


def _batch_size(problem: Problem, columns: list[Column], x: PyTree, points: int) -> int:
    jaxprs = [traced.code.jaxpr for traced in problem.loss.traces.values()]
    scratch = max(sum(getattr(v.aval, "size", 1) for eqn in equations(j) for v in eqn.outvars) for j in jaxprs)
    entries = sum(leaf[0].size for leaf in jax.tree.leaves(x))
    floats = GRADIENT_PASSES * scratch * 2 * (entries if entries <= DENSE_SIZE else PROBES) + 4 * KRYLOV_SIZE * entries
    each = 4 * floats + tree_bytes([column.values[0] for column in columns])
    return next(size for size in BATCH_SIZES if size == 1 or (size * each <= BATCH_BYTES and size <= 32 * points))


def _judge_all(treedef: Any, shared: list[Any], own: list[Array], x: PyTree, buffers: list[Array]) -> Verdict:
    def one(own: list[Array], x: PyTree, buffers: list[Array]) -> Verdict:
        mine = iter(own)
        return _judge(treedef.unflatten(next(mine) if leaf is None else leaf for leaf in shared), x, buffers)

    return jax.vmap(one)(own, x, buffers)


def _judge(problem: Problem, x: PyTree, buffers: list[Array]) -> Verdict:
    """The verdict at one point. The parameters are rescaled first, so that it does not depend on the user's units."""
    rule, moving, eps = problem.rule, problem.rule.moving(x), problem.config.partition.eps
    loss, start = tested_loss(problem), flatten(moving)

    def whole(vector: Array) -> PyTree:
        return filled(unflatten(vector, moving), x)

    def evaluate(x: PyTree) -> tuple[Any, PyTree]:
        return loss.value_and_grad(x, problem.inputs(buffers), problem.data, problem.config.pass_chunk)

    def gradient(vector: Array) -> Array:
        return flatten(rule.moving(evaluate(whole(vector))[1]))

    unit, live = units(gradient, start, eps, start.size <= DENSE_SIZE)
    if not takes_rates(rule, x):
        unit = jnp.full_like(unit, jnp.where(live | ~live.any(), unit, jnp.inf).min())
    unit = jnp.ldexp(jnp.ones_like(unit), jnp.frexp(unit)[1])  # a power of two, so a point on a bound stays on it
    # A parameter at 0 has no size of its own, so it takes the distance over which the loss would double.
    height = jnp.sqrt(abs(jax.tree.leaves(evaluate(x)[0])[0])).astype(start.dtype)
    extent = jnp.linalg.norm(jnp.where(live, start / unit, 0))
    sizes = jnp.maximum(abs(start / unit), jnp.maximum(height, eps**0.5 * extent))

    def newton(vector: Array, _: None) -> tuple[Array, tuple[Array, ...]]:
        slope, product = _linearized(rule, gradient, whole, unit, vector, sizes.max())
        values, directions = _spectrum(product, slope)
        noise = jnp.maximum(min(100 * eps, 0.02) * abs(values).max(), jnp.finfo(values.dtype).tiny)
        along = directions @ slope
        lengths = along / jnp.maximum(abs(values), noise)
        moved = vector - jnp.where(abs(values) > noise, lengths, 0) @ directions
        moved = flatten(rule.moving(rule.feasible(whole(moved * unit)))) / unit
        return moved, (moved, values, noise, abs(lengths @ directions), along @ lengths / 2)

    points, values, noise, steps, gains = lax.scan(newton, start / unit, length=2)[1]
    # Beside a curved valley, the flat direction has curvature in proportion to the gradient. A Newton step removes it.
    trusted = (steps[0].max() <= 0.1 * sizes.max()) & jnp.isfinite(values[1]).all()
    bends = jnp.where(trusted, values[1], values[0])
    doubt = noise[0] + abs(bends - values[0]) / 4
    clearly = min(1600 * eps, 0.02) * abs(values[0]).max()  # small units magnify the gradient's rounding
    # The step can also add curvature, by moving along a flat direction, so a negative one must show at both points.
    down = (bends < -doubt) & (values[0] < -clearly)
    saddle, flat = down.any(), ((bends <= doubt) & ~down).any()
    resolution = abs(values[0]).max() * (4 * eps * extent) ** 2
    blur = unit * (REACH * abs(points[0] - start / unit).max() + 16 * eps * (extent + height))
    blur = filled(unflatten(jnp.where(live, blur, 0), moving), jax.tree.map(jnp.zeros_like, x))
    step = ratio(steps[0], sizes, jnp.where(steps[0] > 0, jnp.inf, 0)).max()
    return Verdict(saddle, jnp.isfinite(bends).all(), flat, step, gains[0], whole(points[0] * unit), resolution, blur)


def _linearized(
    rule: Rule, gradient: Product, whole: Callable[[Array], PyTree], unit: Array, vector: Array, size: Array
) -> tuple[Array, Product]:
    """The gradient and the Hessian's product with a vector, over the parameters that are not frozen, in `unit`.

    Under a constraint or penalty they are those of the forward-backward envelope, which is smooth, and has the same
    minima and saddles: (I - lr H) times the proximal gradient, and times its derivative.
    """
    slope, product = linearized(lambda vector: unit * gradient(vector * unit), vector)
    if isinstance(rule, GradientDescent):
        return slope, product
    peak = lax.fori_loop(0, 8, lambda _, v: product(_unit(v)), scattered(0, vector))
    bend = jnp.maximum(jnp.linalg.norm(peak), ratio(abs(slope).max(), size))
    lr = 1 / jnp.where(bend > 0, 4 * bend, 1)
    rates = lr * unit**2

    def speed(vector: Array) -> Array:
        x, g = whole(vector * unit), whole(gradient(vector * unit))
        if takes_rates(rule, x):
            moved = descended(rule, x, g, whole(rates))
        else:
            plain = as_descent(rule, rates[0])
            moved, _ = plain.step(x, plain.start(x), g, Tick(jnp.zeros((), jnp.int32)))
        return flatten(rule.moving(tree_sub(x, moved))) / (lr * unit)

    def weighed(vector: Array) -> Array:
        return vector - lr * product(vector)

    residual, derivative = linearized(speed, vector)
    return weighed(residual), lambda vector: weighed(derivative(vector))


def _spectrum(product: Product, slope: Array) -> tuple[Array, Array]:
    """Rising eigenvalues, and eigenvectors as rows. For a large Hessian, those within a Krylov space."""
    if slope.size <= DENSE_SIZE:
        values, vectors = jnp.linalg.eigh(jax.vmap(product)(jnp.eye(slope.size, dtype=slope.dtype)))
        return values, vectors.T

    # Two interleaved sequences: the gradient's gives the Newton step, and a scattered vector's finds the rest.
    def extend(index: Array, spaces: tuple[Array, Array]) -> tuple[Array, Array]:
        basis, images = spaces
        fresh = jnp.where(index == 0, slope, images[index - 2])
        fresh = _unit(fresh) + 16 * jnp.finfo(slope.dtype).eps * _unit(scattered(index, slope))
        for _ in range(2):
            fresh = _unit(fresh - (basis @ fresh) @ basis)
        return basis.at[index].set(fresh), images.at[index].set(product(fresh))

    blank = jnp.zeros((KRYLOV_SIZE, slope.size), slope.dtype)
    basis, images = lax.fori_loop(0, KRYLOV_SIZE, extend, (blank, blank))
    values, vectors = jnp.linalg.eigh(basis @ images.T)
    return values, vectors.T @ basis


def _unit(vector: Array) -> Array:
    peak = abs(vector).max()
    scaled = vector / jnp.where(peak > 0, peak, 1)
    return scaled / jnp.maximum(jnp.linalg.norm(scaled), 1)
