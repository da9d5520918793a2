"""Newton's method and Levenberg-Marquardt, which differ only in the curvature that they give the trust region."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.core.derivatives import directional_derivative, linearized
from gdjax.pytree import PyTree, flatten, in_range, ratio, tree_norm, tree_where, underflows, unflatten
from gdjax.rules.base import Evaluation, Objective, Tick, Traits
from gdjax.rules.line_search.backtracking import Backtracking, Probe, Search, epsilon
from gdjax.rules.trust_region.model import QuadraticModel, Site, from_hessian, from_jacobian, from_products

POOR, GOOD = 0.25, 0.75  # shares of the predicted fall, below which the region shrinks and above which it grows
LEAST_GAIN = 2.0**-10  # machine epsilons of the loss. Slopes resolve much finer gains than values do
LOSS_DIGITS = 0.625  # the share of them that a proven minimum has, lest one stiff parameter's rounding excuse the rest
PROVEN_SIZE = 16  # parameters, up to which a Hessian at each of a fit's few steps costs less than the stop's own test
STEADY_PIVOTS = 0.05  # their change over a step. At an inflection it is 0.29, and on an exponential's tail 0.39


class Region(NamedTuple):
    """A trust region round the last accepted point."""

    model: QuadraticModel
    radius: Array
    damping: Array  # of the latest step; 0 if it went to the model's minimum
    s: Array  # the latest accepted change of the point
    y: Array  # and of the gradient


class Flat(NamedTuple):
    """The problem that `step` is given, as functions of a flat vector. `like` is the point just evaluated."""

    objective: Objective
    like: PyTree
    tick: Tick
    grad: PyTree  # of the loss alone, at `like`

    @property
    def altered(self) -> bool:
        """Whether a wrapper changes the gradient, as a penalty does."""
        g, _ = self._handed(self.like, self.grad)
        return any(a is not b for a, b in zip(jax.tree.leaves(g), jax.tree.leaves(self.grad)))

    def site(self, scale: Array) -> Site:
        g, tick = self._handed(self.like, self.grad)
        point, grad = flatten(self.like), flatten(g)
        # A wrapper holds an entry by discarding its gradient.
        free = self.with_terms(jnp.zeros_like(point), jnp.ones_like(point)) != 0
        if tick.term is not None and (box := tick.term.bounds(self.like)) is not None:
            lower, upper = map(flatten, box)
            free &= ~((point <= lower) & (grad > 0)) & ~((point >= upper) & (grad < 0)) & (lower < upper)
        return Site(point, tick.value.astype(point.dtype), jnp.where(free, grad, 0), free, scale)

    def residuals(self, point: Array) -> Array:
        return flatten(self.objective.residuals(unflatten(point, self.like))).astype(point.dtype)

    def gradient(self, point: Array) -> Array:
        return self._inward(point, flatten(self.objective.value_and_grad(unflatten(point, self.like)).grad))

    def with_terms(self, v: Array, product: Array) -> Array:
        """Given the loss's Hessian times `v`, that of the loss and the wrappers' terms together."""
        return jax.jvp(self._inward, (flatten(self.like), flatten(self.grad)), (v, product))[1]

    def _inward(self, point: Array, grad: Array) -> Array:
        return flatten(self._handed(unflatten(point, self.like), unflatten(grad, self.like))[0])

    def _handed(self, x: PyTree, g: PyTree) -> tuple[PyTree, Tick]:
        return (g, self.tick) if self.tick.inward is None else self.tick.inward(x, g, self.tick)


class TrustRegion(Backtracking):
    """What `Newton` and `LevenbergMarquardt` share: a step to the best point of a quadratic model within a radius."""

    def dense(self, flat: Flat, site: Site) -> tuple[QuadraticModel, Array | None]:
        """The model, and whether the true Hessian is positive definite, if known."""
        raise NotImplementedError

    def product(self, flat: Flat, site: Site) -> Callable[[Array], Array]:
        """The model's Hessian as a linear function."""
        raise NotImplementedError

    @property
    def traits(self) -> Traits:
        return super().traits._replace(evaluations=4)

    def blank(self, point: Array) -> Region:
        radius, damping = (jnp.zeros((), point.dtype) for _ in range(2))
        return Region(QuadraticModel.empty(point), radius, damping, jnp.zeros_like(point), jnp.zeros_like(point))

    def last_pair(self, model: Region) -> tuple[Array, Array]:
        return model.s, model.y

    def retreat(self, memory: Search, probe: Probe) -> Array:
        """The minimum of a parabola, but at first a fifth of the way: a smaller radius takes steps to grow back."""
        return jnp.maximum(ratio(-probe.slope, 2 * (probe.rise - probe.slope)), 0.2 / (1 + memory.streak**3))

    def evaluate(self, objective: Objective, x: PyTree, memory: Search, tick: Tick) -> Evaluation:
        found, region = objective.value_and_grad(x), memory.model
        flat = Flat(objective, x, tick._replace(value=found.value), found.grad)
        site = flat.site(region.model.scale)
        if region.model.basis is None:
            model, convex = self.dense(flat, site)
        else:
            radius = jnp.where(region.radius > 0, 2 * region.radius, jnp.inf)
            model, convex = from_products(site, self.product(flat, site), radius), None

        gain, height, eps = model.gain(), model.height(site.point), epsilon(x)
        negligible = jnp.maximum(LEAST_GAIN * eps * jnp.minimum(abs(site.value), height), (4 * eps) ** 2 * height)
        if convex is None:
            return found._replace(extras=model, stationary=gain <= negligible)
        # Kantorovich: a minimum is near if the Hessian is positive and barely changed over a whole Newton step.
        now, before = model.pivots(), region.model.pivots()
        stepped = (region.damping == 0) & jnp.any(site.point != memory.point)
        steady = stepped & jnp.all(abs(now - before) <= STEADY_PIVOTS * now)
        provable = convex & (gain <= jnp.minimum(negligible, eps**LOSS_DIGITS * abs(site.value)))
        provable &= ~underflows(jnp.maximum(abs(site.value), height))
        # Where only the steadiness is missing, one more step costs less than the stop's test.
        return found._replace(extras=model, stationary=(gain <= negligible) & ~provable, minimum=provable & steady)

    def propose(self, x: PyTree, memory: Search, probe: Probe, accepted: Array, restart: Array, tick: Tick) -> Search:
        region, length = memory.model, memory.length
        model = tree_where(accepted, tick.extras, region.model)
        share = ratio(-probe.rise, -probe.slope - region.model.curvature(probe.s) / 2, 1)
        # A model that was nearly exact holds much further, as its error grows with the square of the step.
        growth = jnp.clip(ratio(0.1, jnp.sqrt(abs(1 - share)), jnp.inf), 2, 100)
        radius = jnp.where(share > GOOD, jnp.maximum(region.radius, growth * length), region.radius)
        radius = jnp.where(share < POOR, length / 2, radius)
        size = tree_norm(model.scale * memory.point)
        fresh = jnp.where(size > 0, size, jnp.inf)
        radius = in_range(jnp.where(restart, fresh, jnp.where(accepted, radius, length)))

        step, length, damping = model.step(radius, region.damping)
        trial = memory.point + step
        if tick.term is not None:
            trial = flatten(tick.term.project(unflatten(trial, x)))
        s, y = tree_where(accepted, (probe.s, probe.y), (region.s, region.y))
        return memory._replace(trial=trial, length=length, model=Region(model, radius, damping, s, y))


class Newton(TrustRegion):
    """Newton's method in a trust region: x <- x - (H + t D)^-1 g, with t = 0 unless that step is too long to trust.

    D holds each parameter's largest curvature so far, so the steps do not depend on units. A Hessian that is not
    positive definite is modified first. Above 128 parameters it forms no matrix, and uses Hessian-vector products.

    >>> import gdjax as gd
    >>> result = gd.minimize(lambda x: jnp.exp(x) - 2 * x, 0.0, Newton())
    >>> print(f"{result.params:.4f}")
    0.6931
    """

    def dense(self, flat: Flat, site: Site) -> tuple[QuadraticModel, Array | None]:
        return from_hessian(site, _columns(flat.gradient, site.point))

    def product(self, flat: Flat, site: Site) -> Callable[[Array], Array]:
        return linearized(flat.gradient, site.point, abs(site.point))[1]


class LevenbergMarquardt(TrustRegion):
    """Levenberg 1944, Marquardt 1963 and More 1978: x <- x - (J^T J + t D)^-1 J^T r, for a `SumOfSquares`.

    J is the Jacobian of the residuals r, and t and D are as in `Newton`. It solves by QR, so a fit loses no more digits
    than J's condition demands. Above 128 parameters it forms no matrix, and uses products with J.

    >>> import gdjax as gd
    >>> t = jnp.arange(5.0)
    >>> decay = gd.SumOfSquares(lambda p: p[0] * jnp.exp(-p[1] * t) - 3 * jnp.exp(-0.5 * t))
    >>> print("{:.3f} {:.3f}".format(*gd.minimize(decay, jnp.ones(2), LevenbergMarquardt()).params))
    3.000 0.500
    """

    def dense(self, flat: Flat, site: Site) -> tuple[QuadraticModel, Array | None]:
        columns = _columns(flat.residuals, site.point)
        if flat.altered:
            hessian = 2 * jnp.matmul(columns, columns.T, precision="highest")
            model, _ = from_hessian(site, jax.vmap(flat.with_terms)(_identity(site.point), hessian))
        else:
            model = from_jacobian(site, columns)
        if site.point.size > PROVEN_SIZE:
            return model, None
        # If the true Hessian exceeds half the model's, the true gain is at most twice the predicted one.
        return model, from_hessian(site, _columns(flat.gradient, site.point) - model.hessian() / 2)[1]

    def product(self, flat: Flat, site: Site) -> Callable[[Array], Array]:
        forward = linearized(flat.residuals, site.point, abs(site.point))[1]
        backward = jax.vjp(flat.residuals, site.point)[1]
        return lambda v: flat.with_terms(v, *backward(2 * forward(v)))


def _columns(function: Callable[[Array], Array], point: Array) -> Array:
    """The derivative along each parameter, one a row."""
    return jax.vmap(lambda v: directional_derivative(function, point, v, abs(point))[1])(_identity(point))


def _identity(point: Array) -> Array:
    return jnp.eye(point.size, dtype=point.dtype)
