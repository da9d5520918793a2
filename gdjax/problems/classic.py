"""The customary non-convex test functions."""

from __future__ import annotations

from math import pi

import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.problems.base import Problem, of_array
from gdjax.pytree import Scalar, as_count


def himmelblau() -> Problem:
    """(x^2 + y - 11)^2 + (x + y^2 - 7)^2, which is 0 at four points."""

    def loss(p: Array) -> Array:
        x, y = p
        return (x * x + y - 11) ** 2 + (x + y * y - 7) ** 2

    # Both squares vanish: y = 11 - x^2, and then x + y^2 = 7 is a quartic.
    points = [(x, 11 - x * x) for x in np.sort(np.roots([1, 0, -22, 1, 114]).real)]
    return of_array("himmelblau", loss, (0, 0), 0.0, minimizers=points, box=(-5, 5))


def rosenbrock(dim: int = 2) -> Problem:
    """The sum of 100 (x[i+1] - x[i]^2)^2 + (1 - x[i])^2: a curved valley that reaches 0 at all ones."""
    dim = as_count("dim", dim, 2)

    def loss(x: Array) -> Array:
        return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    return of_array("rosenbrock", loss, np.resize([-1.2, 1], dim), 0.0, minimizers=[np.ones(dim)], box=(-2, 2))


def six_hump_camel() -> Problem:
    """(4 - 2.1 x^2 + x^4 / 3) x^2 + x y + 4 (y^2 - 1) y^2, with six minima of which two are global."""

    def loss(p: Array) -> Array:
        x, y = p
        return (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + 4 * (y**2 - 1) * y**2

    best = np.array([0.08984201310031807, -0.7126564030207396])
    box = ((-3, -2), (3, 2))
    return of_array("six_hump_camel", loss, (-1.5, 1), -1.0316284534898774, minimizers=[best, -best], box=box)


def branin() -> Problem:
    """Branin's function, with three global minima in its box. They repeat outside it, every 2 pi in x."""

    def loss(p: Array) -> Array:
        x, y = p
        return (y - 5.1 / (4 * pi**2) * x**2 + 5 / pi * x - 6) ** 2 + 10 * (1 - 1 / (8 * pi)) * jnp.cos(x) + 10

    points = [(-pi, 12.275), (pi, 2.275), (3 * pi, 2.475)]
    return of_array("branin", loss, (2.5, 7.5), 5 / (4 * pi), minimizers=points, box=((-5, 0), (10, 15)))


def styblinski_tang(dim: int = 2) -> Problem:
    """The sum of (x^4 - 16 x^2 + 5 x) / 2, with 2^dim minima of which one is global."""
    dim, best = as_count("dim", dim), float(np.roots([4, 0, -32, 5]).real.min())

    def term(x: Scalar) -> Scalar:
        return (x**4 - 16 * x**2 + 5 * x) / 2

    minimum, facts = dim * float(term(best)), {"minimizers": [np.full(dim, best)], "box": (-5, 5)}
    return of_array("styblinski_tang", lambda x: jnp.sum(term(x)), np.ones(dim), minimum, **facts)
