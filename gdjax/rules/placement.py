"""Lets rules that flatten, sort or multiply parameters work on a mesh with explicit axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import AxisType, PartitionSpec

from gdjax.pytree import PyTree


def in_place(function: Callable[..., PyTree], like: PyTree, *args: PyTree) -> PyTree:
    """`function(*args)`, whose result has the structure of `like`, with each leaf sharded as it is there."""
    if (mesh := _explicit_mesh(like)) is None:
        return function(*args)
    # On explicit axes JAX refuses any operation that leaves it a choice, unless it is handed the axes back.
    wanted = jax.tree.map(lambda leaf: jax.NamedSharding(mesh, jax.typeof(leaf).sharding.spec), like)
    return jax.sharding.auto_axes(jax.jit(function), out_sharding=wanted)(*args)


def replicated(x: PyTree) -> PyTree:
    """`x`, whole on every device of an explicit mesh."""
    mesh = _explicit_mesh(x)
    return x if mesh is None else jax.sharding.reshard(x, jax.NamedSharding(mesh, PartitionSpec()))


def _explicit_mesh(tree: PyTree) -> Any:
    def mesh(leaf: Any) -> Any:
        return (jax.typeof(leaf) if isinstance(leaf, jax.core.Tracer) else leaf).sharding.mesh

    leaves = (leaf for leaf in jax.tree.leaves(tree) if AxisType.Explicit in jax.typeof(leaf).sharding.mesh.axis_types)
    return next(map(mesh, leaves), None)
