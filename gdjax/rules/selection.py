"""Picks out leaves of the parameters: masks, labels, and numbers that differ from leaf to leaf."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from gdjax.pytree import Column, Deferred, PyTree, Record, static


@dataclasses.dataclass(frozen=True)
class Pinned:
    """A tree of plain values in a form that can be hashed and compared, as a static field needs."""

    treedef: Any
    leaves: tuple[Any, ...]

    @property
    def tree(self) -> PyTree:
        return self.treedef.unflatten(self.leaves)

    def __repr__(self) -> str:
        return repr(self.tree)


def leaves_of(tree: PyTree) -> list[Any]:
    return jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Deferred))


def is_deferred(tree: PyTree) -> bool:
    """Whether a sweep has yet to fill in some part of `tree`."""
    return any(isinstance(leaf, Deferred) for leaf in leaves_of(tree))


def map_known(convert: Callable[[Any], Any], tree: PyTree) -> PyTree:
    """Converts every leaf, and whichever values its placeholders know already."""
    return jax.tree.map(
        lambda leaf: leaf.converted(convert) if isinstance(leaf, Deferred) else convert(leaf),
        tree,
        is_leaf=lambda node: isinstance(node, Deferred),
    )


def closest(low: Any, high: Any) -> tuple[Any, Any] | None:
    """Two numbers that must be in order, as they are in the run of a sweep that tests this hardest. None if unknown."""
    if not all(isinstance(value, Column | np.ndarray | np.generic) for value in (low, high)):
        return None
    if not (isinstance(low, Column) and isinstance(high, Column) and low.dim == high.dim):
        lowest = high.values.min(0) if isinstance(high, Column) else high
        return low.values.max(0) if isinstance(low, Column) else low, lowest
    if any(len(column.values) != len(column.index) for column in (low, high)):
        return None  # the axis is split between programs, and its other entries are not here
    pairs = zip(low.values[low.index], high.values[high.index])
    return max(pairs, key=lambda pair: np.max(pair[0] - pair[1]))


def pinned(name: str, tree: PyTree) -> Any:
    """`tree` as a Pinned, unless a sweep must still find its placeholders."""
    if isinstance(tree, Pinned) or is_deferred(tree):
        return tree
    leaves, treedef = jax.tree.flatten(tree)
    for leaf in leaves:
        if type(leaf).__hash__ is None or isinstance(leaf, jax.Array):
            raise TypeError(f"{name} must hold plain, hashable values, but holds {leaf!r:.80}.")
    return Pinned(treedef, tuple(leaves))


def as_flag(name: str, flag: Any) -> bool:
    if not isinstance(flag, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, but is {flag!r:.80}.")
    return bool(flag)


def as_mask(name: str, mask: PyTree) -> Any:
    """Checks a tree of True and False, or a function from the parameters to one."""
    if isinstance(mask, Pinned) or is_function(mask):
        return pinned(name, mask)
    return pinned(name, map_known(lambda flag: _as_leaf_flag(name, flag), mask))


def optional_mask() -> Any:
    """A field for a mask, or None."""
    return static(None, convert=lambda name, mask: None if mask is None else as_mask(name, mask))


def chosen(name: str, mask: Pinned, x: PyTree) -> PyTree:
    """A tree like `x` of True and False. What the mask does not mention is False."""
    return jax.tree.map(lambda flag: _as_leaf_flag(name, flag), spread(name, resolved(mask, x), x, False))


def resolved(choice: Pinned, x: PyTree) -> PyTree:
    tree = choice.tree
    return tree(x) if is_function(tree) else tree


def spread(name: str, given: PyTree, x: PyTree, default: Any, path: str = "") -> PyTree:
    """A tree like `x` that holds, at each leaf, what `given` says of that leaf or of a branch above it.

    A dict may stand for any branch, a model object included, and may leave children out: those get `default`.
    """
    if x is None or not jax.tree.leaves(x):
        return x
    if given is None or _is_leaf(given) or (_is_leaf(x) and isinstance(given, list | tuple)):
        return jax.tree.map(lambda _: default if given is None else given, x)
    said, _ = _children(given)
    children, treedef = ({}, None) if _is_leaf(x) else _children(x)
    unknown = [key for key in said if key not in children]
    if treedef is None or unknown or (len(said) != len(children) and not isinstance(given, Mapping)):
        found = f"has the entries {list(children)}" if children else "is one array"
        raise ValueError(f"{name}{path} has the entries {list(said)}, but params{path} {found}. Make them match.")
    return treedef.unflatten(spread(name, said.get(k), v, default, f"{path}[{k!r}]") for k, v in children.items())


def select(flags: PyTree, tree: PyTree) -> PyTree:
    """`tree` with None where `flags` is False."""
    return jax.tree.map(lambda flag, leaf: leaf if flag else None, flags, tree)


def filled(part: PyTree, rest: PyTree) -> PyTree:
    """`part`, with the leaves of `rest` where it has None."""
    return jax.tree.map(lambda a, b: b if a is None else a, part, rest, is_leaf=lambda node: node is None)


def is_function(value: Any) -> bool:
    return callable(value) and _is_leaf(value)  # a mask shaped like a model is callable too


def _is_leaf(node: Any) -> bool:
    return jax.tree_util.all_leaves([node])


def _children(node: Any) -> tuple[dict[Any, Any], Any]:
    """A branch's children by dict key, attribute name or index."""
    pairs, treedef = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
    keys = (next((getattr(k, a) for a in ("key", "name", "idx") if hasattr(k, a)), k) for (k,), _ in pairs)
    return dict(zip(keys, (child for _, child in pairs))), treedef


def _as_leaf_flag(name: str, flag: Any) -> bool:
    if isinstance(flag, jax.core.Tracer) or np.ndim(flag) or np.asarray(flag).dtype != bool:
        raise TypeError(
            f"{name} takes one fixed True or False for a whole array, but holds {flag!r:.80}. For single entries, "
            "give Frozen the array itself, or use an array of bounds or of penalty weights."
        )
    return bool(flag)


def has_user_code(node: Any) -> bool:
    """Whether a rule or criterion runs Python that may change, or be written anew, between two calls."""
    if isinstance(node, Record):
        return not type(node).__module__.startswith("gdjax.") or any(map(has_user_code, vars(node).values()))
    if isinstance(node, Pinned):
        return has_user_code(node.leaves)
    if isinstance(node, tuple | list | dict):
        return any(map(has_user_code, node.values() if isinstance(node, dict) else node))
    return callable(node) or callable(getattr(node, "init", None))  # a function, or an optax optimizer
