"""The largest and smallest curvature of a loss at a point, and the rates that follow from them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np
from jax import Array

from gdjax.analysis.flat_loss import FlatLoss, Options, generator
from gdjax.analysis.lanczos import ROUNDING, extremes, polished
from gdjax.engine.mesh import without_mesh
from gdjax.pytree import PyTree, as_count, as_number

TOLERANCE, PRODUCTS = 1e-3, 1000


@dataclasses.dataclass(frozen=True, repr=False)
class Curvature:
    """The ends of the Hessian's spectrum at one point. The rates are exact on a quadratic, and local otherwise.

    Rates are worked out from the cautious side of each error, since the best ones lie at the edge of stability.
    """

    largest: float  # L
    smallest: float  # mu
    largest_error: float
    smallest_error: float
    products: int  # Hessian-vector products spent
    eps: float  # of the coarsest parameter

    @property
    def positive(self) -> bool:
        """Whether the smallest curvature is above 0 by more than its error."""
        return self.smallest > self.smallest_error

    @property
    def negative(self) -> bool:
        """Whether some direction curves downward. The estimate is an upper bound, so only rounding can fake this."""
        return self.smallest < -4 * ROUNDING * self.eps * max(self.largest, -self.smallest)

    @property
    def condition(self) -> float:
        """L / mu, or infinity unless mu is `positive`."""
        return self.largest / self.smallest if self.positive else math.inf

    @property
    def max_rate(self) -> float:
        """2 / L, above which gradient descent diverges. Infinite if no direction curves upward."""
        return 2 / self.largest if self.largest > self.largest_error else math.inf

    @property
    def safe_rate(self) -> float:
        """1 / L, the largest rate at which no direction overshoots."""
        return self.max_rate / 2

    @property
    def best_rate(self) -> float:
        """2 / (L + mu), the fastest for gradient descent, or `safe_rate` unless mu is `positive`."""
        return 2 / (self._ceiling + self.smallest) if self.positive else self.safe_rate

    @property
    def momentum(self) -> float:
        """The heavy ball's best beta, ((sqrt(L) - sqrt(mu)) / (sqrt(L) + sqrt(mu)))^2, or else the customary 0.9."""
        if not self.positive:
            return 0.9
        return (1 - 2 / (math.sqrt(self._ceiling / self.smallest) + 1)) ** 2

    @property
    def momentum_rate(self) -> float:
        """The rate to use with `momentum`: 4 / (sqrt(L) + sqrt(mu))^2, or else `safe_rate`."""
        return 4 / (math.sqrt(self._ceiling) + math.sqrt(self.smallest)) ** 2 if self.positive else self.safe_rate

    @property
    def _ceiling(self) -> float:
        return self.largest + self.largest_error

    def __repr__(self) -> str:
        ends = (self.smallest, self.smallest_error), (self.largest, self.largest_error)
        lines = ["Curvature from " + " to ".join(_with_error(*end) for end in ends)]
        if self.positive:
            lines += [f"condition number {self.condition:.4g}"]
        elif self.negative:
            lines += ["some direction curves downward, so the loss is not convex here"]
        elif self.smallest_error > 2 * ROUNDING * self.eps * self.largest:
            lines += [f"the smallest is not told from 0 after {self.products} products; max_products allows more"]
        elif self.largest:
            lines += ["the smallest is 0 to working precision" + "; float64 sees further" * (self.eps > 1e-10)]
        if math.isinf(self.max_rate):
            return "\n  ".join([*lines, "no direction curves upward, so curvature sets no limit on the rate here"])
        lines += [f"gradient descent overshoots above lr={self.safe_rate:.4g} and diverges above {self.max_rate:.4g}"]
        if self.positive:
            heavy = f"Momentum({self.momentum_rate:.6g}, beta={self.momentum:.6g})"
            lines += [f"fastest on a quadratic: GradientDescent({self.best_rate:.6g}), {heavy}"]
        return "\n  ".join(lines)


@without_mesh()
def curvature(
    loss: Callable[..., Any],
    params: PyTree,
    data: PyTree = None,
    *,
    key: Array,
    tol: float = TOLERANCE,
    max_products: int = PRODUCTS,
    **options: Unpack[Options],
) -> Curvature:
    """The Hessian's extreme eigenvalues at `params`, by Lanczos iteration on its products with vectors.

    It stops when both are known to a relative `tol`, or after `max_products`, each of which costs two or three
    gradients. `args`, `has_aux`, `reduction` and `chunk_size` mean what they do in `minimize`.

    >>> import jax
    >>> found = curvature(lambda p: 4 * p["a"] ** 2 + p["b"] ** 2, {"a": 1.0, "b": 1.0}, key=jax.random.key(0))
    >>> round(found.largest, 3), round(found.smallest, 3), round(found.max_rate, 3)
    (8.0, 2.0, 0.25)
    """
    tol = float(as_number("tol", tol, lambda v: (v >= 0) & (v < 1), "at least 0 and below 1"))
    limit = as_count("max_products", max_products)
    return measure_curvature(FlatLoss.of(loss, params, data, options), generator(key), tol, limit)


def measure_curvature(flat: FlatLoss, rng: np.random.Generator, tol: float, limit: int) -> Curvature:
    flat.finite_gradient()
    product, start, eps = flat.hessian_at(flat.x), rng.standard_normal(flat.x.size), flat.partition.eps
    ends = polished(product, start, extremes(product, start, eps, tol, limit), eps, tol, limit)
    (smallest, largest), (smallest_error, largest_error) = ends.values.tolist(), ends.errors.tolist()
    return Curvature(largest, smallest, largest_error, smallest_error, ends.products, eps)


def _with_error(value: float, error: float) -> str:
    return f"{value:.4g}" + f" (+- {error:.2g})" * (error > 2 * TOLERANCE * abs(value))
