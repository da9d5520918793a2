"""Pads an axis of data sets to a few lengths, so that each length needs no program of its own."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.data.arrays import Padded, as_arrays, count_rows, is_listed_array
from gdjax.prepare.axis import Axis, Swept
from gdjax.prepare.call import Keywords, with_wrapped_functions
from gdjax.prepare.sources import collected
from gdjax.pytree import PyTree
from gdjax.run.objective import SumOfSquares
from gdjax.split.padding import on_padded

FEWEST_LENGTHS = 3  # uneven folds have two, and are so few that a second program costs less than the padding
MOST_PADDED = 4  # times the real rows of the data sets that share a program
FREE_ROWS = 2**18  # padded rows whose steps take about as long as another program takes to compile


class Padding(NamedTuple):
    """A call's `data` and `val_data` as `Padded`."""

    data: Keywords
    lengths: dict[int, set[int]]  # for each padded length, the real ones

    def masking(self, call: Keywords) -> Keywords:
        """The keywords of a cell, with a loss and metrics that take padded rows."""
        paired = call["has_aux"] or call.get("model_state") is not None

        def wrap(function: Callable[..., Any]) -> Callable[..., Any]:
            def residuals(output: PyTree) -> PyTree:
                gives = isinstance(call["loss"], SumOfSquares) and function is call["loss"].residuals
                return (output[0] if paired else output) if gives else None

            @functools.wraps(function)
            def masked(*args: Any, **keywords: Any) -> Any:
                *others, batch = args
                if not isinstance(batch, Padded):  # as when an analysis gives it one row
                    return function(*args, **keywords)
                lengths = self.lengths.get(len(batch.length), ())
                return on_padded(lambda rows: function(*others, rows, **keywords), batch, lengths, residuals)

            return masked

        return with_wrapped_functions(call, wrap)


def padding_of(call: Keywords) -> Padding | None:
    """None unless each step takes a whole data set, and an axis lists data sets of several lengths."""
    given = {name: call[name] for name in ("data", "val_data") if call[name] is not None}
    axes = [axis for leaf in jax.tree.leaves(given) if isinstance(leaf, Swept) for axis in leaf.axes]
    if call["batch_size"] is not None or call["chunk_size"] is not None or len({axis.dim for axis in axes}) != 1:
        return None
    if all(
        isinstance(leaf, Axis) and leaf.entries is None for leaf in jax.tree.leaves(given) if isinstance(leaf, Swept)
    ):
        return None
    sets = {name: _data_sets(tree, name) for name, tree in given.items()}
    lengths = {name: [count_rows(each, name) for each in entries] for name, entries in sets.items()}
    if all(len(set(each)) < FEWEST_LENGTHS for each in lengths.values()):
        return None
    padding = Padding({}, collections.defaultdict(set))
    for name, tree in given.items():
        targets = _padded_lengths(lengths[name])
        for length, target in targets.items():
            padding.lengths[target].add(length)
        entries = [_padded(each, length, targets[length]) for each, length in zip(sets[name], lengths[name])]
        swept = tuple(leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Swept))
        padding.data[name] = _Listed(entries, swept) if swept else entries[0]
    return padding


class _Listed(Swept):
    """A value for each place along the one dimension of some axes."""

    def __init__(self, entries: list[Any], swept: tuple[Swept, ...]) -> None:
        self._entries, self._axes = entries, [axis for each in swept for axis in each.axes]

    @property
    def axes(self) -> list[Axis]:
        return self._axes

    def at(self, places: Mapping[str, int]) -> Any:
        return self._entries[places[self._axes[0].dim]]


def _data_sets(tree: PyTree, name: str) -> list[PyTree]:
    """The arrays that `tree` stands for at each place along its dimension; or one set, if it holds no axis."""
    leaves, treedef = jax.tree.flatten(tree, is_listed_array)
    axis = next((leaf.axes[0] for leaf in leaves if isinstance(leaf, Swept)), None)
    places = [{}] if axis is None else [{axis.dim: place} for place in range(len(axis))]
    sets = (treedef.unflatten(leaf.at(at) if isinstance(leaf, Swept) else leaf for leaf in leaves) for at in places)
    return [as_arrays(collected(each), name) for each in sets]


def _padded_lengths(lengths: list[int]) -> dict[int, int]:
    """The length to pad each to. One row stays alone, since JAX traces an axis of length 1 in another way."""
    targets, target, real, padded = {}, 0, 0, 0
    for length, count in sorted(collections.Counter(lengths).items(), reverse=True):
        real, padded = real + count * length, padded + count * target
        if not target or length == 1 or padded > max(MOST_PADDED * real, FREE_ROWS):
            target, real, padded = length, count * length, count * length
        targets[length] = target
    return targets


def _padded(rows: PyTree, length: int, target: int) -> Padded:
    repeated = np.arange(target) % length
    return Padded(jax.tree.map(lambda array: np.asarray(array)[repeated], rows), np.full(target, length, np.int32))
