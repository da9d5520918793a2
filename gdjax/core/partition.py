"""Splits a user's parameters into the arrays that train and everything else, and joins them again."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections import OrderedDict, defaultdict
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import Column, PyTree, is_key

ARRAYS = (jax.Array, np.ndarray, np.generic)
NUMBERS = (int, float, complex)
UNTRAINED = ("buffer", "statistic")


@dataclasses.dataclass(frozen=True)
class Trainable:
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Buffer:
    """An array that does not train. A typed PRNG key is held as its raw data."""

    key_impl: Any = None


@dataclasses.dataclass(frozen=True)
class Static:
    """A leaf that is not an array: a function, a string, a dropout rate."""

    value: Any


@dataclasses.dataclass(frozen=True)
class Partition:
    """All that is static about a tree of parameters.

    Rules and runs work on `x`: the same tree with None for what does not train, and each array in at least
    32 bits. The other arrays are the `buffers`.
    """

    treedef: Any
    roles: tuple[Trainable | Buffer | Static, ...]

    @classmethod
    def of(cls, params: PyTree) -> Partition:
        leaves, treedef = jax.tree.flatten(params)
        places = _places(params)
        trains = [_trains(leaf, place) for leaf, place in zip(leaves, places)]
        if not any(train and not isinstance(leaf, int) for train, leaf in zip(trains, leaves)):
            trains = [train or _is_integer_array(leaf) for train, leaf in zip(trains, leaves)]
        if not any(trains):
            raise ValueError(f"The parameters hold no number that can train: {params!r:.200}.")
        return cls(treedef, tuple(map(_role, leaves, trains)))

    @classmethod
    def of_buffers(cls, tree: PyTree) -> Partition:
        """For a tree in which nothing trains. A Python number in a plain container is a buffer too."""
        leaves, treedef = jax.tree.flatten(tree)
        numbers = [place == "plain" and isinstance(leaf, NUMBERS) for leaf, place in zip(leaves, _places(tree))]
        return cls(treedef, tuple(Buffer() if number else _role(a, False) for a, number in zip(leaves, numbers)))

    def trainable(self, tree: PyTree) -> PyTree:
        """The `x` part of the parameters, or of a tree like them such as their gradient."""
        pairs = zip(self.treedef.flatten_up_to(tree), self.roles)
        return self._tree(_cast(a, widened(role.dtype)) if isinstance(role, Trainable) else None for a, role in pairs)

    def buffers(self, params: PyTree) -> list[Array]:
        pairs = zip(jax.tree.leaves(params), self.roles)
        return [jax.random.key_data(a) if role.key_impl else a for a, role in pairs if isinstance(role, Buffer)]

    @property
    def buffer_count(self) -> int:
        return sum(isinstance(role, Buffer) for role in self.roles)

    def narrow(self, x: PyTree) -> PyTree:
        """`x` rounded to the user's own dtypes."""
        dtypes = (role.dtype for role in self.roles if isinstance(role, Trainable))
        return jax.tree.map(lambda leaf: _cast(leaf, next(dtypes)), x)

    def join(self, x: PyTree, buffers: list[Array]) -> PyTree:
        """The user's tree, rebuilt from `x` and the buffers."""
        trained, untrained = iter(jax.tree.leaves(self.narrow(x))), iter(buffers)

        def leaf(role: Trainable | Buffer | Static) -> Any:
            if isinstance(role, Buffer):
                return (
                    jax.random.wrap_key_data(next(untrained), impl=role.key_impl) if role.key_impl else next(untrained)
                )
            return next(trained) if isinstance(role, Trainable) else role.value

        return self._tree(map(leaf, self.roles))

    def residual(self, x: PyTree) -> PyTree:
        """What `narrow` rounds away, with None for leaves that lose nothing; None if that is all of them."""

        def lost(wide: Array, narrow: Array) -> Array | None:
            if wide.dtype == narrow.dtype:
                return None
            if isinstance(wide, jax.Array):  # XLA may drop a pair of casts, but never this
                info = jnp.finfo(narrow.dtype)
                rounded = jax.lax.reduce_precision(wide, info.nexp, info.nmant)
                return wide - jnp.where(abs(wide) < float(info.tiny), narrow.astype(wide.dtype), rounded)
            return wide - narrow.astype(wide.dtype)

        residual = jax.tree.map(lost, x, self.narrow(x))
        return residual if jax.tree.leaves(residual) else None  # even an empty tree costs time in every jitted call

    @property
    def eps(self) -> float:
        """The machine epsilon of the coarsest leaf that trains."""
        return max(float(jnp.finfo(role.dtype).eps) for role in self.roles if isinstance(role, Trainable))

    @functools.cached_property
    def mutable(self) -> bool:
        """Whether there are buffers among variables of Flax NNX, which a call updates in place."""
        if (nnx := sys.modules.get("flax.nnx")) is None or not self.buffer_count:
            return False
        nodes = jax.tree.leaves(self._tree(self.roles), is_leaf=lambda node: isinstance(node, nnx.Variable))
        return any(isinstance(node, nnx.Variable) for node in nodes)

    def running_statistics(self) -> list[str]:
        """The paths of the leaves in linen's `batch_stats`, NNX's `BatchStat`, Equinox's `State`."""
        if not self.buffer_count:
            return []
        tree = self._tree(self.roles)
        pairs = zip(jax.tree.leaves_with_path(tree), _places(tree))
        return [jax.tree_util.keystr(path) for (path, _), place in pairs if place == "statistic"]

    def _tree(self, leaves: Any) -> PyTree:
        return self.treedef.unflatten(list(leaves))


def widened(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.itemsize >= 4 else np.dtype(np.float32)


def _cast(leaf: Any, dtype: np.dtype) -> Any:
    """Casts without moving host values to a device, and drops a weak type."""
    if isinstance(leaf, Column):
        return leaf.converted(lambda values: _cast(values, dtype))
    if isinstance(leaf, jax.Array):
        return leaf if leaf.dtype == dtype and not leaf.weak_type else jnp.asarray(leaf, dtype)
    return np.asarray(leaf, dtype)


def _is_model(node: Any) -> bool:
    return not (isinstance(node, tuple) or type(node) in (list, dict, OrderedDict, defaultdict))


def _places(node: PyTree, place: str = "plain") -> list[str]:
    """Where each leaf sits: in "plain" containers only, in a "model", in a "statistic", or in another NNX "buffer"."""
    places = []
    for path, child in jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node):
        if not path:
            return [place]
        name = getattr(path[0], "key", getattr(path[0], "name", None))
        places += _places(child, "statistic" if name == "batch_stats" else _within(node, place))
    return places


def _within(node: Any, place: str) -> str:
    nnx, equinox = sys.modules.get("flax.nnx"), sys.modules.get("equinox.nn")
    if place in UNTRAINED:
        return place
    if (nnx and isinstance(node, nnx.BatchStat)) or (equinox and isinstance(node, equinox.State)):
        return "statistic"
    if nnx and isinstance(node, nnx.Variable) and not isinstance(node, nnx.Param):
        return "buffer"
    return "model" if _is_model(node) else place


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, ARRAYS) or hasattr(leaf, "to_numpy")


def _dtype(leaf: Any) -> Any:
    return leaf.dtype if isinstance(leaf, ARRAYS) else np.asarray(leaf).dtype


def _trains(leaf: Any, place: str) -> bool:
    if _is_array(leaf):
        return place not in UNTRAINED and jnp.issubdtype(_dtype(leaf), jnp.inexact)
    return place == "plain" and isinstance(leaf, NUMBERS) and not isinstance(leaf, bool)


def _is_integer_array(leaf: Any) -> bool:
    return _is_array(leaf) and jnp.issubdtype(_dtype(leaf), jnp.integer)


def _role(leaf: Any, trains: bool) -> Trainable | Buffer | Static:
    if trains:
        dtype = _dtype(leaf)
        return Trainable(jax.dtypes.canonicalize_dtype(dtype if jnp.issubdtype(dtype, jnp.inexact) else float))
    if not isinstance(leaf, ARRAYS) or isinstance(leaf, str):
        return Static(leaf)
    return Buffer(jax.random.key_impl(leaf) if is_key(leaf) else None)
