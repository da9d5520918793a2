"""An axis of a sweep."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import jax
import numpy as np

from gdjax.data.arrays import check_indexes, holds_numbers, to_numpy
from gdjax.data.frames import with_shape
from gdjax.pytree import Deferred, PyTree, is_key


class Axis(Deferred):
    """Values to try, in place of any one value of a sweep.

    `values` is an array (split on its first axis), a list, or a dict from label to value. Different axes form a
    product. One axis used twice moves together, and so do axes that are given one `dim`.

    >>> Axis("lr", [0.1, 0.01])
    Axis('lr', 2 values)
    """

    def __init__(self, name: str, values: Any, *, dim: str | None = None) -> None:
        if not isinstance(name, str) or not isinstance(dim, str | None):
            raise TypeError(f"Axis takes a name and then its values, but the name is {name!r:.80}.")
        self.name, self.dim = name, dim or name
        self.entries: list[Any] | None = None  # the values one by one,
        self.stack: PyTree = None  # or all together, on the first axis of every leaf
        values = with_shape(values)
        if isinstance(values, Mapping):
            self.entries, self.labels = list(values.values()), _as_labels(list(values))
        elif hasattr(values, "shape") and (array := _as_stack(name, values)) is not None:
            self.stack = array = array.copy() if array.ndim == 1 else array  # the labels outlive the user's array
            self.labels = array if array.ndim == 1 and not is_key(array) else np.arange(len(array))
        elif isinstance(values, Iterable) and not isinstance(values, str | set | frozenset):
            self.entries = np.asarray(values).tolist() if hasattr(values, "shape") else list(values)
            self.labels = _labels_for(self.entries)
        else:
            raise TypeError(f"Axis {name!r} takes an array, a list or a dict of values, but got {values!r:.80}.")
        if not len(self):
            raise ValueError(f"Axis {name!r} has no values.")

    @classmethod
    def stacked(cls, name: str, tree: PyTree, *, dim: str | None = None) -> Axis:
        """An axis that splits every array of `tree` on its first axis: many starts, or many data sets."""
        tree = jax.tree.map(with_shape, tree)
        check_indexes(tree, name)
        stack = jax.tree.map(lambda leaf: _as_stack(name, leaf) if hasattr(leaf, "shape") else leaf, tree)
        pairs = jax.tree.leaves_with_path(stack)
        lengths = {jax.tree_util.keystr(path): len(leaf) for path, leaf in pairs if hasattr(leaf, "shape")}
        if len(set(lengths.values())) != 1 or jax.tree.structure(stack) != jax.tree.structure(tree):
            raise ValueError(f"Axis {name!r} needs arrays of numbers that share a first axis, but has {lengths}.")
        axis = cls(name, np.arange(max(lengths.values())), dim=dim)
        axis.stack = stack
        return axis

    def __len__(self) -> int:
        return len(self.labels)

    def entry(self, place: int) -> Any:
        if self.entries is not None:
            return self.entries[place]
        if self.stack is self.labels:
            return self.stack[place].item()
        return jax.tree.map(lambda leaf: leaf[place] if hasattr(leaf, "shape") else leaf, self.stack)

    def converted(self, convert: Callable[[Any], Any]) -> Axis:
        """Only checks the values, so that a bad one is refused where it is written. A sweep converts them later."""
        if self.stack is self.labels and self.labels.dtype.kind == "f" and len(self) > 64:
            convert(self.stack)
        elif len(self) <= 10_000:
            for entry in map(self.entry, range(len(self))):
                entry.converted(convert) if isinstance(entry, Deferred) else convert(entry)
        return self

    def same_as(self, other: Axis) -> bool:
        """Whether they are one object, or the same plain values written out twice."""
        if self is other or not (self._is_plain and other._is_plain):
            return self is other
        return self.dim == other.dim and np.array_equal(self.labels, other.labels)

    @property
    def _is_plain(self) -> bool:
        if self.entries is None:
            return self.stack is self.labels
        return all(map(_is_label, self.entries)) and self.entries == self.labels.tolist()

    def _no_arithmetic(self, *_: Any) -> NoReturn:
        raise TypeError(
            f"{self!r} has no value until a sweep fills it in, so nothing can be computed from it. Pass it to the loss "
            "in args, give optax's numbers to gd.from_optax, or make a second Axis with the same dim."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _no_arithmetic
    __pow__ = __rpow__ = __neg__ = __float__ = _no_arithmetic

    def __repr__(self) -> str:
        return f"Axis({self.name!r}, {len(self):,} value{'s' * (len(self) != 1)})"


def _as_stack(name: str, values: Any) -> Any:
    """`values` on the host, or None if they are not numbers."""
    if isinstance(values, jax.core.Tracer):
        raise TypeError(f"Axis {name!r} got traced values. A sweep runs eagerly; inside jit, vmap minimize instead.")
    if not values.shape:
        raise ValueError(f"Axis {name!r} got a single number, {values}, with no first axis to split.")
    if is_key(values):
        return values
    return to_numpy(values, name) if holds_numbers(values) or np.asarray(values).dtype.kind in "Mm" else None


def _is_label(value: Any) -> bool:
    if type(value) is tuple:
        return all(isinstance(part, int | str) for part in value)
    return value is None or isinstance(value, numbers.Real | str | np.bool_)


def _labels_for(entries: list[Any]) -> np.ndarray:
    """The labels: the values themselves if they are plain, else their names if those differ, else their indices."""
    plain = [entry.item() if getattr(entry, "shape", None) == () and not is_key(entry) else entry for entry in entries]
    if all(map(_is_label, plain)):
        return _as_labels(plain)
    names = [str(e) if _is_label(e) else getattr(e, "__name__", type(e).__name__) for e in plain]
    return _as_labels(names) if len(set(names)) == len(names) > 1 else np.arange(len(entries))


def _as_labels(labels: list[Any]) -> np.ndarray:
    if all(isinstance(label, numbers.Real) for label in labels):
        return np.asarray(labels)
    return np.fromiter(labels, object, len(labels))
