"""Traces the user's start, loss and metrics, once for each shape that they will meet."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.core.partition import Buffer, Partition
from gdjax.core.tracing import Traced, shape_of, trace
from gdjax.data.arrays import as_array, holds_numbers
from gdjax.pytree import Column, PyTree, is_key, one_run, real_dtype, tree_dot
from gdjax.rules.schedule import Schedule
from gdjax.run.objective import Outputs, SumOfSquares, residual_arrays

T = TypeVar("T")
NUMERIC = (jax.Array, np.ndarray, np.generic, int, float)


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
    buffers: list[Any]  # of the parameters, then of the model's state, then the step if an argument is a schedule
    args: Args
    key: Any  # None unless the loss takes one
    model_state: Partition | None = None
    takes_batch: bool = False  # even where there is no data, and the batch is None

    def trace(self, function: Callable[..., Any], batch: PyTree, differentiated: bool = False) -> Traced:
        arguments = self.x, self.buffers, batch, self.args.shapes, self.key
        try:
            return trace(functools.partial(self.call, function), *arguments, differentiated=differentiated)
        except Exception as error:
            if self.args.arrays:
                raise ArgsFailure from error
            raise

    def call(
        self, function: Callable[..., Any], x: PyTree, buffers: list[Any], batch: PyTree, args: list[Any], key: Any
    ) -> Outputs:
        """Calls a function that returns `Outputs`, but with any new model state in place of their buffers."""
        params, count = self.partition.join(x, buffers), self.partition.buffer_count
        state = [self.model_state.join(None, buffers[count:])] if self.model_state else []
        rows = [batch] if batch is not None or self.takes_batch else []
        keywords = _scheduled(self.args.keywords(args), buffers, x) | ({} if key is None else {"key": key})
        before = jax.tree.leaves_with_path(params) if self.partition.mutable else None
        outputs = Outputs(*function(params, *state, *rows, **keywords))
        own = before and self._rewritten(before, params)
        if own is None and outputs.buffers is None:
            return outputs
        written = (own or buffers[:count]) + self._state_buffers(outputs.buffers, buffers[count:])
        return outputs._replace(buffers=written + buffers[len(written) :])

    def _rewritten(self, before: list[tuple[Any, Any]], params: PyTree) -> list[Any] | None:
        """The buffers of `params`, if a call has written to any since its leaves were `before`."""
        after = dict(jax.tree.leaves_with_path(params))
        pairs = [pair for pair, role in zip(before, self.partition.roles) if isinstance(role, Buffer)]
        if all(after.get(path, leaf) is leaf for path, leaf in pairs):
            return None
        return [_updated(leaf, after.get(path, leaf), "params" + jax.tree_util.keystr(path)) for path, leaf in pairs]

    def _state_buffers(self, new: PyTree, buffers: list[Any]) -> list[Any]:
        """The buffers of the model state that a loss returned."""
        if self.model_state is None or new is None:
            return []
        if (found := jax.tree.structure(new)) != (wanted := self.model_state.treedef):
            raise TypeError(f"The loss must return a model state arranged as it was given, {wanted}, not {found}.")
        leaves = zip(jax.tree.leaves_with_path(self.model_state.join(None, buffers)), jax.tree.leaves(new))
        return [
            _updated(old, leaf, "model_state" + jax.tree_util.keystr(path))
            for ((path, old), leaf), role in zip(leaves, self.model_state.roles)
            if isinstance(role, Buffer)
        ]


def holds_schedule(tree: PyTree) -> bool:
    return any(map(_is_schedule, jax.tree.leaves(tree, is_leaf=_is_schedule)))


def trace_draw(draw: Callable[..., PyTree], key: Any, split: Callable[[PyTree], Any]) -> tuple[Traced, Partition]:
    """Traces a function of a key. `split` gives the partition of what it draws, and the arrays to return."""
    found = []

    def arrays(key: Any) -> PyTree:
        partition, arrays = split(draw(key))
        found.append(partition)
        return jax.tree.map(jnp.asarray, arrays)

    return trace(arrays, key), found[0]


def split_start(start: PyTree) -> tuple[Partition, tuple[PyTree, list[Any]]]:
    """The partition of a start, with its trainable arrays and its buffers."""
    partition = Partition.of(one_run(start))
    return partition, (partition.trainable(start), _buffers(partition, start, "start"))


def split_model_state(state: PyTree, scheduled: bool) -> tuple[Partition, list[Any]]:
    """The partition of a model's state, and its buffers. A slot for the step follows them if it is `scheduled`."""
    partition = Partition.of_buffers(one_run(state))
    return partition, _buffers(partition, state, "model_state") + ([np.int32(0)] if scheduled else [])


def scalar_loss(loss: Callable[..., Any], has_aux: bool, has_state: bool = False) -> Callable[..., Outputs]:
    """`loss` as a function that returns `Outputs`, and raises if `loss` returns anything else."""
    function = loss.residuals if isinstance(loss, SumOfSquares) else loss
    form = {
        (True, False): "With has_aux=True the loss must return a pair (loss, aux).",
        (False, True): "With model_state the loss must return a pair (loss, model_state).",
        (True, True): "With model_state and has_aux=True the loss must return (loss, (model_state, aux)).",
    }.get((has_aux, has_state))

    def pair(output: Any) -> Any:
        if not (isinstance(output, tuple | list) and len(output) == 2):
            raise TypeError(form)
        return output

    def checked(*args: Any, **keywords: Any) -> Outputs:
        output = function(*args, **keywords)
        value, rest = pair(output) if form else (output, None)
        state, aux = pair(rest) if has_aux and has_state else (rest, None) if has_state else (None, rest)
        if has_state and state is None:
            raise TypeError(form)
        if isinstance(loss, SumOfSquares):
            residuals = residual_arrays(value)
            return Outputs(tree_dot(residuals, residuals), aux, residuals, state)
        if not form and isinstance(output, tuple):
            raise TypeError("The loss must return a scalar, but returns a tuple. For (loss, aux), pass has_aux=True.")
        value = _scalar("The loss", value)
        if not jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(f"The loss must return a real floating-point scalar, but returns {value.dtype}.")
        return Outputs(value, aux, None, state)

    return checked


def metric_as_aux(name: str, metric: Callable[..., Any], ranks: bool) -> Callable[..., Outputs]:
    """A metric as the aux of a loss of 0. It is given only those of the loss's keywords that it names."""
    parameters = inspect.signature(metric).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())

    def checked(*args: Any, **keywords: Any) -> Outputs:
        found = metric(*args, **{key: value for key, value in keywords.items() if takes_all or key in parameters})
        if ranks:
            return Outputs(np.float32(0), _scalar(f"To rank, the metric {name!r}", found))
        if found is None or not all(isinstance(a, NUMERIC) and not jnp.iscomplexobj(a) for a in jax.tree.leaves(found)):
            raise TypeError(f"The metric {name!r} must return real numbers or arrays, but returns {found!r:.80}.")
        return Outputs(np.float32(0), jax.tree.map(jnp.asarray, found))

    return checked


def batch_like(data: PyTree, rows: int) -> PyTree:
    return jax.tree.map(lambda leaf: shape_of(leaf).update(shape=(rows, *leaf.shape[1:])), one_run(data))


def _scalar(name: str, value: Any) -> jax.Array:
    if not isinstance(value, NUMERIC):
        raise TypeError(f"{name} must return a scalar, but returns {value!r:.80}.")
    if np.shape(value):
        raise ValueError(f"{name} must return a scalar, but returns shape {np.shape(value)}. Take its mean or sum.")
    return jnp.asarray(value)


def _buffers(partition: Partition, tree: PyTree, name: str) -> list[Any]:
    def buffer(leaf: Any) -> Any:
        if isinstance(leaf, Column):
            return leaf.converted(buffer)
        return jax.random.key_data(leaf) if is_key(leaf) else as_array(leaf, name)

    return [buffer(leaf) for leaf, role in zip(jax.tree.leaves(tree), partition.roles) if isinstance(role, Buffer)]


def _updated(old: jax.Array, new: Any, name: str) -> jax.Array:
    """What the loss wrote to a buffer, in the buffer's own dtype."""
    before, after = (jax.random.key_data(leaf) if is_key(leaf) else jnp.asarray(leaf) for leaf in (old, new))
    truncates = jnp.issubdtype(after.dtype, jnp.inexact) and not jnp.issubdtype(before.dtype, jnp.inexact)
    if truncates or after.shape != before.shape:
        raise TypeError(
            f"{name} starts as {before.dtype}{list(before.shape)}, but the loss makes it {after.dtype}"
            f"{list(after.shape)}. Start it with the shape and the kind of number that it will have."
        )
    return after.astype(before.dtype)


def _is_schedule(node: Any) -> bool:
    return isinstance(node, Schedule)


def _scheduled(keywords: dict[str, Any], buffers: list[Any], x: PyTree) -> dict[str, Any]:
    """The keywords with each schedule read at the step, which is then the last buffer."""

    def read(node: Any) -> Any:
        return jnp.asarray(node(buffers[-1]), real_dtype(x)) if _is_schedule(node) else node

    return jax.tree.map(read, keywords, is_leaf=_is_schedule) if holds_schedule(keywords) else keywords


def _as_argument(leaf: Any, name: str) -> Any:
    return leaf.converted(lambda values: as_array(values, name)) if isinstance(leaf, Column) else as_array(leaf, name)
