"""The axes of a sweep, and values that are computed from them."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import jax
import numpy as np

from gdjax.data.arrays import check_indexes, holds_numbers, to_numpy, with_shape
from gdjax.pytree import Deferred, PyTree, is_key

# By name, so that a saved table can hold them.
OPERATORS = {
    name: getattr(operator, name) for name in ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "abs"]
}


def _operator(name: str, reflected: bool = False) -> Callable[..., Derived]:
    return lambda *operands: Derived(name, operands[::-1] if reflected else operands)


class Swept(Deferred):
    """A value that differs between the runs of a sweep. Arithmetic on it, and NumPy's ufuncs, give another."""

    @property
    def axes(self) -> list[Axis]:
        """The axes that it depends on."""
        raise NotImplementedError

    def at(self, places: Mapping[str, int]) -> Any:
        """Its value at a place along each of their dimensions."""
        raise NotImplementedError

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", reflected=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", reflected=True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", reflected=True)
    __neg__, __abs__ = _operator("neg"), _operator("abs")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        return Derived(ufunc, operands) if method == "__call__" and not options else NotImplemented

    def __float__(self) -> NoReturn:
        raise TypeError(
            f"{self!r} has no value until a sweep fills it in. To compute with it, use gd.derive(function, axis); "
            "give optax's numbers to gd.from_optax."
        )


class Derived(Swept):
    """A function of axes and constants. It is called on the host, with plain values, once the sweep knows them."""

    def __init__(self, function: str | Callable[..., Any], operands: tuple[Any, ...]) -> None:
        self.function, self.operands = function, operands  # a string is one of `OPERATORS`

    @property
    def axes(self) -> list[Axis]:
        return [axis for operand in self.operands if isinstance(operand, Swept) for axis in operand.axes]

    def at(self, places: Mapping[str, int]) -> Any:
        values = [operand.at(places) if isinstance(operand, Swept) else operand for operand in self.operands]
        try:
            value = (OPERATORS[self.function] if isinstance(self.function, str) else self.function)(*values)
        except Exception as error:
            labels = ", ".join(f"{axis.name}={axis.labels[places[axis.dim]]}" for axis in self.axes)
            error.add_note(f"This was raised while computing {self!r} at {labels}.")
            raise
        return value.item() if type(value) in (np.float64, np.int64) else value

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", self.function)
        return f"derive({name}, {', '.join(f'{operand!r:.60}' for operand in self.operands)})"


def derive(function: Callable[..., Any], *values: Any) -> Any:
    """`function(*values)` for each run of a sweep, with each `Axis` among `values` replaced by that run's value.

    It can stand wherever an axis can, and `function` may return anything that could: a number, a rule, a start, data.
    For arithmetic it is not needed, as `lr / width` does the same. Without an axis it is a plain call.

    >>> import gdjax as gd
    >>> rule = derive(lambda lr, fast: gd.Momentum(lr, 0.9) if fast else gd.GradientDescent(lr),
    ...               Axis("lr", [0.1, 0.5]), Axis("fast", [False, True]))
    >>> gd.sweep(lambda x: x * x, 1.0, rule, steps=3).best_setting()
    {'lr': 0.5, 'fast': False}
    """
    if not callable(function):
        raise TypeError(f"derive takes a function and then its arguments, but the function is {function!r:.80}.")
    return Derived(function, values) if any(isinstance(value, Swept) for value in values) else function(*values)


class Axis(Swept):
    """Values to try, in place of any one value of a sweep.

    `values` is an array (split on its first axis), a list, or a dict from label to value. Different axes form a
    product. One axis used twice moves together, and so do axes that are given one `dim`. Arithmetic such as
    `lr / width` is done for each run; see `derive`.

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
            self.entries, self.labels = list(values.values()), as_labels(list(values))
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

    @property
    def axes(self) -> list[Axis]:
        return [self]

    def at(self, places: Mapping[str, int]) -> Any:
        return self.entry(places[self.dim])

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

    def __repr__(self) -> str:
        return f"Axis({self.name!r}, {len(self):,} value{'' if len(self) == 1 else 's'})"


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
        return as_labels(plain)
    names = [str(e) if _is_label(e) else getattr(e, "__name__", type(e).__name__) for e in plain]
    return as_labels(names) if len(set(names)) == len(names) > 1 else np.arange(len(entries))


def as_labels(labels: list[Any]) -> np.ndarray:
    if all(isinstance(label, numbers.Real) for label in labels):
        return np.asarray(labels)
    return np.fromiter(labels, object, len(labels))
