"""How far a minibatch's gradient strays from the full one."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.analysis.flat_loss import FlatLoss, Options, generator
from gdjax.compile.standalone import compiled
from gdjax.engine.mesh import without_mesh
from gdjax.pytree import PyTree, as_count
from gdjax.run.optimality.space import Space

DRAWS = 200


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class GradientNoise:
    """The mean squared distance between a batch's gradient and the full gradient, at one point."""

    batch_sizes: np.ndarray
    variance: np.ndarray  # one for each batch size
    error: np.ndarray  # the standard error of each
    signal: float  # the full gradient's squared length
    rows: int
    sampling: str

    @property
    def row_variance(self) -> float:
        """The variance for a single row, pooled over all the batch sizes."""
        shares = self._shares(self.batch_sizes)
        return float(np.mean(self.variance[shares > 0] / shares[shares > 0])) if shares.any() else 0.0

    @property
    def critical_batch_size(self) -> float:
        """Where noise equals signal, for rows drawn with replacement (McCandlish et al. 2018).

        Well below it, doubling the batch nearly halves the steps needed. Well above it, doubling saves almost none.
        It grows as the gradient shrinks, so it is small at a poor start and unbounded at the optimum.
        """
        return self.row_variance / self.signal if self.signal else math.inf if self.row_variance else 0.0

    def predicted(self, batch_size: Any) -> np.ndarray:
        """The variance that theory gives: `row_variance` / b, and (n - b) / (n - 1) of that when shuffling."""
        return self.row_variance * self._shares(np.asarray(batch_size))

    def _shares(self, sizes: np.ndarray) -> np.ndarray:
        left = np.maximum(self.rows - sizes, 0) / max(self.rows - 1, 1)
        return (left if self.sampling == "shuffle" else 1) / sizes

    def __repr__(self) -> str:
        lines = [f"Gradient noise equals the signal at a batch size of {self.critical_batch_size:.3g}"]
        lines += [f"{'batch':>7}  {'variance':>10}  {'+-':>8}  {'noise/signal':>12}"]
        for size, variance, error in zip(self.batch_sizes, self.variance, self.error):
            ratio = variance / self.signal if self.signal else math.inf
            lines += [f"{size:7}  {variance:10.3g}  {error:8.2g}  {ratio:12.3g}"]
        return "\n  ".join(lines)


@without_mesh()
def gradient_noise(
    loss: Callable[..., Any],
    params: PyTree,
    data: PyTree,
    *,
    key: Array,
    batch_sizes: Sequence[int] | None = None,
    sampling: str = "replacement",
    draws: int = DRAWS,
    **options: Unpack[Options],
) -> GradientNoise:
    """Draws `draws` batches of each size, by default 1, 4, ... 256, and compares their gradients with the full one.

    With `reduction="sum"`, a batch's gradient is first scaled up to all the rows.
    """
    if data is None:
        raise ValueError("gradient_noise needs data to draw batches from.")
    if sampling not in ("replacement", "shuffle"):
        raise ValueError(f"sampling must be 'replacement' or 'shuffle', but is {sampling!r}.")
    sizes = None if batch_sizes is None else [as_count("Each of batch_sizes", b) for b in np.ravel(batch_sizes)]
    if sizes == []:
        raise ValueError("batch_sizes is empty.")
    flat = FlatLoss.of(loss, params, data, options)
    return measure_noise(flat, generator(key), sizes, sampling, as_count("draws", draws, 2))


def measure_noise(
    flat: FlatLoss, rng: np.random.Generator, sizes: list[int] | None, sampling: str, draws: int
) -> GradientNoise:
    full, rows, replace = flat.finite_gradient(), flat.rows, sampling == "replacement"
    flat.solved_with(batch_size=1)  # raises if a sum was declared a mean, or the reverse
    sizes = sizes or [size for size in (1, 4, 16, 64, 256) if size <= rows]
    unit, squares = float(abs(full).max()) or 1.0, []  # squares of a tiny or huge gradient would leave float32's range
    for size in sizes:
        size = size if replace else min(size, rows)
        picks = np.array([rng.choice(rows, size, replace) for _ in range(draws)], np.int32)
        share = size / rows if flat.job.problem.loss.reduction == "sum" else 1.0
        target, scale = (np.asarray(a / unit, flat.x.dtype) for a in (full, 1 / share))
        arguments = flat.on_rows(picks[0]).space, flat.x, flat.space.problem.data, picks, scale, target
        found = compiled(_squared_errors, *arguments)(*arguments)
        if not np.isfinite(found := np.asarray(found).astype(float)).all():
            raise ValueError(f"The gradient is not finite on some batches of size {size}. Pass larger batch_sizes.")
        squares.append(found * unit**2)
    variance, error = np.mean(squares, axis=1), np.std(squares, axis=1, ddof=1) / np.sqrt(draws)
    return GradientNoise(np.array(sizes), variance, error, float(full @ full), rows, sampling)


def _squared_errors(space: Space, x: Array, data: PyTree, picks: Array, scale: Array, target: Array) -> Array:
    def one(rows: Array) -> Array:
        batch = space._replace(problem=space.problem.replace(data=jax.tree.map(lambda a: a[rows], data)))
        return jnp.sum((scale * batch.value_and_grad(x)[1] - target) ** 2)

    return jax.lax.map(one, picks)  # one gradient in memory at a time
