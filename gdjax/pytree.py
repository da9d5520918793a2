"""The record base class, and arithmetic on whole pytrees and on flat vectors."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeAlias, TypeGuard, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

PyTree: TypeAlias = Any
Scalar: TypeAlias = Any  # a Python, NumPy or JAX number, or an Axis of them
Converter: TypeAlias = Callable[[str, Any], Any]
REQUIRED: Any = dataclasses.MISSING


class Deferred:
    """Stands in a record's field for values that a sweep fills in later."""

    def converted(self, convert: Callable[[Any], Any]) -> Deferred:
        """This placeholder, with `convert` applied to whichever values it knows already."""
        return self


class Column(Deferred):
    """A leaf that differs between the runs of a sweep: at place i along `dim` it is `values[index[i]]`."""

    def __init__(self, values: Any, dim: str, index: np.ndarray, example: Any) -> None:
        self.values, self.dim, self.index = values, dim, index
        self.example = example  # one value as the user gave it; a Python int and an int array differ in meaning

    def converted(self, convert: Callable[[Any], Any]) -> Column:
        values = convert(self.values)
        return Column(values, self.dim, self.index, values[0])


def one_run(tree: PyTree) -> PyTree:
    """`tree` as one run sees it, for its shapes and dtypes."""
    return jax.tree.map(lambda leaf: leaf.example if isinstance(leaf, Column) else leaf, tree)


def is_key(leaf: Any) -> TypeGuard[Array]:
    return isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def tree_bytes(tree: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def field(default: Any = REQUIRED, *, convert: Converter | None = None, static: bool = False) -> Any:
    """A record's field. `convert(name, value)` checks and normalizes what the constructor is given."""
    return dataclasses.field(default=default, metadata={"convert": convert, "static": static})


def static(default: Any = REQUIRED, *, convert: Converter | None = None) -> Any:
    """A field that shapes the compiled program. It must be hashable, and a new value compiles again."""
    return field(default, convert=convert, static=True)


@dataclass_transform(frozen_default=True, eq_default=False)
class Record:
    """An immutable dataclass that is a pytree: its fields are children, unless declared `static`."""

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[Any]]]
    static_names: ClassVar[tuple[str, ...]]
    child_names: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        fields = dataclasses.fields(cls)
        statics = cls.static_names = tuple(f.name for f in fields if f.metadata.get("static"))
        children = cls.child_names = tuple(f.name for f in fields if f.name not in statics)
        keys = tuple(map(jax.tree_util.GetAttrKey, children))

        def flatten(record: Record) -> tuple[list[Any], tuple[Any, ...]]:
            values = record.__dict__
            return [values[name] for name in children], tuple(values[name] for name in statics)

        def flatten_with_keys(record: Record) -> tuple[list[Any], tuple[Any, ...]]:
            values, aux = flatten(record)
            return list(zip(keys, values)), aux

        def unflatten(aux: tuple[Any, ...], values: Any) -> Record:
            record = object.__new__(cls)  # JAX passes placeholders as leaves, so nothing is validated here
            record.__dict__.update(zip(statics, aux))
            record.__dict__.update(zip(children, values))
            return record

        # register_dataclass gives classes with the same fields equal treedefs, and jit then confuses them.
        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def __post_init__(self) -> None:
        for name, spec in self.__dataclass_fields__.items():
            if convert := spec.metadata.get("convert"):
                value, check = self.__dict__[name], functools.partial(convert, f"{type(self).__name__}'s {name}")
                self.__dict__[name] = value.converted(check) if isinstance(value, Deferred) else check(value)

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, unchecked."""
        record = object.__new__(type(self))
        record.__dict__.update(self.__dict__, **changes)
        return record

    def __repr__(self) -> str:
        values = ((f.name, self.__dict__[f.name]) for f in dataclasses.fields(self))
        shown = (f"{name}={value:g}" if isinstance(value, float) else f"{name}={value!r}" for name, value in values)
        return f"{type(self).__name__}({', '.join(shown)})"


def number(default: Any = REQUIRED, holds: Callable[[Any], Any] = np.isfinite, wanted: str = "finite") -> Any:
    """A numeric field that can be swept and differentiated. `holds` tests an array of its values."""
    return field(default, convert=lambda name, value: as_number(name, value, holds, wanted))


def nonnegative(default: Any = REQUIRED) -> Any:
    return number(default, lambda v: (v >= 0) & (v < np.inf), "finite and at least 0")


def positive(default: Any = REQUIRED) -> Any:
    return number(default, lambda v: v > 0, "above 0")


def fraction(default: Any = REQUIRED) -> Any:
    return number(default, lambda v: (v >= 0) & (v < 1), "at least 0 and below 1")


def as_number(name: str, value: Any, holds: Callable[[Any], Any], wanted: str) -> Any:
    """`value` as float64, so that ints, floats and arrays share one trace and a float64 run loses no digits."""
    if isinstance(value, jax.core.Tracer):
        return value
    array = np.asarray(value)
    if not (array.dtype.kind in "iuf" or jnp.issubdtype(array.dtype, jnp.floating)):
        raise TypeError(f"{name} must be a real number, but is {value!r}.")
    array = array.astype(np.float64)
    if not (good := holds(array)).all():
        raise ValueError(f"{name} must be {wanted}, but is {array[~good].flat[0]:g}.")
    return array[()]


def as_count(name: str, value: Any, least: int = 1) -> int:
    """`value` as a Python int. A whole float such as 1e6 is accepted."""
    array = None if isinstance(value, jax.core.Tracer) else np.asarray(value)
    if array is None or array.ndim or array.dtype.kind not in "iuf" or not float(array).is_integer():
        raise TypeError(f"{name} must be a fixed whole number, but is {value!r}.")
    if array < least:
        raise ValueError(f"{name} must be at least {least}, but is {value}.")
    return int(array)


def real_dtype(tree: PyTree) -> np.dtype:
    """The real dtype that sums over `tree` are taken in: float64 if any leaf has that precision, else float32."""
    wide = any(leaf.dtype in (np.float64, np.complex128) for leaf in jax.tree.leaves(tree))
    return np.dtype(np.float64 if wide else np.float32)


def tree_sum(tree: PyTree) -> Array:
    """The sum of every entry of a real tree."""
    dtype = real_dtype(tree)
    sums = [jnp.sum(leaf.astype(dtype)) for leaf in jax.tree.leaves(tree)]
    return functools.reduce(operator.add, sums) if sums else jnp.zeros((), dtype)


def tree_max(tree: PyTree) -> Array:
    """The largest entry of a tree whose entries are at least 0."""
    dtype = real_dtype(tree)
    peaks = [jnp.max(leaf, initial=0).astype(dtype) for leaf in jax.tree.leaves(tree)]
    return functools.reduce(jnp.maximum, peaks) if peaks else jnp.zeros((), dtype)


def all_finite(tree: PyTree) -> Array:
    return functools.reduce(
        operator.and_, (jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)), jnp.asarray(True)
    )


def tree_dot(a: PyTree, b: PyTree) -> Array:
    """The real inner product, which counts a complex number as two real ones."""
    return tree_sum(jax.tree.map(lambda u, v: (u.conj() * v).real if jnp.iscomplexobj(u) else u * v, a, b))


def tree_norm(tree: PyTree) -> Array:
    """The Euclidean norm, whose squares neither overflow nor underflow. Its derivative at 0 is 0, not NaN."""
    tiny = float(jnp.finfo(real_dtype(tree)).tiny)
    largest = jnp.clip(jax.lax.stop_gradient(tree_max(jax.tree.map(abs, tree))), 4 * tiny, 0.25 / tiny)
    # The select keeps XLA from regrouping (c * g) * (c * g) as c * c * g * g when it knows c.
    scaled = jax.tree.map(lambda leaf: jnp.where(leaf == 0, 0, leaf), tree_scale(1 / largest, tree))
    square = tree_dot(scaled, scaled)
    return jnp.where(square == 0, 0, largest * jnp.sqrt(jnp.where(square == 0, 1, square)))


def tree_sub(a: PyTree, b: PyTree) -> PyTree:
    return jax.tree.map(operator.sub, a, b)


def tree_scale(factor: Scalar, tree: PyTree) -> PyTree:
    """`factor * tree`, with every leaf keeping its dtype."""
    return jax.tree.map(lambda leaf: jnp.asarray(factor).astype(leaf.dtype) * leaf, tree)


def tree_add_scaled(a: PyTree, factor: Scalar, b: PyTree) -> PyTree:
    """`a + factor * b`, with every leaf keeping its dtype."""
    return jax.tree.map(operator.add, a, tree_scale(factor, b))


def tree_where(condition: Array, a: PyTree, b: PyTree) -> PyTree:
    """All of `a` if the scalar `condition` holds, else all of `b`."""
    return jax.tree.map(lambda u, v: u if u is v else jax.lax.select(condition, u, v), a, b)


def flatten(tree: PyTree) -> Array:
    """Every number of `tree` in its widest real dtype. A complex leaf gives its real parts, then its imaginary."""
    dtype = real_dtype(tree)
    parts = [(leaf.real, leaf.imag) if jnp.iscomplexobj(leaf) else (leaf,) for leaf in jax.tree.leaves(tree)]
    return jnp.concatenate([jnp.ravel(part).astype(dtype) for part in itertools.chain(*parts)])


def unflatten(vector: Array, like: PyTree) -> PyTree:
    """The inverse of `flatten`, with the structure and dtypes of `like`."""
    end = 0

    def take(leaf: Array) -> Array:
        nonlocal end
        end += leaf.size
        return vector[end - leaf.size : end].reshape(leaf.shape).astype(real_dtype(leaf))

    return jax.tree.map(lambda a: jax.lax.complex(take(a), take(a)) if jnp.iscomplexobj(a) else take(a), like)


def dot(a: Array, b: Array) -> Array:
    """The dot product as a sum. Under `vmap` a matrix product would become many tiny ones that nothing fuses with."""
    return jnp.sum(a * b)


def peak(a: Array) -> Array:
    return jnp.max(abs(a), initial=0)


def root(a: Array) -> Array:
    """The square root of what is positive and 0 for the rest, with a finite derivative."""
    return jnp.where(a > 0, jnp.sqrt(jnp.where(a > 0, a, 1)), 0)


def in_range(a: Array) -> Array:
    """Positive numbers, held where neither they nor their reciprocals overflow."""
    tiny = float(jnp.finfo(a.dtype).tiny)
    return jnp.clip(a, 4 * tiny, 0.25 / tiny)


def underflows(loss: Array) -> Array:
    """Whether a loss is so small that its last digits, and its smaller terms, are flushed to 0."""
    return abs(loss) < float(jnp.finfo(loss.dtype).tiny / jnp.finfo(loss.dtype).eps)


def ratio(top: Scalar, bottom: Array, otherwise: Scalar = 0) -> Array:
    """`top / bottom` where `bottom` is positive. Elsewhere neither the result nor its derivative is NaN."""
    usable = bottom > 0
    return jnp.where(usable, top / jnp.where(usable, bottom, 1), otherwise)
