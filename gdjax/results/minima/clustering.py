"""Groups points that agree to within their uncertainties, without a loop over the points."""

from __future__ import annotations

import numpy as np

SORTED_COLUMNS = 8  # that are searched for gaps; more would cost a sort each and seldom split anything further


def leaders(points: np.ndarray, radii: np.ndarray, rounds: float = np.inf) -> np.ndarray:
    """For each row of `points`, the row that leads its group. An earlier row leads a later one.

    A row follows a leader if they differ by at most the sum of their radii in every column, so groups never chain.
    Each round finds a leader in each of `_islands`. Rows that have none after `rounds` lead themselves.
    """
    leader = np.arange(len(points))
    left, island = leader.copy(), _islands(points, radii)
    while len(left) and rounds > 0:
        first = np.full(len(points), len(points))
        np.minimum.at(first, island[left], left)
        head = first[island[left]]
        near = (abs(points[left] - points[head]) <= radii[left] + radii[head]).all(axis=1) | (left == head)
        leader[left[near]] = head[near]
        left, rounds = left[~near], rounds - 1
    return leader


def _islands(points: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """A number for each row, which differs between rows that a clear gap in some column separates."""
    count = len(points)
    island = np.zeros(count, np.int64)
    if not count:
        return island
    for column in np.argsort(-np.ptp(points, axis=0) / radii.mean(axis=0).clip(min=1e-30))[:SORTED_COLUMNS]:
        middle, radius = points[:, column], radii[:, column]
        ends = np.concatenate([middle - radius, middle + radius])
        order = np.lexsort((ends, np.tile(island, 2)))
        opens = order < count
        depth = np.cumsum(np.where(opens, 1, -1))
        island[order[opens]] = np.cumsum(depth[opens] == 1) - 1
    return island
