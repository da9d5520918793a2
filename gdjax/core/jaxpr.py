"""Reading and rewriting jaxprs: tables of primitives, dependence analysis, and evaluation by equation."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from jax import lax

from gdjax.core.unstable import ClosedJaxpr, Jaxpr, Literal, opened

T = TypeVar("T")


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


TRANSCENDENTAL = _names(
    "acos acosh asin asinh atan atan2 atanh cbrt cos cosh digamma erf erf_inv erfc exp exp2 expm1 lgamma log log1p "
    "log2 logistic pow rsqrt sin sinh sqrt tan tanh"
)
ELEMENTWISE = TRANSCENDENTAL | _names(
    "abs add add_any and ceil clamp complex conj convert_element_type copy div eq floor fma fmuladd ge gt imag "
    "integer_pow is_finite le lt max min mul ne neg nextafter not one_minus_square or real reduce_precision rem round "
    "select_n shift_left shift_right_arithmetic shift_right_logical sign square stop_gradient sub xor"
)
# These name the axes that they work on, counting from the front, and keep the others.
ALONG_AXES = _names(
    "argmax argmin concatenate cumsum reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum rev split "
    "squeeze stack unstack"
)
REARRANGING = _names("broadcast_in_dim dynamic_slice dynamic_update_slice gather iota pad reshape slice tile transpose")
CALLS = _names("closed_call custom_jvp_call custom_vjp_call jit")
CONTROL = _names("cond scan while")

SMALL_PRODUCT = 1024  # multiplications, below which a product with a shared matrix is written out
MOST_CLASSES = 256


def called_jaxpr(eqn: Any) -> Any:
    """The closed jaxpr that a plain call runs, or None."""
    return eqn.params.get("jaxpr", eqn.params.get("call_jaxpr")) if eqn.primitive.name in CALLS else None


def multiplications(eqn: Any) -> int:
    """The number of multiplications in a matrix product or a convolution."""
    left, right = (var.aval for var in eqn.invars)
    if eqn.primitive.name == "dot_general":
        return eqn.outvars[0].aval.size * math.prod(left.shape[a] for a in eqn.params["dimension_numbers"][0][0])
    return eqn.outvars[0].aval.size * right.size // max(1, right.shape[eqn.params["dimension_numbers"].rhs_spec[0]])


def is_unrolled_product(eqn: Any, both_vary: bool) -> bool:
    """With the run axis last, whether a product is written as a multiply and a sum."""
    # Others may be of booleans, or be summed in more bits than their factors have.
    exact = eqn.outvars[0].aval.dtype.name in ("float32", "float64", "complex64", "complex128", "int32", "int64")
    return exact and (both_vary or multiplications(eqn) <= SMALL_PRODUCT)


def is_plain_product(eqn: Any) -> bool:
    """Whether it is a product that is all in float32, or all in float64."""
    if eqn.primitive.name != "dot_general":
        return False
    return {var.aval.dtype.name for var in (*eqn.invars, *eqn.outvars)} in ({"float32"}, {"float64"})


def is_tiny_product(eqn: Any) -> bool:
    """Whether a product of matrices, or a batch of products, is quicker as a multiply and a sum."""
    if not is_plain_product(eqn) or eqn.outvars[0].aval.ndim < 2:
        return False
    batch = math.prod(eqn.invars[0].aval.shape[axis] for axis in eqn.params["dimension_numbers"][1][0])
    return multiplications(eqn) <= max(SMALL_PRODUCT, SMALL_PRODUCT // 8 * batch)


def is_pick(eqn: Any) -> bool:
    """Whether it takes one entry from each short row, as a cross-entropy takes the label's."""
    if eqn.primitive.name != "gather":
        return False
    (source, indices), numbers = (var.aval for var in eqn.invars), eqn.params["dimension_numbers"]
    last = source.ndim - 1
    rows = tuple(range(last))
    return (
        tuple(numbers) == ((), (last,), (last,), rows, rows)
        and indices.size == math.prod(source.shape[:-1])
        and source.shape[-1] <= MOST_CLASSES
        and source.dtype.name in ("float32", "float64")
        and eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    )


def scan_counts(eqn: Any) -> tuple[int, int]:
    """How many inputs of a scan are constants and how many are carried. JAX versions record these differently."""
    body = opened(eqn.params["jaxpr"])
    carried = sum(outer.aval.ndim == inner.aval.ndim for outer, inner in zip(eqn.outvars, body.outvars))
    whole = sum(outer.aval.ndim == inner.aval.ndim for outer, inner in zip(eqn.invars, body.invars))
    return whole - carried, carried


def varying(jaxpr: Any, flags: Sequence[bool]) -> set[Any]:
    """The variables that depend on a flagged input."""
    reached = {var for var, flag in zip(jaxpr.invars, flags) if flag}
    for eqn in jaxpr.eqns:
        if any(flags_of(eqn.invars, reached)):
            reached.update(eqn.outvars)
    return reached


def flags_of(variables: Sequence[Any], reached: set[Any]) -> list[bool]:
    return [not isinstance(var, Literal) and var in reached for var in variables]


def spread(jaxpr: Any, flags: Sequence[bool]) -> list[bool]:
    """Which outputs depend on a flagged input."""
    return flags_of(jaxpr.outvars, varying(jaxpr, flags))


def walk(
    closed: Any, inputs: Sequence[T], apply: Callable[[Any, list[T]], Sequence[T]], constant: Callable = lambda a: a
) -> list[T]:
    """A jaxpr's outputs, with `apply` evaluating each equation. `constant` wraps the jaxpr's constants for it."""
    jaxpr = opened(closed)
    known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*map(constant, getattr(closed, "consts", ())), *inputs)))

    def read(variables: Any) -> list[T]:
        return [constant(var.val) if isinstance(var, Literal) else known[var] for var in variables]

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, apply(eqn, read(eqn.invars))))
    return read(jaxpr.outvars)


def with_equations(value: Any, change: Callable[[Any, Any], Any]) -> Any:
    """A jaxpr with `change(eqn, jaxpr)` made to each equation, in calls and loops too.

    What is unchanged stays the same object, and what was shared stays shared.
    """
    known: dict[int, Any] = {}

    def in_equation(eqn: Any, jaxpr: Any) -> Any:
        params = {name: changed(param) for name, param in eqn.params.items()}
        return change(eqn if _same(params.values(), eqn.params.values()) else eqn.replace(params=params), jaxpr)

    def changed(value: Any) -> Any:
        if isinstance(value, tuple):
            parts = [changed(part) for part in value]
            return value if _same(parts, value) else getattr(value, "_make", tuple)(parts)
        if isinstance(value, Jaxpr) and id(value) not in known:
            eqns = [in_equation(eqn, value) for eqn in value.eqns]
            known[id(value)] = value if _same(eqns, value.eqns) else value.replace(eqns=eqns)
        elif isinstance(value, ClosedJaxpr) and id(value) not in known:
            jaxpr = changed(opened(value))
            known[id(value)] = value if jaxpr is opened(value) else value.replace(jaxpr=jaxpr)
        return known.get(id(value), value)

    return changed(value)


def _same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return all(a is b for a, b in zip(first, second))
