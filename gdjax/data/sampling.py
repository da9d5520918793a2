"""Which rows each step uses."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.data.shuffle import fold, permuted, uniform_below
from gdjax.pytree import PyTree

SAMPLINGS = ("shuffle", "replacement", "ordered")


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Minibatches as a pure function of the step, so that a run can stop and resume anywhere."""

    rows: int
    batch_size: int
    sampling: str

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.rows // self.batch_size)

    @property
    def short_size(self) -> int:
        """The rows in an epoch's last batch if it is short, else 0."""
        return 0 if self.sampling == "replacement" else self.rows % self.batch_size

    def is_short(self, step: Array) -> Array:
        return step % self.steps_per_epoch == self.steps_per_epoch - 1

    def indices(self, word: Array, steps: Array) -> Array:
        """Row numbers, of shape (len(steps), batch_size). A short batch is the first `short_size` of its line."""
        steps, within = steps[:, None], jnp.arange(self.batch_size, dtype=jnp.int32)[None]
        if self.sampling == "replacement":
            return uniform_below(self.rows, fold(word, steps, within))
        period = jnp.int32(self.steps_per_epoch)
        first = jax.lax.rem(steps, period) * self.batch_size
        position = first + jnp.minimum(within, self.rows - 1 - first)
        if self.sampling == "ordered":
            return position
        return permuted(position, self.rows, fold(word, jax.lax.div(steps, period)))


def gathered(data: PyTree, indices: Array) -> PyTree:
    """The rows with these numbers, which may have any shape."""
    options: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
    return jax.tree.map(lambda array: jnp.asarray(array).at[indices].get(**options), data)
