"""Evaluates a jaxpr one equation at a time, so that each can be rewritten."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

T = TypeVar("T")


def walk(
    closed: Any, inputs: Sequence[T], apply: Callable[[Any, list[T]], Sequence[T]], constant: Callable = lambda a: a
) -> list[T]:
    """A jaxpr's outputs, with `apply` evaluating each equation. `constant` wraps the jaxpr's constants for it."""
    jaxpr = getattr(closed, "jaxpr", closed)
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*map(constant, getattr(closed, "consts", ())), *inputs)))

    def read(variables: Any) -> list[T]:
        return [constant(var.val) if isinstance(var, Literal) else known[var] for var in variables]

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, apply(eqn, read(eqn.invars))))
    return read(jaxpr.outvars)


def bound(eqn: Any, *arrays: Any, **changes: Any) -> list[Any]:
    """The equation's own operation on these arrays, with some of its parameters changed."""
    outputs = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params | changes))
    return outputs if eqn.primitive.multiple_results else [outputs]


def with_equations(value: Any, change: Callable[[Any], Any]) -> Any:
    """A jaxpr with `change` made to each equation, in calls and loops too. What is unchanged stays the same object."""

    def changed(eqn: Any) -> Any:
        params = {name: with_equations(param, change) for name, param in eqn.params.items()}
        return change(eqn if _same(params.values(), eqn.params.values()) else eqn.replace(params=params))

    if isinstance(value, Jaxpr):
        eqns = list(map(changed, value.eqns))
        return value if _same(eqns, value.eqns) else value.replace(eqns=eqns)
    if isinstance(value, ClosedJaxpr):
        jaxpr = with_equations(value.jaxpr, change)
        return value if jaxpr is value.jaxpr else value.replace(jaxpr=jaxpr)
    if isinstance(value, tuple):
        parts = [with_equations(part, change) for part in value]
        return value if _same(parts, value) else getattr(value, "_make", tuple)(parts)
    return value


def _same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(first, second))
