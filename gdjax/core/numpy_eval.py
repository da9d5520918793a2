"""Evaluates a jaxpr of scalar arithmetic with NumPy, so that nothing is compiled."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from gdjax.core.unstable import Literal, opened

SAME_NAME = (
    "add",
    "abs",
    "ceil",
    "cos",
    "exp",
    "floor",
    "log",
    "log1p",
    "pow",
    "sign",
    "sin",
    "sqrt",
    "square",
    "tanh",
)
OPERATIONS: dict[str, Callable[..., Any]] = {name: getattr(np, name) for name in SAME_NAME} | {
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rem": np.fmod,
    "neg": np.negative,
    "min": np.minimum,
    "max": np.maximum,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "convert_element_type": np.asarray,
    "select_n": lambda which, *cases: np.choose(which, cases),
}


def evaluate(closed: Any, *args: Any) -> list[np.ndarray]:
    """The outputs, for arrays of arguments that broadcast. Raises `NotImplementedError` for any other operation."""
    jaxpr = opened(closed)
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args]))

    def read(var: Any) -> np.ndarray:
        if var.aval.shape:
            raise NotImplementedError("an array")
        return np.asarray(var.val if isinstance(var, Literal) else values[var], var.aval.dtype)

    for eqn in jaxpr.eqns:
        name, inputs = eqn.primitive.name, [read(var) for var in eqn.invars]
        if name == "jit":
            outputs = evaluate(eqn.params["jaxpr"], *inputs)
        elif name == "integer_pow":
            outputs = [inputs[0] ** eqn.params["y"]]
        elif name in OPERATIONS:
            outputs = [OPERATIONS[name](*inputs)]
        else:
            raise NotImplementedError(name)
        values.update(zip(eqn.outvars, outputs))
    return [read(var) for var in jaxpr.outvars]
