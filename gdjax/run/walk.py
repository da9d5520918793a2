"""Evaluates a jaxpr one equation at a time, so that each can be made in another form."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from jax.extend.core import Literal

T = TypeVar("T")


def walk(
    closed: Any, inputs: Sequence[T], apply: Callable[[Any, list[T]], Sequence[T]], constant: Callable = lambda a: a
) -> list[T]:
    """The outputs, when `apply` does each equation. `constant` makes a value for it of an array in the jaxpr."""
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
