"""Evaluates a function of rows exactly on padded rows, so that data sets of many lengths can share a program.

The function is traced at every length. The traces must be the same but for their constants, such as the n of a mean,
and must combine rows only by sums and extremes. Each sum then leaves out the padding, and each run reads its own
constants. Padding repeats real rows, so it changes no extreme and makes no new NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax.core.tracing import Traced, trace
from gdjax.core.unstable import bound
from gdjax.data.arrays import Padded
from gdjax.pytree import PyTree
from gdjax.split.graph import EXTREMES, Graph, Operation, has_custom_vjp
from gdjax.split.row_axis import Coupled, Form, RowFlow, Value

SUMS = ("reduce_sum", "dot_general", "scatter-add")


def on_padded(
    function: Callable[[PyTree], PyTree], batch: Padded, lengths: Collection[int], residuals: Callable[[PyTree], PyTree]
) -> PyTree:
    """`function` of the real rows of `batch`, whose number is one of `lengths`. Raises `Coupled` if there is no way.

    `residuals` picks the first outputs, if any. They alone may have an entry a row, which is 0 for the padding.
    """
    size, length, rows = len(batch.length), batch.length[0], jax.tree.leaves(batch.rows)
    shorter = sorted(set(lengths) - {size})
    if not shorter:
        return function(batch.rows)
    traces = {n: _traced(function, batch.rows, n) for n in [*shorter, size]}
    graphs = {n: _graph(traces[n], traces[size], n, size) for n in shorter}
    graphs[size] = _graph(traces[size], traces[shorter[0]], size, shorter[0])
    for n in shorter:
        _check(graphs[n], graphs[size])
    graph, out_tree = graphs[shorter[0]], traces[size].code.out_tree
    constants = {n: dict(enumerate(traces[n].consts)) | graphs[n].constants for n in graphs}
    known = {node: _own({n: constants[n][node] for n in graphs}, graph, node, length) for node in constants[size]}
    known.update(zip(graph.inputs[-len(rows) :], rows))

    def masked(node: int) -> Array:
        array, value = known[node], graph.nodes[node].value
        if value.axis is None:
            return array
        row = lax.broadcasted_iota(np.int32, array.shape, value.axis)
        row = row if value.width == 1 else row // (value.stride or value.width) % size
        return jnp.where(row < length, array, jnp.zeros_like(array))

    for operation in graph.needed(graph.outputs, ()):
        read = masked if _is_statistic(graph, operation) and operation.eqn.primitive.name in SUMS else known.get
        known.update(zip(operation.outputs, bound(operation.eqn, *map(read, operation.inputs))))
    others = graph.outputs[len(jax.tree.leaves(residuals(out_tree.unflatten(graph.outputs)))) :]
    if any(graph.nodes[node].value.axis is not None for node in others):
        raise Coupled("returns an entry for each row")
    return out_tree.unflatten(map(masked, graph.outputs))


def _traced(function: Callable[[PyTree], PyTree], rows: PyTree, length: int) -> Traced:
    return trace(function, jax.tree.map(lambda a: jax.ShapeDtypeStruct((length, *a.shape[1:]), a.dtype), rows))


def _graph(traced: Traced, other: Traced, length: int, other_length: int) -> Graph:
    """A graph with the constants of `traced`, and the operations on rows of `other`."""
    if traced.code.jaxpr.effects or traced.code.out_tree != other.code.out_tree:
        raise Coupled("has side effects, or returns other things for other numbers of rows")
    sources = ["x"] * len(traced.consts) + ["rows"] * len(traced.code.arguments)
    return Graph(traced.code.jaxpr, other.code.jaxpr, length, other_length, sources, [Form.COUPLED] * len(sources))


def _check(graph: Graph, longest: Graph) -> None:
    """Raises unless the operations of the longest data set give the results of `graph`, from its constants."""
    if any(graph.nodes[node].value.form is Form.COUPLED for node in graph.outputs):
        raise Coupled("does not treat each row by itself")
    flow = RowFlow(graph.rows, graph.size)
    for operation, other in zip(graph.needed(graph.outputs, ()), longest.needed(longest.outputs, ()), strict=True):
        inside = []
        if not operation.on_rows and operation.eqn.params != other.eqn.params:
            inside = flow.apply(operation.eqn, other.eqn, [Value()] * len(operation.inputs))
        values = inside + [graph.nodes[node].value for node in operation.outputs]
        if any(value.form is Form.COUPLED for value in inside) or any(value.scale != 1 for value in values):
            raise Coupled("holds the number of rows inside a loop or a call")
        if _is_statistic(graph, operation) and operation.eqn.primitive.name not in (*SUMS, *EXTREMES):
            raise Coupled("adds up rows inside a loop or a custom derivative")
        if operation.draws or (operation.on_rows and has_custom_vjp(operation.eqn)):
            raise Coupled("has noise or a custom_vjp that the padding would take part in")


def _is_statistic(graph: Graph, operation: Operation) -> bool:
    return any(graph.nodes[node].combine for node in operation.outputs)


def _own(by_length: dict[int, Any], graph: Graph, node: int, length: Array) -> Any:
    """A constant's value for the run whose data has `length` rows."""
    first, aval = next(iter(by_length.values())), graph.nodes[node].aval
    if all(value is first for value in by_length.values()):
        return first
    if any(isinstance(value, jax.core.Tracer) or np.shape(value) != aval.shape for value in by_length.values()):
        raise Coupled("makes an array from the number of rows")
    values = np.array([*map(np.asarray, by_length.values())], aval.dtype)
    if all(value.tobytes() == values[0].tobytes() for value in values):
        return first
    table = np.zeros((graph.size + 1, *aval.shape), aval.dtype)
    table[list(by_length)] = values
    return jnp.asarray(table)[length]
