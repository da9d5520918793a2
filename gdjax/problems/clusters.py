"""Energies of points in space, which have many local minima."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.problems.base import Problem, of_array
from gdjax.pytree import as_count

# The lowest energies known. Up to four points, all pairs can be equally far apart.
LENNARD_JONES = {2: -1.0, 3: -3.0, 4: -6.0, 7: -16.505384, 13: -44.326801}  # Cambridge Cluster Database
THOMSON = {2: 0.5, 3: 3**0.5, 4: 6 * (3 / 8) ** 0.5, 6: 1.5 + 12 / 2**0.5, 12: 49.165253058, 16: 92.911655302}


def lennard_jones(atoms: int = 13) -> Problem:
    """The sum of 4 (r^-12 - r^-6) over pairs of atoms, at positions of shape (atoms, 3).

    `minimum` is known for 2, 3, 4, 7 and 13 atoms.
    """
    atoms = as_count("atoms", atoms, 2)

    def pair(square: Array) -> Array:
        attraction = 1 / square**3
        return 4 * attraction * (attraction - 1)

    start = _spiral(atoms) * (atoms / 12) ** 0.5
    return of_array("lennard_jones", lambda x: _over_pairs(pair, x), start, LENNARD_JONES.get(atoms))


def thomson(points: int = 12) -> Problem:
    """The sum of 1 / r over pairs of charges on the unit sphere, given as directions of shape (points, 3).

    `minimum` is known for 2, 3, 4, 6, 12 and 16 points.
    """
    points = as_count("points", points, 2)

    def loss(x: Array) -> Array:
        return _over_pairs(jax.lax.rsqrt, x * jax.lax.rsqrt(jnp.sum(x * x, axis=1, keepdims=True)))

    return of_array("thomson", loss, _spiral(points), THOMSON.get(points))


def _over_pairs(energy: Callable[[Array], Array], x: Array) -> Array:
    """The sum over pairs of `energy(squared distance)`."""
    squares, itself = jnp.sum((x[:, None] - x[None]) ** 2, axis=2), np.eye(len(x), dtype=bool)
    # The inner where keeps the diagonal's infinite slope out of the gradient.
    return jnp.sum(jnp.where(itself, 0, energy(jnp.where(itself, 1, squares)))) / 2


def _spiral(count: int) -> np.ndarray:
    """Points spread over the unit sphere, a golden angle apart."""
    height = 1 - (2 * np.arange(count) + 1) / count
    angle, radius = np.pi * (3 - 5**0.5) * np.arange(count), np.sqrt(1 - height**2)
    return np.stack([radius * np.cos(angle), radius * np.sin(angle), height], axis=1)
