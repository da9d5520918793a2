"""Traces the user's start, loss and metrics, once for each shape that they will meet."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.core.partition import Buffer, Partition
from gdjax.core.tracing import Traced, shape_of, trace
from gdjax.data.arrays import as_array, holds_numbers
from gdjax.pytree import Column, PyTree, is_key, one_run, tree_dot
from gdjax.run.objective import Outputs, SumOfSquares, residual_arrays

T = TypeVar("T")


class Dynamic(enum.IntEnum):
    """Which values in `args` are passed as arrays, so that they can be vectorized and do not compile again."""

    NUMBERS = 1  # floats and arrays. Python's ints stay as they are: 10**-2 and 10**10 go wrong in 32 bits
    NONE = 0

    def takes(self, leaf: Any, swept: bool) -> bool:
        if self is Dynamic.NONE or isinstance(leaf, int | np.integer | np.bool_ | str):
            return self is Dynamic.NUMBERS and swept and isinstance(leaf, np.integer)
        if type(leaf) is float and not jax.enable_x64.value:  # the loss may bring it into range first
            return leaf == 0 or 1e-18 < abs(leaf) < 2**24
        return isinstance(leaf, float | complex) or holds_numbers(leaf)


class ArgsFailure(Exception):
    """The user's function failed, perhaps because it needs one of its `args` as a plain Python value."""


def most_dynamic(attempt: Callable[[Dynamic], T]) -> T:
    with contextlib.suppress(ArgsFailure):
        return attempt(Dynamic.NUMBERS)
    return attempt(Dynamic.NONE)


class Args:
    """Keyword arguments for the loss, split into arrays and the rest."""

    def __init__(self, args: Mapping[str, Any], dynamic: Dynamic) -> None:
        pairs, self._treedef = jax.tree.flatten_with_path(dict(args))
        self._leaves = [leaf for _, leaf in pairs]
        self._taken = [isinstance(leaf, Column) or dynamic.takes(leaf, swept=False) for leaf in self._leaves]
        taken = [pair for pair, flag in zip(pairs, self._taken) if flag]
        self.arrays = [_as_argument(leaf, "args" + jax.tree_util.keystr(path)) for path, leaf in taken]
        weak = [type(one_run(leaf)) in (int, float, complex) for _, leaf in taken]
        like = one_run(self.arrays)
        self.shapes = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=flag) for a, flag in zip(like, weak)]

    def keywords(self, arrays: Iterable[Any]) -> dict[str, Any]:
        given = iter(arrays)
        return self._treedef.unflatten(next(given) if flag else leaf for leaf, flag in zip(self._leaves, self._taken))


@dataclasses.dataclass(frozen=True)
class CallShapes:
    """The shapes of what every function of the parameters is given, apart from its batch."""

    partition: Partition
    x: PyTree
    buffers: list[Any]
    args: Args
    key: Any  # None unless the loss takes one

    def trace(self, function: Callable[..., PyTree], batch: PyTree, differentiated: bool = False) -> Traced:
        def of_arrays(x: PyTree, buffers: list[Any], batch: PyTree, args: list[Any], key: Any) -> PyTree:
            keywords = self.args.keywords(args) | ({} if key is None else {"key": key})
            return function(self.partition.join(x, buffers), *([] if batch is None else [batch]), **keywords)

        try:
            return trace(
                of_arrays, self.x, self.buffers, batch, self.args.shapes, self.key, differentiated=differentiated
            )
        except Exception as error:
            if self.args.arrays:
                raise ArgsFailure from error
            raise


def trace_start(draw: Callable[..., PyTree], key: Any) -> tuple[Traced, Partition]:
    found = []

    def arrays(key: Any) -> PyTree:
        params = draw(key)
        found.append(partition := Partition.of(params))
        return jax.tree.map(jnp.asarray, split_start(partition, params))

    return trace(arrays, key), found[0]


def split_start(partition: Partition, start: PyTree) -> tuple[PyTree, list[Any]]:
    """The trainable arrays of a start, and its buffers."""

    def buffer(leaf: Any) -> Any:
        if isinstance(leaf, Column):
            return leaf.converted(buffer)
        return jax.random.key_data(leaf) if is_key(leaf) else as_array(leaf, "start")

    buffers = [buffer(leaf) for leaf, role in zip(jax.tree.leaves(start), partition.roles) if isinstance(role, Buffer)]
    return partition.trainable(start), buffers


def scalar_loss(loss: Callable[..., Any], has_aux: bool) -> Callable[..., Outputs]:
    """`loss` as a function that returns `Outputs`, and raises if `loss` returns anything else."""
    function = loss.residuals if isinstance(loss, SumOfSquares) else loss

    def checked(*args: Any, **keywords: Any) -> Outputs:
        output = function(*args, **keywords)
        if has_aux and not (isinstance(output, tuple | list) and len(output) == 2):
            raise TypeError("With has_aux=True the loss must return a pair (loss, aux).")
        value, aux = output if has_aux else (output, None)
        if isinstance(loss, SumOfSquares):
            residuals = residual_arrays(value)
            return Outputs(tree_dot(residuals, residuals), aux, residuals)
        if not has_aux and isinstance(output, tuple):
            raise TypeError("The loss must return a scalar, but returns a tuple. For (loss, aux), pass has_aux=True.")
        value = _scalar("The loss", value)
        if not jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(f"The loss must return a real floating-point scalar, but returns {value.dtype}.")
        return Outputs(value, aux)

    return checked


def trace_metric(name: str, metric: Callable[..., Any], call_shapes: CallShapes, data: PyTree) -> Traced:
    """Traces a metric, which is given only those of the loss's keywords that it names."""
    parameters = inspect.signature(metric).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def checked(*args: Any, **keywords: Any) -> Any:
        wanted = {key: value for key, value in keywords.items() if takes_all or key in parameters}
        return _scalar(f"The metric {name!r}", metric(*args, **wanted))

    return call_shapes.trace(checked, data)


def batch_like(data: PyTree, rows: int) -> PyTree:
    return jax.tree.map(lambda leaf: shape_of(leaf).update(shape=(rows, *leaf.shape[1:])), one_run(data))


def _scalar(name: str, value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
        raise TypeError(f"{name} must return a scalar, but returns {value!r:.80}.")
    if np.shape(value):
        raise ValueError(f"{name} must return a scalar, but returns shape {np.shape(value)}. Take its mean or sum.")
    return jnp.asarray(value)


def _as_argument(leaf: Any, name: str) -> Any:
    return leaf.converted(lambda values: as_array(values, name)) if isinstance(leaf, Column) else as_array(leaf, name)
