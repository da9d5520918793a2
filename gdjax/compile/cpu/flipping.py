"""Applies a function of one run to matrices that are stored transposed, and keeps those it makes that way.

A network's activations then have the batch last, which fills the CPU's vector units however few the classes. And the
weights of a tile's runs stack into one matrix that multiplies their shared batch with no copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.core.jaxpr import ALONG_AXES, ELEMENTWISE, called_jaxpr, is_pick, walk
from gdjax.core.unstable import bound
from gdjax.pytree import PyTree, Record

SHORT_SIDE = 16  # a narrower matrix, such as a few targets a row, is transposed cheaply


class Flipped(Record):
    """Marks a matrix that is stored transposed. Axes before its own two are those of runs or of history."""

    array: Any


def is_flipped(node: Any) -> bool:
    return isinstance(node, Flipped)


def flip(array: Array) -> Any:
    return Flipped(array.T) if jnp.ndim(array) == 2 else array


def unflip(node: Any) -> Any:
    return node.array.mT if is_flipped(node) else node


def flipping(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function` of arguments that may be `Flipped`. If any is, so is every matrix among its outputs."""

    def flipped(*args: PyTree) -> PyTree:
        leaves, treedef = jax.tree.flatten(args, is_leaf=is_flipped)
        if not any(map(is_flipped, leaves)):
            return function(*args)
        shapes = [jax.ShapeDtypeStruct(a.array.shape[::-1], a.array.dtype) if is_flipped(a) else a for a in leaves]
        closed, outputs = jax.make_jaxpr(lambda *a: function(*treedef.unflatten(a)), return_shape=True)(*shapes)
        found = walk(closed, leaves, _apply)
        return jax.tree.structure(outputs).unflatten(a if is_flipped(a) else flip(a) for a in found)

    return flipped


def suits_flipping(jaxpr: Any, matrices: Sequence[bool]) -> bool:
    """Whether a loss multiplies its flagged inputs, and would have little to transpose if they were flipped."""
    forms: set[Any] = set()
    transposes: list[bool] = []

    def note(eqn: Any, flags: list[bool]) -> list[bool]:
        if not any(flags):
            return [False] * len(eqn.outvars)
        if (inner := called_jaxpr(eqn)) is not None:
            return walk(inner, flags, note, lambda _: False)
        forms.add(form := _flipped_form(eqn))
        sides = [(min(var.aval.shape), flag) for var, flag in zip(eqn.invars, flags) if var.aval.ndim == 2]
        if form is _elementwise and eqn.primitive.name != "select_n":  # a mask is seldom stored
            transposes.extend(side >= SHORT_SIDE and not flag for side, flag in sides)
        elif form is None and not is_pick(eqn):
            folded = eqn.primitive.name == "dot_general" and eqn.outvars[0].aval.ndim == 1
            transposes.extend(side > 1 and flag and not folded for side, flag in sides)
        return [form is not None and var.aval.ndim == 2 for var in eqn.outvars]

    walk(jaxpr, matrices, note, lambda _: False)
    return _product in forms and not any(transposes)


def _apply(eqn: Any, values: list[Any]) -> list[Any]:
    if not any(map(is_flipped, values)):
        return bound(eqn, *values)
    if (inner := called_jaxpr(eqn)) is not None:
        return walk(inner, values, _apply)
    form = _flipped_form(eqn)
    return form(eqn, *values) if form else bound(eqn, *map(unflip, values))


def _flipped_form(eqn: Any) -> Callable[..., list[Any]] | None:
    name = eqn.primitive.name
    if name in ELEMENTWISE:
        return _elementwise
    if name in ALONG_AXES and name.startswith(("reduce_", "arg")):
        return _reduction if eqn.params["axes"] else None
    if name == "dot_general" and all(var.aval.ndim == 2 for var in (*eqn.invars, *eqn.outvars)):
        return None if eqn.params["dimension_numbers"][1][0] else _product
    return _transposition if name == "transpose" and eqn.params["permutation"] == (1, 0) else None


def _elementwise(eqn: Any, *values: Any) -> list[Any]:
    return list(map(Flipped, bound(eqn, *(a.array if is_flipped(a) else jnp.transpose(a) for a in values))))


def _reduction(eqn: Any, matrix: Flipped) -> list[Any]:
    return bound(eqn, matrix.array, axes=tuple(sorted(1 - axis for axis in eqn.params["axes"])))


def _product(eqn: Any, *values: Any) -> list[Any]:
    summed, batch = eqn.params["dimension_numbers"]
    sides = [(a.array, (1 - axis,)) if is_flipped(a) else (a, (axis,)) for a, (axis,) in zip(values, summed)]
    arrays, axes = zip(*reversed(sides))
    return list(map(Flipped, bound(eqn, *arrays, dimension_numbers=(axes, batch))))


def _transposition(eqn: Any, matrix: Flipped) -> list[Any]:
    """A plain transpose, which XLA folds into the product that usually follows."""
    return [Flipped(matrix.array.T)]
