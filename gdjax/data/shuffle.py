"""Keyed hashes and permutations of row numbers, which need no sort and no memory."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

GOLDEN = np.uint32(0x9E3779B9)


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

    A Feistel network permutes a grid just larger than `size`. An index that lands outside goes through again.
    """
    # Even sides let odd permutations occur, and small grids need more rounds to forget their order.
    height = max(4, 2 * math.ceil(math.sqrt(size) / 2))
    width = max(4, 2 * math.ceil(size / height / 2))
    double_rounds = 12 if size < 256 else 6 if size < 16384 else 3

    def shifted(value: Array, by: Array, salt: Array, side: int) -> Array:
        noise = scramble(by * GOLDEN + salt)
        value = value + ((noise >> 16) * np.uint32(side) >> 16)
        return jnp.minimum(value, value - np.uint32(side))  # unsigned, so this is the remainder

    def double_round(number: Array, cell: tuple[Array, Array]) -> tuple[Array, Array]:
        salt = fold(word, jnp.asarray(number))
        row = shifted(cell[0], cell[1], salt, height)
        return row, shifted(cell[1], row, ~salt, width)

    def walk(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        index, pending = carry
        cell = jax.lax.div(index, np.uint32(width)), jax.lax.rem(index, np.uint32(width))
        row, column = jax.lax.fori_loop(0, double_rounds, double_round, cell)
        index = jnp.where(pending, row * np.uint32(width) + column, index)
        return index, index >= np.uint32(size)

    start = index.astype(jnp.uint32), jnp.ones(index.shape, bool)
    return jax.lax.while_loop(lambda carry: carry[1].any(), walk, start)[0].astype(jnp.int32)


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
