"""Rewrites a loss's matrix products, small convolutions and label picks in the forms that a CPU runs fastest."""

from __future__ import annotations

import functools
import itertools
import math
import string
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax.core.jaxpr import is_pick, is_plain_product, walk
from gdjax.core.tracing import Code, Traced, equations
from gdjax.core.unstable import bound, opened
from gdjax.run.objective import Loss

MOST_TAPS, MOST_PATCH_ENTRIES = 25, 2**22


def with_products(loss: Loss, known: dict[int, tuple[Code, list[Any]]], written_out: Callable[[Any], bool]) -> Loss:
    """`loss` with its products rewritten.

    `known` caches the rewritten code. `written_out` picks the products that become a multiply and a sum.
    """

    def rewritten(traced: Traced) -> Traced:
        if id(traced.code) not in known:
            known[id(traced.code)] = _rewritten(traced.code, written_out)
        code, consts = known[id(traced.code)]
        return traced.replace(code=code, consts=[*consts, *traced.consts])

    return loss.replace(traces={name: rewritten(traced) for name, traced in loss.traces.items()})


def _rewritten(code: Code, written_out: Callable[[Any], bool]) -> tuple[Code, list[Any]]:
    def form_of(eqn: Any) -> Callable[..., Array] | None:
        if written_out(eqn):
            return multiply_and_sum
        if _is_matrix_product(eqn):
            return lambda eqn, *operands: _product(_subscripts(eqn), *operands)
        return _as_product if _is_small_convolution(eqn) else _as_mask if is_pick(eqn) else None

    def apply(eqn: Any, arrays: list[Any]) -> list[Any]:
        if form := form_of(eqn):
            return [form(eqn, *arrays)]
        return walk(eqn.params["jaxpr"], arrays, apply) if eqn.primitive.name == "jit" else bound(eqn, *arrays)

    if not any(map(form_of, equations(code.jaxpr))):
        return code, []
    closed = jax.make_jaxpr(lambda *inputs: walk(code.jaxpr, inputs, apply))(*(var.aval for var in code.jaxpr.invars))
    return Code(opened(closed), code.out_tree), closed.consts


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


def _as_mask(eqn: Any, source: Array, indices: Array) -> Array:
    """A label pick as a masked sum.

    Its gradient is a select, which XLA fuses with its neighbours, and not a scatter.
    """
    wanted = indices.reshape(source.shape[:-1]).astype(np.int32)
    chosen = wanted[..., None] == lax.broadcasted_iota(np.int32, source.shape, source.ndim - 1)
    picked = jnp.where(chosen, source, 0).sum(axis=-1)
    return jnp.where(chosen.any(axis=-1), picked, eqn.params["fill_value"]).reshape(eqn.outvars[0].aval.shape)


def _is_matrix_product(eqn: Any) -> bool:
    if not is_plain_product(eqn):
        return False
    avals, (summed, batch) = [var.aval for var in (*eqn.invars, *eqn.outvars)], eqn.params["dimension_numbers"]
    return len(summed[0]) == 1 and not batch[0] and min(aval.ndim for aval in avals) >= 2


def _subscripts(eqn: Any) -> tuple[str, str, str]:
    ((on_left,), (on_right,)), _ = eqn.params["dimension_numbers"]
    out, free = string.ascii_lowercase[: eqn.outvars[0].aval.ndim], eqn.invars[0].aval.ndim - 1
    left, right = out[:free], out[free:]
    return f"{left[:on_left]}K{left[on_left:]}", f"{right[:on_right]}K{right[on_right:]}", out


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(names: tuple[str, str, str], left: Array, right: Array) -> Array:
    """A matrix product whose gradients keep the layout of its operands.

    JAX's own gradient for a matrix comes out transposed, and each part of an update then reads it in strides.
    """
    return jnp.einsum("{},{}->{}".format(*names), left, right)


def _product_gradients(names: tuple[str, str, str], operands: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    left, right, out = names
    return _product((out, right, left), g, operands[1]), _product((left, out, right), operands[0], g)


_product.defvjp(lambda names, *operands: (_product(names, *operands), operands), _product_gradients)


def _is_small_convolution(eqn: Any) -> bool:
    if eqn.primitive.name != "conv_general_dilated":
        return False
    params, kernel, out = eqn.params, eqn.invars[1].aval, eqn.outvars[0].aval
    plain = {params["feature_group_count"], params["batch_group_count"], *params["lhs_dilation"]} == {1}
    plain &= out.dtype.name in ("float32", "float64")
    features, _, *spatial = params["dimension_numbers"].rhs_spec
    patch_entries = out.size * kernel.size // max(1, kernel.shape[features]) ** 2
    return (
        plain and math.prod(kernel.shape[a] for a in spatial) <= MOST_TAPS and 0 < patch_entries <= MOST_PATCH_ENTRIES
    )


def _as_product(eqn: Any, image: Array, kernel: Array) -> Array:
    """A convolution as a product (im2col): each output position's patch as a row, times the kernel as a matrix."""
    params, out = eqn.params, eqn.outvars[0].aval
    (batch, channels, *across), (features, inputs, *taps), order = params["dimension_numbers"]
    image, kernel = image.transpose(batch, *across, channels), kernel.transpose(*taps, inputs, features)
    image = lax.pad(
        image, jnp.zeros((), image.dtype), [(0, 0, 0), *((low, high, 0) for low, high in params["padding"]), (0, 0, 0)]
    )
    sizes, strides = [out.shape[axis] for axis in order[2:]], params["window_strides"]

    def seen_by(tap: tuple[int, ...]) -> Array:
        firsts = [offset * dilation for offset, dilation in zip(tap, params["rhs_dilation"])]
        ends = [first + (size - 1) * stride + 1 for first, size, stride in zip(firsts, sizes, strides)]
        return lax.slice(image, (0, *firsts, 0), (len(image), *ends, image.shape[-1]), (1, *strides, 1))

    patches = jnp.concatenate([*map(seen_by, itertools.product(*map(range, kernel.shape[:-2])))], axis=-1)
    rows, matrix = patches.reshape(-1, patches.shape[-1]), kernel.reshape(-1, kernel.shape[-1])
    product = _product(("aK", "Kb", "ab"), rows.astype(out.dtype), matrix.astype(out.dtype)).reshape(
        *patches.shape[:-1], -1
    )
    return jnp.moveaxis(product, range(product.ndim), (order[0], *order[2:], order[1]))
