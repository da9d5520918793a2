"""Penalties that `Penalized` adds to the loss.

A `weight` is a number, an array, or a tree of those like the parameters; what a tree leaves out has weight 0.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import REQUIRED, PyTree, Scalar, nonnegative, number, real_dtype, static, tree_scale, tree_sum
from gdjax.rules.prox.blocks import Total, axis_field, divided, length, times, trust_region_factor
from gdjax.rules.prox.constraints import function, shaped_like
from gdjax.rules.prox.term import Bounds, ProxProperties, Term, is_scalar, numbers
from gdjax.rules.selection import is_deferred

Norm: TypeAlias = Callable[[Array], Array]  # gives each entry the norm of its group


def _weights() -> Any:
    return numbers(REQUIRED, lambda v: (v >= 0) & (v < np.inf), "finite and at least 0")


def _modulus(x: Array) -> Array:
    return length(x, lambda square: square) if jnp.iscomplexobj(x) else abs(x)


def _shrunk(x: Array, by: Array, norm: Norm) -> Array:
    """Soft thresholding."""
    size = norm(x)
    return jnp.where((size <= by) & (by > 0), 0, x - times(by, divided(x, size)))


def _least_subgradient(x: Array, g: Array, weight: Array, norm: Norm) -> Array:
    size = norm(x)
    return jnp.where(size == 0, _shrunk(g, weight, norm), g + times(weight, divided(x, size)))


class _Elastic(Term):
    """a * |x| + b * |x|^2 / 2, summed over the entries."""

    def coefficients(self, x: PyTree) -> tuple[PyTree, PyTree]:
        """a and b, as trees like `x`."""
        raise NotImplementedError

    @property
    def properties(self) -> ProxProperties:
        return ProxProperties(leafwise=True, weighted=True, piecewise=True, shrinks=True)

    def value(self, x: PyTree) -> Array:
        return tree_sum(jax.tree.map(lambda x, a, b: _modulus(x) * (a + b * _modulus(x) / 2), x, *self.coefficients(x)))

    def prox(self, x: PyTree, step: PyTree) -> PyTree:
        def prox(x: Array, s: Array, a: Array, b: Array) -> Array:
            return times(1 / (1 + s * b), _shrunk(x, s * a, _modulus))

        return jax.tree.map(prox, x, self.steps(x, step), *self.coefficients(x))

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        def slope(x: Array, g: Array, a: Array, b: Array) -> Array:
            return _least_subgradient(x, g, a, _modulus) + times(b, x)

        return jax.tree.map(slope, x, g, *self.coefficients(x))

    def piece(self, x: PyTree, slope: PyTree) -> Bounds:
        def edge(far: float, x: Array, slope: Array, a: Array) -> Array:
            side = jnp.sign(jnp.where(x == 0, -slope, x))
            return jnp.where((side == np.sign(far)) | (a == 0), far, jnp.zeros_like(x))

        self.require_real(x, "Use GradientDescent, Momentum or FastGradient, or leave them out with only=")
        lo, hi = (
            jax.tree.map(functools.partial(edge, far), x, slope, self.coefficients(x)[0]) for far in (-np.inf, np.inf)
        )
        return lo, hi


class L1(_Elastic):
    """weight * sum(|x|), the lasso. It makes entries exactly 0."""

    weight: PyTree = _weights()

    @property
    def properties(self) -> ProxProperties:
        return super().properties._replace(thresholds=True)

    def coefficients(self, x: PyTree) -> tuple[PyTree, PyTree]:
        weight = self.each("weight", x, 0)
        return weight, jax.tree.map(jnp.zeros_like, weight)


class L2(_Elastic):
    """weight * sum(|x|^2) / 2, ridge. It is smooth, so it joins the gradient and suits every rule."""

    weight: PyTree = _weights()

    @property
    def properties(self) -> ProxProperties:
        return super().properties._replace(smooth=True)

    def coefficients(self, x: PyTree) -> tuple[PyTree, PyTree]:
        weight = self.each("weight", x, 0)
        return jax.tree.map(jnp.zeros_like, weight), weight

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        return jax.tree.map(lambda x, g, weight: g + times(weight, x), x, g, self.each("weight", x, 0))


class ElasticNet(_Elastic):
    """weight * (l1_ratio * sum(|x|) + (1 - l1_ratio) * sum(|x|^2) / 2), as in scikit-learn (Zou and Hastie 2005)."""

    weight: PyTree = _weights()
    l1_ratio: Scalar = number(0.5, lambda v: (v >= 0) & (v <= 1), "from 0 to 1")

    def coefficients(self, x: PyTree) -> tuple[PyTree, PyTree]:
        weight = self.each("weight", x, 0)
        return tree_scale(self.l1_ratio, weight), tree_scale(1 - self.l1_ratio, weight)


def _as_groups(name: str, groups: Any) -> Any:
    if groups is None or is_deferred(groups):
        return groups
    if np.ndim(groups) != 1 or not len(groups):
        raise ValueError(f"{name} must list one label for each entry of a vector, but is {groups!r:.80}.")
    return tuple(np.unique(np.asarray(groups), return_inverse=True)[1].tolist())


class GroupLasso(Term):
    """weight * the sum of the groups' Euclidean norms (Yuan and Lin 2006). It makes whole groups exactly 0.

    A group is a leaf; or with `axis`, each line along that axis; or with `groups`, the entries of a vector that
    share a label.
    """

    weight: Scalar = nonnegative()
    axis: int | None = axis_field()
    groups: tuple[int, ...] | None = static(None, convert=_as_groups)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.axis is not None and self.groups is not None and not is_deferred((self.axis, self.groups)):
            raise ValueError(f"GroupLasso takes axis or groups, but got both: axis={self.axis}. Drop one.")

    @property
    def properties(self) -> ProxProperties:
        return ProxProperties(leafwise=True, weighted=True, shrinks=True)

    def value(self, x: PyTree) -> Array:
        def value(x: Array, weight: Array) -> Array:
            total = self._total(x)
            return weight * length(x, total) / total(jnp.ones_like(weight))

        return tree_sum(jax.tree.map(value, x, self.each("weight", x, 0)))

    def prox(self, x: PyTree, step: PyTree) -> PyTree:
        def prox(x: Array, s: Array, weight: Array) -> Array:
            if is_scalar(step):
                return _shrunk(x, s * weight, self._norm)
            return x * jnp.where(s * weight == 0, 1, 1 - trust_region_factor(x, s * weight, self._total(x)))

        return jax.tree.map(prox, x, self.steps(x, step), self.each("weight", x, 0))

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        return jax.tree.map(functools.partial(_least_subgradient, norm=self._norm), x, g, self.each("weight", x, 0))

    def _norm(self, x: Array) -> Array:
        return length(x, self._total(x))

    def _total(self, x: Array) -> Total:
        if self.groups is None and (self.axis is None or -x.ndim <= self.axis < x.ndim):
            return lambda a: a.sum(self.axis, keepdims=True)
        if self.groups is None or x.shape != (len(self.groups),):
            given = f"axis={self.axis}" if self.groups is None else f"{len(self.groups)} labels in groups"
            raise ValueError(f"GroupLasso has {given}, but a parameter has shape {x.shape}. Leave it out with only=.")
        ids = np.array(self.groups)
        return lambda a: jax.ops.segment_sum(a, ids, int(ids.max()) + 1)[ids]


class Proximal(Term):
    """weight * penalty(params), for the user's own convex penalty.

    `function(params, step)` returns the z that minimizes `step * penalty(z) + |z - params|^2 / 2`.
    """

    penalty: Callable[[PyTree], Array] = function()
    function: Callable[[PyTree, Array], PyTree] = function()
    weight: Scalar = nonnegative(1.0)

    def value(self, x: PyTree) -> Array:
        if np.ndim(value := self.penalty(x)):
            raise ValueError(f"Proximal's penalty must return one number, but returned shape {np.shape(value)}.")
        return self._weighted(value, x)

    def prox(self, x: PyTree, step: PyTree) -> PyTree:
        return shaped_like("Proximal's function", self.function(x, self._weighted(step, x)), x)

    def _weighted(self, value: Scalar, x: PyTree) -> Array:
        return tree_scale(self.weight, jnp.asarray(value).astype(real_dtype(x)))
