"""A user's loss and parameters as a function of one real vector, which is all that the probes need."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.compile.cache import cached
from gdjax.compile.cpu.factorizations import in_small_batches
from gdjax.compile.executables import Executables, Source
from gdjax.compile.hardware import threads
from gdjax.compile.options import COMPILER_OPTIONS, jit
from gdjax.core.derivatives import hessian_product
from gdjax.core.partition import Partition
from gdjax.core.tracing import shape_of
from gdjax.data.arrays import as_arrays, count_rows, first_nonfinite
from gdjax.data.chunks import rows_of
from gdjax.data.source import Source as DataSource
from gdjax.prepare.functions import Args, CallShapes, Dynamic
from gdjax.prepare.tracer import LossTracer
from gdjax.pytree import PyTree, Record, as_count, flatten, is_key, static, unflatten
from gdjax.run.objective import Inputs, Loss

_flatten = jit(flatten)


class Options(TypedDict, total=False):
    """The keywords that every probe shares with `minimize`."""

    args: Mapping[str, Any] | None
    has_aux: bool
    reduction: str
    chunk_size: int | None


class Sheet(Record):
    """The loss of the vector on a fixed number of rows. It is traced, so its compiled programs can be reused."""

    loss: Loss
    chunk: int | None = static()

    def value_and_grad(self, x: Array, batch: PyTree) -> tuple[Array, Array]:
        return self.loss.value_and_grad(x, Inputs([], None), batch, self.chunk)

    def hessian_times(self, x: Array, v: Array, batch: PyTree) -> Array:
        return hessian_product(lambda x: self.value_and_grad(x, batch)[1], x, v)

    def compiled(self, function: Callable[..., PyTree], *like: PyTree) -> Callable[..., PyTree]:
        """`function(self, ...)` for arguments like these. An earlier call's program is found by what it computes."""
        leaves, treedef = jax.tree.flatten(self)
        arrays = jax.device_put(leaves)

        def source() -> Source:
            traced = jax.make_jaxpr(lambda a, rest: function(treedef.unflatten(a), *rest), return_shape=True)
            closed, shapes = traced(arrays, like)
            closed = in_small_batches(closed) if jax.default_backend() == "cpu" else closed
            return Source(closed, (arrays, like), jax.tree.structure(shapes), COMPILER_OPTIONS)

        given, structure = jax.tree.flatten((arrays, like))
        types = tuple((jax.typeof(a), getattr(a, "sharding", None)) for a in given)
        codes = tuple(traced.fingerprint for traced in self.loss.traces.values())
        executables = cached((Sheet, codes, self.loss.splits, self.chunk), Executables)
        program = executables.get((function, structure, types), source, threads()).result()
        return lambda *arguments: program((arrays, arguments))


@dataclasses.dataclass(frozen=True)
class Surface:
    """A checked loss, point and data. It takes and gives float64 host vectors, and computes in the user's dtype."""

    loss: Callable[..., Any]
    params: PyTree
    data: PyTree
    args: Mapping[str, Any] | None = None
    has_aux: bool = False
    reduction: str = "mean"
    chunk_size: int | None = None

    @classmethod
    def of(cls, loss: Callable[..., Any], params: PyTree, data: PyTree, options: Options) -> Surface:
        if not callable(loss):
            raise TypeError(f"loss must be a function, but is {loss!r:.100}.")
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"Unknown keyword {min(unknown)!r}. The loss takes {', '.join(Options.__annotations__)}.")
        if (reduction := options.get("reduction", "mean")) not in ("mean", "sum"):
            raise ValueError(f"reduction must be 'mean' or 'sum', but is {reduction!r}.")
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((params, data, jnp.zeros(())))):
            raise TypeError("gd.analysis decides on the host when to stop. Call it outside jit, vmap and grad.")
        if isinstance(data, DataSource):
            raise TypeError(
                f"gd.analysis needs data as arrays, not a {type(data).__name__}. Pass a sample of the rows."
            )
        if data is not None:
            count_rows(data := as_arrays(data, "data"), "data")
        if (chunk := options.get("chunk_size")) is not None:
            options = options | {"chunk_size": as_count("chunk_size", chunk)}
        return cls(loss, params, data, **options)

    @functools.cached_property
    def partition(self) -> Partition:
        return Partition.of(self.params)

    @functools.cached_property
    def trainable(self) -> PyTree:
        return self.partition.trainable(self.params)

    @functools.cached_property
    def x(self) -> np.ndarray:
        """The parameters that train, as one vector."""
        return np.asarray(_flatten(jax.tree.leaves(self.trainable)))

    @property
    def rows(self) -> int:
        return 0 if self.data is None else rows_of(self.data)

    @functools.cached_property
    def placed(self) -> PyTree:
        """The data on the device, so that it is copied once and not at every evaluation."""
        return jax.device_put(self.data)

    @functools.cached_property
    def whole(self) -> Sheet:
        self.check_reduction(self.chunk_size or self.rows)
        return self.sheet(self.rows)

    def on_rows(self, rows: Any) -> Surface:
        return dataclasses.replace(self, data=jax.tree.map(lambda a: a[rows], self.data))

    def call(self, x: PyTree, batch: PyTree) -> Array:
        """The user's loss, of the trainable part of the parameters."""
        params = self.partition.join(x, self.partition.buffers(self.params))
        value = self.loss(params, *(() if batch is None else (batch,)), **(self.args or {}))
        if self.has_aux != isinstance(value, tuple | list):
            raise TypeError("The loss must return one number, or with has_aux=True a pair (number, aux).")
        value = jnp.asarray(value[0] if self.has_aux else value)
        if value.shape or not jnp.issubdtype(value.dtype, jnp.floating):
            raise TypeError(f"The loss must return one real number, but returns {value.dtype}{list(value.shape)}.")
        return value

    def batch_like(self, rows: int) -> PyTree:
        return jax.tree.map(lambda a: jax.ShapeDtypeStruct((rows, *a.shape[1:]), a.dtype), self.data)

    def sheet(self, rows: int) -> Sheet:
        tracer = self._tracer(min(rows, self.chunk_size or rows))
        tracer.add_step(self.batch_like(rows), self.chunk_size)
        return Sheet(tracer.loss(self.reduction), self.chunk_size)

    def params_at(self, point: np.ndarray) -> PyTree:
        x = unflatten(jnp.asarray(point, self.x.dtype), self.trainable)
        return self.partition.join(x, self.partition.buffers(self.params))

    def evaluate(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss and gradient over all the data."""
        value, grad = self._value_and_grad(point.astype(self.x.dtype), self.placed)
        return float(value), np.asarray(grad).astype(float)

    def hessian_at(self, point: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """The function v -> H v."""
        x = point.astype(self.x.dtype)
        return lambda v: np.asarray(self._hessian_times(x, v.astype(x.dtype), self.placed)).astype(float)

    def finite_gradient(self) -> np.ndarray:
        """The gradient at `params`, or an error that says why there is none."""
        value, grad = self.evaluate(self.x)
        if not (np.isfinite(value) and np.isfinite(grad).all()):
            cause = first_nonfinite(self.data, "data") or "try another point"
            raise ValueError(f"The {'gradient' if np.isfinite(value) else 'loss'} is not finite at params: {cause}.")
        return grad

    def check_reduction(self, size: int) -> None:
        """A batch's gradient is scaled wrongly if a sum was declared a mean, or the reverse."""
        if size < self.rows:
            self._tracer(size).check_reduction(self.batch_like(self.rows), size, self.reduction)

    @functools.cached_property
    def _value_and_grad(self) -> Callable[..., PyTree]:
        return self.whole.compiled(Sheet.value_and_grad, self.x, self.placed)

    @functools.cached_property
    def _hessian_times(self) -> Callable[..., PyTree]:
        return self.whole.compiled(Sheet.hessian_times, self.x, self.x, self.placed)

    def _tracer(self, rows: int) -> LossTracer:
        def loss(vector: Array, batch: PyTree = None) -> tuple[Array, None]:
            return self.call(unflatten(vector, self.trainable), batch).astype(vector.dtype), None

        call_shapes = CallShapes(Partition.of(self.x), shape_of(self.x), [], Args({}, Dynamic.NONE), None)
        return LossTracer(loss, call_shapes, self.batch_like(rows))


def generator(key: Array | None) -> np.random.Generator:
    """Host random numbers that depend on `key` alone, and need no compiling."""
    words = np.asarray(jax.random.key_data(key) if is_key(key) else key)
    if words.dtype != np.uint32 or words.ndim != 1:
        raise TypeError(f"key must be one JAX key, such as jax.random.key(0), but is {key!r:.100}.")
    return np.random.default_rng(words)
