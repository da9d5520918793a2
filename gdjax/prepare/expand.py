"""Expands a call's axes into cells: sets of runs that differ only in numbers, each of which becomes a job."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.data.arrays import as_arrays, check_indexes, checked_data, is_listed_array, to_numpy
from gdjax.data.frames import index_of
from gdjax.data.source import Source
from gdjax.data.stream import Stream
from gdjax.prepare.axis import Axis
from gdjax.prepare.call import Keywords
from gdjax.prepare.functions import Dynamic
from gdjax.prepare.sources import collected, with_sources
from gdjax.pytree import Column, PyTree, Record, is_key
from gdjax.rules.prox.term import Constraint, Term

MAX_RUNS, MAX_CELLS = 100_000_000, 10_000


class Cell(NamedTuple):
    call: Keywords  # with a `Column` wherever its runs differ
    choices: dict[str, np.ndarray]  # the places along each dimension; there is a run for every combination
    axes: dict[str, Axis]
    objective: frozenset[str]  # the axes along which the reported loss is another function
    arguments: frozenset[tuple[str, str]] = frozenset()  # each axis's name, with each argument that it stands in


def cells_of(call: Keywords, dynamic: Dynamic) -> list[Cell]:
    call, cells, runs = with_sources(call), [], 0
    rows = call["data"], call["val_data"]
    if not isinstance(call["data"], Source | None) and not first_in(rows, Role.DATA):
        data, val_data, _ = checked_data(*rows)  # once, so that the cells share one copy
        call |= {"data": data, "val_data": val_data}
    for cell in _expanded(Cell(call, {}, {}, frozenset()), dynamic):
        cells.append(cell)
        if (runs := runs + math.prod(map(len, cell.choices.values()))) > MAX_RUNS:
            sizes = " x ".join(f"{name} ({len(axis):,})" for name, axis in cell.axes.items())
            raise MemoryError(
                f"The axes {sizes} make at least {runs:,} runs, and the limit is {MAX_RUNS:,}. Use fewer values, "
                "or give the axes one dim= so that they move together."
            )
        if len(cells) > MAX_CELLS:
            raise ValueError(
                f"The axes {', '.join(cell.axes)} make over {MAX_CELLS:,} different programs, each to be compiled. "
                "Use fewer values on the axes that change shapes, functions or whole-number settings."
            )
    return cells


def _expanded(cell: Cell, dynamic: Dynamic) -> Iterator[Cell]:
    found = first_in_call(cell.call)
    if found is None:
        yield cell
        return
    axis = found.axis
    _check_fits(axis, cell)
    objective = cell.objective | ({axis.name} if _changes_objective(found, cell.call) else set())
    arguments = cell.arguments | {(axis.name, found.argument)}
    for places, value in _classes(found, cell.choices.get(axis.dim, np.arange(len(axis))), dynamic):
        choices, axes = cell.choices | {axis.dim: places}, cell.axes | {axis.name: axis}
        yield from _expanded(Cell(found.put(value), choices, axes, objective, arguments), dynamic)


def _check_fits(axis: Axis, cell: Cell) -> None:
    for other in cell.axes.values():
        if other.name == axis.name and not axis.same_as(other):
            raise ValueError(
                f"Two different axes are named {axis.name!r}. Rename one, or use one Axis object in both places."
            )
        if other.dim == axis.dim and len(other) != len(axis):
            raise ValueError(
                f"The axes {other.name!r} and {axis.name!r} move together along {axis.dim!r}, but have {len(other)} "
                f"and {len(axis)} values."
            )


def _changes_objective(found: Occurrence, call: Keywords) -> bool:
    if found.argument == "args" and isinstance(call["args"], dict) and isinstance(call["eval_args"], dict):
        reported = {name: value for name, value in call["args"].items() if name not in call["eval_args"]}
        return any(leaf is found.axis for leaf in jax.tree.leaves(reported))
    if found.argument == "rule" and not found.in_penalty:
        entries = found.axis.entries or ()
        return len({repr([*filter(is_penalty, jax.tree.leaves(e, is_leaf=is_penalty))]) for e in entries}) > 1
    return found.in_penalty or found.argument in ("loss", "args", "eval_args", "data")


def _classes(found: Occurrence, places: np.ndarray, dynamic: Dynamic) -> Iterator[tuple[np.ndarray, Any]]:
    """Splits `places` into those that can share a program, each with the value that stands for them all."""
    axis, role = found.axis, found.role
    if axis.entries is None and all(_vectorizes(leaf, role, dynamic) for leaf in _stacked_examples(axis)):
        index = np.arange(len(axis))

        def column(leaf: Any) -> Any:
            return Column(leaf, axis.dim, index, _example(leaf, axis)) if hasattr(leaf, "shape") else leaf

        yield places, jax.tree.map(column, axis.stack)
        return
    classes: dict[Hashable, list[tuple[int, Any]]] = {}
    for place in places.tolist():
        entry = collected(axis.entry(place)) if role in (Role.START, Role.DATA, Role.ARGS) else axis.entry(place)
        if first_in(entry, role):
            classes[place] = [(place, entry)]
            continue
        if isinstance(entry, Source):
            raise TypeError(f"Axis {axis.name!r} holds streamed data. Make one sweep for each source.")
        if role is Role.DATA:
            name = f"{found.argument} (in axis {axis.name!r})"
            if any(index_of(leaf) is not None for leaf in jax.tree.leaves(entry, is_listed_array)):
                check_indexes(found.put(entry)[found.argument], name)
            entry = as_arrays(entry, name)
        classes.setdefault(_program_key(entry, role, dynamic), []).append((place, entry))
    for members in classes.values():
        chosen, entries = np.array([place for place, _ in members]), [entry for _, entry in members]
        yield chosen, entries[0] if len(entries) == 1 else _stacked(entries, chosen, axis, role, dynamic)


def _stacked_examples(axis: Axis) -> list[Any]:
    return [_example(leaf, axis) for leaf in jax.tree.leaves(axis.stack) if hasattr(leaf, "shape")]


def _example(stack: Any, axis: Axis) -> Any:
    """One value of a stack. An axis of plain numbers gives a Python number, but a start's floats keep their dtype."""
    plain = stack is axis.labels and stack.dtype in (bool, np.int32, np.int64, np.float32, np.float64)
    return stack[0].item() if plain else stack[0]


def _vectorizes(leaf: Any, role: Role, dynamic: Dynamic) -> bool:
    if role is Role.ARGS:
        return dynamic.takes(leaf, swept=True)
    if role is Role.STATIC or isinstance(leaf, bool | str):
        return False
    return hasattr(leaf, "shape") or (isinstance(leaf, int | float | complex) and role is not Role.MODEL)


def _flattened(entry: PyTree, role: Role, dynamic: Dynamic) -> tuple[list[Any], list[bool], Any]:
    leaves, treedef = jax.tree.flatten(entry)
    if role is Role.START and not jax.tree_util.all_leaves(plain_leaves(entry)):
        role = Role.MODEL
    return leaves, [_vectorizes(leaf, role, dynamic) for leaf in leaves], treedef


def _program_key(entry: PyTree, role: Role, dynamic: Dynamic) -> Hashable:
    def describe(leaf: Any, vectorizes: bool) -> Any:
        if not vectorizes:
            return (type(leaf), leaf) if isinstance(leaf, int | float | str | np.generic) else id(leaf)
        if hasattr(leaf, "shape"):
            return leaf.shape, str(getattr(leaf, "dtype", ""))
        return type(leaf) if role is Role.ARGS else ()

    leaves, flags, treedef = _flattened(entry, role, dynamic)
    return treedef, tuple(map(describe, leaves, flags))


def _stacked(entries: list[PyTree], places: np.ndarray, axis: Axis, role: Role, dynamic: Dynamic) -> PyTree:
    _, flags, treedef = _flattened(entries[0], role, dynamic)
    index = np.zeros(len(axis), int)
    index[places] = np.arange(len(places))

    def column(vectorizes: bool, leaves: tuple[Any, ...]) -> Any:
        if not vectorizes or all(leaf is leaves[0] for leaf in leaves):
            return leaves[0]
        values = (
            jax.numpy.stack(leaves) if is_key(leaves[0]) else np.stack([to_numpy(leaf, axis.name) for leaf in leaves])
        )
        return Column(values, axis.dim, index, leaves[0] if hasattr(leaves[0], "shape") else values[0].item())

    return treedef.unflatten(map(column, flags, zip(*map(jax.tree.leaves, entries))))


class Role(enum.Enum):
    """Decides which of an axis's values can be vectorized."""

    NUMBER = enum.auto()  # in a rule, a criterion or the seed
    START = enum.auto()
    MODEL = enum.auto()  # within a model object, whose Python scalars never train
    DATA = enum.auto()
    ARGS = enum.auto()
    STATIC = enum.auto()


ROLES = {"start": Role.START, "data": Role.DATA, "val_data": Role.DATA, "args": Role.ARGS, "eval_args": Role.ARGS}
ROLES |= dict.fromkeys(("rule", "stop", "seed"), Role.NUMBER)


class Occurrence(NamedTuple):
    axis: Axis
    role: Role
    put: Callable[[Any], Any]  # returns the whole tree, with its argument in the axis's place
    in_penalty: bool = False
    argument: str = ""


def first_in_call(call: Keywords) -> Occurrence | None:
    for name, value in call.items():
        # Each seed takes streamed data in its own order, so seeds cannot share a tile.
        own_pass = (
            name == "seed" and isinstance(call["data"], Stream) and call["batch_size"] and call["sampling"] != "ordered"
        )
        if found := first_in(value, Role.STATIC if own_pass else ROLES.get(name, Role.STATIC)):
            return _within(found, lambda new, name=name: call | {name: new})._replace(argument=name)
    return None


def first_in(tree: PyTree, role: Role) -> Occurrence | None:
    if tree is None or isinstance(tree, str | int | float):
        return None
    if isinstance(tree, Axis):
        return Occurrence(tree, role, lambda value: value)
    if isinstance(tree, Record):
        return _first_in_record(tree, role)
    if type(tree) is functools.partial:
        found = first_in((tree.args, tree.keywords), Role.STATIC)
        return found and _within(found, lambda new: functools.partial(tree.func, *new[0], **new[1]))

    def is_leaf(node: Any) -> bool:
        return isinstance(node, Record) or (role is Role.DATA and is_listed_array(node))

    leaves, treedef = jax.tree.flatten(tree, is_leaf=is_leaf)
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, Axis | Record | functools.partial) and leaf is not tree:
            inner = Role.MODEL if role is Role.START and not any(leaf is p for p in plain_leaves(tree)) else role
            if found := first_in(leaf, inner):
                return _within(found, lambda new, i=index: treedef.unflatten([*leaves[:i], new, *leaves[i + 1 :]]))
    return None


def plain_leaves(tree: PyTree) -> list[Any]:
    """The leaves, with each model object as one."""
    return jax.tree.leaves(tree, is_leaf=lambda node: not isinstance(node, tuple | list | dict | None))


def is_penalty(node: Any) -> bool:
    return isinstance(node, Term) and not isinstance(node, Constraint)


def _first_in_record(record: Record, role: Role) -> Occurrence | None:
    fields = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    for name, value in fields.items():
        if found := first_in(value, Role.STATIC if name in record.static_names else role):
            # The constructor checks and converts the new value.
            found = _within(found, lambda new, name=name: type(record)(**fields | {name: new}))
            return found._replace(in_penalty=found.in_penalty or is_penalty(record))
    return None


def _within(found: Occurrence, wrap: Callable[..., Any]) -> Occurrence:
    return found._replace(put=lambda value: wrap(found.put(value)))
