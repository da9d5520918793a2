"""One term made of several, each on its own leaves and with its own factor."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import PyTree, Record, real_dtype, static, tree_scale
from gdjax.rules.prox.term import ProxProperties, Term, is_scalar
from gdjax.rules.selection import Pinned, chosen, filled, select


class Layer(Record):
    """`gain * term`, on the leaves that `only` marks."""

    term: Term
    only: Pinned | None = static(None)
    gain: Any = None

    def part(self, tree: PyTree) -> PyTree:
        return tree if self.only is None else select(chosen("only", self.only, tree), tree)

    def scaled(self, tree: PyTree, power: int = 1) -> PyTree:
        return tree if self.gain is None else tree_scale(self.gain**power, jax.tree.map(jnp.asarray, tree))


class Stack(Term):
    """A sum of terms. Its proximal map is theirs in turn, which is exact for the pairs that `of` lets through.

    Those are a box after a sum over entries, a shrinking map after soft thresholding (Yu 2013), and any terms on
    different leaves. Their slopes compose in the same order.
    """

    layers: tuple[Layer, ...]

    @staticmethod
    def of(*parts: Term | Layer | None) -> Term:
        layers = [layer for part in parts if part is not None for layer in _layers(part)]
        if len(layers) == 1 and layers[0].only is None and layers[0].gain is None:
            return layers[0].term
        stack = Stack(tuple(sorted(layers, key=lambda layer: layer.term.form.box - layer.term.form.thresholds)))
        for a, b in stack._rivals():
            if a.only is None or b.only is None:
                raise _clash(a, b)
        return stack

    @property
    def name(self) -> str:
        return " with ".join(layer.term.name for layer in self.layers)

    @property
    def form(self) -> ProxProperties:
        return ProxProperties(*map(all, zip(*(layer.term.form for layer in self.layers))))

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

    def confine(self, x: PyTree, slope: PyTree, moved: PyTree) -> PyTree:
        return self._in_turn(moved, lambda a, z: a.term.confine(a.part(x), a.part(slope), z))

    def bounds(self, x: PyTree) -> tuple[PyTree, PyTree] | None:
        lo, hi = (jax.tree.map(functools.partial(_full, edge), x) for edge in (-np.inf, np.inf))
        for layer in self._acting(x):
            if (box := layer.term.bounds(layer.part(x))) is None:
                return None
            lo = jax.tree.map(jnp.maximum, lo, filled(box[0], lo))
            hi = jax.tree.map(jnp.minimum, hi, filled(box[1], hi))
        return lo, hi

    def _in_turn(self, tree: PyTree, apply: Callable[[Layer, PyTree], PyTree]) -> PyTree:
        for layer in self._acting(tree):
            tree = filled(apply(layer, layer.part(tree)), tree)
        return tree

    def _acting(self, x: PyTree) -> list[Layer]:
        for a, b in self._rivals():
            if _paths(a.part(x)) & _paths(b.part(x)):
                raise _clash(a, b)
        return [layer for layer in self.layers if jax.tree.leaves(layer.part(x))]

    def _rivals(self) -> list[tuple[Layer, Layer]]:
        """The pairs that must not share a leaf."""

        def exact(a: ProxProperties, b: ProxProperties) -> bool:
            return (a.piecewise and b.box) or (a.thresholds and b.shrinks)

        return [(a, b) for a, b in itertools.combinations(self.layers, 2) if not exact(a.term.form, b.term.form)]


def amplified(term: Term | None, gain: Array | None) -> Term | None:
    """`gain * term`."""
    if term is None or gain is None:
        return term
    return Stack(tuple(a.replace(gain=a.scaled(gain)) for a in _layers(term)))


def _layers(part: Term | Layer) -> tuple[Layer, ...]:
    return part.layers if isinstance(part, Stack) else (part if isinstance(part, Layer) else Layer(part),)


def _full(edge: float, leaf: Array) -> Array:
    return jnp.full(leaf.shape, edge, real_dtype(leaf))


def _paths(tree: PyTree) -> set[Any]:
    return {path for path, _ in jax.tree.leaves_with_path(tree)}


def _clash(a: Layer, b: Layer) -> ValueError:
    return ValueError(
        f"{a.term.name} and {b.term.name} cannot act on the same leaves: applying one after the other would solve "
        "another problem. Give each its own leaves with only=, or write their joint map as one Projection or Proximal."
    )
