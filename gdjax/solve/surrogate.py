"""Guesses how settings would end, from those like them that have ended."""

from __future__ import annotations

import itertools

import numpy as np

LENGTHS, NOISES = (0.15, 0.4), (0.03, 0.15)  # in units of a feature's range, and of the outcomes' variance
MOST_KNOWN, AT_ONCE = 128, 2**12


def quantiles(values: np.ndarray) -> np.ndarray:
    """Each value's place from 0 to 1, so that scales, offsets and outliers do not matter. NaN comes last."""
    _, level, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[level] / len(values)


def predicted(known: np.ndarray, outcomes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The mean of the likeliest of a few Gaussian processes. `known` and `wanted` have a row of features a setting."""
    kept = np.argsort(outcomes, kind="stable")[:: -(-len(outcomes) // MOST_KNOWN)]
    known, outcomes, count = known[kept], outcomes[kept], known.shape[1]
    # Far from all that is known, a setting is taken to be worse than the average.
    centred = (outcomes - (outcomes.max() + outcomes.mean()) / 2) / (outcomes.std() or 1)
    # Either all the features matter alike, or one matters most.
    weights = [np.full(count, count**-0.5), *(0.1 + 0.9 * np.eye(count))]
    factors, lengths, noises = map(np.array, zip(*itertools.product(weights, LENGTHS, NOISES)))
    scales = factors / lengths[:, None]
    scaled = known * scales[:, None]
    covariances = _matern(scaled, scaled) + noises[:, None, None] * np.eye(len(known))
    pulls = np.linalg.solve(covariances, centred)
    best = np.argmin(np.round(pulls @ centred + np.linalg.slogdet(covariances)[1], 6))
    parts = np.split(wanted * scales[best], range(AT_ONCE, len(wanted), AT_ONCE))
    # Rounded, so that processes whose libraries differ in the last digit break ties alike.
    return np.concatenate([_matern(part, scaled[best]) @ pulls[best] for part in parts]).round(6)


def _matern(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    squares = np.sum(a**2, axis=-1)[..., :, None] + np.sum(b**2, axis=-1)[..., None, :] - 2 * a @ b.swapaxes(-1, -2)
    distance = np.sqrt(3 * np.maximum(squares, 0))
    return (1 + distance) * np.exp(-distance)
