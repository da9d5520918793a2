"""The loss that `minimize` would solve, as a function of one real vector on the host."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.compile.standalone import compiled
from gdjax.core.derivatives import directional_derivative
from gdjax.core.unstable import is_tracing
from gdjax.data.arrays import first_nonfinite
from gdjax.data.chunks import rows_of
from gdjax.data.source import Source
from gdjax.prepare.build import prepare
from gdjax.prepare.call import Call, Keywords, key_words, keywords_of
from gdjax.prepare.functions import most_dynamic, split_start
from gdjax.pytree import PyTree, unflatten
from gdjax.results.vectors import as_vectors
from gdjax.rules import GradientDescent
from gdjax.rules.selection import is_function
from gdjax.run.optimality.space import Space

# What `minimize` is given besides. No step is taken.
SOLVER: Keywords = {"rule": GradientDescent(0.1), "sampling": "ordered", "stop": (), "keep": "last", "record_every": 0}


class Options(TypedDict, total=False):
    """The keywords that every analysis shares with `minimize`."""

    args: Mapping[str, Any] | None
    has_aux: bool
    reduction: str
    chunk_size: int | None


class FlatLoss:
    """A checked loss, point and data. It takes and gives float64 vectors, and computes in the user's dtype."""

    def __init__(self, keywords: Keywords) -> None:
        call = Call.of(keywords)
        self.keywords, self.job = keywords, most_dynamic(lambda dynamic: prepare(call, {}, dynamic))
        self.partition, self.data = self.job.problem.config.partition, self.job.problem.data
        self.rows = 0 if self.data is None else rows_of(self.data)
        self.trainable = self.partition.trainable(keywords["start"])
        _, (_, self.buffers) = split_start(keywords["start"])
        self.x = as_vectors(self.trainable, ())

    @classmethod
    def of(cls, loss: Callable[..., Any], params: PyTree, data: PyTree, options: Options) -> FlatLoss:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"Unknown keyword {min(unknown)!r}. The loss takes {', '.join(Options.__annotations__)}.")
        if is_tracing():
            raise TypeError("gd.analysis decides on the host when to stop. Call it outside jit, vmap and grad.")
        if isinstance(data, Source):
            raise TypeError(f"gd.analysis needs arrays, not a {type(data).__name__}. Pass a sample of the rows.")
        if is_function(params):
            raise TypeError(f"gd.analysis needs the parameters themselves, but params is {params!r:.80}.")
        given = {"loss": loss, "start": params, "data": data, "reduction": options.get("reduction") or "mean"}
        return cls(keywords_of({**SOLVER, **options, **given}))

    def solved_with(self, **keywords: Any) -> FlatLoss:
        """The same, under other keywords of `minimize`."""
        return FlatLoss(self.keywords | {"data": self.data} | keywords)

    def on_rows(self, rows: np.ndarray) -> FlatLoss:
        return self.solved_with(data=jax.tree.map(lambda array: array[rows], self.data))

    def params_at(self, point: np.ndarray) -> PyTree:
        return self.partition.join(unflatten(jnp.asarray(point, self.x.dtype), self.trainable), self.buffers)

    @functools.cached_property
    def space(self) -> Space:
        """On the device, so that the data is copied once and not at every evaluation."""
        return jax.device_put(Space(self.job.problem, self.trainable, self.buffers))

    def evaluate(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """The loss and gradient over all the data."""
        value, grad = self._value_and_grad(self.space, point.astype(self.x.dtype))
        return float(value), np.asarray(grad).astype(float)

    def hessian_at(self, point: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """The function v -> H v."""
        x = point.astype(self.x.dtype)
        return lambda v: np.asarray(self._hessian_times(self.space, x, v.astype(x.dtype))).astype(float)

    def finite_gradient(self) -> np.ndarray:
        """The gradient at `params`, or an error that says why there is none."""
        value, grad = self.evaluate(self.x)
        if not (np.isfinite(value) and np.isfinite(grad).all()):
            cause = first_nonfinite(self.data, "data") or "try another point"
            raise ValueError(f"The {'gradient' if np.isfinite(value) else 'loss'} is not finite at params: {cause}.")
        return grad

    @functools.cached_property
    def _value_and_grad(self) -> Callable[..., PyTree]:
        return compiled(Space.value_and_grad, self.space, self.x)

    @functools.cached_property
    def _hessian_times(self) -> Callable[..., PyTree]:
        def product(space: Space, x: Array, v: Array) -> Array:
            return directional_derivative(space.value_and_grad, x, v)[1][1]

        return compiled(product, self.space, self.x, self.x)


def generator(key: Array | None) -> np.random.Generator:
    """Host random numbers that depend on `key` alone, and need no compiling."""
    return np.random.default_rng(np.asarray(key_words("key", key)))
