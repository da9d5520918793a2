"""Follows the axis of rows through a traced function, to establish what it gives on a chunk of them.

The function is traced twice: on all the rows, and on a chunk. An axis whose length differs between the two traces
is a row axis, and a literal that differs comes from the number of rows. Whatever no rule here covers is `COUPLED`.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.core.jaxpr import scan_counts
from gdjax.core.unstable import Literal, opened
from gdjax.split.primitives import CALLED, LINEAR, PRODUCTS, is_uniform, mixed_axes, same_parameters


class Coupled(Exception):
    """What a function gives on all its rows does not follow from chunks. The message completes "The loss ..."."""


class Form(enum.Enum):
    PLAIN = enum.auto()  # a chunk gives its own rows of the array, or all of it if there is no row axis
    ZERO = enum.auto()  # plain, and 0 everywhere
    INDEX = enum.auto()  # the position along the row axis, as in `logits[jnp.arange(n), labels]`
    SUM = enum.auto()  # the sum of what the chunks give
    COUPLED = enum.auto()


class Value(NamedTuple):
    """How an array in the trace on all the rows follows from the same array in the traces on chunks."""

    form: Form = Form.PLAIN
    axis: int | None = None
    width: int = 1  # entries along that axis for each row, which a reshape may make more than one
    stride: int | None = None  # entries in a run that belongs to one row; None if their order does not matter
    scale: float = 1.0  # what a chunk's array must be multiplied by
    columns: tuple[int, ...] | None = None  # of an INDEX, if only some of its last axis holds the position
    reason: str = ""  # why it is COUPLED


class RowFlow:
    """The propagation rules for the row axis, for chunks of `size` out of `rows`."""

    def __init__(self, rows: int, size: int) -> None:
        self.rows, self.size = rows, size
        self.draws: set[str] = set()  # the kinds of random operation met: "per row", "shared" and "new key"

    def plain(self, whole: Any, chunk: Any) -> Value:
        """The plain value of a variable that is `whole` in one trace and `chunk` in the other."""
        shapes = whole.aval.shape, chunk.aval.shape
        if len(shapes[0]) != len(shapes[1]) or whole.aval.dtype != chunk.aval.dtype:
            raise Coupled("takes other steps for other numbers of rows")
        axes = [axis for axis, (a, b) in enumerate(zip(*shapes)) if a != b]
        if not axes:
            return Value()
        if len(axes) > 1:
            raise Coupled("compares each row with the others")
        width = shapes[0][axes[0]] // self.rows
        if (shapes[0][axes[0]], shapes[1][axes[0]]) != (width * self.rows, width * self.size):
            raise Coupled("groups or drops rows by their position")
        return Value(axis=axes[0], width=width, stride=1 if width == 1 else None)

    def follow(self, whole: Any, chunk: Any, inputs: Sequence[Value]) -> list[Value]:
        """The outputs of a jaxpr."""
        pairs = paired_equations(whole, chunk)
        arrays = zip(getattr(whole, "consts", ()), getattr(chunk, "consts", ()))
        whole, chunk = opened(whole), opened(chunk)
        known = dict(zip([*whole.constvars, *whole.invars], [*(_constant(*pair) for pair in arrays), *inputs]))

        def read(variables: Any, others: Any) -> list[Value]:
            return [_constant(a.val, b.val) if isinstance(a, Literal) else known[a] for a, b in zip(variables, others)]

        for eqn, other in pairs:
            known.update(zip(eqn.outvars, self.apply(eqn, other, read(eqn.invars, other.invars))))
        return read(whole.outvars, chunk.outvars)

    def apply(self, eqn: Any, other: Any, inputs: list[Value]) -> list[Value]:
        """The outputs of an equation, which is `other` in the trace on a chunk."""
        name = eqn.primitive.name
        try:
            if name in CALLED:
                return self.follow(eqn.params[CALLED[name]], other.params[CALLED[name]], inputs)
            if name == "call_hi_primitive":
                return self.follow(_expanded(eqn), _expanded(other), inputs)
            if name in ("cond", "scan", "while", "custom_linear_solve"):
                return getattr(self, f"_{name}")(eqn, other, inputs)
            return self._primitive(eqn, other, inputs)
        except Coupled as error:
            return [coupled(str(error))] * len(eqn.outvars)

    def joined(self, values: Sequence[Value]) -> Value:
        """The form, stride and scale of a sum of these values, or of a choice among them."""
        if failed := [value for value in values if value.form is Form.COUPLED]:
            return failed[0]
        if any(value.form is Form.INDEX for value in values):
            return coupled("depends on the position of each row")
        terms = [value for value in values if value.form is not Form.ZERO]
        if not terms:
            return values[0]
        form = Form.SUM if any(value.form is Form.SUM for value in terms) else Form.PLAIN
        # An array that every chunk gives is also the sum of the chunks' shares of it.
        scales = [value.scale * (1 if value.form is form else self.size / self.rows) for value in terms]
        if not all(is_close(scale, scales[0]) for scale in scales):
            return coupled("mixes sums and means inside a loop or a custom derivative")
        strides = {value.stride for value in terms} - {None}
        if len(strides) > 1:
            return coupled("matches rows that are in different orders")
        return terms[0]._replace(form=form, stride=min(strides, default=None), scale=scales[0])  # type: ignore[type-var]

    def _primitive(self, eqn: Any, other: Any, inputs: list[Value]) -> list[Value]:
        name, forms = eqn.primitive.name, [value.form for value in inputs]
        # These two see through the wrapping of negative indices.
        if name == "select_n" and forms[0] is Form.ZERO:
            return [inputs[1]]
        if name == "lt" and forms[0] in (Form.INDEX, Form.ZERO) and forms[1] is Form.ZERO and not inputs[0].columns:
            return [self.plain(eqn.outvars[0], other.outvars[0])._replace(form=Form.ZERO)]
        if Form.COUPLED in forms:
            raise Coupled(inputs[forms.index(Form.COUPLED)].reason)
        outputs = [self.plain(*pair) for pair in zip(eqn.outvars, other.outvars)]
        if not same_parameters(eqn, other):
            raise Coupled(f"sets {name} by the number of rows")
        self._note_draws(name, inputs, outputs)
        if name == "iota" and outputs[0].axis == eqn.params["dimension"]:
            return [outputs[0]._replace(form=Form.INDEX)]
        if Form.INDEX in forms:
            if name != "gather" and not name.startswith("scatter"):
                return [_index(eqn, inputs, outputs[0])]
            if forms.count(Form.INDEX) > 1 or forms[1] is not Form.INDEX:
                raise Coupled("depends on the position of each row")
        with_rows = [value for value in inputs if value.axis is not None]
        form, scale = self._form(eqn, inputs)
        if with_rows and _sums_rows(eqn, inputs):
            _common_stride(with_rows)
            if form is Form.SUM:
                raise Coupled("feeds a sum over rows back to them inside a loop or a custom derivative")
            return [outputs[0]._replace(form=Form.ZERO if form is Form.ZERO else Form.SUM, scale=scale)]
        if form is Form.SUM and any(value.axis is not None for value in outputs):
            raise Coupled("feeds a sum over rows back to them inside a loop or a custom derivative")
        if with_rows:
            _check_rows_apart(eqn, other, inputs, outputs)
            stride = _common_stride(with_rows)
            if name == "reshape":
                stride = self._reshaped(eqn, inputs[0], outputs[0])
            outputs = [value._replace(stride=stride) for value in outputs]
        elif any(value.axis is not None and not is_uniform(eqn, value.axis) for value in outputs):
            raise Coupled("depends on the position of each row")
        return [value._replace(form=form, scale=scale) for value in outputs]

    def _form(self, eqn: Any, inputs: list[Value]) -> tuple[Form, float]:
        """A sum over chunks, and a factor that is still owed, pass through linear operations only."""
        name, places = eqn.primitive.name, range(len(inputs))
        dtypes = [getattr(var.aval, "dtype", bool) for var in (*eqn.invars[:1], *eqn.outvars[:1])]
        rounds = not dtypes or not jnp.issubdtype(dtypes[-1], jnp.inexact)
        form, scale, linear = Form.PLAIN, 1.0, places[:0]
        if name in LINEAR and not (name == "convert_element_type" and rounds and dtypes[0] != dtypes[-1]):
            linear = places[LINEAR[name]]
            joined = self.joined([inputs[place] for place in linear])
            if joined.form is Form.COUPLED:
                raise Coupled(joined.reason)
            form, scale = joined.form, joined.scale
        elif name in PRODUCTS or (name == "div" and not rounds):
            sums = [value.form is Form.SUM for value in inputs]
            if not (all(sums) or (name == "div" and sums[1])):
                linear, form = places, Form.SUM if any(sums) else Form.PLAIN
                scale = inputs[0].scale * inputs[1].scale ** (-1 if name == "div" else 1)
        for place in places:
            if place not in linear and (inputs[place].form is Form.SUM or not is_close(inputs[place].scale, 1)):
                raise Coupled(f"applies {name} to a sum or count of rows inside a loop or a custom derivative")
        return form, scale

    def _reshaped(self, eqn: Any, before: Value, after: Value) -> int:
        """The stride after a reshape, which keeps the distance between rows in memory."""
        assert before.axis is not None and after.axis is not None
        distance = (before.stride or before.width) * math.prod(eqn.invars[0].aval.shape[before.axis + 1 :])
        stride, rest = divmod(distance, max(1, math.prod(eqn.outvars[0].aval.shape[after.axis + 1 :])))
        if eqn.params["dimensions"] is not None or rest or not stride or after.width % stride:
            raise Coupled("reshapes its rows into each other")
        return stride

    def _note_draws(self, name: str, inputs: list[Value], outputs: list[Value]) -> None:
        if name == "random_fold_in" and outputs[0].axis is not None:  # rows with one label get one key
            self.draws.add("shared")
        elif name.startswith("random_") and all(value.axis is None for value in inputs):
            if outputs[0].axis is not None:
                self.draws.add("per row")
            elif name not in ("random_split", "random_fold_in", "random_clone"):
                self.draws.add("new key" if name in ("random_seed", "random_wrap") else "shared")

    def _cond(self, eqn: Any, other: Any, inputs: list[Value]) -> list[Value]:
        _check_exact(inputs[:1])
        branches = [self.follow(*pair, inputs[1:]) for pair in zip(eqn.params["branches"], other.params["branches"])]
        return [self.joined(values) for values in zip(*branches)]

    def _while(self, eqn: Any, other: Any, inputs: list[Value]) -> list[Value]:
        tested, fixed = eqn.params["cond_nconsts"], eqn.params["cond_nconsts"] + eqn.params["body_nconsts"]
        bodies = eqn.params["body_jaxpr"], other.params["body_jaxpr"]
        carry = self._looped(*bodies, inputs[tested:fixed], inputs[fixed:], [])
        # Under vmap the condition has an entry a row, and each row stops by its own.
        _check_exact(self.follow(eqn.params["cond_jaxpr"], other.params["cond_jaxpr"], inputs[:tested] + carry))
        return carry

    def _scan(self, eqn: Any, other: Any, inputs: list[Value]) -> list[Value]:
        constants, carried = scan_counts(eqn)
        fixed, carry, scanned = inputs[:constants], inputs[constants:][:carried], inputs[constants + carried :]
        bodies = eqn.params["jaxpr"], other.params["jaxpr"]
        if eqn.params["length"] == other.params["length"]:
            sliced = [value._replace(axis=value.axis and value.axis - 1) for value in scanned]
            found = self._looped(*bodies, fixed, carry, [self.joined([value]) for value in sliced])
            stacked = [
                value if value.axis is None else value._replace(axis=value.axis + 1) for value in found[carried:]
            ]
            return found[:carried] + [self.joined([value]) for value in stacked]
        if carry or any(value.axis is not None for value in fixed):
            raise Coupled("carries a value from each row to the next")
        _check_exact(inputs)
        _check_exact(self.follow(*bodies, fixed + [Value()] * len(scanned)))  # as `lax.map` over the rows does
        return [self.plain(*pair)._replace(stride=_common_stride(scanned)) for pair in zip(eqn.outvars, other.outvars)]

    def _looped(self, whole: Any, chunk: Any, fixed: list[Value], carry: list[Value], each: list[Value]) -> list[Value]:
        """The carry and other outputs of a loop's body, in forms that hold for every iteration."""
        while True:
            found = self.follow(whole, chunk, fixed + carry + each)
            widened = [self.joined(pair) for pair in zip(carry, found)]
            if widened == carry:
                return carry + found[len(carry) :]
            carry = widened

    def _custom_linear_solve(self, eqn: Any, other: Any, inputs: list[Value]) -> list[Value]:
        _check_exact(inputs)
        matvec, vecmat, solve, transposed = eqn.params["const_lengths"]
        given = inputs[matvec + vecmat :][:solve] + inputs[matvec + vecmat + solve + transposed :]
        return self.follow(eqn.params["jaxprs"].solve, other.params["jaxprs"].solve, given)


def coupled(reason: str) -> Value:
    return Value(Form.COUPLED, reason=reason)


def is_close(a: float, b: float) -> bool:
    """Whether they agree to the float32 rounding of a number of rows, or of its inverse."""
    return math.isclose(a, b, rel_tol=1e-6)


def paired_equations(whole: Any, chunk: Any) -> list[tuple[Any, Any]]:
    """The equations of two jaxprs, which must be wired alike."""
    whole, chunk = opened(whole), opened(chunk)
    if _wiring(whole) != _wiring(chunk):
        raise Coupled("takes other steps for other numbers of rows")
    return list(zip(whole.eqns, chunk.eqns))


def pattern_of(array: Any) -> Form:
    """What a NumPy array with a row axis holds. Its first rows can stand for any others unless it is COUPLED."""
    flat = np.asarray(array).ravel()
    if (flat == flat[:1]).all():
        return Form.PLAIN if flat[:1].any() else Form.ZERO
    counts = flat.dtype.kind in "iu" and flat.size in np.shape(array) and (flat == np.arange(flat.size)).all()
    return Form.INDEX if counts else Form.COUPLED


def _wiring(jaxpr: Any) -> list[Any]:
    variables = [*jaxpr.constvars, *jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    numbers = {var: number for number, var in enumerate(variables)}

    def numbered(atoms: Any) -> list[int]:
        return [-1 if isinstance(atom, Literal) else numbers[atom] for atom in atoms]

    return [len(numbers), numbered(jaxpr.outvars), *((eqn.primitive, numbered(eqn.invars)) for eqn in jaxpr.eqns)]


def _constant(whole: Any, chunk: Any) -> Value:
    """A constant inside a loop or a call, where a chunk keeps its own."""
    try:
        whole, chunk = np.asarray(whole), np.asarray(chunk)
    except TypeError:  # a key, or a tracer of the caller's
        return Value() if whole is chunk else coupled("makes a constant that cannot be compared")
    if whole.shape == chunk.shape and whole.tobytes() == chunk.tobytes():
        return Value(Form.PLAIN if whole.any() else Form.ZERO)
    if whole.shape == chunk.shape == () and whole.dtype.kind in "iuf" and whole and chunk:
        return Value(scale=float(whole) / float(chunk))
    return coupled("makes a constant from the number of rows")


def _check_exact(values: Sequence[Value]) -> None:
    for value in values:
        if value.form not in (Form.PLAIN, Form.ZERO) or not is_close(value.scale, 1):
            raise Coupled(value.reason or "runs a loop or a branch by the number, order or sum of its rows")


def _common_stride(values: Sequence[Value]) -> int | None:
    strides = {value.stride for value in values if value.stride is not None}
    if len(strides) > 1:
        raise Coupled("matches rows that are in different orders")
    return min(strides, default=None)


def _index(eqn: Any, inputs: list[Value], output: Value) -> Value:
    """Positions may only be arranged into the indices of a gather or a scatter."""
    name, first = eqn.primitive.name, inputs[0]
    if name in ("broadcast_in_dim", "convert_element_type", "reshape", "squeeze") and first.columns is None:
        is_integer = eqn.outvars[0].aval.dtype.kind in "iu" and eqn.outvars[0].aval.dtype.itemsize >= 4
        longest = eqn.invars[0].aval.shape[first.axis] == eqn.invars[0].aval.size
        if is_integer and output.width == first.width and (name != "reshape" or longest):
            return output._replace(form=Form.INDEX)
    if name == "concatenate" and output.axis != eqn.params["dimension"] == eqn.outvars[0].aval.ndim - 1:
        others = [value for value in inputs if value.form is not Form.INDEX]
        _check_exact(others)
        if all(value.columns is None for value in inputs):
            forms = [value.form for value, var in zip(inputs, eqn.invars) for _ in range(var.aval.shape[-1])]
            columns = tuple(column for column, form in enumerate(forms) if form is Form.INDEX)
            return output._replace(form=Form.INDEX, columns=columns, stride=_common_stride(others))
    raise Coupled("depends on the position of each row")


def _expanded(eqn: Any) -> Any:
    """The plain operations that one of JAX's high-level primitives stands for."""
    try:
        return jax.make_jaxpr(eqn.params["_prim"].expand)(*eqn.params["_prim"].in_avals)
    except (AttributeError, KeyError, NotImplementedError, TypeError):
        raise Coupled("applies an operation that gdjax cannot follow") from None


def _sums_rows(eqn: Any, inputs: list[Value]) -> bool:
    name, axes = eqn.primitive.name, [value.axis for value in inputs]
    if name == "dot_general":
        return tuple(axes) in zip(*eqn.params["dimension_numbers"][0])
    if name == "scatter-add":  # as in a count of each class
        batches = axes[1] not in (None, eqn.invars[1].aval.ndim - 1) and axes[2] is not None
        return batches and axes[0] is None and inputs[0].form is Form.ZERO and inputs[1].form is not Form.INDEX
    return name == "reduce_sum" and axes[0] in eqn.params["axes"]


def _check_rows_apart(eqn: Any, other: Any, inputs: list[Value], outputs: list[Value]) -> None:
    """Raises unless each row of the outputs comes from that row of the inputs alone."""
    name = eqn.primitive.name
    mixed = any(value.axis is None for value in outputs)
    mixed |= name != "reshape" and len({value.width for value in inputs + outputs if value.axis is not None}) > 1
    if name == "gather" or name.startswith("scatter"):
        mixed |= not _indexes_own_rows(eqn, other, inputs)
    elif name == "dynamic_update_slice":
        mixed |= inputs[0].axis != inputs[1].axis
    else:
        for place, value in enumerate(inputs):
            if (axes := () if value.axis is None else mixed_axes(eqn, place)) is None:
                raise Coupled(f"applies {name} to its rows, which gdjax cannot follow")
            mixed |= value.axis in axes
    if mixed:
        raise Coupled(f"applies {name} across rows")


def _indexes_own_rows(eqn: Any, other: Any, inputs: list[Value]) -> bool:
    """Whether each row of a gather or a scatter reaches only that row of the operand."""
    (operand, indices), numbers = inputs[:2], eqn.params["dimension_numbers"]
    gathers, last = eqn.primitive.name == "gather", eqn.invars[1].aval.ndim - 1
    indexed = numbers.start_index_map if gathers else numbers.scatter_dims_to_operand_dims
    if indices.axis == last:
        return False
    if indices.form is Form.INDEX:
        columns = range(len(indexed)) if indices.columns is None else indices.columns
        if [indexed[column] for column in columns] != [operand.axis]:
            return False
        if gathers:
            return all(each.params["slice_sizes"][operand.axis] == 1 for each in (eqn, other))
        return operand.axis in numbers.inserted_window_dims
    if operand.axis is None:
        return gathers and indices.axis is not None
    if operand.axis in numbers.operand_batching_dims:
        return True
    if operand.axis in indexed or indices.axis is not None:
        return False
    return gathers or inputs[2].axis is not None  # the window spans the rows, since the widths agree
