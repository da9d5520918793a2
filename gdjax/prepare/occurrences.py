"""Finds the next axis in a call, what it stands for there, and how to put a value in its place."""

from __future__ import annotations

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from gdjax.data.arrays import is_listed_array
from gdjax.data.stream import Stream
from gdjax.prepare.axis import Axis
from gdjax.prepare.call import Call
from gdjax.pytree import PyTree, Record
from gdjax.rules.prox.term import Constraint, Term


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


def first_in_call(call: Call) -> Occurrence | None:
    for name, value in zip(call._fields, call):
        # Each seed takes streamed data in its own order, so seeds cannot share a tile.
        own_pass = name == "seed" and isinstance(call.data, Stream) and call.batch_size and call.sampling != "ordered"
        if found := first_in(value, Role.STATIC if own_pass else ROLES.get(name, Role.STATIC)):
            return _within(found, lambda new, name=name: call._replace(**{name: new}))._replace(argument=name)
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
