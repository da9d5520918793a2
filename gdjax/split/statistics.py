"""Rewrites a loss as a function of statistics that add up over chunks of rows."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.compile.cache import cached
from gdjax.core.jaxpr import spread
from gdjax.core.tracing import Code, Traced, trace
from gdjax.core.unstable import opened
from gdjax.data.chunks import chunk_sizes
from gdjax.pytree import PyTree
from gdjax.run.objective import Outputs
from gdjax.run.split import Role, Split, part_name
from gdjax.split.graph import Graph, Operation, has_custom_vjp
from gdjax.split.row_axis import Coupled, Form, pattern_of

MOST_PASSES = 4  # each repeats the work of those before it
OUTPUTS = {"aux": "aux", "residuals": "a residual", "buffers": "model state"}  # as errors name them


class Part(NamedTuple):
    """One traced function of a split."""

    traced: Traced
    captured: list[tuple[int, tuple[int, ...]]]  # which of the loss's captured arrays it takes, and in what shapes


class _DeferredCode(Code):
    """Code that an earlier call made. Its jaxpr may hold the user's functions, so that is made again if needed."""

    def __init__(self, fingerprint: Any, make: Callable[[], Code]) -> None:
        self.fingerprint, self._make = fingerprint, make

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._make(), name)


@dataclasses.dataclass(frozen=True)
class RowFunction:
    """A loss of (x, buffers, batch, args, key) that returns `Outputs`, on `rows` rows."""

    traced_at: Callable[[int], Traced]  # for a number of rows
    rows: int
    sources: tuple[str, ...]  # for each leaf of its arguments: "x", "rows", "key" or ""
    first: Traced  # a trace that was made with `differentiated`, and so shows any custom derivative

    @functools.cached_property
    def whole(self) -> Traced:
        return self._traced(self.rows)

    def grows_with(self, power: int, size: int) -> bool:
        """Whether the loss is known to grow with this power of the number of rows: 0 for a mean and 1 for a sum."""
        size = size if size > 1 else self._few

        def find() -> float | None:
            graph = self._graph(size)
            loss = graph.nodes[graph.outputs[0]]
            return loss.growth if "rows" in loss.sources and loss.value.form is not Form.COUPLED else None

        try:
            if self._cached("growth", find) != power:
                return False
        except Coupled:
            return False
        pairs = zip(self.whole.consts, self._traced(size).consts)  # one may hold the number of rows, or its inverse
        return all(
            a is b or (isinstance(a, np.ndarray) and np.array_equal(_first_rows(a, b.shape), b)) for a, b in pairs
        )

    def split(self, chunk: int, name: str, output: str | None, gradient: bool) -> tuple[Split, dict[str, Traced]]:
        """The split into chunks of this size, and its functions. Raises `Coupled` if there is none."""
        made = functools.cache(lambda: self._split(chunk, name, output, gradient))

        def outline() -> Any:
            split, parts = made()
            return split, [
                (name, traced.code.fingerprint, jax.tree.map(np.array, traced.consts), captured)
                for name, (traced, captured) in parts.items()
            ]

        def part(name: str, fingerprint: Any, consts: list[Any], captured: list[Any]) -> Traced:
            taken = [_first_rows(self.whole.consts[index], shape) for index, shape in captured]
            return Traced(_DeferredCode(fingerprint, lambda: made()[1][name].traced.code), [*consts, *taken])

        split, outlines = self._cached((chunk, name, output, gradient), outline)
        return split, {each[0]: part(*each) for each in outlines}

    def _cached(self, what: Any, make: Callable[[], Any]) -> Any:
        def attempt() -> tuple[Any, str]:
            try:
                return make(), ""
            except Coupled as error:
                return None, str(error)

        if self.first.gradient is not None:
            raise Coupled("has a custom derivative that closes over one of its arguments")
        key = "rows", what, self.whole.fingerprint, self.first.code.derivative, self.sources, self._patterns
        found, reason = cached(key, attempt)
        if reason:
            raise Coupled(reason)
        return found

    def _traced(self, rows: int) -> Traced:
        try:
            return self.traced_at(rows)
        except Exception as error:
            raise Coupled(f"fails on {rows:,} rows with {error.__cause__ or error!r:.200}") from error

    @functools.cached_property
    def _patterns(self) -> tuple[Form, ...]:
        """The pattern of each input.

        Only a NumPy array can depend on the number of rows, as `np.arange(len(y))` does.
        """
        return tuple(
            pattern_of(array) if isinstance(array, np.ndarray) and array.size % self.rows == 0 else Form.COUPLED
            for array in self.whole.consts
        )

    @property
    def _few(self) -> int:
        """A few rows to stand in for one, which JAX may trace differently since an axis of length 1 broadcasts."""
        return 3 if self.rows == 2 else 2

    def _cut(self, size: int, output: str | None) -> _Cut:
        try:
            return _Cut(self._graph(size), self.whole.code, output)
        except Coupled:
            if size > 1:
                raise
            cut = _Cut(self._graph(self._few), self.whole.code, output)  # for the row repeated
            if cut.has_custom_vjp:  # which would be given only a part of that row's cotangent
                raise
            return cut

    def _graph(self, size: int) -> Graph:
        sources = [""] * len(self._patterns) + list(self.sources)
        patterns = list(self._patterns) + [Form.COUPLED] * len(self.sources)
        return Graph(self.whole.code.jaxpr, self._traced(size).code.jaxpr, self.rows, size, sources, patterns)

    def _split(self, chunk: int, name: str, output: str | None, gradient: bool) -> tuple[Split, dict[str, Part]]:
        sizes = chunk_sizes(self.rows, chunk)
        cuts = [self._cut(size, output) for size in sizes]
        if len({(*map(tuple, cut.passes), tuple(cut.joined)) for cut in cuts}) > 1:
            raise Coupled("takes other steps for other numbers of rows")
        cut = cuts[0]
        parts = {part_name(name, "outer"): cut.outer()}
        for index in range(len(cut.passes)):
            parts |= {part_name(name, index, size): each.one_pass(index, size) for size, each in zip(sizes, cuts)}
        combines = tuple(tuple(cut.graph.nodes[node].combine for node in nodes) for nodes in cut.passes)
        roles = cut.roles() if gradient else None
        if roles and Role.LINEAR in roles:
            parts[part_name(name, "weights")] = cut.weights()
        curved = [node for node, role in zip(cut.statistics, roles or ()) if role is Role.CURVED]
        entries = sum(cut.graph.nodes[node].aval.size for node in curved)
        pullbacks = math.inf if roles is None else entries + (Role.LINEAR in roles)
        return Split(name, chunk, combines, bool(cut.joined), roles, pullbacks), parts  # type: ignore[arg-type]


class _Cut:
    """A graph, cut at its statistics into passes over the rows and an outer function."""

    def __init__(self, graph: Graph, code: Code, output: str | None) -> None:
        self.graph, self.code = graph, code
        nodes = graph.nodes
        outputs = Outputs(*code.out_tree.unflatten(graph.outputs))
        self.targets, self.out_tree = jax.tree.flatten((outputs.value, output and getattr(outputs, output)))
        for place, node in enumerate(nodes[target].value for target in self.targets):
            if node.form in (Form.COUPLED, Form.INDEX) or node.stride not in (None, node.width):
                reason = node.reason or "depends on the position of each row"
                raise Coupled(f"has {OUTPUTS[output]} that {reason}" if place and output else reason)
        self.joined = list(dict.fromkeys(node for node in self.targets if nodes[node].value.axis is not None))
        self.operations = graph.needed(self.targets, ())
        used = {*self.targets, *(node for operation in self.operations for node in operation.inputs)}
        self.statistics = sorted((node for node in used if nodes[node].combine), key=lambda n: (nodes[n].depth, n))
        count = max([1, *(nodes[node].depth + (node in self.joined) for node in self.statistics + self.joined)])
        if count > MOST_PASSES:
            raise Coupled("feeds statistics of its rows back to them many times, as batch normalization does")
        self.passes = [[node for node in self.statistics if nodes[node].depth == index + 1] for index in range(count)]
        self.within = [op for index, found in enumerate(self.passes) for op in graph.needed(found, self._before(index))]
        if fault := next((operation.fault for operation in self.within if operation.fault), ""):
            raise Coupled(fault)

    def one_pass(self, index: int, size: int) -> Part:
        """(x, buffers, rows, args, key, first row, earlier statistics) -> (statistics, arrays with an entry a row)."""
        graph, nodes, copies = self.graph, self.graph.nodes, self.graph.size // size
        found, before = self.passes[index], self._before(index)
        joined = self.joined if index == len(self.passes) - 1 else []
        targets = found + joined + self._prints(on_rows=True, depth=index)
        batch = [node for node in graph.inputs if "rows" in nodes[node].sources]

        def one_pass(given: dict[int, Any], first_row: Any, earlier: list[Any]) -> PyTree:
            if copies > 1:
                given = given | {node: jnp.concatenate([given[node]] * copies) for node in batch}
            arrays = dict(zip(targets, graph.evaluate(targets, given | dict(zip(before, earlier)), first_row)))
            statistics = [_divided(arrays[node], copies if nodes[node].combine == "add" else 1) for node in found]
            values = [(arrays[node], nodes[node].value) for node in joined]
            return statistics, [
                jnp.moveaxis(array, value.axis or 0, 0)[: size * value.width] for array, value in values
            ]

        avals = {node: nodes[node].aval.update(shape=(size, *nodes[node].aval.shape[1:])) for node in batch}
        first_row = jax.ShapeDtypeStruct((), np.int32)
        return self._part(one_pass, targets, before, avals, first_row, [nodes[node].aval for node in before])

    def outer(self) -> Part:
        """(x, buffers, args, key, statistics, arrays with an entry a row) -> (value, the other output)."""
        nodes = self.graph.nodes
        targets = self.targets + self._prints(on_rows=False, depth=None)

        def outer(given: dict[int, Any], statistics: list[Any], joined: list[Any]) -> PyTree:
            known = given | dict(zip(self.statistics, statistics))
            known |= {node: jnp.moveaxis(a, 0, nodes[node].value.axis or 0) for node, a in zip(self.joined, joined)}
            outputs = self.graph.evaluate(targets, known)[: len(self.targets)]
            return self.out_tree.unflatten(outputs)

        def whole(node: int) -> jax.ShapeDtypeStruct:
            value, shape = nodes[node].value, list(nodes[node].aval.shape)
            del shape[value.axis or 0]
            return jax.ShapeDtypeStruct((self.graph.rows * value.width, *shape), nodes[node].aval.dtype)

        statistics = [nodes[node].aval for node in self.statistics]
        return self._part(outer, targets, self.statistics + self.joined, None, statistics, [*map(whole, self.joined)])

    def weights(self) -> Part:
        """(x, buffers, args, key) -> the loss's derivative by each moving statistic, where that depends on none."""

        def weights(given: dict[int, Any]) -> list[Any]:
            avals = [self.graph.nodes[node].aval for node in self.statistics]
            return self._slopes(given, [jnp.zeros(aval.shape, aval.dtype) for aval in avals])

        return self._part(weights, self.targets, self.statistics, None)

    def roles(self) -> tuple[Role, ...] | None:
        """What one pass must gather of each statistic to give the gradient. None if one pass cannot."""
        nodes = self.graph.nodes
        if len(self.passes) > 1 or any(nodes[node].combine != "add" for node in self.statistics):
            return None
        inputs = {node: nodes[node].aval for node in self.graph.inputs}
        jaxpr = jax.make_jaxpr(self._slopes)(inputs, [nodes[node].aval for node in self.statistics])
        flags = [False] * len(inputs) + [True] * len(self.statistics)
        curved = dict(zip(self._moving, spread(opened(jaxpr), flags)))
        if any(curved.values()):
            # The cotangent is then applied after the pullback, which a custom_vjp may not be linear in.
            is_complex = any(jnp.issubdtype(nodes[node].aval.dtype, jnp.complexfloating) for node in self._moving)
            if is_complex or self.has_custom_vjp:
                return None
        roles = {node: Role.CURVED if flag else Role.LINEAR for node, flag in curved.items()}
        return tuple(roles.get(node, Role.FIXED) for node in self.statistics)

    @property
    def has_custom_vjp(self) -> bool:
        return any(has_custom_vjp(operation.eqn) for operation in self.within)

    @functools.cached_property
    def _moving(self) -> list[int]:
        nodes = {node: self.graph.nodes[node] for node in self.statistics}
        return [n for n, node in nodes.items() if "x" in node.sources and jnp.issubdtype(node.aval.dtype, jnp.inexact)]

    def _slopes(self, given: dict[int, Any], statistics: list[Any]) -> list[Any]:
        known = given | dict(zip(self.statistics, statistics))

        def loss(moving: list[Any]) -> Any:
            return jnp.asarray(self.graph.evaluate(self.targets, known | dict(zip(self._moving, moving)))[0])

        return jax.grad(loss)([known[node] for node in self._moving])

    def _before(self, index: int) -> list[int]:
        return [node for found in self.passes[:index] for node in found]

    def _prints(self, on_rows: bool, depth: int | None) -> list[int]:
        """The calls of `jax.debug` that this part can make with what it knows."""

        def can_make(operation: Operation) -> bool:
            node = self.graph.nodes[operation.outputs[0]]
            if node.aval is not None or operation.on_rows != on_rows or node.value.form is Form.COUPLED:
                return False
            if depth is not None and node.depth != depth:
                return False
            needed = self.graph.needed(operation.inputs, self.statistics)
            asked = {*operation.inputs, *(node for each in needed for node in each.inputs)}
            return all(node in self.statistics for node in asked if self.graph.nodes[node].combine)

        return [operation.outputs[0] for operation in self.graph.operations if can_make(operation)]

    def _part(
        self,
        function: Callable[..., Any],
        targets: list[int],
        known: list[int],
        batch: dict[int, Any] | None,
        *rest: Any,
    ) -> Part:
        """Traces `function(inputs by node, *rest)`. Without `batch`, the avals of the rows, it takes none."""
        graph, count = self.graph, len(self.graph.inputs) - len(self.code.arguments)
        used = {*targets, *(node for operation in graph.needed(targets, known) for node in operation.inputs)}
        captured = [node for node in graph.inputs[:count] if node in used and node not in known]
        taken = captured + [n for n in graph.inputs[count:] if batch or "rows" not in graph.nodes[n].sources]
        avals = [(batch or {}).get(node, graph.nodes[node].aval) for node in taken]
        traced = trace(lambda arrays, *rest: function(dict(zip(taken, arrays)), *rest), avals, *rest)
        return Part(traced, [(node, graph.nodes[node].aval.shape) for node in captured])


def _first_rows(array: Any, shape: tuple[int, ...]) -> Any:
    return array if array.shape == shape else array[tuple(map(slice, shape))]


def _divided(array: Any, copies: int) -> Any:
    if copies == 1:
        return array
    return array / copies if jnp.issubdtype(array.dtype, jnp.inexact) else array // copies
