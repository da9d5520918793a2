"""Applies a function of one run to a tile of runs, with the run axis first or last in every array.

With the run axis last, each operation of a small loss becomes one contiguous loop that fills the CPU's vector
units. `jax.vmap` moves that axis to the front at the first broadcast, so the last-axis form walks the jaxpr itself,
and leaves to `vmap` only the operations that it has no rule for.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.compile.cpu.products import multiply_and_sum
from gdjax.core.jaxpr import ALONG_AXES, ELEMENTWISE, called_jaxpr, is_unrolled_product, scan_counts, spread, walk
from gdjax.core.unstable import bound, opened
from gdjax.pytree import PyTree, Record


class Lanes(Record):
    """Marks an array that has one entry for each run of a tile."""

    array: Array


def is_lanes(node: Any) -> bool:
    return isinstance(node, Lanes)


class Value(NamedTuple):
    array: Any
    varies: bool  # whether it differs between runs, and so has the run axis


def runs_last(array: Array) -> Array:
    """An array with its first axis moved last, in memory too. XLA would otherwise read it in strides at each step."""
    if array.ndim == 1:
        return array
    moved = lax.optimization_barrier(array.reshape(len(array), array.size // len(array)).T)
    return moved.reshape(*array.shape[1:], len(array))


def lift(function: Callable[..., PyTree], axis: int) -> Callable[..., PyTree]:
    """`function`, mapped over the `Lanes` among its arguments. If there are any, all of its outputs are `Lanes`."""

    def lifted(*args: PyTree) -> PyTree:
        leaves, treedef = jax.tree.flatten(args, is_leaf=is_lanes)
        values = [Value(leaf.array, True) if is_lanes(leaf) else Value(leaf, False) for leaf in leaves]
        if not any(value.varies for value in values):
            return function(*args)

        def flat(*arrays: Any) -> PyTree:
            return function(*treedef.unflatten(arrays))

        return jax.tree.map(Lanes, _vmapped(flat, values, 0) if axis == 0 else _with_runs_last(flat, values))

    return lifted


def _vmapped(function: Callable[..., PyTree], values: Sequence[Value], axis: int) -> PyTree:
    axes = tuple(axis if value.varies else None for value in values)
    return jax.vmap(function, axes, axis)(*(value.array for value in values))


def _with_runs_last(function: Callable[..., PyTree], values: Sequence[Value]) -> PyTree:
    width = next(value.array.shape[-1] for value in values if value.varies)
    shapes = (jax.ShapeDtypeStruct(a.shape[:-1], a.dtype) if varies else a for a, varies in values)
    closed, outputs = jax.make_jaxpr(function, return_shape=True)(*shapes)
    return jax.tree.structure(outputs).unflatten(_wide(value, width) for value in _walk(closed, values, width))


def _wide(value: Value, width: int) -> Array:
    array = value.array
    if value.varies:
        return array
    return lax.broadcast_in_dim(array, (*jnp.shape(array), width), tuple(range(jnp.ndim(array))))


def _walk(closed: Any, inputs: Sequence[Value], width: int) -> list[Value]:
    return walk(closed, inputs, functools.partial(_apply, width=width), functools.partial(Value, varies=False))


def _apply(eqn: Any, values: list[Value], width: int) -> list[Value]:
    bind = functools.partial(bound, eqn)
    if not any(value.varies for value in values):
        return [Value(output, False) for output in bind(*(value.array for value in values))]
    if (inner := called_jaxpr(eqn)) is not None:
        return _walk(inner, values, width)
    if eqn.primitive.name == "scan":
        return _scan(eqn, values, width)
    if eqn.primitive.name == "cond" and not values[0].varies:
        return _cond(eqn, values, width)
    extended = any(jax.dtypes.issubdtype(var.aval.dtype, jax.dtypes.extended) for var in eqn.invars)
    outputs = None if extended else _with_last_axis(eqn, values, width, bind)
    return [Value(output, True) for output in outputs or _vmapped(bind, values, -1)]


def _with_last_axis(eqn: Any, values: list[Value], width: int, bind: Callable[..., list[Any]]) -> list[Any] | None:
    """The operation on arrays with a trailing run axis, or None if it has no such form."""
    name, params, first = eqn.primitive.name, eqn.params, values[0].array
    shape = (*eqn.outvars[0].aval.shape, width)
    rank, only_first = len(shape) - 1, not any(value.varies for value in values[1:])
    if name in ELEMENTWISE:
        return bind(*(lax.broadcast_in_dim(a, shape, _kept_axes(a, varies, rank)) for a, varies in values))
    if name in ALONG_AXES:
        return bind(*(_wide(value, width) for value in values))
    if name == "broadcast_in_dim":
        return [lax.broadcast_in_dim(first, shape, (*params["broadcast_dimensions"], rank))]
    if name == "reshape" and params["dimensions"] is None:
        return [first.reshape(shape)]
    if name == "transpose":
        return [lax.transpose(first, (*params["permutation"], rank))]
    if name == "dynamic_slice" and only_first:
        starts = [value.array for value in values[1:]]
        return [lax.dynamic_slice(first, [*starts, jnp.zeros_like(starts[0])], shape, allow_negative_indices=False)]
    if name == "gather" and only_first:
        numbers = params["dimension_numbers"]
        numbers = numbers._replace(offset_dims=(*numbers.offset_dims, rank))
        return bind(first, values[1].array, dimension_numbers=numbers, slice_sizes=(*params["slice_sizes"], width))
    if name == "scatter-add" and not values[1].varies:
        numbers = params["dimension_numbers"]
        numbers = numbers._replace(update_window_dims=(*numbers.update_window_dims, eqn.invars[2].aval.ndim))
        return bind(_wide(values[0], width), values[1].array, _wide(values[2], width), dimension_numbers=numbers)
    if name == "dot_general" and is_unrolled_product(eqn, all(value.varies for value in values)):
        return [_with_runs_last(functools.partial(multiply_and_sum, eqn), values)]
    return None


def _kept_axes(array: Any, varies: bool, rank: int) -> tuple[int, ...]:
    return (*range(jnp.ndim(array) - varies), *[rank] * varies)


def _cond(eqn: Any, values: list[Value], width: int) -> list[Value]:
    def take(branch: Any) -> list[Array]:
        return [_wide(value, width) for value in _walk(branch, values[1:], width)]

    branches = [functools.partial(take, branch) for branch in eqn.params["branches"]]
    return [Value(output, True) for output in lax.switch(values[0].array, branches)]


def _scan(eqn: Any, values: list[Value], width: int) -> list[Value]:
    body, (consts, carried) = eqn.params["jaxpr"], scan_counts(eqn)
    flags = [value.varies for value in values]
    while True:  # a carry varies if anything that varies ever reaches it; a loop counter stays shared
        reached = spread(opened(body), flags)
        grown = [*flags[:consts], *map(max, flags[consts : consts + carried], reached), *flags[consts + carried :]]
        if grown == flags:
            break
        flags = grown

    def arrays(values: Sequence[Value], flags: Sequence[bool]) -> list[Array]:
        return [_wide(value, width) if flag else value.array for value, flag in zip(values, flags)]

    out_flags = [*flags[consts : consts + carried], *reached[carried:]]

    def step(carry: list[Array], sliced: list[Array]) -> tuple[list[Array], list[Array]]:
        inputs = [*values[:consts], *map(Value, [*carry, *sliced], flags[consts:])]
        outputs = arrays(_walk(body, inputs, width), out_flags)
        return outputs[:carried], outputs[carried:]

    given = arrays(values[consts:], flags[consts:])
    options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    carry, stacked = lax.scan(step, given[:carried], given[carried:], **options)
    return list(map(Value, [*carry, *stacked], out_flags))
