"""Expands a call's axes into cells: sets of runs that differ only in numbers, each of which becomes a job."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.data.arrays import as_arrays, check_indexes, checked_data, index_of, is_listed_array, is_spread, to_numpy
from gdjax.data.source import Source
from gdjax.data.stream import Stream
from gdjax.prepare.axis import Axis, Swept
from gdjax.prepare.build import prepare
from gdjax.prepare.call import Call, Keywords
from gdjax.prepare.functions import Dynamic, most_dynamic
from gdjax.prepare.ragged import padding_of
from gdjax.prepare.sources import MAY_HOLD_FRAMES, collected, with_sources
from gdjax.pytree import Column, PyTree, Record, is_key
from gdjax.rules.prox.term import Constraint, Term
from gdjax.run.job import Job

MAX_RUNS, MAX_CELLS = 100_000_000, 10_000
DATA, ARGS, PARAMETERS = ("data", "val_data"), ("args", "eval_args"), ("start", "model_state")
NUMERIC = (*DATA, *PARAMETERS, "rule", "stop", "constraints", "seed")  # any number in these can be vectorized


class Cell(NamedTuple):
    """The runs of one job: one for every combination of `choices`."""

    call: Keywords  # with a `Column` wherever the runs differ
    choices: dict[str, np.ndarray]  # the places along each dimension
    axes: dict[str, Axis]
    objective: frozenset[str] = frozenset()  # the axes along which the reported loss is another function
    arguments: frozenset[tuple[str, str]] = frozenset()  # each axis's name, with each keyword that it stands in


class Position(NamedTuple):
    """Where in a call a value stands."""

    keyword: str
    vectorizes: Callable[[Any], bool]  # whether runs may differ in such a leaf, and still share a program
    in_penalty: bool = False


def jobs_of(call: Keywords, pad: bool = True) -> tuple[list[Cell], list[Job]]:
    """The call's cells and their jobs. With `pad`, data sets of several lengths share a job where that is exact."""
    call = with_sources(call)

    def with_jobs(cells: list[Cell], dynamic: Dynamic) -> tuple[list[Cell], list[Job]]:
        return cells, [job_of(cell, dynamic) for cell in cells]

    def attempt(dynamic: Dynamic) -> tuple[list[Cell], list[Job]]:
        if pad and first_swept((call["data"], call["val_data"]), "data"):
            with contextlib.suppress(Exception):  # any fault of the user's is raised again below, in plainer terms
                if padding := padding_of(call):
                    cells = cells_within(Cell(call | padding.data, {}, {}), dynamic)
                    return with_jobs([cell._replace(call=padding.masking(cell.call)) for cell in cells], dynamic)
        return with_jobs(cells_within(Cell(call, {}, {}), dynamic), dynamic)

    return most_dynamic(attempt)


def job_of(cell: Cell, dynamic: Dynamic) -> Job:
    """The cell's job, with any sharded arrays on the host, since each run of a sweep lives on one device."""
    job = prepare(Call.of(cell.call), cell.choices, dynamic)
    if not any(map(is_spread, jax.tree.leaves((job.problem, job.origin)))):
        return job
    problem, origin = jax.tree.map(lambda a: jax.device_get(a) if is_spread(a) else a, (job.problem, job.origin))
    return dataclasses.replace(job, problem=problem, origin=origin)


def cells_within(whole: Cell, dynamic: Dynamic) -> list[Cell]:
    """Expands the axes in a cell's keywords."""
    call, cells, runs = whole.call, [], 0
    swept = [keyword for keyword, value in call.items() if first_swept(value, keyword)]
    if not isinstance(call["data"], Source | None) and not set(DATA) & set(swept):
        call = call | dict(zip(DATA, checked_data(call["data"], call["val_data"])))  # so that the cells share one copy
    for cell in _product(whole._replace(call=call), swept, dynamic):
        cells.append(cell)
        runs += math.prod(map(len, cell.choices.values()))
        if runs > MAX_RUNS:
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


def first_swept(node: Any, keyword: str) -> Swept | None:
    """The first axis, or value computed from axes, in the value of a keyword."""
    if node is None or isinstance(node, Swept):
        return node
    if isinstance(node, str | int | float):
        return None
    children = _children(node, keyword)[0]
    if not isinstance(node, Record | functools.partial):  # they are leaves, so most can hold nothing
        children = [child for child in children if isinstance(child, Swept | Record | functools.partial)]
    return next(filter(None, (first_swept(child, keyword) for child in children)), None)


def _children(node: Any, keyword: str) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """What a node holds, and a function that builds it again from other values."""
    if isinstance(node, Record):  # its constructor checks and converts the new values
        names = [field.name for field in dataclasses.fields(node)]
        return [getattr(node, name) for name in names], lambda new: type(node)(**dict(zip(names, new)))
    if type(node) is functools.partial:
        return [node.args, node.keywords], lambda new: functools.partial(node.func, *new[0], **new[1])
    leaves, treedef = jax.tree.flatten(
        node, lambda n: isinstance(n, Record) or (keyword in DATA and is_listed_array(n))
    )
    return ([] if leaves and leaves[0] is node else leaves), treedef.unflatten


def _product(cell: Cell, keywords: list[str], dynamic: Dynamic) -> Iterator[Cell]:
    if not keywords:
        yield cell
        return
    keyword = keywords[0]
    for value, part in _expanded(cell.call[keyword], _position_of(keyword, cell.call, dynamic), cell):
        yield from _product(part._replace(call=part.call | {keyword: value}), keywords[1:], dynamic)


def _position_of(keyword: str, call: Keywords, dynamic: Dynamic) -> Position:
    if keyword in ARGS:
        return Position(keyword, functools.partial(dynamic.takes, swept=True))
    # Each seed takes streamed data in its own order, so seeds cannot share a tile.
    own_pass = keyword == "seed" and isinstance(call["data"], Stream) and call["batch_size"]
    shares = keyword in NUMERIC and not (own_pass and call["sampling"] != "ordered")
    return Position(keyword, _is_number if shares else _never)


def _expanded(node: Any, position: Position, cell: Cell) -> Iterator[tuple[Any, Cell]]:
    """Each form of `node` that has no axis, with the part of `cell` that it applies to."""
    if isinstance(node, Swept):
        for value, part in _substituted(node, position, _with_axes(cell, node, position)):
            yield from _expanded(value, position, part) if first_swept(value, position.keyword) else [(value, part)]
        return
    children, rebuild = _children(node, position.keyword)

    def combinations(places: list[int], children: list[Any], cell: Cell) -> Iterator[tuple[Any, Cell]]:
        if not places:
            yield rebuild(children), cell
            return
        place = places[0]
        for value, part in _expanded(children[place], _within(node, place, children[place], position), cell):
            yield from combinations(places[1:], [*children[:place], value, *children[place + 1 :]], part)

    yield from combinations([i for i, c in enumerate(children) if first_swept(c, position.keyword)], children, cell)


def _within(node: Any, place: int, child: Any, position: Position) -> Position:
    """The position of a node's child."""
    if isinstance(node, Record):
        static = dataclasses.fields(node)[place].name in node.static_names
        position = position._replace(in_penalty=position.in_penalty or _is_penalty(node))
        return position._replace(vectorizes=_never) if static else position
    if type(node) is functools.partial:
        return position._replace(vectorizes=_never)
    return position if any(child is leaf for leaf in _plain_leaves(node)) else _in_model(position)


def _in_model(position: Position) -> Position:
    """The position within a model object, whose Python numbers never train."""
    in_start = position.keyword in PARAMETERS and position.vectorizes is _is_number
    return position._replace(vectorizes=_is_array) if in_start else position


def _with_axes(cell: Cell, swept: Swept, position: Position) -> Cell:
    for axis in swept.axes:
        _check_fits(axis, cell)
        cell = cell._replace(
            choices={**cell.choices, axis.dim: cell.choices.get(axis.dim, np.arange(len(axis)))},
            axes=cell.axes | {axis.name: axis},
            objective=cell.objective | ({axis.name} if _changes_objective(axis, swept, position, cell.call) else set()),
            arguments=cell.arguments | {(axis.name, position.keyword)},
        )
    return cell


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


def _changes_objective(axis: Axis, swept: Swept, position: Position, call: Keywords) -> bool:
    if position.keyword == "args" and isinstance(call["args"], dict) and isinstance(call["eval_args"], dict):
        reported = {name: value for name, value in call["args"].items() if name not in call["eval_args"]}
        return any(leaf is swept for leaf in jax.tree.leaves(reported))
    if position.keyword == "rule" and not position.in_penalty and (swept is not axis or axis.entries):
        first = {other.dim: 0 for other in swept.axes}
        rules = (swept.at(first | {axis.dim: place}) for place in range(len(axis)))
        return len({repr([*filter(_is_penalty, jax.tree.leaves(rule, _is_penalty))]) for rule in rules}) > 1
    return position.in_penalty or position.keyword in ("loss", "data", *ARGS)


def _substituted(swept: Swept, position: Position, cell: Cell) -> Iterator[tuple[Any, Cell]]:
    """Splits a cell into parts that can share a program, each with the value that stands for all its runs."""
    if isinstance(swept, Axis) and swept.entries is None:
        index = np.arange(len(swept))
        columns = jax.tree.map(
            lambda a: Column(a, swept.dim, index, _example(a, swept)) if _is_array(a) else a, swept.stack
        )
        if all(position.vectorizes(leaf.example) for leaf in jax.tree.leaves(columns) if isinstance(leaf, Column)):
            yield columns, cell
            return
    # A `Column` runs along one dimension. Whole numbers tend to be sizes, which split the cell in any case.
    axis = max(swept.axes, key=lambda axis: (axis.labels.dtype.kind == "f", len(cell.choices[axis.dim])))
    others = list(dict.fromkeys(other.dim for other in swept.axes if other.dim != axis.dim))
    for places in itertools.product(*(cell.choices[dim].tolist() for dim in others)):
        fixed = dict(zip(others, places))
        classes: dict[Hashable, dict[int, Any]] = {}
        for place in cell.choices[axis.dim].tolist():
            key, value = _classified(swept.at(fixed | {axis.dim: place}), axis, position, cell.call)
            classes.setdefault(key or place, {})[place] = value
        for values in classes.values():
            choices = {dim: np.array([place]) for dim, place in fixed.items()} | {axis.dim: np.array(list(values))}
            yield _stacked(values, axis, position), cell._replace(choices=cell.choices | choices)


def _example(stack: Any, axis: Axis) -> Any:
    """One value of a stack. An axis of plain numbers gives a Python number, but a start's floats keep their dtype."""
    plain = stack is axis.labels and stack.dtype in (bool, np.int32, np.int64, np.float32, np.float64)
    return stack[0].item() if plain else stack[0]


def _classified(value: Any, axis: Axis, position: Position, call: Keywords) -> tuple[Hashable, Any]:
    """A key that values which can share a program have in common, or None; and the value, read if it is data."""
    keyword = position.keyword
    value = collected(value) if keyword in MAY_HOLD_FRAMES else value
    if first_swept(value, keyword):
        return None, value
    if isinstance(value, Source):
        raise TypeError(f"Axis {axis.name!r} holds streamed data. Make one sweep for each source.")
    if keyword in DATA and position.vectorizes is not _never:
        name = f"{keyword} (in axis {axis.name!r})"
        if any(index_of(leaf) is not None for leaf in jax.tree.leaves(value, is_listed_array)):
            check_indexes(jax.tree.map(lambda leaf: value if leaf is axis else leaf, call[keyword]), name)
        value = as_arrays(value, name)

    def describe(leaf: Any, vectorizes: bool) -> Any:
        if not vectorizes:
            return (type(leaf), leaf) if isinstance(leaf, int | float | str | np.generic) else id(leaf)
        if _is_array(leaf):
            return leaf.shape, getattr(leaf, "dtype", None)
        return type(leaf) if keyword in ARGS else ()

    leaves, treedef = jax.tree.flatten(value)
    return (treedef, tuple(map(describe, leaves, _vectorized_leaves(value, position)))), value


def _vectorized_leaves(value: PyTree, position: Position) -> list[bool]:
    plain = position.keyword not in PARAMETERS or jax.tree_util.all_leaves(_plain_leaves(value))
    return list(map((position if plain else _in_model(position)).vectorizes, jax.tree.leaves(value)))


def _stacked(values: dict[int, PyTree], axis: Axis, position: Position) -> PyTree:
    """The values at some places along an axis, as one tree with a `Column` wherever they differ."""
    first, index = next(iter(values.values())), np.zeros(len(axis), int)
    if len(values) == 1:
        return first
    index[list(values)] = np.arange(len(values))

    def column(vectorizes: bool, leaves: tuple[Any, ...]) -> Any:
        if not vectorizes or all(leaf is leaves[0] for leaf in leaves):
            return leaves[0]
        stack = jax.numpy.stack(leaves) if is_key(leaves[0]) else np.stack([to_numpy(a, axis.name) for a in leaves])
        return Column(stack, axis.dim, index, leaves[0] if _is_array(leaves[0]) else stack[0].item())

    by_leaf = zip(*map(jax.tree.leaves, values.values()))
    return jax.tree.structure(first).unflatten(map(column, _vectorized_leaves(first, position), by_leaf))


def _plain_leaves(tree: PyTree) -> list[Any]:
    """The leaves, with each model object as one."""
    return jax.tree.leaves(tree, is_leaf=lambda node: not isinstance(node, tuple | list | dict | None))


def _is_penalty(node: Any) -> bool:
    return isinstance(node, Term) and not isinstance(node, Constraint)


def _never(leaf: Any) -> bool:
    return False


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and not isinstance(leaf, str)


def _is_number(leaf: Any) -> bool:
    return _is_array(leaf) or (isinstance(leaf, int | float | complex) and not isinstance(leaf, bool))
