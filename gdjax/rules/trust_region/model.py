"""A convex quadratic model of the loss near a point, built from a Hessian, a Jacobian or products with a Hessian."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.core.derivatives import scattered
from gdjax.core.linalg import cholesky, solve, solve_transposed, times, triangular_factor
from gdjax.pytree import dot, peak, ratio, root

Product = Callable[[Array], Array]

DENSE_SIZE = 128  # parameters. Beyond this a step's factorizations, which grow as the cube, outweigh most losses
PROBES, SWEEPS = 8, 12  # to estimate the scales without a matrix: each sweep halves the error of their logarithms
CG_TOLERANCE = 1e-2  # of the gradient, so that a step gains two digits
CG_STEPS = 256  # a step cannot be interrupted, and the next one carries on where it left off
CLEAR_PIVOT = 0.5  # a pivot is surely positive if it is above the machine epsilon to this power


class QuadraticModel(NamedTuple):
    """The change of the loss over a step s is slope . u + |R u|^2 / 2, where u = basis (scale * s)."""

    scale: Array  # the root of each parameter's largest curvature so far, which frees u of units (More 1978)
    basis: Array | None  # two orthonormal rows, or None for the identity
    upper: Array  # R
    slope: Array

    @classmethod
    def empty(cls, point: Array) -> QuadraticModel:
        rank = point.size if point.size <= DENSE_SIZE else 2
        basis = None if rank == point.size else jnp.zeros((rank, point.size), point.dtype)
        return cls(jnp.zeros_like(point), basis, jnp.zeros((rank, rank), point.dtype), jnp.zeros(rank, point.dtype))

    def curvature(self, step: Array) -> Array:
        """s . H s"""
        scaled = self.scale * step
        image = times(self.upper, scaled if self.basis is None else times(self.basis, scaled))
        return dot(image, image)

    def hessian(self) -> Array:
        """H, for a model without a basis."""
        upper = self.upper * self.scale[None, :]
        return jnp.sum(upper[:, :, None] * upper[:, None, :], axis=0)

    def gain(self) -> Array:
        """How far the model falls to its minimum."""
        half = solve_transposed(self.upper, self.slope)
        return dot(half, half) / 2

    def pivots(self) -> Array:
        """The diagonal of H's Cholesky factor, for a model without a basis."""
        return self.scale * _diagonal(self.upper)

    def height(self, point: Array) -> Array:
        """The rise if each parameter in turn went to 0. Unlike the loss, it has no offset."""
        scaled, diagonal = self.scale * point, jnp.sum(self.upper**2, axis=0) if self.basis is None else 1
        return dot(diagonal * scaled, scaled) / 2

    def step(self, radius: Array, guess: Array) -> tuple[Array, Array, Array]:
        """The best step of at most this scaled length, its length, and its damping, for which `guess` is a start.

        The step solves (R^T R + damping) u = -slope. Newton's method on 1 / |u| finds the damping from below (More and
        Sorensen 1983). One undamped solve and two damped ones come close enough, and keep runs in lockstep.
        """
        unit = peak(self.slope)  # so that no square leaves the range of float32
        slope, limit = ratio(self.slope, unit), ratio(radius, unit, 1)
        identity = jnp.eye(len(slope), dtype=slope.dtype)

        def refine(carry: tuple[Array, ...], _: None) -> tuple[tuple[Array, ...], None]:
            damping, least, guess = carry[:3]
            upper = triangular_factor(jnp.concatenate([self.upper.T, jnp.sqrt(damping) * identity], axis=1))
            u = solve(upper, slope)
            length = jnp.sqrt(dot(u, u))
            change = solve_transposed(upper, ratio(u, length))
            least = jnp.maximum(least, damping + ratio(length / limit - 1, dot(change, change)))
            return (jnp.where(least > 0, jnp.maximum(least, guess), 0), least, jnp.zeros_like(guess), u, length), None

        zero = jnp.zeros_like(unit)
        guess = jnp.minimum(guess, jnp.sqrt(dot(slope, slope)) / limit)
        start: tuple[Array, ...] = zero, zero, guess, slope, zero
        damping, _, _, u, length = lax.scan(refine, start, length=3)[0]
        u = u * (-unit * jnp.minimum(ratio(limit, length), 1))
        scaled = u if self.basis is None else times(self.basis.T, u)
        return ratio(scaled, self.scale), unit * jnp.minimum(length, limit), damping


class Site(NamedTuple):
    """Where a model is wanted."""

    point: Array
    value: Array
    grad: Array  # 0 where not `free`
    free: Array  # which parameters may move
    scale: Array  # of the last model

    def or_fallback(self, scale: Array) -> Array:
        """Where the loss is straight, the scale that makes a step as long as the parameter, or spends the loss."""
        by_loss = ratio(abs(self.grad), jnp.sqrt(abs(self.value)), abs(self.grad))
        return jnp.where(
            scale > 0, scale, jnp.where(self.point != 0, root(ratio(abs(self.grad), abs(self.point))), by_loss)
        )


def from_jacobian(site: Site, columns: Array) -> QuadraticModel:
    """Gauss-Newton's model of a sum of squares, whose Hessian is 2 J^T J. Each of J's columns is a row here."""
    columns = jnp.where(site.free[:, None] & jnp.isfinite(columns), columns, 0)
    largest = jnp.max(abs(columns), axis=1)
    upper = triangular_factor(columns * ratio(1, largest)[:, None]) * 2**0.5
    scale = jnp.maximum(site.scale, largest * jnp.sqrt(jnp.sum(upper * upper, axis=0)))
    return QuadraticModel(scale, None, upper * ratio(largest, scale)[None, :], ratio(site.grad, scale))


def from_hessian(site: Site, hessian: Array) -> tuple[QuadraticModel, Array]:
    """The model, made convex if need be, and whether the free parameters' Hessian is surely positive definite."""
    on_diagonal = jnp.eye(len(hessian), dtype=bool)
    hessian = jnp.where(site.free[:, None] & site.free[None, :] & jnp.isfinite(hessian), hessian, 0)
    own = site.or_fallback(jnp.sqrt(abs(_diagonal(hessian))))
    inverse, scale = ratio(1, own), jnp.maximum(site.scale, own)
    upper, pivots = cholesky(
        jnp.where(on_diagonal & ~site.free[None, :], 1, hessian * inverse[:, None] * inverse[None, :])
    )
    model = QuadraticModel(scale, None, upper * ratio(own, scale)[None, :], ratio(site.grad, scale))
    return model, jnp.all(pivots > float(jnp.finfo(pivots.dtype).eps) ** CLEAR_PIVOT)


def from_products(site: Site, product: Product, radius: Array) -> QuadraticModel:
    """The model on the plane of the gradient and an inexact Newton step (Byrd, Schnabel and Shultz 1988)."""

    def scaled_product(scale: Array, u: Array) -> Array:
        image = ratio(product(jnp.where(site.free, ratio(u, scale), 0)), scale)
        return jnp.where(site.free & jnp.isfinite(image), image, 0)

    first = site.or_fallback(site.scale)
    scale = _equilibrated(scaled_product, jnp.where(first > 0, first, ratio(1, abs(site.point), 1)))
    slope = ratio(site.grad, scale)
    along = _normalized(slope)
    across = _conjugate_gradients(lambda u: scaled_product(scale, u), along, ratio(radius, dot(along, slope)))
    for _ in range(2):  # once leaves a part along the gradient, if the two were nearly parallel
        across = _normalized(across - dot(across, along) * along)
    basis = jnp.stack([along, across])
    images = jax.vmap(lambda u: scaled_product(scale, u))(basis)
    upper, _ = cholesky(jnp.sum(basis[:, None] * images[None], axis=2))
    return QuadraticModel(scale, basis, upper, times(basis, slope))


def _equilibrated(scaled_product: Callable[[Array, Array], Array], scale: Array) -> Array:
    """Scales under which the Hessian's rows have norms near 1, from random products (Bradley and Murray 2011)."""
    probes = jax.vmap(lambda index: jnp.sign(scattered(index, scale)))(jnp.arange(PROBES))

    def sweep(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        scale, _, count = carry
        norms = jnp.mean(abs(jax.vmap(lambda u: scaled_product(scale, u))(probes)), axis=0)
        norms = jnp.where(norms > 0, norms, 1)
        return scale * jnp.sqrt(norms), peak(jnp.log2(norms)) > 2, count + 1

    start = scale, jnp.asarray(True), jnp.zeros((), jnp.int32)
    return lax.while_loop(lambda carry: carry[1] & (carry[2] < SWEEPS), sweep, start)[0]


def _conjugate_gradients(product: Product, b: Array, radius: Array) -> Array:
    """Solves H u = b for a unit b, until u is beyond the radius. If H curves down, that direction instead."""

    def iterate(carry: tuple[Array, ...]) -> tuple[Array, ...]:
        u, residual, direction, square, count, _ = carry
        image = product(direction)
        bend = dot(direction, image)
        length = ratio(square, bend)
        u, residual = jnp.where(bend > 0, u + length * direction, direction), residual - length * image
        following = dot(residual, residual)
        goes_on = (bend > 0) & (following > CG_TOLERANCE**2) & (jnp.sqrt(dot(u, u)) < radius) & (count < CG_STEPS)
        return u, residual, residual + ratio(following, square) * direction, following, count + 1, goes_on

    start: tuple[Array, ...] = jnp.zeros_like(b), b, b, dot(b, b), jnp.ones((), jnp.int32), jnp.asarray(True)
    return lax.while_loop(lambda carry: carry[-1], iterate, start)[0]


def _diagonal(matrix: Array) -> Array:
    """As a sum, which unlike `jnp.diagonal` fits a kernel."""
    return jnp.sum(jnp.where(jnp.eye(len(matrix), dtype=bool), matrix, 0), axis=1)


def _normalized(vector: Array) -> Array:
    vector = ratio(vector, peak(vector))
    return ratio(vector, jnp.sqrt(dot(vector, vector)))
