"""Matrix products and label picks in the forms that a CPU runs fastest."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax.core.jaxpr import is_pick, is_plain_product


def multiply_and_sum(eqn: Any, *operands: Array) -> Array:
    """A product as a multiply and a sum, for one too small to gain from a matrix routine."""
    summed, batch = eqn.params["dimension_numbers"]
    out, free_before, factors = eqn.outvars[0].aval, len(batch[0]), []
    shape = (*(operands[0].shape[axis] for axis in summed[0]), *out.shape)
    for side, operand in enumerate(operands):
        shared = (*summed[side], *batch[side])
        free = [axis for axis in range(operand.ndim) if axis not in shared]
        places = (*range(len(shared)), *(len(summed[0]) + free_before + i for i in range(len(free))))
        factors.append(lax.broadcast_in_dim(operand.astype(out.dtype).transpose(*shared, *free), shape, places))
        free_before += len(free)
    return lax.reduce_sum(math.prod(factors[1:], start=factors[0]), tuple(range(len(summed[0]))))


def as_mask(eqn: Any) -> Callable[[Array, Array], Array] | None:
    """A label pick as a masked sum. Its gradient is a select, which XLA fuses, and not a scatter."""

    def masked(source: Array, indices: Array) -> Array:
        wanted = indices.reshape(source.shape[:-1]).astype(np.int32)
        chosen = wanted[..., None] == lax.broadcasted_iota(np.int32, source.shape, source.ndim - 1)
        picked = jnp.where(chosen, source, 0).sum(axis=-1)
        return jnp.where(chosen.any(axis=-1), picked, eqn.params["fill_value"]).reshape(eqn.outvars[0].aval.shape)

    return masked if is_pick(eqn) else None


def with_its_product(eqn: Any, jaxpr: Any) -> Any:
    """A transpose that is a product's only use, as that product with a "permutation". Any other is unchanged."""
    if eqn.primitive.name != "transpose":
        return eqn
    operand = eqn.invars[0]
    product = next((other for other in jaxpr.eqns if other.outvars and other.outvars[0] is operand), None)
    if product is None or not is_plain_product(product):
        return eqn
    uses = [var for other in jaxpr.eqns for var in other.invars if var is operand]
    if len(uses) > 1 or any(var is operand for var in jaxpr.outvars):
        return eqn
    return product.replace(outvars=eqn.outvars, params=product.params | {"permutation": eqn.params["permutation"]})


def as_matrices(eqn: Any) -> Callable[[Array, Array], Array] | None:
    """A product of plain matrices, or batches of them, in the order that gives the result its last axis.

    JAX's gradient for a matrix comes out transposed, and each part of an update then reads it in strides. And XLA
    copies the operands of a product that sums over several axes, as a sequence model's gradients do.
    """
    if not is_plain_product(eqn) or not all(var.aval.size for var in eqn.invars):
        return None
    (summed, batch), shapes = eqn.params["dimension_numbers"], [var.aval.shape for var in eqn.invars]
    free = [[axis for axis in range(len(shapes[side])) if axis not in (*summed[side], *batch[side])] for side in (0, 1)]
    # Each axis of the result is named by its operand, or None if both have it, and its place there.
    axes: list[list[Any]] = [[(None, axis) for axis in batch[0]], *([(side, a) for a in free[side]] for side in (0, 1))]
    natural = [*axes[0], *axes[1], *axes[2]]
    wanted = [natural[place] for place in eqn.params.get("permutation", range(len(natural)))]
    swapped = all(free) and wanted[-1][0] == 0
    if not swapped and len(summed[0]) < 2:
        return None
    first, second = (1, 0) if swapped else (0, 1)

    def matrices(array: Array, side: int) -> tuple[Array, int]:
        """The operand as a batch of matrices, and the axis that is summed."""
        sums_first = bool(summed[side]) and bool(free[side]) and summed[side][0] < free[side][0]
        groups = [summed[side], free[side]] if sums_first else [free[side], summed[side]]
        lengths = [math.prod(array.shape[axis] for axis in group) for group in groups]
        array = array.transpose(*batch[side], *groups[0], *groups[1])
        return array.reshape(*array.shape[: len(batch[0])], *lengths), len(batch[0]) + (not sums_first)

    def product(*operands: Array) -> Array:
        (left, on_left), (right, on_right) = matrices(operands[first], first), matrices(operands[second], second)
        leading = tuple(range(len(batch[0])))
        found = lax.dot_general(left, right, (((on_left,), (on_right,)), (leading, leading)))
        order = [*axes[0], *axes[1 + first], *axes[1 + second]]
        lengths = [shapes[side][axis] for side, axis in order[len(leading) :]]
        return found.reshape(*left.shape[:-2], *lengths).transpose(*map(order.index, wanted))

    return product
