"""Confidence intervals from the profile likelihood (Venzon and Moolgavkar 1988)."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np
import scipy.linalg
import scipy.optimize

DOUBLINGS = 12  # of the quadratic interval, beyond which an end counts as infinite
TOLERANCE = 1e-3  # in standard errors
OUTSIDE = 1e6  # stands for the deviance where the loss is not finite
Deviance = Callable[[np.ndarray], tuple[float, np.ndarray]]  # of a move from the minimum, with its gradient


def profile_move(deviance: Deviance, steps: np.ndarray, index: int, quantile: float) -> np.ndarray:
    """The move that takes one parameter as far as the deviance allows, up or down by the sign of `quantile`.

    `steps` are uncorrelated moves of one standard error, in whose terms the search is well conditioned. The result is
    infinite if the deviance never rises enough, and NaN if the loss stops being finite first.
    """
    share = steps[:, index] / np.linalg.norm(steps[:, index])
    along = np.sign(quantile) * share @ steps
    across = np.vstack([scipy.linalg.null_space(share[None]).T @ steps, np.zeros_like(along)])  # never empty
    best = {0.0: np.zeros(len(across))}  # for each length along, the weights of `across`

    @functools.cache
    def excess(length: float) -> float:
        def others(weights: np.ndarray) -> tuple[float, np.ndarray]:
            value, grad = deviance(length * along + weights @ across)
            return (value / 2, across @ grad / 2) if np.isfinite(value + grad.sum()) else (OUTSIDE, 0 * weights)

        start = best[max(known for known in best if known <= length)]
        found = scipy.optimize.minimize(others, start, jac=True, method="BFGS", options={"gtol": TOLERANCE})
        best[length] = found.x
        return np.sqrt(max(2 * found.fun, 0)) - abs(quantile)

    inner = 0.0
    for outer in abs(quantile) * 2.0 ** np.arange(-1, DOUBLINGS):
        if excess(outer) > 0:
            length = scipy.optimize.brentq(excess, inner, outer, xtol=TOLERANCE / 10)
            return length * along + best[length] @ across + (0 if abs(excess(length)) < 20 * TOLERANCE else np.nan)
        inner = outer
    return np.full_like(along, np.sign(quantile) * np.inf)
