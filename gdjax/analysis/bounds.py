"""Textbook bounds on the gap f - f* after a number of steps, as curves to plot beside a history.

`smoothness` is L, `strong_convexity` is mu, and `distance` is R, from the start to the optimum. Every loss is convex.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gdjax.pytree import as_number


def gradient_descent(steps: Any, smoothness: float, distance: float) -> np.ndarray:
    """L R^2 / (4 k + 2), at rate 1 / L. It is tight (Drori and Teboulle 2014)."""
    return _scale(smoothness, distance) / (4 * _steps(steps) + 2)


def strongly_convex(steps: Any, smoothness: float, distance: float, strong_convexity: float) -> np.ndarray:
    """L R^2 / 2 * ((L - mu) / (L + mu))^(2 k), for gradient descent at rate 2 / (L + mu). It is tight."""
    mu = as_number("strong_convexity", strong_convexity, lambda v: (v >= 0) & (v <= smoothness), "from 0 to smoothness")
    return _scale(smoothness, distance) / 2 * ((smoothness - mu) / (smoothness + mu)) ** (2 * _steps(steps))


def fast_gradient(steps: Any, smoothness: float, distance: float) -> np.ndarray:
    """2 L R^2 / (k + 1)^2, for `FastGradient(1 / L)` (Nesterov 1983)."""
    return 2 * _scale(smoothness, distance) / (_steps(steps) + 1) ** 2


def optimized_gradient(steps: Any, smoothness: float, distance: float) -> np.ndarray:
    """L R^2 / (2 theta^2), at the end of `OptimizedGradient(1 / L, steps)`. It is tight (Kim and Fessler 2016)."""
    k, thetas = _steps(steps), [0.0]
    for _ in range(int(np.max(k, where=k > 0, initial=0))):
        thetas.append((1 + (1 + 4 * thetas[-1] ** 2) ** 0.5) / 2)
    last = (1 + np.sqrt(1 + 8 * np.interp(k, range(len(thetas)), thetas) ** 2)) / 2
    return _scale(smoothness, distance) / (2 * last**2)


def silver(steps: Any, smoothness: float, distance: float) -> np.ndarray:
    """For `GradientDescent(Silver(1 / L))` after 2^j - 1 steps, and NaN between (Altschuler and Parrilo 2023)."""
    j = np.log2(_steps(steps) + 1)
    bound = _scale(smoothness, distance) / (1 + np.sqrt(4 * (1 + np.sqrt(2)) ** (2 * j) - 3))
    return np.where(j == np.round(j), bound, np.nan)


def first_order_limit(steps: Any, smoothness: float, distance: float) -> np.ndarray:
    """3 L R^2 / (32 (k + 1)^2). This one is a lower bound: on `problems.nesterov_worst_case`, no method beats it."""
    return 3 * _scale(smoothness, distance) / (32 * (_steps(steps) + 1) ** 2)


def subgradient(steps: Any, lipschitz: float, distance: float) -> np.ndarray:
    """G R / sqrt(k), for the mean of k iterates at rate R / (G sqrt(k)). G bounds the gradients' root mean square."""
    with np.errstate(divide="ignore"):
        return _size("lipschitz", lipschitz) * _size("distance", distance) / np.sqrt(_steps(steps))


def sgd(steps: Any, smoothness: float, distance: float, variance: float) -> np.ndarray:
    """L R^2 / (2 k) + s R / sqrt(k), for the mean of k iterates at rate 1 / (L + s sqrt(k) / R), with variance s^2."""
    with np.errstate(divide="ignore", invalid="ignore"):
        noise = subgradient(steps, np.sqrt(_size("variance", variance)), distance)
        return _scale(smoothness, distance) / (2 * _steps(steps)) + noise


def sgd_strongly_convex(steps: Any, smoothness: float, strong_convexity: float, lipschitz: float) -> np.ndarray:
    """2 L G^2 / (mu^2 k), at rate 1 / (mu k) with gradients of root mean square at most G (Rakhlin et al. 2012)."""
    mu = as_number("strong_convexity", strong_convexity, lambda v: v > 0, "above 0")
    with np.errstate(divide="ignore"):
        return 2 * _scale(smoothness, _size("lipschitz", lipschitz) / mu) / _steps(steps)


def sgd_floor(lr: Any, curvature: float, variance: float) -> np.ndarray:
    """lr s^2 / (2 (2 - lr h)): where a constant rate leaves the loss h x^2 / 2. Infinite once it diverges."""
    room = np.maximum(2 - _size("lr", lr) * _size("curvature", curvature), 0)
    with np.errstate(divide="ignore"):
        return _size("lr", lr) * _size("variance", variance) / (2 * room)


def _steps(steps: Any) -> np.ndarray:
    """The steps as an array. A history has NaN where a run never came, and so will the curve."""
    return as_number("steps", steps, lambda v: ~(v < 0), "at least 0")


def _size(name: str, value: Any) -> np.ndarray:
    return as_number(name, value, lambda v: (v >= 0) & (v < np.inf), "finite and at least 0")


def _scale(smoothness: float, distance: Any) -> np.ndarray:
    return _size("smoothness", smoothness) * _size("distance", distance) ** 2
