"""Problems that are a mean over rows of data, with the optimum found in float64 by dense linear algebra."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.data.arrays import as_arrays, check_indexes, count_rows, first_nonfinite
from gdjax.problems.base import Problem, above_zero, as_float, at_least
from gdjax.problems.losses import logistic_loss, squared_error
from gdjax.pytree import PyTree, as_count


def regression_data(
    key: Array, rows: int, features: int, *, noise: float = 0.1, condition: float = 1
) -> tuple[Array, Array]:
    """Normal features whose variances fall from 1 to 1 / `condition`, and y = x @ w + noise for a normal w."""
    rows, features = as_count("rows", rows), as_count("features", features)
    spreads = np.geomspace(1, at_least("condition", condition, 1) ** -0.5, features)
    for_x, for_w, for_noise = jax.random.split(key, 3)
    x = jax.random.normal(for_x, (rows, features)) * spreads[None]
    errors = at_least("noise", noise, 0) * jax.random.normal(for_noise, (rows,))
    return x, x @ jax.random.normal(for_w, (features,)) + errors


def least_squares(x: Any, y: Any, *, intercept: bool = False) -> Problem:
    """`squared_error` on this data, from zero. The params are `w`, or `(w, b)` with an intercept."""
    data, design, targets = _tables(x, y, intercept)
    # Columns of equal length keep a badly scaled table from looking rank deficient.
    lengths = np.linalg.norm(design, axis=0)
    lengths[lengths == 0] = 1
    scaled, _, rank, _ = np.linalg.lstsq(design / lengths, targets)
    best, unique = (scaled.T / lengths).T, rank == design.shape[1]
    curvatures = np.linalg.svd(design, compute_uv=False) ** 2 / len(design)
    return Problem(
        "least_squares",
        squared_error,
        _params(np.zeros_like(best), intercept),
        minimum=float(np.sum((design @ best - targets) ** 2) / (2 * len(design))),
        minimizers=(_params(best, intercept),) if unique else (),
        data=data,
        smoothness=float(curvatures[0]),
        strong_convexity=float(curvatures[-1]) if unique else 0.0,
    )


def logistic_regression(x: Any, y: Any, *, l2: float = 1e-3, intercept: bool = False) -> Problem:
    """`logistic_loss` plus l2 / 2 times the square of every parameter, so that separable data has an optimum too."""
    from scipy import optimize, special  # slow to import

    l2, (data, design, labels) = above_zero("l2", l2), _tables(x, y, intercept)
    if labels.ndim != 1 or ((labels < 0) | (labels > 1)).any():
        found = f"has shape {labels.shape} and runs from {labels.min():g} to {labels.max():g}"
        raise ValueError(f"y must hold one label a row, 0 or 1, but {found}.")
    rows, size = design.shape

    def loss(params: PyTree, batch: tuple[Any, Any]) -> Array:
        return logistic_loss(params, batch) + l2 / 2 * sum(jnp.sum(as_float(a) ** 2) for a in jax.tree.leaves(params))

    def value_and_grad(w: np.ndarray) -> tuple[float, np.ndarray]:
        logits = design @ w
        value = np.mean(np.logaddexp(0, logits) - labels * logits) + l2 / 2 * w @ w
        return value, design.T @ (special.expit(logits) - labels) / rows + l2 * w

    def hessian(w: np.ndarray) -> np.ndarray:
        chances = special.expit(design @ w)
        return (design.T * chances * (1 - chances)) @ design / rows + l2 * np.eye(size)

    found = optimize.minimize(value_and_grad, np.zeros(size), jac=True, hess=hessian, method="trust-ncg", tol=1e-12)
    return Problem(
        "logistic_regression",
        loss,
        _params(np.zeros(size), intercept),
        minimum=float(found.fun),
        minimizers=(_params(found.x, intercept),),
        data=data,
        smoothness=float(np.linalg.eigvalsh(hessian(np.zeros(size)))[-1]),
        strong_convexity=l2,
    )


def noisy(problem: Problem, scale: float, *, key: Array, rows: int = 1024) -> Problem:
    """`problem` as a mean over rows, each of which adds its own constant error to the gradient.

    The errors cancel over all the rows, so the optimum stays. Their mean squared length is exactly scale^2.
    """
    if problem.data is not None or not isinstance(problem.start, np.ndarray):
        raise ValueError(f"noisy needs a problem in one array and without data, which {problem.name} is not.")
    errors = np.asarray(jax.random.normal(key, (as_count("rows", rows, 2), *problem.start.shape)), float)
    errors = errors - errors.mean(axis=0)
    errors *= at_least("scale", scale, 0) * np.sqrt(len(errors) / np.sum(errors**2))

    def loss(x: Any, batch: Any) -> Array:
        x = as_float(x)
        return problem.loss(x) + jnp.sum(x * jnp.mean(jnp.asarray(batch).astype(x.dtype), axis=0))

    return dataclasses.replace(problem, name=f"noisy {problem.name}", loss=loss, data=errors)


def _tables(x: Any, y: Any, intercept: bool) -> tuple[PyTree, np.ndarray, np.ndarray]:
    """The data as a run will see it, and in float64 its design matrix and targets."""
    check_indexes((x, y), "(x, y)")
    data = (as_arrays(x, "x"), as_arrays(y, "y"))
    rows = count_rows(data, "(x, y)")
    if fault := first_nonfinite(data[0], "x") or first_nonfinite(data[1], "y"):
        raise ValueError(f"{fault}. Drop or fill such rows.")
    design, targets = (np.asarray(a, float) for a in data)
    if design.ndim > 2 or targets.ndim > 2:
        raise ValueError(f"x and y must be vectors or tables, but have shapes {design.shape} and {targets.shape}.")
    design = np.column_stack([design, np.ones((rows, int(intercept)))])
    return data, design, targets[:, 0] if targets.shape[1:] == (1,) else targets


def _params(weights: np.ndarray, intercept: bool) -> PyTree:
    return (weights[:-1], np.asarray(weights[-1])) if intercept else weights
