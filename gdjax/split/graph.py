"""A loss as operations on rows, the statistics that they add up to, and operations on those."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from gdjax.core.tracing import equations
from gdjax.core.unstable import Literal, bound, jaxprs_in_params, opened
from gdjax.split.primitives import CALLED, LINEAR, PRODUCTS
from gdjax.split.row_axis import Coupled, Form, RowFlow, Value, coupled, is_close, paired_equations, pattern_of

INLINED = ("closed_call", "jit")
EXTREMES = {"reduce_max": "max", "reduce_or": "max", "reduce_min": "min", "reduce_and": "min"}
POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2, "abs": 1, "max": 1, "min": 1}


class Node(NamedTuple):
    """An array. Nodes are known by their place in `Graph.nodes`."""

    value: Value
    aval: Any  # in a chunk
    depth: int = 0  # passes over the rows that must end before it is known
    growth: float | None = 0  # the power of the number of rows that it grows with, if that is known
    sources: frozenset[str] = frozenset()  # which of "x", "rows" and "key" it depends on
    combine: str | None = None  # for a statistic, "add", "max" or "min"


class Operation(NamedTuple):
    eqn: Any
    inputs: list[int]
    outputs: list[int]
    on_rows: bool
    draws: bool  # random numbers for each row, so that each chunk needs its own key
    fault: str  # why its derivative cannot be taken a chunk at a time


class Graph:
    """Built from traces on all `rows` and on `size` of them. Every constant is that of the trace on all of them.

    `sources` and `patterns` have an entry for each input: what it is, and what it holds if it is a NumPy constant.
    """

    def __init__(
        self, whole: Any, chunk: Any, rows: int, size: int, sources: Sequence[str], patterns: Sequence[Form]
    ) -> None:
        self.rows, self.size = rows, size
        self.nodes: list[Node] = []
        self.operations: list[Operation] = []
        self.constants: dict[int, Any] = {}
        self._flow = RowFlow(rows, size)
        paired_equations(whole, chunk)
        if any(eqn.effects and not _prints(eqn) for eqn in equations(whole)):
            raise Coupled("has side effects")
        for var, other, source, pattern in zip(whole.invars, chunk.invars, sources, patterns):
            value = self._input(var, other, Form.PLAIN if source == "rows" else pattern)
            self._add(Node(value, other.aval, sources=frozenset({source} - {""})))
        self.inputs = list(range(len(self.nodes)))
        self.outputs = self._inline(whole, chunk, self.inputs)

    def needed(self, targets: Iterable[int], known: Collection[int]) -> list[Operation]:
        """The operations that lead from `known` and the inputs to `targets`."""
        wanted, found = set(targets).difference(known), []
        for operation in reversed(self.operations):
            if not wanted.isdisjoint(operation.outputs):
                found.append(operation)
                wanted.update(node for node in operation.inputs if node not in known)
        return found[::-1]

    def evaluate(self, targets: Sequence[int], given: Mapping[int, Any], first_row: Any = None) -> list[Any]:
        """For a chunk that starts at `first_row`, or from statistics alone."""
        known = self.constants | dict(given)
        for operation in self.needed(targets, given):
            arrays = [known[node] for node in operation.inputs]
            if operation.draws:
                shared = [self.nodes[node].value.axis is None for node in operation.inputs]
                arrays = [_folded(a, first_row) if flag and _is_key(a) else a for a, flag in zip(arrays, shared)]
            for node, array in itertools.zip_longest(operation.outputs, bound(operation.eqn, *arrays)):
                scale = self.nodes[node].value.scale
                known.setdefault(node, array if scale == 1 else array * jnp.asarray(scale, array.dtype))
        return [known[node] for node in targets]

    def _add(self, node: Node) -> int:
        self.nodes.append(node)
        return len(self.nodes) - 1

    def _input(self, var: Any, other: Any, pattern: Form) -> Value:
        try:
            value = self._flow.plain(var, other)
        except Coupled as error:
            return coupled(str(error))
        if value.axis is None:
            return value
        return (
            coupled("depends on the position of each row") if pattern is Form.COUPLED else value._replace(form=pattern)
        )

    def _inline(self, whole: Any, chunk: Any, inputs: list[int]) -> list[int]:
        pairs = paired_equations(whole, chunk)
        arrays = getattr(whole, "consts", ()), getattr(chunk, "consts", ())
        whole, chunk = opened(whole), opened(chunk)
        constants = list(map(self._constant, whole.constvars, chunk.constvars, *arrays))
        known = dict(zip([*whole.constvars, *whole.invars], constants + inputs))

        def read(variables: Any, others: Any) -> list[int]:
            pairs = zip(variables, others)
            return [self._constant(a, b, a.val, b.val) if isinstance(a, Literal) else known[a] for a, b in pairs]

        for eqn, other in pairs:
            given, name = read(eqn.invars, other.invars), eqn.primitive.name
            if name in INLINED:
                outputs = self._inline(eqn.params[CALLED[name]], other.params[CALLED[name]], given)
            else:
                outputs = self._operation(eqn, other, given)
            known.update(zip(eqn.outvars, outputs))
        return read(whole.outvars, chunk.outvars)

    def _constant(self, var: Any, other: Any, array: Any, in_chunk: Any) -> int:
        growth: float | None = 0
        if var.aval.shape != other.aval.shape:
            value = self._input(var, other, pattern_of(array))
            array = array[tuple(map(slice, other.aval.shape))] if value.axis is not None else in_chunk
        elif not var.aval.shape and isinstance(var, Literal) and not _is_key(var.aval):
            value = Value(Form.PLAIN if array else Form.ZERO)
            if array != in_chunk and array == array:  # NaN differs from itself
                growth = self._growth(abs(complex(array) / complex(in_chunk))) if array and in_chunk else None
        else:
            value = Value()
        self.constants[len(self.nodes)] = array
        return self._add(Node(value, other.aval, growth=growth))

    def _operation(self, eqn: Any, other: Any, inputs: list[int]) -> list[int]:
        given, self._flow.draws = [self.nodes[node] for node in inputs], set()
        pairs = zip([*eqn.invars, *eqn.outvars], [*other.invars, *other.outvars])
        on_rows = any(getattr(a.aval, "shape", ()) != getattr(b.aval, "shape", ()) for a, b in pairs)
        values = [node.value._replace(scale=1.0) for node in given]
        found, combine = self._flow.apply(eqn, other, values), "add"
        growth = _grown(eqn, given)
        if not on_rows and all(value.form is not Form.COUPLED for value in values):
            if any(value.form is Form.COUPLED or value.scale != 1 for value in found):  # it holds the number of rows
                growth = None
            found = [Value(Form.ZERO if value.form is Form.ZERO else Form.PLAIN) for value in found]
        elif eqn.primitive.name in EXTREMES and values[0].axis in eqn.params["axes"] and values[0].form is Form.PLAIN:
            found, combine = [Value(Form.SUM)], EXTREMES[eqn.primitive.name]
        draws = on_rows and "per row" in self._flow.draws
        if draws and (reason := self._noise_fault(given)):
            found = [coupled(reason)] * len(found)
        depth = max((node.depth for node in given), default=0)
        base = Node(Value(), None, depth, growth, frozenset().union(*(node.sources for node in given)))
        outputs = [base._replace(value=value, aval=var.aval) for value, var in zip(found, other.outvars)]
        numbers = [self._add(self._settled(node, combine) if on_rows else node) for node in outputs]
        fault = self._derivative_fault(eqn, other, given, found) if has_custom_vjp(eqn) else ""
        handles = numbers
        if not numbers:  # it prints, and needs a node by which it can be asked for
            failed = (value for value in values if value.form is Form.COUPLED)
            handles = [self._add(base._replace(value=next(failed, Value())))]
        self.operations.append(Operation(other if on_rows else eqn, inputs, handles, on_rows, draws, fault))
        return numbers

    def _noise_fault(self, given: list[Node]) -> str:
        """Why each chunk cannot be given keys of its own for an operation that draws for each row."""
        keys = [node for node in given if _is_key(node.aval) and node.value.axis is None]
        if "new key" in self._flow.draws or not all("key" in node.sources for node in keys):
            return "draws numbers for each row from a key that has_key=True did not give"
        return (
            "draws both for each row and for all rows inside one loop or call" if "shared" in self._flow.draws else ""
        )

    def _settled(self, node: Node, combine: str) -> Node:
        """An output of an operation on rows. One with no row axis left is a statistic."""
        value, growth = node.value, node.growth
        if value.form is Form.COUPLED:
            return node
        if value.axis is None and value.form is not Form.SUM:  # every chunk gives all of it
            value = value._replace(scale=value.scale * self.size / self.rows)
        if is_close(value.scale, 1):
            value = value._replace(scale=1.0)
        elif not jnp.issubdtype(node.aval.dtype, jnp.inexact):
            return node._replace(value=coupled("counts inside a loop or a call on rows"))
        by_scale = self._growth(abs(value.scale))
        growth = None if growth is None or by_scale is None or combine != "add" else growth + by_scale
        if value.axis is not None:
            return node._replace(value=value, growth=growth)
        growth = None if growth is None else growth + 1
        return Node(Value(scale=value.scale), node.aval, node.depth + 1, growth, node.sources, combine)

    def _growth(self, ratio: float) -> float | None:
        power = round(math.log(ratio) / math.log(self.rows / self.size)) if 0 < ratio < math.inf else 0
        return power if is_close(ratio, (self.rows / self.size) ** power) else None

    def _derivative_fault(self, eqn: Any, other: Any, given: list[Node], found: list[Value]) -> str:
        """A custom_vjp may do anything with its cotangents, such as clip their norm, so it is followed too."""
        moving = ["x" in node.sources and jnp.issubdtype(node.aval.dtype, jnp.inexact) for node in given]
        if not any(moving) or any(value.form is Form.COUPLED for value in found):
            return ""
        if any(node.value.axis is not None for node in given):
            owed = [
                v.scale * (self.size / self.rows if v.axis is None and v.form is not Form.SUM else 1) for v in found
            ]
            cotangents = [value._replace(form=Form.PLAIN, scale=1 / scale) for value, scale in zip(found, owed)]
        else:  # each chunk sends back its part of the cotangent
            cotangents = [Value(Form.SUM)] * len(found)
        primals = [node.value._replace(scale=1.0) for node in given]
        try:
            slopes = self._flow.follow(_pullback(eqn, moving), _pullback(other, moving), primals + cotangents)
        except Coupled:
            slopes = [coupled("")]
        for value in slopes:
            wanted = Value(Form.SUM if value.axis is None else Form.PLAIN)
            if self._flow.joined([wanted, value]).form is not wanted.form:
                return "has a custom_vjp that does not treat each row by itself"
        return ""


def has_custom_vjp(eqn: Any) -> bool:
    inner = (each for jaxpr in jaxprs_in_params(eqn.params) for each in equations(jaxpr))
    return any(
        each.primitive.name in ("call_hi_primitive", "custom_vjp_call")  # the first has derivatives of its own too
        and any(jnp.issubdtype(var.aval.dtype, jnp.inexact) for var in each.outvars)
        for each in (eqn, *inner)
    )


def _prints(eqn: Any) -> bool:
    """Whether its only effects are those of `jax.debug`, or of the equations inside it."""
    return eqn.primitive.name.startswith("debug_") or any(True for _ in jaxprs_in_params(eqn.params))


def _pullback(eqn: Any, moving: list[bool]) -> Any:
    """The jaxpr from an equation's inputs and the cotangents of its outputs to those of its `moving` inputs."""
    inexact = [jnp.issubdtype(var.aval.dtype, jnp.inexact) for var in eqn.outvars]

    def pullback(inputs: list[Any], cotangents: list[Any]) -> Any:
        def forward(*moved: Any) -> list[Any]:
            given = iter(moved)
            outputs = bound(eqn, *(next(given) if flag else array for array, flag in zip(inputs, moving)))
            return list(itertools.compress(outputs, inexact))

        return jax.vjp(forward, *itertools.compress(inputs, moving))[1](list(itertools.compress(cotangents, inexact)))

    return jax.make_jaxpr(pullback)(*([var.aval for var in side] for side in (eqn.invars, eqn.outvars)))


def _grown(eqn: Any, given: list[Node]) -> float | None:
    """How an operation's outputs grow with the number of rows. A term that does not depend on them is left out."""
    name = eqn.primitive.name
    if name in ("add", "sub", "max", "min", "select_n"):
        given = given[name == "select_n" :]
        given = [node for node in given if "rows" in node.sources] or given
    powers: list[Any] = [node.growth for node in given]
    if None in powers or not any(powers):
        return None if None in powers else 0
    if name in PRODUCTS or name == "div":
        return powers[0] + (-powers[1] if name == "div" else powers[1])
    if len(set(powers)) == 1 and (name in LINEAR or name in POWERS or name == "integer_pow"):
        return powers[0] * (eqn.params["y"] if name == "integer_pow" else POWERS.get(name, 1))
    return None


def _is_key(array: Any) -> bool:
    return hasattr(array, "dtype") and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _folded(keys: Any, first_row: Any) -> Any:
    if keys.ndim:
        return jax.vmap(_folded, (0, None))(keys, first_row)
    return jax.random.fold_in(keys, first_row)
