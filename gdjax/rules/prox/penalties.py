"""Penalties that `Penalized` adds to the loss.

A `weight` is a number, an array, or a tree of those like the parameters; what a tree leaves out has weight 0.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import REQUIRED, PyTree, Scalar, nonnegative, number, real_dtype, static, tree_scale, tree_sum
from gdjax.rules.prox.blocks import Total, axis_field, kept, length, share, times
from gdjax.rules.prox.constraints import function, shaped_like
from gdjax.rules.prox.term import ProxProperties, Term, is_scalar, numbers
from gdjax.rules.selection import is_deferred


def _weights() -> Any:
    return numbers(REQUIRED, lambda v: (v >= 0) & (v < np.inf), "finite and at least 0")


def _modulus(x: Array) -> Array:
    return length(x, lambda square: square) if jnp.iscomplexobj(x) else abs(x)


def _shrunk(x: Array, by: Array) -> Array:
    """Soft thresholding."""
    size = _modulus(x)
    return jnp.where((size <= by) & (by > 0), 0, x - times(by, share(x, size)))


class _Net(Term):
    """a * |x| + b * |x|^2 / 2, summed over the entries."""

    def split(self, x: PyTree) -> tuple[PyTree, PyTree]:
        """a and b, as trees like `x`."""
        raise NotImplementedError

    @property
    def form(self) -> ProxProperties:
        return ProxProperties(leafwise=True, weighted=True, piecewise=True, shrinks=True)

    def value(self, x: PyTree) -> Array:
        return tree_sum(jax.tree.map(lambda x, a, b: _modulus(x) * (a + b * _modulus(x) / 2), x, *self.split(x)))

    def prox(self, x: PyTree, step: PyTree) -> PyTree:
        def prox(x: Array, s: Array, a: Array, b: Array) -> Array:
            return times(1 / (1 + s * b), _shrunk(x, s * a))

        return jax.tree.map(prox, x, self.steps(x, step), *self.split(x))

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        def slope(x: Array, g: Array, a: Array, b: Array) -> Array:
            return jnp.where(x == 0, _shrunk(g, a), g + times(a, share(x, _modulus(x)))) + times(b, x)

        return jax.tree.map(slope, x, g, *self.split(x))

    def confine(self, x: PyTree, slope: PyTree, moved: PyTree) -> PyTree:
        def confine(x: Array, slope: Array, moved: Array, a: Array) -> Array:
            side = jnp.sign(jnp.where(x == 0, -slope, x))
            return jnp.where((side * moved <= 0) & (a > 0), 0, moved)

        self.require_real(x, "Use GradientDescent, Momentum or FastGradient, or leave them out with only=")
        return jax.tree.map(confine, x, slope, moved, self.split(x)[0])


class L1(_Net):
    """weight * sum(|x|), the lasso. It makes entries exactly 0."""

    weight: PyTree = _weights()

    @property
    def form(self) -> ProxProperties:
        return super().form._replace(thresholds=True)

    def split(self, x: PyTree) -> tuple[PyTree, PyTree]:
        weight = self.each("weight", x, 0)
        return weight, jax.tree.map(jnp.zeros_like, weight)


class L2(_Net):
    """weight * sum(|x|^2) / 2, ridge. It is smooth, so it joins the gradient and suits every rule."""

    weight: PyTree = _weights()

    @property
    def form(self) -> ProxProperties:
        return super().form._replace(smooth=True)

    def split(self, x: PyTree) -> tuple[PyTree, PyTree]:
        weight = self.each("weight", x, 0)
        return jax.tree.map(jnp.zeros_like, weight), weight

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        return jax.tree.map(lambda x, g, weight: g + times(weight, x), x, g, self.each("weight", x, 0))


class ElasticNet(_Net):
    """weight * (l1_ratio * sum(|x|) + (1 - l1_ratio) * sum(|x|^2) / 2), as in scikit-learn (Zou and Hastie 2005)."""

    weight: PyTree = _weights()
    l1_ratio: Scalar = number(0.5, lambda v: (v >= 0) & (v <= 1), "from 0 to 1")

    def split(self, x: PyTree) -> tuple[PyTree, PyTree]:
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
    def form(self) -> ProxProperties:
        return ProxProperties(leafwise=True, weighted=True, shrinks=True)

    def value(self, x: PyTree) -> Array:
        def value(x: Array, weight: Array) -> Array:
            total = self._total(x)
            return weight * length(x, total) / total(jnp.ones_like(weight))

        return tree_sum(jax.tree.map(value, x, self.each("weight", x, 0)))

    def prox(self, x: PyTree, step: PyTree) -> PyTree:
        def prox(x: Array, s: Array, weight: Array) -> Array:
            if is_scalar(step):
                return self._shrunk(x, s * weight)
            return x * jnp.where(s * weight == 0, 1, 1 - kept(x, s * weight, self._total(x)))

        return jax.tree.map(prox, x, self.steps(x, step), self.each("weight", x, 0))

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        def slope(x: Array, g: Array, weight: Array) -> Array:
            norm = length(x, self._total(x))
            return jnp.where(norm == 0, self._shrunk(g, weight), g + times(weight, share(x, norm)))

        return jax.tree.map(slope, x, g, self.each("weight", x, 0))

    def _shrunk(self, x: Array, by: Array) -> Array:
        norm = length(x, self._total(x))
        return jnp.where((norm <= by) & (by > 0), 0, x - times(by, share(x, norm)))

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
