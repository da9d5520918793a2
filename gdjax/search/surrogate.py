"""A Gaussian-process surrogate that predicts how settings would end, from similar ones that have ended."""

from __future__ import annotations

import itertools

import numpy as np

LENGTHS, NOISES = (0.15, 0.4), (0.03, 0.15)  # in units of a feature's range, and of the outcomes' variance
MOST_KNOWN, AT_ONCE = 128, 2**12
DIGITS = 6  # decimals kept, so that processes whose libraries differ in the last digit break ties alike


def quantiles(values: np.ndarray) -> np.ndarray:
    """Each value's rank, from 0 to 1, so that scales, offsets and outliers do not matter. NaN comes last."""
    _, level, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[level] / len(values)


def lower_confidence_bound(known: np.ndarray, outcomes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """A lower confidence bound at `wanted`: a Gaussian-process mixture's mean, less half its standard deviation.

    `known` and `wanted` have one row of features a setting.
    """
    kept, count = _thinned(outcomes), known.shape[1]
    known, outcomes = known[kept], outcomes[kept]
    # Far from all that is known, a setting is taken to be worse than the average.
    centred = (outcomes - (outcomes.max() + outcomes.mean()) / 2) / (outcomes.std() or 1)
    # Either all the features matter alike, or one matters most.
    weights = [np.full(count, count**-0.5), *(0.1 + 0.9 * np.eye(count))]
    factors, lengths, noises = map(np.array, zip(*itertools.product(weights, LENGTHS, NOISES)))
    scales = (factors / lengths[:, None])[:, None]
    covariances = _matern(known * scales, known * scales) + noises[:, None, None] * np.eye(len(known))
    inverses = np.linalg.inv(covariances)
    misfits = (inverses @ centred @ centred + np.linalg.slogdet(covariances)[1]).round(DIGITS)
    likeliest = np.argsort(misfits, kind="stable")[: max(1, AT_ONCE // len(wanted))]
    odds, scales, inverses = np.exp((misfits.min() - misfits[likeliest]) / 2), scales[likeliest], inverses[likeliest]

    def guess(part: np.ndarray) -> np.ndarray:
        likeness = _matern(part * scales, known * scales)
        pulls = likeness @ inverses
        mean = np.average(means := pulls @ centred, 0, odds)
        variance = np.average(1 - np.sum(pulls * likeness, axis=-1) + (means - mean) ** 2, 0, odds)
        return mean - np.sqrt(variance) / 2

    return np.concatenate([*map(guess, np.split(wanted, range(AT_ONCE, len(wanted), AT_ONCE)))]).round(DIGITS)


def _thinned(values: np.ndarray) -> np.ndarray:
    """The indices of at most `MOST_KNOWN` values, spread evenly by rank."""
    return np.argsort(values, kind="stable")[:: -(-len(values) // MOST_KNOWN)]


def _matern(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    squares = np.sum(a**2, axis=-1)[..., :, None] + np.sum(b**2, axis=-1)[..., None, :] - 2 * a @ b.swapaxes(-1, -2)
    distance = np.sqrt(3 * np.maximum(squares, 0))
    return (1 + distance) * np.exp(-distance)
