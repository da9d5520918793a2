"""Convolutions and pooling in forms that XLA runs well inside a loop on a CPU."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

MOST_TAPS = 25  # entries of a window that is taken as slices, each of which costs compile time
CACHED_PATCH_ENTRIES = 2**19  # above this, the patches cost more to write than XLA's own convolution takes
# That convolution fills its vectors badly with few channels, so patches then pay up to a larger size.
FEW_CHANNELS, MOST_PATCH_ENTRIES = 4, 2**22
POOLS = {"reduce_window_sum": (lax.add, 0.0), "reduce_window_max": (lax.max, -math.inf)}


def as_patches(eqn: Any) -> Callable[[Array, Array], Array] | None:
    """A small convolution as a product (im2col): each output position's patch as a row, times the kernel."""
    if not _has_few_taps(eqn) or eqn.params["feature_group_count"] > 1:
        return None
    kernel, (features, channels, *_) = eqn.invars[1].aval, eqn.params["dimension_numbers"].rhs_spec
    entries = eqn.outvars[0].aval.size * kernel.size // kernel.shape[features] ** 2
    if entries > (MOST_PATCH_ENTRIES if kernel.shape[channels] <= FEW_CHANNELS else CACHED_PATCH_ENTRIES):
        return None

    def convolve(image: Array, kernel: Array) -> Array:
        patches = jnp.concatenate(_taps_of_convolution(eqn, image, kernel), axis=-1)
        product = patches.reshape(-1, patches.shape[-1]) @ kernel.reshape(-1, kernel.shape[-1])
        return product.reshape(*patches.shape[:-1], -1)

    return _in_its_layout(eqn, convolve)


def as_depthwise_sum(eqn: Any) -> Callable[[Array, Array], Array] | None:
    """A depthwise convolution as a weighted sum of slices. XLA takes its gradient as that of a dense one."""
    if not _has_few_taps(eqn) or (groups := eqn.params["feature_group_count"]) == 1:
        return None
    if eqn.invars[1].aval.shape[eqn.params["dimension_numbers"].rhs_spec[1]] > 1:
        return None

    def convolve(image: Array, kernel: Array) -> Array:
        taps = _taps_of_convolution(eqn, jnp.repeat(image, kernel.shape[-1] // groups, axis=-1), kernel)
        weights = kernel.reshape(len(taps), *[1] * (image.ndim - 1), -1)
        return functools.reduce(lax.add, (tap * weight for tap, weight in zip(taps, weights)))

    return _in_its_layout(eqn, convolve)


def channels_last(eqn: Any) -> Callable[[Array, Array], Array] | None:
    """A convolution in the one layout that XLA has a fast routine for. It makes that change only outside loops."""
    if not _is_convolution(eqn):
        return None
    params, rank = eqn.params, eqn.outvars[0].aval.ndim
    by_feature, by_batch = params["feature_group_count"], params["batch_group_count"]
    order = (0, rank - 1, *range(1, rank - 1))
    layout = lax.ConvDimensionNumbers(order, (rank - 1, rank - 2, *range(rank - 2)), order)
    if params["dimension_numbers"] == layout and by_feature == by_batch == 1:
        return None

    def ungrouped(operands: tuple[Array, Array]) -> Array:
        settings = {name: params[name] for name in ("window_strides", "padding", "lhs_dilation", "rhs_dilation")}
        return lax.conv_general_dilated(*operands, **settings, dimension_numbers=layout)

    def convolve(image: Array, kernel: Array) -> Array:
        if (groups := by_feature * by_batch) == 1:
            return ungrouped((image, kernel))
        images = _groups_first(image, 0 if by_batch > 1 else rank - 1, groups)
        outputs = jnp.moveaxis(lax.map(ungrouped, (images, _groups_first(kernel, rank - 1, groups))), 0, -2)
        return outputs.reshape(*outputs.shape[:-2], -1)

    return _in_its_layout(eqn, convolve)


def pooled_by_slices(eqn: Any) -> Callable[..., Array] | None:
    """Pooling over a small window, and the gradient of a maximum, as elementwise operations on slices."""
    name, params = eqn.primitive.name, eqn.params
    if name not in (*POOLS, "select_and_scatter_add") or not _is_real(eqn):
        return None
    window = params["window_dimensions"]
    if math.prod(window) > MOST_TAPS or (name not in POOLS and params["select_prim"] is not lax.ge_p):
        return None
    combine, fill = POOLS.get(name, POOLS["reduce_window_max"])
    spread, dilation = (params.get(key, (1,) * len(window)) for key in ("base_dilation", "window_dilation"))

    def taps(array: Array) -> list[Array]:
        return _taps(array, window, params["window_strides"], params["padding"], dilation, spread, fill)

    def gradient_of_maximum(cotangent: Array, operand: Array) -> Array:
        (best, *others), transposed = jax.vjp(taps, operand)
        chosen = jnp.zeros(best.shape, jnp.int32)
        for index, tap in enumerate(others, 1):  # a tie goes to the first, as in XLA
            best, chosen = jnp.where(best >= tap, best, tap), jnp.where(best >= tap, chosen, index)
        chosen = lax.optimization_barrier(chosen)
        return transposed([jnp.where(chosen == index, cotangent, 0) for index in range(1 + len(others))])[0]

    return (lambda array: functools.reduce(combine, taps(array))) if name in POOLS else gradient_of_maximum


def _taps(
    array: Array,
    window: Sequence[int],
    strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    dilation: Sequence[int],
    spread: Sequence[int],
    fill: float,
) -> list[Array]:
    """For each entry of a sliding window, the array of what it sees."""
    array = lax.pad(array, jnp.asarray(fill, array.dtype), [(*ends, gap - 1) for ends, gap in zip(padding, spread)])
    spans = [length - (size - 1) * gap for length, size, gap in zip(array.shape, window, dilation)]

    def seen_by(entry: tuple[int, ...]) -> Array:
        firsts = [offset * gap for offset, gap in zip(entry, dilation)]
        return lax.slice(array, firsts, [first + span for first, span in zip(firsts, spans)], strides)

    return [seen_by(entry) for entry in itertools.product(*map(range, window))]


def _taps_of_convolution(eqn: Any, image: Array, kernel: Array) -> list[Array]:
    strides, dilation, spread = (
        (1, *eqn.params[name], 1) for name in ("window_strides", "rhs_dilation", "lhs_dilation")
    )
    return _taps(
        image, (1, *kernel.shape[:-2], 1), strides, ((0, 0), *eqn.params["padding"], (0, 0)), dilation, spread, 0
    )


def _in_its_layout(eqn: Any, convolve: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    """Adapts a convolution of arrays that have their channels last to the layout of `eqn`."""
    (batch, channels, *across), (features, inputs, *taps), order = eqn.params["dimension_numbers"]

    def adapted(image: Array, kernel: Array) -> Array:
        output = convolve(image.transpose(batch, *across, channels), kernel.transpose(*taps, inputs, features))
        return jnp.moveaxis(output, range(output.ndim), (order[0], *order[2:], order[1]))

    return adapted


def _groups_first(array: Array, axis: int, groups: int) -> Array:
    return jnp.moveaxis(array.reshape(*array.shape[:axis], groups, -1, *array.shape[axis + 1 :]), axis, 0)


def _is_real(eqn: Any) -> bool:
    avals = [var.aval for var in (*eqn.invars, *eqn.outvars)]
    return {aval.dtype.name for aval in avals} in ({"float32"}, {"float64"}) and all(aval.size for aval in avals)


def _is_convolution(eqn: Any) -> bool:
    return eqn.primitive.name == "conv_general_dilated" and _is_real(eqn)


def _has_few_taps(eqn: Any) -> bool:
    if not _is_convolution(eqn) or {eqn.params["batch_group_count"], *eqn.params["lhs_dilation"]} != {1}:
        return False
    return (
        math.prod(eqn.invars[1].aval.shape[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[2:]) <= MOST_TAPS
    )
