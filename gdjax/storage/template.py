"""Supplies what a file cannot hold of a user's parameters: their classes, static fields and functions."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from gdjax.pytree import PyTree
from gdjax.storage.archive import Mismatch
from gdjax.storage.digests import ADDRESS
from gdjax.storage.schema import branches, is_leaf


def name_of(value: Any) -> str:
    return str(getattr(value, "__name__", type(value).__name__))


class Template:
    """The nodes and leaves of a tree of parameters, by their paths."""

    def __init__(self, params: PyTree, run_axes: int = 0) -> None:
        self._params, self._run_axes = params, run_axes
        self.nodes = dict(_walk(params, "params"))

    def path_of(self, node: Any) -> str | None:
        """Where the parameters have this very leaf, or a node of the same class and static fields."""
        if is_leaf(node):
            return self._leaf_paths.get(id(node))
        treedef = branches(node)[2]
        return next((path for path, other in self._by_class.get(type(node), ()) if other == treedef), None)

    @functools.cached_property
    def outline(self) -> dict[str, Any]:
        """Each array's shape and the name of everything else, which another tree must share to stand in."""

        def describe(node: Any) -> Any:
            if isinstance(node, bool | int | float | complex) or (is_leaf(node) and hasattr(node, "shape")):
                return list(np.shape(node)[self._run_axes :])
            return name_of(node) if is_leaf(node) else type(node).__name__

        return {path: describe(node) for path, node in self.nodes.items()}

    @property
    def statics(self) -> str:
        """Tells apart models that differ only in static fields."""
        return hashlib.sha256(ADDRESS.sub("", str(jax.tree.structure(self._params))).encode()).hexdigest()[:16]

    @functools.cached_property
    def _leaf_paths(self) -> dict[int, str]:
        return {id(node): path for path, node in self.nodes.items() if is_leaf(node)}

    @functools.cached_property
    def _by_class(self) -> dict[type, list[tuple[str, Any]]]:
        classes: dict[type, list[tuple[str, Any]]] = {}
        for path, node in self.nodes.items():
            if not is_leaf(node):
                classes.setdefault(type(node), []).append((path, branches(node)[2]))
        return classes


def fitting(templates: list[Template], outline: dict[str, Any], statics: str) -> Template:
    """The template for saved parameters with this outline."""
    if fits := [template for template in templates if template.outline == outline]:
        return next((template for template in fits if template.statics == statics), fits[0])
    given = templates[0].outline
    path = next(path for path in outline | given if outline.get(path) != given.get(path))
    saved, found = (
        f"of shape {tuple(what)}" if isinstance(what, list) else what or "absent"
        for what in (outline.get(path), given.get(path))
    )
    raise Mismatch(
        f"like does not fit the saved parameters: {path} was {saved}, and in like it is {found}. Pass the sweep's "
        "start, or for runs of several shapes an Axis of them."
    )


def _walk(node: Any, path: str) -> Iterator[tuple[str, Any]]:
    yield path, node
    if not is_leaf(node):
        for key, child in zip(*branches(node)[:2]):
            yield from _walk(child, f"{path}[{key!r}]")
