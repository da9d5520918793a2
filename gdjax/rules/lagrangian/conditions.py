"""`Equal`, `AtMost` and `AtLeast`, as users write them and as a run evaluates them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.core.derivatives import directional_derivative, scattered
from gdjax.core.tracing import Traced
from gdjax.pytree import PyTree, Record, flatten, number, real_dtype, static, unflatten
from gdjax.rules.base import uphill
from gdjax.rules.prox.constraints import function

PROBES = 4  # directions that measure a function's size. All four miss it tenfold once in 10,000 times


class Condition(Record):
    """`function(params)` returns an array, each entry of which is held to `limit`, a number or an array."""

    equality: ClassVar[bool] = False
    sign: ClassVar[int] = 1

    function: Callable[[PyTree], Array] = function()
    limit: Any = number(0.0)

    def sides(self, params: PyTree) -> tuple[Array, Array]:
        """Two arrays of one shape. The condition is that the first equals the second, or is at most that."""
        name, value = type(self).__name__, jnp.asarray(self.function(params))
        if not jnp.issubdtype(value.dtype, jnp.floating) or not value.size:
            raise TypeError(
                f"{name}'s function must return real numbers that vary smoothly, but returns {value.dtype}"
                f"{list(value.shape)}. Return the quantity itself, and give the limit as {name}'s second argument."
            )
        try:
            return self.sign * value, self.sign * jnp.broadcast_to(self.limit, value.shape)
        except ValueError:
            raise ValueError(
                f"{name}'s limit has shape {np.shape(self.limit)}, but its function returns shape {value.shape}."
            ) from None


class Equal(Condition):
    """function(params) == limit, for `constraints=`. Its multiplier is how fast the least loss falls as `limit` rises.

    >>> import gdjax as gd
    >>> result = gd.minimize(lambda x: x @ x, jnp.zeros(2), constraints=[Equal(jnp.sum, 1)])
    >>> print(f"{result.params[0]:.3f} {result.multipliers[0]:.3f}")
    0.500 -1.000
    """

    equality = True


class AtMost(Condition):
    """function(params) <= limit, for `constraints=`. Its multiplier is how fast the least loss falls as that rises."""


class AtLeast(Condition):
    """function(params) >= limit, for `constraints=`. Its multiplier is how fast the least loss rises with that."""

    sign = -1


class ConditionValues(NamedTuple):
    """The conditions at one point, as flat vectors."""

    excess: Array  # 0 where an equality holds, and at most 0 where an inequality does
    change: Array  # of the excess, if each parameter changed by its own size
    limit: Array


class TracedCondition(Record):
    traced: Traced  # (x, numbers) -> sides
    numbers: list[Any]  # the limit, or the numbers of a set
    equality: bool = static()
    place: int | None = static()  # in the user's list, if its multiplier is reported

    def sides(self, x: PyTree) -> tuple[Array, Array]:
        dtype = real_dtype(x)
        value, limit = self.traced(x, [jnp.asarray(number).astype(dtype) for number in self.numbers])
        return value.ravel().astype(dtype), limit.ravel().astype(dtype)

    def excess(self, x: PyTree) -> Array:
        return jnp.subtract(*self.sides(x))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.traced.shapes[0].shape


class Conditions(Record):
    """All of a run's conditions, whose entries are joined in one vector."""

    each: tuple[TracedCondition, ...]
    listed: int = static()  # the length of the user's list

    @property
    def equality(self) -> np.ndarray:
        return np.concatenate([np.full(part.shape, part.equality).ravel() for part in self.each])

    def excess(self, x: PyTree) -> Array:
        return jnp.concatenate([part.excess(x) for part in self.each])

    def read(self, x: PyTree, sizes: Array) -> ConditionValues:
        """`sizes` are those of the parameters, as a flat vector."""

        def change(index: Array) -> Array:
            return directional_derivative(self.excess, x, unflatten(sizes * scattered(index, sizes), x))[1]

        changes = abs(jax.vmap(change)(jnp.arange(PROBES)))
        limits = jnp.concatenate([part.sides(x)[1] for part in self.each])
        return ConditionValues(self.excess(x), jnp.where(jnp.isfinite(changes), changes, 0).max(0), abs(limits))

    def plus_gradient(self, x: PyTree, g: PyTree, multipliers: Array) -> PyTree:
        """g + J^T multipliers. An inequality that holds adds nothing, even where it has no gradient, as a norm at 0."""
        total = flatten(g)
        for part, own in zip(self.each, self._split(multipliers)):
            excess, backward = jax.vjp(part.excess, x)
            acts = part.equality | jnp.any((own != 0) | ~(excess < 0))
            total += jnp.where(acts, flatten(uphill(*backward(own))), 0)
        return unflatten(total, g)

    def optimality(self, x: PyTree, g: PyTree, multipliers: Array) -> tuple[PyTree, Array]:
        """The Lagrangian's gradient, and what else is 0 at a solution: an active excess, or an inactive multiplier."""
        active = self.equality | (multipliers > 0)
        return self.plus_gradient(x, g, multipliers), jnp.where(active, self.excess(x), multipliers)

    def as_listed(self, multipliers: Any) -> list[Any]:
        """An array for each condition in the user's list, and None for each set. Axes before the last are runs."""
        pairs = zip(self.each, self._split(multipliers))
        arrays = {part.place: own.reshape(own.shape[:-1] + part.shape) for part, own in pairs}
        return [arrays.get(place) for place in range(self.listed)]

    def _split(self, vector: Array) -> list[Array]:
        ends = itertools.accumulate((math.prod(part.shape) for part in self.each), initial=0)
        return [vector[..., first:end] for first, end in itertools.pairwise(ends)]
