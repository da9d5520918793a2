"""Sums and extrema that fill the CPU's vector units.

XLA reduces into one number at a time, and LLVM vectorizes that only if it can unroll the whole reduction. Here a long
axis is reduced in levels, each of which combines a few slices elementwise. Such a sum is no less exact.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from jax import Array, lax

COMBINE = {"reduce_sum": lax.add, "reduce_max": lax.max, "reduce_min": lax.min}
LANES = 16  # entries of the widest vector
# XLA copies whatever computes the operand into each slice of the first level, so that level has fewer.
FIRST_SLICES, LATER_SLICES = 4, 8
LONG_AXIS = 32  # XLA splits a longer one itself, into windows that it does not vectorize
# Entries, below which a reduction is not worth more operations: along the last axis, and along a short earlier one.
SMALLEST_ROWS, SMALLEST_COLUMNS = 2**10, 2**13


def in_blocks(eqn: Any) -> Callable[[Array], Array] | None:
    if eqn.primitive.name not in COMBINE or (operand := eqn.invars[0].aval).dtype.name not in ("float32", "float64"):
        return None
    axes = sorted(eqn.params["axes"])
    if not axes or not operand.size or not any(_vectorizes(operand.shape, axis) for axis in axes):
        return None
    name = eqn.primitive.name

    def reduce(array: Array) -> Array:
        slices = FIRST_SLICES
        for removed, axis in enumerate(axes):  # from the front, which leaves the longest rows to vectorize over
            array, slices = _along(name, array, axis - removed, slices), LATER_SLICES
        return array

    return reduce


def _vectorizes(shape: tuple[int, ...], axis: int) -> bool:
    if math.prod(shape[axis + 1 :]) >= LANES:
        return shape[axis] > LONG_AXIS or (shape[axis] > FIRST_SLICES + 1 and math.prod(shape) >= SMALLEST_COLUMNS)
    return math.prod(shape[axis + 1 :]) == 1 and shape[axis] >= 2 * LANES and math.prod(shape) >= SMALLEST_ROWS


def _along(name: str, array: Array, axis: int, slices: int) -> Array:
    whole = functools.partial(getattr(lax, name), axes=(axis,))
    if not _vectorizes(array.shape, axis):
        return whole(array)
    if math.prod(array.shape[axis + 1 :]) < LANES:
        blocks, rest = _blocks(array, axis, LANES)
        return functools.reduce(COMBINE[name], map(whole, [_in_levels(name, blocks, axis, slices), *rest]))
    return _in_levels(name, array, axis, slices)


def _in_levels(name: str, array: Array, axis: int, slices: int) -> Array:
    whole, left_over = functools.partial(getattr(lax, name), axes=(axis,)), []
    while (length := array.shape[axis]) > slices + 1:
        size = next((size for size in range(slices + 1, slices // 2, -1) if length % size == 0), slices)
        blocks, rest = _blocks(array, axis, size)
        parts = [lax.index_in_dim(blocks, index, axis + 1, keepdims=False) for index in range(size)]
        # Without the barrier XLA would join the levels again.
        array, slices = lax.optimization_barrier(functools.reduce(COMBINE[name], parts)), LATER_SLICES
        left_over += rest
    return lax.optimization_barrier(functools.reduce(COMBINE[name], map(whole, [array, *left_over])))


def _blocks(array: Array, axis: int, size: int) -> tuple[Array, list[Array]]:
    """The axis split in two, of which the second has this size; and the entries that are left over, if any."""
    count, left = divmod(array.shape[axis], size)
    blocks, *rest = lax.split(array, (count * size, left), axis) if left else [array]
    return blocks.reshape(*array.shape[:axis], count, size, *array.shape[axis + 1 :]), rest
