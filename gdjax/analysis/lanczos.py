"""The extreme eigenvalues of a symmetric matrix that is known only by its products with vectors (Lanczos 1950)."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

Product = Callable[[np.ndarray], np.ndarray]
SMALL = 1024  # up to this size, every direction is kept and new ones are made orthogonal to them all
BLOCK = 20  # products between checks; an outlier among a million equal eigenvalues needs several to show
ROUNDING = 8  # a product's error, in units of eps times the matrix's norm


class NotFinite(ValueError):
    pass


class Ends(NamedTuple):
    values: np.ndarray  # the smallest and the largest eigenvalue, both approached from inside
    errors: np.ndarray  # an estimate for each, rounding included
    weights: np.ndarray  # the lowest eigenvector, in the directions visited
    products: int


def directions(product: Product, start: np.ndarray) -> Iterator[tuple[np.ndarray, float, float]]:
    """Orthonormal directions in which the matrix is tridiagonal, each with its diagonal and next off-diagonal entry."""
    size, before, beta, q = len(start), start, 0.0, start / np.linalg.norm(start)
    kept = np.empty((size, size)) if size <= SMALL else None
    for count in itertools.count(1):
        w = product(q)
        if not np.isfinite(alpha := float(q @ w)):
            raise NotFinite("The loss has no finite second derivative at params. Try a point nearby.")
        w -= alpha * q
        w -= beta * before
        if kept is not None:
            kept[count - 1] = q
            w -= kept[:count] @ w @ kept[:count]
            length = np.linalg.norm(w)
            w -= kept[:count] @ w @ kept[:count]
            if count == size or np.linalg.norm(w) < length / 2:  # nothing but rounding lies outside them
                w[:] = 0
        yield q, alpha, (beta := float(np.linalg.norm(w)))
        if beta == 0:
            return
        before, q = q, w / beta


def extremes(product: Product, start: np.ndarray, eps: float, tol: float, limit: int) -> Ends:
    """Iterates until both ends are known to a relative `tol` or to rounding, or `limit` products are spent."""
    from scipy.linalg import eigh_tridiagonal  # slow to import

    stream, entries, past = directions(product, start), list[tuple[float, float]](), []
    while True:
        entries += [entry[1:] for entry in itertools.islice(stream, min(BLOCK, limit - len(entries)))]
        alphas, betas = np.array(entries).T
        unit, last = max(abs(alphas).max(), betas.max()) or 1.0, len(entries) - 1
        scaled = alphas / unit, betas[:-1] / unit
        pairs = [eigh_tridiagonal(*scaled, select="i", select_range=(i, i), tol=1e-300) for i in (0, last)]
        values = unit * np.array([value[0] for value, _ in pairs])
        errors = betas[-1] * np.array([abs(vector[-1, 0]) for _, vector in pairs])  # an eigenvalue lies this near
        past.append(values)
        if len(past) >= 4:  # in a dense spectrum that residual is far too cautious, and the drift is a better guide
            errors = np.minimum(errors, abs(values - past[len(past) // 2 - 1]))
        floor = ROUNDING * eps * abs(values).max()
        if (errors <= np.maximum(tol * abs(values), floor)).all() or len(entries) >= limit:
            return Ends(values, errors + floor, pairs[0][1][:, 0], len(entries))


def lowest_direction(product: Product, start: np.ndarray, ends: Ends) -> np.ndarray:
    """The eigenvector of `ends.values[0]`. Visiting the directions again saves storing them."""
    total = np.zeros_like(start)
    for weight, (q, _, _) in zip(ends.weights, directions(product, start)):
        total += weight * q
    return total / np.linalg.norm(total)


def polished(product: Product, start: np.ndarray, ends: Ends, eps: float, tol: float, limit: int) -> Ends:
    """`ends`, with a smallest eigenvalue that rounding hid found again, if bad scaling was the only trouble.

    Products along its own eigenvector avoid the large entries, and so round far less. Each restart from that vector is
    exact but for rounding, so restarts that agree show how large the rounding really is.
    """
    if len(start) > min(SMALL, limit) or ends.errors[0] <= 2 * tol * abs(ends.values[0]):
        return ends
    latest, found, spent = ends, list[float](), ends.products
    while len(found) < 16 and spent + latest.products + len(start) <= limit:
        start, spent = lowest_direction(product, start, latest), spent + latest.products
        latest = extremes(product, start, 0, 0, len(start))
        found, spent = [*found, latest.values[0]], spent + latest.products
        # A tiny negative value is not believed: rounding inside the loss itself repeats from one product to the next.
        if len(found) >= 3 and (spread := np.ptp(found[-3:])) < tol * found[-1]:
            values, errors = [found[-1], ends.values[1]], [max(spread, eps * found[-1]), ends.errors[1]]
            return Ends(np.array(values), np.array(errors), latest.weights, spent)
    return ends._replace(products=spent)
