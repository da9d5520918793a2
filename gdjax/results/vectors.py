"""`flatten` and `unflatten` on the host, for trees whose arrays may have a first axis of runs."""

from __future__ import annotations

import math
from typing import Any

import jax
import numpy as np

from gdjax.pytree import PyTree, real_dtype


def floats(tree: PyTree) -> list[tuple[Any, Any]]:
    """The arrays of real or complex floats, each with its path."""
    pairs = [
        (path, a) for path, a in jax.tree.leaves_with_path(tree) if isinstance(a, jax.Array | np.ndarray | np.generic)
    ]
    return [(path, a) for path, a in pairs if jax.numpy.issubdtype(a.dtype, np.inexact)]


def as_vectors(tree: PyTree, leading: tuple[int, ...]) -> np.ndarray:
    """Every number of `tree`, whose arrays begin with these axes. A complex array gives real, then imaginary parts."""
    flat = [np.reshape(array, (*leading, -1)) for array in map(np.asarray, jax.tree.leaves(tree))]
    parts = [part for array in flat for part in ((array.real, array.imag) if np.iscomplexobj(array) else (array,))]
    return np.concatenate([part.astype(real_dtype(parts), copy=False) for part in parts], axis=-1)


def from_vectors(vectors: np.ndarray, like: PyTree) -> PyTree:
    """The inverse of `as_vectors`. `like` has no leading axes, and the dtype is that of `vectors`."""
    end = 0

    def take(leaf: Any) -> np.ndarray:
        nonlocal end
        start, end = end, end + math.prod(leaf.shape)
        return vectors[..., start:end].reshape(vectors.shape[:-1] + leaf.shape)[()]

    return jax.tree.map(lambda leaf: take(leaf) + 1j * take(leaf) if np.iscomplexobj(leaf) else take(leaf), like)


def entry_names(tree: PyTree) -> list[str]:
    """A name for each entry of `as_vectors`, such as "w[0]" or "z.real"."""
    names = []
    for path, array in floats(tree):
        stem = jax.tree_util.keystr(path, simple=True, separator=".")
        stem = stem if stem[:1].isalpha() else f"params{jax.tree_util.keystr(path)}"
        entries = [f"{stem}{list(index) or ''}" for index in np.ndindex(array.shape)]
        names += [f"{e}.{part}" for part in ("real", "imag") for e in entries] if np.iscomplexobj(array) else entries
    return names
