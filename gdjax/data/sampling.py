"""Which rows each step takes. Shuffles are keyed permutations, which need no sort and no memory."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import PyTree

SAMPLINGS = ("shuffle", "replacement", "ordered")
GOLDEN = np.uint32(0x9E3779B9)


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Minibatches as a pure function of the step, so that a run can stop and resume anywhere."""

    rows: int
    batch_size: int
    sampling: str
    drop_last: bool = False

    @property
    def steps_per_epoch(self) -> int:
        return max(1, self.rows // self.batch_size) if self.drop_last else math.ceil(self.rows / self.batch_size)

    @property
    def short_size(self) -> int:
        """The rows in an epoch's last batch if it is short, else 0."""
        return 0 if self.drop_last or self.sampling == "replacement" else self.rows % self.batch_size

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


def scramble(word: Array) -> Array:
    """A bijection on uint32 in which each input bit flips each output bit half the time (MurmurHash3's finalizer)."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def fold(word: Array, *values: Array) -> Array:
    """A new pseudo-random word from `word` and each of `values`."""
    for value in values:
        word = scramble(word + GOLDEN) ^ value.astype(jnp.uint32)
    return scramble(word)


def permuted(index: Array, size: int, word: Array) -> Array:
    """Where the permutation of `range(size)` named by `word` sends each `index`.

    Each round turns the range by a random amount, lays most of it out as a grid, and shifts every column and then
    every row by its own random amount (a Feistel network). The few numbers that do not fit the grid wait a round.
    """
    # An even height lets odd permutations occur, and small grids need more rounds to forget their order.
    height = min(size, 2 * max(1, math.isqrt(size) // 2))
    width = size // height
    rounds = 24 if size < 64 else 12 if size < 1024 else 6 if size < 16384 else 4

    def shifted(value: Array, by: Array, side: int) -> Array:
        return jnp.minimum(value + by, value + by - np.uint32(side))  # unsigned, so this is the remainder

    def noise(line: Array, salt: Array, side: int) -> Array:
        return (scramble(line * GOLDEN + salt) >> 16) * np.uint32(side) >> 16

    def one_round(_: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        index, salt = carry
        index = shifted(index, _high_word(salt, np.uint32(size)), size)
        row, column = jax.lax.div(index, np.uint32(width)), jax.lax.rem(index, np.uint32(width))
        row = shifted(row, noise(column, salt, height), height)
        column = shifted(column, noise(row, ~salt, width), width)
        index = jnp.where(index < np.uint32(height * width), row * np.uint32(width) + column, index)
        return index, scramble(salt + GOLDEN)

    return jax.lax.fori_loop(0, rounds, one_round, (index.astype(jnp.uint32), word))[0].astype(jnp.int32)


def uniform_below(size: int, word: Array) -> Array:
    """A row number for each word: the top of a 64-bit fraction times `size`, so that no row is favoured."""
    high, low, scale = word, scramble(word + GOLDEN), np.uint32(size)
    middle = high * scale + _high_word(low, scale)
    return (_high_word(high, scale) + (middle < high * scale).astype(jnp.uint32)).astype(jnp.int32)


def _high_word(a: Array, b: np.uint32) -> Array:
    """The upper 32 bits of a * b, without 64-bit integers."""
    a1, a0, b1, b0 = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    cross = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (cross >> 16) + ((cross & 0xFFFF) + a0 * b1 >> 16)
