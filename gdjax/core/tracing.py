"""Traces a user's function once, so that its compiled program is found by what it computes.

Finding it by the function's identity would solve the old problem after a global changes, and would compile again
for every new lambda.
"""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from gdjax.core.jaxpr import walk
from gdjax.core.unstable import Literal, bound, eval_jaxpr, jaxprs_in_params, opened
from gdjax.core.weak import weakened
from gdjax.pytree import PyTree, Record, field, is_key, one_run, static

CUSTOM_RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})
_inner_fingerprints: weakref.WeakKeyDictionary[Any, Hashable] = weakref.WeakKeyDictionary()


class Fingerprint(tuple[Hashable, ...]):
    """What a function computes. It keeps no function or array alive, so it can be a cache's key."""

    @functools.cached_property
    def _hash(self) -> int:
        return super().__hash__()

    def __hash__(self) -> int:
        return self._hash


class Code:
    """A jaxpr that equals any other that computes the same thing."""

    def __init__(self, jaxpr: Any, out_tree: Any, derivative: Any = None) -> None:
        """`derivative` is the closed jaxpr of its custom derivative, if it has one."""
        self.derivative = None if derivative is None else closed_fingerprint(derivative)
        self.fingerprint = Fingerprint((fingerprint(jaxpr), out_tree, self.derivative))
        self.arguments, self.out_tree = list(jaxpr.invars), out_tree
        self._derivative_primitives = frozenset() if derivative is None else primitives(opened(derivative))
        # Captured arrays become the first inputs, so that none stays attached.
        inputs, info = [*jaxpr.constvars, *jaxpr.invars], jaxpr.debug_info._replace(arg_names=None)
        self.jaxpr = jaxpr.replace(constvars=[], invars=inputs, debug_info=info)

    @property
    def primitives(self) -> frozenset[str]:
        return primitives(self.jaxpr) | self._derivative_primitives

    def flags(self, arguments: Iterable[Any]) -> list[bool]:
        """For each input of the jaxpr, whether it is one of these."""
        chosen = set(arguments)
        return [var in chosen for var in self.jaxpr.invars]

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Code) and self.fingerprint == other.fingerprint

    def __repr__(self) -> str:
        return repr(self.fingerprint)


class Traced(Record):
    """A function for one set of shapes, with the arrays it captured as leaves."""

    code: Code = static()
    consts: list[Any] = field()
    gradient: Traced | None = None  # the value and gradient, when differentiating `code` would not give them

    def __call__(self, *args: PyTree) -> PyTree:
        outputs = eval_jaxpr(self.code.jaxpr, *self.consts, *jax.tree.leaves(args))
        return self.code.out_tree.unflatten(outputs)

    @property
    def fingerprint(self) -> Hashable:
        return self.code.fingerprint, self.gradient and self.gradient.fingerprint

    @property
    def shapes(self) -> PyTree:
        return self.code.out_tree.unflatten(shape_of(var.aval) for var in self.code.jaxpr.outvars)


def is_traced(node: Any) -> bool:
    return type(node) is Traced


def shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)


def shapes_of(tree: PyTree) -> PyTree:
    """The shapes that one run sees."""
    return jax.tree.map(shape_of, one_run(tree))


def trace(function: Callable[..., PyTree], *args: PyTree, differentiated: bool = False) -> Traced:
    """`function` for arguments like `args`. If `differentiated`, its first output is a loss of its first argument."""
    # The new lambda keeps JAX from answering with an earlier trace of the same function.
    closed, shapes = jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)(*args)
    if any(_hides_arrays(eqn) for eqn in closed.eqns):
        closed = jax.make_jaxpr(lambda *inputs: walk(closed, inputs, _inlined))(*closed.in_avals)
    if any(_too_wide(const) for const in closed.consts):  # as arguments they would be narrowed, so jit hides them
        closed = jax.make_jaxpr(jax.jit(functools.partial(eval_jaxpr, closed)))(*closed.in_avals)
    traced = Traced(Code(opened(closed), jax.tree.structure(shapes)), [_plain(const) for const in closed.consts])
    rules = differentiated and CUSTOM_RULES & {eqn.primitive.name for eqn in equations(opened(closed))}
    if not rules:
        return traced

    # A custom derivative is Python code that the jaxpr does not show, and the user may have edited it.
    def loss(first: PyTree, consts: list[Any], *rest: PyTree) -> Any:
        return traced.replace(consts=consts)(first, *rest)[0]

    def forward(first: PyTree, *rest: PyTree) -> Any:
        return jax.jvp(lambda first: loss(first, *rest), (first,), (first,))

    derivative = jax.grad(loss) if "custom_vjp_call" in rules else forward  # which is traced three times as quickly
    gradient = jax.make_jaxpr(derivative)(args[0], traced.consts, *args[1:])
    if any(isinstance(const, jax.core.Tracer) for const in gradient.consts):
        # A rule closes over an argument, which only a new call of the function itself can supply.
        return traced.replace(gradient=trace(jax.value_and_grad(lambda *inputs: function(*inputs)[0]), *args))
    return traced.replace(code=Code(opened(closed), traced.code.out_tree, gradient))


def _hides_arrays(eqn: Any) -> bool:
    """Whether it calls a jitted function that captured arrays. Left there, they would be compiled into the program."""
    inner = eqn.params["jaxpr"] if eqn.primitive.name == "jit" else None
    return inner is not None and (bool(inner.consts) or any(map(_hides_arrays, inner.eqns)))


def _too_wide(const: Any) -> bool:
    """Whether it is a JAX array that was made with 64 bits enabled, which they no longer are."""
    narrowed = jax.dtypes.canonicalize_dtype(const.dtype, allow_extended_dtype=True)
    return isinstance(const, jax.Array) and const.dtype != narrowed


def _inlined(eqn: Any, arrays: list[Any]) -> list[Any]:
    return walk(eqn.params["jaxpr"], arrays, _inlined) if _hides_arrays(eqn) else bound(eqn, *arrays)


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation, those inside calls and loops included."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def primitives(jaxpr: Any) -> frozenset[str]:
    """The names of all its operations."""
    return frozenset(eqn.primitive.name for eqn in equations(jaxpr))


def fingerprint(jaxpr: Any) -> Hashable:
    """The operations, shapes and literals of a jaxpr, without its names or captured arrays."""
    numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    parts: list[Hashable] = [tuple((var.aval.shape, var.aval.dtype) for var in numbers)]

    def atoms(variables: Any) -> Hashable:
        return tuple(_content(var.val) if isinstance(var, Literal) else numbers[var] for var in variables)

    for eqn in jaxpr.eqns:
        custom = eqn.primitive.name in CUSTOM_RULES
        params = {"call_jaxpr": eqn.params["call_jaxpr"]} if custom else eqn.params
        settings = tuple((name, _setting(value)) for name, value in params.items() if name != "name")
        parts.append((eqn.primitive.name, settings, atoms(eqn.invars)))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
    return (*parts, atoms(jaxpr.outvars))


def closed_fingerprint(closed: Any) -> Hashable:
    """The fingerprint of a jaxpr together with the values of its captured arrays."""
    return fingerprint(opened(closed)), tuple(map(_content, getattr(closed, "consts", ())))


def _setting(value: Any) -> Hashable:
    if hasattr(value, "eqns"):
        if value not in _inner_fingerprints:
            _inner_fingerprints[value] = closed_fingerprint(value)
        return _inner_fingerprints[value]
    return tuple(map(_setting, value)) if type(value) in (tuple, list) else weakened(value)


def _content(value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer):  # under the user's own trace, where nothing is cached
        return id(value)
    if is_key(value):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    content = array.tobytes()
    return array.dtype.name, array.shape, content if len(content) <= 32 else hashlib.sha256(content).digest()


def _plain(const: Any) -> Any:
    return const if isinstance(const, jax.Array) else np.asarray(const)
