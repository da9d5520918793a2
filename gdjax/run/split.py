"""Evaluates a loss on many rows exactly and in bounded memory, from statistics that add up over chunks of them."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.core.tracing import Traced
from gdjax.data.chunks import over_chunks, rows_of, widened
from gdjax.pytree import PyTree

COMBINE = {"add": jnp.add, "max": jnp.maximum, "min": jnp.minimum}


class Role(enum.Enum):
    """How a statistic enters the gradient."""

    FIXED = enum.auto()  # it does not depend on the parameters, like the count of a masked mean
    LINEAR = enum.auto()  # with a weight that is known before the pass, like the sum of a plain mean
    CURVED = enum.auto()  # with a weight that depends on the statistics, so the pass gathers its own derivative


class Split(NamedTuple):
    """A loss as an outer function of statistics. Its traced functions are found by `part_name`."""

    name: str
    chunk: int  # in rows
    combines: tuple[tuple[str, ...], ...]  # for each pass over the rows, how each of its statistics is combined
    joins: bool  # whether some of its other output has an entry a row
    roles: tuple[Role, ...] | None  # of the statistics, if one pass can give the gradient
    pullbacks: float  # the number that each chunk then takes; otherwise infinite

    @property
    def adds_up(self) -> bool:
        """Whether the value follows from one sum over chunks, which is all that a stream offers."""
        return len(self.combines) == 1 and not self.joins and set(self.combines[0]) <= {"add"}


class Sums(NamedTuple):
    """What chunks add up to at one point."""

    statistics: list[Array]
    linear: PyTree = None  # the gradient through the LINEAR statistics
    curved: list[PyTree] | None = None  # the Jacobian of each CURVED one


def part_name(name: str, *place: Any) -> str:
    return " / ".join(map(str, (name, *place)))


@dataclasses.dataclass(frozen=True)
class SplitLoss:
    """A split with all its arguments but the parameters and the rows."""

    split: Split
    traces: Mapping[str, Traced]
    buffers: list[Array]
    args: list[Any]
    key: Array | None
    sharding: Any = None

    def value(self, x: PyTree, data: PyTree) -> tuple[Array, PyTree]:
        """The loss and the split's other output. Its derivative recomputes each chunk, and so stores none."""
        statistics: list[Array] = []
        for index, combines in enumerate(self.split.combines):

            def part(rows: PyTree, first: Any, index: int = index, earlier: Any = tuple(statistics)) -> PyTree:
                return self._on_rows(index, x, rows, first, earlier)

            def combined(a: list[Array], b: list[Array], combines: Any = combines) -> list[Array]:
                return [COMBINE[name](*pair) for name, *pair in zip(combines, a, b)]

            start = list(map(_neutral, combines, self._shapes(index)))
            found, joined = over_chunks(part, data, self.split.chunk, combined, start, recomputed=True)
            statistics += [array.astype(like.dtype) for array, like in zip(found, self._shapes(index))]
        return self._traced("outer")(x, self.buffers, self.args, self.key, statistics, joined)

    def value_and_grad(self, x: PyTree, data: PyTree) -> tuple[Array, PyTree]:
        if self.split.pullbacks > 1:  # two passes cost less
            return jax.value_and_grad(lambda x: self.value(x, data)[0])(x)
        sums, _ = over_chunks(lambda rows, first: (self.sums(x, rows, first, True), None), data, self.split.chunk)
        return self.gradient_from(x, sums)

    def sums(self, x: PyTree, rows: PyTree, first: Any, gradient: bool) -> Sums:
        """What the chunk that starts at row `first` adds."""
        if not gradient:
            return Sums(self._on_rows(0, x, rows, first, ())[0])
        assert self.split.roles is not None
        places = [place for place, role in enumerate(self.split.roles) if role is not Role.FIXED]
        roles = [self.split.roles[place] for place in places]

        def moving(x: PyTree) -> tuple[list[Array], list[Array]]:
            statistics = self._on_rows(0, x, rows, first, ())[0]
            return [statistics[place] for place in places], statistics

        found, pullback, statistics = jax.vjp(moving, x, has_aux=True)
        zeros, linear = list(map(jnp.zeros_like, found)), None
        if Role.LINEAR in roles:
            weights = widened(self._traced("weights")(x, self.buffers, self.args, self.key))
            (linear,) = pullback([w if role is Role.LINEAR else z for w, z, role in zip(weights, zeros, roles)])

        def jacobian(place: int) -> PyTree:
            def of_entry(entry: Any) -> PyTree:
                unit = (jnp.arange(found[place].size) == entry).astype(found[place].dtype).reshape(found[place].shape)
                return pullback([*zeros[:place], unit, *zeros[place + 1 :]])[0]

            return of_entry(0) if found[place].size == 1 else lax.map(of_entry, jnp.arange(found[place].size))

        return Sums(
            statistics, *widened((linear, [jacobian(i) for i, role in enumerate(roles) if role is Role.CURVED]))
        )

    def value_from(self, x: PyTree, statistics: list[Array]) -> tuple[Array, PyTree]:
        narrowed = [array.astype(aval.dtype) for array, aval in zip(statistics, self._shapes(0))]
        return self._traced("outer")(x, self.buffers, self.args, self.key, narrowed, [])

    def gradient_from(self, x: PyTree, sums: Sums) -> tuple[Array, PyTree]:
        """The loss and its gradient, by the chain rule."""
        assert self.split.roles is not None and sums.curved is not None
        places = [place for place, role in enumerate(self.split.roles) if role is Role.CURVED]

        def loss(x: PyTree, curved: dict[int, Array]) -> Array:
            return jnp.asarray(self.value_from(x, [curved.get(i, s) for i, s in enumerate(sums.statistics)])[0])

        value, (direct, weights) = jax.value_and_grad(loss, (0, 1))(x, {i: sums.statistics[i] for i in places})
        terms = [direct] if sums.linear is None else [direct, sums.linear]
        for weight, jacobian in zip(weights.values(), sums.curved):
            terms.append(jax.tree.map(lambda leaf, weight=weight: _weighted(weight, leaf), jacobian))
        return value, jax.tree.map(
            lambda like, *leaves: sum(leaves[1:], leaves[0]).astype(like.dtype), x, *widened(terms)
        )

    def _traced(self, *place: Any) -> Traced:
        return self.traces[part_name(self.split.name, *place)]

    def _shapes(self, index: int) -> list[Any]:
        """Of the statistics of one pass."""
        return self._traced(index, self.split.chunk).shapes[0]

    def _on_rows(self, index: int, x: PyTree, rows: PyTree, first: Any, earlier: Any) -> PyTree:
        traced = self._traced(index, rows_of(rows))
        if self.sharding is not None:
            rows = lax.with_sharding_constraint(rows, self.sharding)
        statistics, joined = traced(x, self.buffers, rows, self.args, self.key, jnp.int32(first), earlier)
        return widened(statistics), joined


def _weighted(weight: Array, jacobian: Array) -> Array:
    if weight.size == 1:
        return weight.reshape(()).astype(jacobian.dtype) * jacobian
    return jnp.tensordot(weight.ravel().astype(jacobian.dtype), jacobian, 1, precision="highest")


def _neutral(combine: str, like: Any) -> Array:
    zeros = widened(jnp.zeros(like.shape, like.dtype))
    if combine == "add":
        return zeros
    if jnp.issubdtype(zeros.dtype, jnp.integer):
        return jnp.full_like(zeros, jnp.iinfo(zeros.dtype).min if combine == "max" else jnp.iinfo(zeros.dtype).max)
    lowest, highest = (False, True) if zeros.dtype == bool else (-jnp.inf, jnp.inf)
    return jnp.full_like(zeros, lowest if combine == "max" else highest)
