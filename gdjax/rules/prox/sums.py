"""One term made of several, each on its own leaves and with its own factor."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import PyTree, Record, real_dtype, static, tree_scale
from gdjax.rules.prox.term import Bounds, ProxProperties, Term, is_scalar
from gdjax.rules.selection import Pinned, chosen, filled, select


class Summand(Record):
    """`factor * term`, on the leaves that `only` marks."""

    term: Term
    only: Pinned | None = static(None)
    factor: Any = None

    def part(self, tree: PyTree) -> PyTree:
        return tree if self.only is None else select(chosen("only", self.only, tree), tree)

    def scaled(self, tree: PyTree, power: int = 1) -> PyTree:
        return tree if self.factor is None else tree_scale(self.factor**power, jax.tree.map(jnp.asarray, tree))


class TermSum(Term):
    """A sum of terms. Its proximal map is theirs in turn, which is exact for the pairs that `of` lets through.

    Those are a box after a sum over entries, a shrinking map after soft thresholding (Yu 2013), and any terms on
    different leaves. Their slopes compose in the same order.
    """

    summands: tuple[Summand, ...]

    @staticmethod
    def of(*parts: Term | Summand | None) -> Term:
        summands = [summand for part in parts if part is not None for summand in _summands(part)]
        if len(summands) == 1 and summands[0].only is None and summands[0].factor is None:
            return summands[0].term
        total = TermSum(
            tuple(
                sorted(summands, key=lambda summand: summand.term.properties.box - summand.term.properties.thresholds)
            )
        )
        for a, b in total._conflicts():
            if a.only is None or b.only is None:
                raise _clash(a, b)
        return total

    @property
    def name(self) -> str:
        return " with ".join(summand.term.name for summand in self.summands)

    @property
    def properties(self) -> ProxProperties:
        return ProxProperties(*map(all, zip(*(summand.term.properties for summand in self.summands))))

    def value(self, x: PyTree) -> Array:
        dtype = real_dtype(x)
        values = (jnp.asarray(a.scaled(a.term.value(a.part(x)))).astype(dtype) for a in self._acting(x))
        return sum(values, jnp.zeros((), dtype))

    def prox(self, x: PyTree, step: PyTree) -> PyTree:
        return self._in_turn(x, lambda a, z: a.term.prox(z, a.scaled(step if is_scalar(step) else a.part(step))))

    def project(self, x: PyTree) -> PyTree:
        return self._in_turn(x, lambda a, z: a.term.project(z))

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        return self._in_turn(g, lambda a, d: a.scaled(a.term.slope(a.part(x), a.scaled(d, -1))))

    def piece(self, x: PyTree, slope: PyTree) -> Bounds:
        return _intersection(x, [a.term.piece(a.part(x), a.part(slope)) for a in self._acting(x)])

    def confine(self, x: PyTree, slope: PyTree, moved: PyTree) -> PyTree:
        return self._in_turn(moved, lambda a, z: a.term.confine(a.part(x), a.part(slope), z))  # others may be complex

    def bounds(self, x: PyTree) -> Bounds | None:
        boxes = [box for a in self._acting(x) if (box := a.term.bounds(a.part(x)))]
        return _intersection(x, boxes) if len(boxes) == len(self._acting(x)) else None

    def _in_turn(self, tree: PyTree, apply: Callable[[Summand, PyTree], PyTree]) -> PyTree:
        for summand in self._acting(tree):
            tree = filled(apply(summand, summand.part(tree)), tree)
        return tree

    def _acting(self, x: PyTree) -> list[Summand]:
        for a, b in self._conflicts():
            if _paths(a.part(x)) & _paths(b.part(x)):
                raise _clash(a, b)
        return [summand for summand in self.summands if jax.tree.leaves(summand.part(x))]

    def _conflicts(self) -> list[tuple[Summand, Summand]]:
        """The pairs that must not share a leaf."""

        def exact(a: ProxProperties, b: ProxProperties) -> bool:
            return (a.piecewise and b.box) or (a.thresholds and b.shrinks)

        return [
            (a, b)
            for a, b in itertools.combinations(self.summands, 2)
            if not exact(a.term.properties, b.term.properties)
        ]


def scaled_term(term: Term | None, factor: Array | None) -> Term | None:
    """`factor * term`."""
    if term is None or factor is None:
        return term
    return TermSum(tuple(a.replace(factor=a.scaled(factor)) for a in _summands(term)))


def _summands(part: Term | Summand) -> tuple[Summand, ...]:
    return part.summands if isinstance(part, TermSum) else (part if isinstance(part, Summand) else Summand(part),)


def _intersection(x: PyTree, boxes: list[Bounds]) -> Bounds:
    lo, hi = (jax.tree.map(lambda a, e=edge: jnp.full(a.shape, e, real_dtype(a)), x) for edge in (-np.inf, np.inf))
    for lower, upper in boxes:
        lo = jax.tree.map(lambda a, b: jnp.where(b > a, b, a), lo, filled(lower, lo))
        hi = jax.tree.map(lambda a, b: jnp.where(b < a, b, a), hi, filled(upper, hi))
    return lo, hi


def _paths(tree: PyTree) -> set[Any]:
    return {path for path, _ in jax.tree.leaves_with_path(tree)}


def _clash(a: Summand, b: Summand) -> ValueError:
    return ValueError(
        f"{a.term.name} and {b.term.name} cannot act on the same leaves: applying one after the other would solve "
        "another problem. Give each its own leaves with only=, or write their joint map as one Projection or Proximal."
    )
