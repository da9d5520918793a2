"""Keeps many small leaves in one vector, so that a step is a few operations and not a few for each leaf."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.core.partition import Partition, Trainable
from gdjax.pytree import PyTree, Record, static

FEWEST_LEAVES, LARGEST_MEAN_SIZE = 12, 4096


class Packed(Record):
    """A tree like `x`, as one vector. Axes before the last are those of runs or of history."""

    vector: Any
    treedef: Any = static()
    shapes: tuple[tuple[int, ...], ...] = static()

    def tree(self) -> PyTree:
        traced, sizes = isinstance(self.vector, jax.core.Tracer), [math.prod(shape) for shape in self.shapes]
        pieces: Any
        if traced:
            pieces = jax.lax.split(self.vector, sizes, self.vector.ndim - 1)
        else:
            pieces = np.split(np.asarray(self.vector), np.cumsum(sizes)[:-1], -1)
        return self.treedef.unflatten(
            piece.reshape(piece.shape[:-1] + shape) for piece, shape in zip(pieces, self.shapes)
        )


@dataclasses.dataclass(frozen=True)
class PackedPartition(Partition):
    """A partition whose `x` is `Packed`."""

    shapes: tuple[tuple[int, ...], ...]

    def packed(self, x: PyTree) -> Packed:
        leaves, treedef = jax.tree.flatten(x)
        join = jnp.concatenate if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves) else np.concatenate
        flat = [a.reshape(*a.shape[: a.ndim - len(shape)], math.prod(shape)) for a, shape in zip(leaves, self.shapes)]
        return Packed(join(flat, axis=-1), treedef, self.shapes)

    def trainable(self, tree: PyTree) -> Packed:
        return self.packed(super().trainable(tree))

    def join(self, x: PyTree, buffers: list[Array]) -> PyTree:
        return super().join(unpacked(x), buffers)


def with_packing(partition: Partition, x: PyTree) -> tuple[Partition, PyTree]:
    """The partition to solve with and the shapes of its `x`: packed if the leaves are many, small and of one dtype."""
    leaves, treedef = jax.tree.flatten(x)
    size, dtypes = (
        sum(leaf.size for leaf in leaves),
        {role.dtype for role in partition.roles if isinstance(role, Trainable)},
    )
    plain = dtypes in ({np.dtype(np.float32)}, {np.dtype(np.float64)})
    if not plain or len(leaves) < FEWEST_LEAVES or size > LARGEST_MEAN_SIZE * len(leaves):
        return partition, x
    shapes, vector = tuple(leaf.shape for leaf in leaves), jax.ShapeDtypeStruct((size,), *dtypes)
    return PackedPartition(partition.treedef, partition.roles, shapes), Packed(vector, treedef, shapes)


def packed_like(partition: Partition, tree: PyTree, like: PyTree = None) -> PyTree:
    """`tree`, packed wherever `like` is. Without `like`, `tree` is an `x`."""
    if not isinstance(partition, PackedPartition):
        return tree
    if like is None:
        return partition.packed(tree)
    return jax.tree.map(
        lambda node, part: partition.packed(part) if _is_packed(node) else part, like, tree, is_leaf=_is_packed
    )


def unpacked(tree: PyTree) -> PyTree:
    return jax.tree.map(lambda node: node.tree() if _is_packed(node) else node, tree, is_leaf=_is_packed)


def _is_packed(node: Any) -> bool:
    return isinstance(node, Packed)
