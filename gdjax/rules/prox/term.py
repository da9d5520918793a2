"""The interface of a penalty or a constraint, as rules see it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import PyTree, Record, as_number, field, real_dtype, tree_add_scaled, tree_max, tree_where
from gdjax.rules.selection import map_known, spread

Bounds: TypeAlias = tuple[PyTree, PyTree]  # lower and upper


class ProxProperties(NamedTuple):
    """What is known of a term without the parameters. It decides which rules and other terms it can join."""

    leafwise: bool = False  # it is a sum over leaves
    weighted: bool = False  # `prox` takes a step for each entry, and not only a scalar
    piecewise: bool = False  # it is a convex sum over entries, and has `piece`
    box: bool = False  # `bounds` is not None
    smooth: bool = False  # `slope` adds its gradient, so that no rule has to know of it
    shrinks: bool = False  # `prox` multiplies each entry by a number from 0 to 1
    thresholds: bool = False  # it is an L1 norm


class Term(Record):
    """A part of the objective that is handled by its proximal map and not by its gradient.

    A rule is given one in `check_term`, and as `tick.term` in `step`.
    """

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def properties(self) -> ProxProperties:
        return ProxProperties()

    def value(self, x: PyTree) -> Array:
        """The penalty at `x`; 0 for a constraint."""
        raise NotImplementedError

    def prox(self, x: PyTree, step: PyTree) -> PyTree:
        """The z that minimizes `value(z) + |z - x|^2 / (2 step)`. `step` is a scalar, or a tree like `x`."""
        raise NotImplementedError

    def bounds(self, x: PyTree) -> Bounds | None:
        """Lower and upper bounds shaped like `x` if this term is a box and nothing more, else None."""
        return None

    def project(self, x: PyTree) -> PyTree:
        """The nearest point that the term allows."""
        return x

    def piece(self, x: PyTree, slope: PyTree) -> Bounds:
        """The box that a descent from `x` can cross before it meets a kink or a bound. For piecewise terms."""
        raise NotImplementedError

    def confine(self, x: PyTree, slope: PyTree, moved: PyTree) -> PyTree:
        """`moved`, stopped at the edge of that box."""
        return clipped(moved, *self.piece(x, slope))

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        """The smallest subgradient of the loss plus this term, where the loss has the gradient `g`.

        This default knows only `prox`, and so takes the gradient mapping of a proximal step. A long step can
        cross a small set and look flat, and a short one drowns in rounding, so it tries both.
        """
        info = jnp.finfo(real_dtype(x))
        floor, short = float(info.tiny) ** 0.5, float(info.eps) ** 0.5
        size = jnp.maximum(_peak(x), floor)
        steepness = jnp.maximum(jnp.maximum(_peak(g), abs(self.value(x)) / size), floor)
        far, near = (self._gradient_mapping(x, g, share * size / steepness) for share in (1 / 8, short))
        return tree_where(_peak(near) > 2 * _peak(far) + 64 * short * steepness, near, far)

    def _gradient_mapping(self, x: PyTree, g: PyTree, step: Array) -> PyTree:
        """(x - prox(x - step * g)) / step, arranged so that an entry which is free or held loses no digits."""

        def mapping(x: Array, g: Array, y: Array, z: Array) -> Array:
            return jnp.where((z == x) & (y != x), 0, g + (y - z) / step.astype(x.dtype))

        y = tree_add_scaled(x, -step, g)
        return jax.tree.map(mapping, x, g, y, self.prox(y, step))

    def each(self, name: str, x: PyTree, default: float) -> PyTree:
        """The field `name` as a tree like `x` of real arrays, each with the shape and precision of its leaf."""

        def fit(leaf: Array, given: Any) -> Array:
            given = jax.tree.map(lambda v: default if v is None else v, given, is_leaf=lambda v: v is None)
            array = jnp.asarray(given).astype(real_dtype(leaf))
            if array.ndim > leaf.ndim or any(m not in (1, n) for m, n in zip(array.shape[::-1], leaf.shape[::-1])):
                raise ValueError(
                    f"{self.name}'s {name} has shape {array.shape}, which does not fit a parameter of shape "
                    f"{leaf.shape}. Give one number, or a tree like the parameters."
                )
            return jnp.broadcast_to(array, leaf.shape)

        return jax.tree.map(fit, x, spread(f"{self.name}'s {name}", getattr(self, name), x, default))

    def steps(self, x: PyTree, step: PyTree) -> PyTree:
        """`step` as a tree like `x`, each leaf in the shape and precision of its own."""
        if any(jnp.iscomplexobj(s) for s in jax.tree.leaves(step)):
            raise ValueError(
                f"{self.name} cannot act on complex parameters under a rule that scales their real and imaginary "
                "parts apart. Use GradientDescent, Momentum or FastGradient, or leave them out with only=."
            )
        step = jax.tree.map(lambda _: step, x) if is_scalar(step) else step
        return jax.tree.map(lambda leaf, s: jnp.broadcast_to(s, leaf.shape).astype(real_dtype(leaf)), x, step)

    def require_real(self, x: PyTree, remedy: str = "Leave them out with only=") -> None:
        if any(jnp.iscomplexobj(leaf) for leaf in jax.tree.leaves(x)):
            raise ValueError(f"{self.name} cannot act on complex parameters here. {remedy}.")


class Constraint(Term):
    """A set that the parameters must stay in.

    A search that cannot project onto it can still be held to its `sides` by multipliers, inside its `enclosure`.
    """

    equality: ClassVar[bool | None] = None  # whether its sides are equal, or the first is at most the second

    @property
    def enclosure(self) -> Constraint | None:
        return None

    def sides(self, x: PyTree) -> tuple[Array, Array]:
        raise NotImplementedError

    def value(self, x: PyTree) -> Array:
        return jnp.zeros((), real_dtype(x))

    def project(self, x: PyTree) -> PyTree:
        return self.prox(x, 1.0)


def numbers(default: Any, holds: Callable[[Any], Any], wanted: str) -> Any:
    """A field that holds a number, an array, or a tree of those like the parameters. Read it with `each`."""
    return field(default, convert=lambda name, tree: map_known(lambda v: as_number(name, v, holds, wanted), tree))


def clipped(x: PyTree, lo: PyTree, hi: PyTree) -> PyTree:
    """Unlike `jnp.clip`, this does not halve the derivative of a point that sits on a bound."""
    return jax.tree.map(lambda x, lo, hi: jnp.where(x <= lo, lo, jnp.where(x >= hi, hi, x)), x, lo, hi)


def is_scalar(step: PyTree) -> bool:
    return jax.tree_util.all_leaves([step]) and np.ndim(step) == 0


def _peak(tree: PyTree) -> Array:
    return tree_max(jax.tree.map(jnp.abs, tree))
