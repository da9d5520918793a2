"""Values to sweep over: log ranges, random and quasi-random trials, and starts that fill a box."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from gdjax.core.partition import Partition
from gdjax.prepare.axis import Axis
from gdjax.prepare.call import key_words, one_of
from gdjax.prepare.expand import MAX_RUNS
from gdjax.pytree import PyTree, as_count, as_number
from gdjax.rules.selection import spread

METHODS = ("sobol", "halton", "latin", "random")


def log_range(low: float, high: float, count: int) -> np.ndarray:
    """`count` values from `low` to `high`, each the same multiple of the last.

    >>> log_range(1e-3, 1, 4).tolist()
    [0.001, 0.01, 0.1, 1.0]
    """
    ends = [_bound(f"log_range's {name}", end, True) for name, end in (("low", low), ("high", high))]
    values = np.geomspace(ends[0], ends[1], as_count("log_range's count", count))
    return np.char.mod("%.13g", values).astype(float)  # so that 0.01 is not 0.009999999999999998


@dataclasses.dataclass(frozen=True)
class Uniform:
    """Values spread evenly from `low` to `high`. With `whole=True` they are integers, both ends included."""

    low: float
    high: float
    whole: bool = False

    def __post_init__(self) -> None:
        name, logarithmic = type(self).__name__, isinstance(self, LogUniform)
        low, high = (_bound(f"{name}'s {end}", getattr(self, end), logarithmic) for end in ("low", "high"))
        if not low < high:
            raise ValueError(f"{name}'s low must be below its high, but they are {low:g} and {high:g}.")
        if self.whole and (low % 1 or high % 1):
            raise ValueError(f"With whole=True, {name}'s ends must be whole numbers, but are {low:g} and {high:g}.")

    def at(self, shares: np.ndarray) -> np.ndarray:
        """The quantile function: the values that these shares of all draws lie below."""
        values = self._between(float(self.low), float(self.high) + self.whole, shares)
        return (
            (np.floor(values) if self.whole else values).clip(self.low, self.high).astype(int if self.whole else float)
        )

    def _between(self, low: float, high: float, shares: np.ndarray) -> np.ndarray:
        return low + (high - low) * shares


class LogUniform(Uniform):
    """Values from `low` to `high` whose logarithms are spread evenly: as many in each decade."""

    def _between(self, low: float, high: float, shares: np.ndarray) -> np.ndarray:
        return low * (high / low) ** shares


def random_axes(
    key: Array, trials: int, ranges: Mapping[str, Any], *, method: str = "sobol", dim: str = "trial"
) -> dict[str, Axis]:
    """An axis for each name in `ranges`. They move together, so a sweep over them has `trials` settings.

    No setting is drawn again while another has not been drawn as often.

    >>> random_axes(jax.random.key(0), 32, {"lr": LogUniform(1e-4, 1), "batch_size": [16, 64]})
    {'lr': Axis('lr', 32 values), 'batch_size': Axis('batch_size', 32 values)}

    Args:
        ranges: For each name, a `Uniform`, a `LogUniform`, or a list or dict of values to choose among.
        method: "sobol" and "halton" are scrambled sequences that cover the ranges more evenly than "random" does.
            "latin" puts one trial in each of `trials` slices of every range.
    """
    if not isinstance(ranges, Mapping) or not ranges:
        raise TypeError(f"ranges must be a dict such as {{'lr': gd.LogUniform(1e-4, 1)}}, but is {ranges!r:.80}.")
    shares = _unit_points(key, "trials", trials, len(ranges), method)
    ranges = {name: _as_range(name, choices) for name, choices in ranges.items()}
    draws = [_draws(choices, share) for choices, share in zip(ranges.values(), shares.T)]
    if all(isinstance(choices, Axis) or choices.whole for choices in ranges.values()):
        draws = _distinct(draws, [_possible_draws(choices) for choices in ranges.values()])
    return {name: _as_axis(name, choices, drawn, dim) for (name, choices), drawn in zip(ranges.items(), draws)}


def starts_in_box(
    key: Array,
    count: int,
    low: PyTree,
    high: PyTree,
    *,
    like: PyTree = None,
    log: PyTree = False,
    method: str = "sobol",
    name: str = "start",
) -> Axis:
    """An axis of `count` starts that fill the box from `low` to `high`. `method` is as in `random_axes`.

    The starts have the structure, shapes and dtypes of `like`, and each bound is a number, an array or a tree like
    it. Without `like`, dicts of bounds give dicts, and other bounds give one array. `log` is True, or a tree
    of flags like the bounds, for the entries that get as many starts in each decade.

    >>> starts_in_box(jax.random.key(0), 64, [-5, 0], [10, 15]).entry(0).shape
    (2,)
    """
    if any(isinstance(bound, Uniform) for bound in jax.tree.leaves((low, high))):
        raise TypeError("low and high are numbers, not ranges. For a log scale pass log=True, or log={'name': True}.")
    like = _like_bounds(low, high) if like is None else like
    partition = Partition.of(like)
    x = partition.trainable(like)
    leaves, treedef = jax.tree.flatten(x)
    if any(np.iscomplexobj(leaf) for leaf in leaves):
        raise TypeError("A box cannot hold complex parameters. Draw them with a start function and seeds=.")
    lows, highs = _corner("low", low, x), _corner("high", high, x)
    if (lows > highs).any():
        place = np.argmax(lows > highs)
        raise ValueError(f"low must not exceed high, but one entry has {lows[place]:g} and {highs[place]:g}.")
    logs = _corner("log", jax.tree.map(lambda flag: np.asarray(flag, float), log), x, 0.0) != 0
    if (lows[logs] <= 0).any():
        raise ValueError(f"On a log scale low must be above 0, but one entry has {lows[logs].min():g}.")
    shares = _unit_points(key, "count", count, len(lows), method)
    points = lows + (highs - lows) * shares
    points[:, logs] = lows[logs] * (highs[logs] / lows[logs]) ** shares[:, logs]
    pieces = np.split(points, np.cumsum([leaf.size for leaf in leaves])[:-1], axis=1)
    stack = jax.tree.unflatten(treedef, [piece.reshape(len(points), *a.shape) for piece, a in zip(pieces, leaves)])
    buffers: list[Any] = [
        np.broadcast_to(buffer, (len(points), *np.shape(buffer))) for buffer in partition.buffers(like)
    ]
    return Axis.stacked(name, partition.join(stack, buffers))


def _bound(name: str, value: Any, logarithmic: bool) -> float:
    least, wanted = (0, "finite and above 0 (a value, not an exponent)") if logarithmic else (-np.inf, "finite")
    if np.ndim(value):
        raise TypeError(f"{name} must be one number, but is {value!r:.80}.")
    return float(as_number(name, value, lambda v: (v > least) & (v < np.inf), wanted))


def _as_range(name: str, choices: Any) -> Uniform | Axis:
    if isinstance(choices, tuple):
        raise TypeError(f"ranges[{name!r}] is a tuple. For a range use gd.Uniform{choices!r:.60}, for choices a list.")
    return choices if isinstance(choices, Uniform) else Axis(name, choices)


def _draws(choices: Uniform | Axis, shares: np.ndarray) -> np.ndarray:
    """Values of a range, or places in a list."""
    if isinstance(choices, Uniform):
        return choices.at(shares)
    return (shares * len(choices)).astype(int).clip(max=len(choices) - 1)


def _possible_draws(choices: Uniform | Axis) -> range:
    return range(int(choices.low), int(choices.high) + 1) if isinstance(choices, Uniform) else range(len(choices))


def _distinct(draws: list[np.ndarray], possible: list[range]) -> list[np.ndarray]:
    """The draws, with each repeated combination replaced by the next unused one. Later trials change no earlier one."""
    total = math.prod(map(len, possible))
    strides = [math.prod(map(len, possible[place + 1 :])) for place in range(len(possible))]
    # Python's integers, since the number of combinations can pass 2**64.
    codes: Any = sum(
        (drawn.astype(object) - each.start) * stride for drawn, each, stride in zip(draws, possible, strides)
    )
    following: dict[int, int] = {}  # for each used combination, a later one with none unused between them
    chosen = []
    for code in codes:
        if len(following) == total:
            following.clear()
        passed = []
        while code in following:
            passed.append(code)
            code = following[code]
        following.update(dict.fromkeys([*passed, code], (code + 1) % total))
        chosen.append(code)
    codes = np.array(chosen, object)
    return [(codes // stride % len(each) + each.start).astype(int) for each, stride in zip(possible, strides)]


def _as_axis(name: str, every: Uniform | Axis, picks: np.ndarray, dim: str) -> Axis:
    if isinstance(every, Uniform):
        return Axis(name, picks, dim=dim)
    axis = Axis(name, [every.entry(pick) for pick in picks], dim=dim)
    axis.labels = every.labels[picks]
    return axis


def _like_bounds(low: PyTree, high: PyTree) -> PyTree:
    if isinstance(low, Mapping) and isinstance(high, Mapping) and set(low) == set(high):
        return {name: _like_bounds(low[name], high[name]) for name in low}
    try:
        return np.zeros(np.broadcast_shapes(np.asarray(low, float).shape, np.asarray(high, float).shape))
    except (TypeError, ValueError):
        raise ValueError(
            f"low and high must have one shape, but are {low!r:.60} and {high!r:.60}. Or pass like=parameters."
        ) from None


def _corner(name: str, bound: PyTree, x: PyTree, default: float = np.nan) -> np.ndarray:
    """The bound on every entry of `x`, as one vector."""

    def entries(leaf: Any, given: Any) -> np.ndarray:
        values = as_number(name, given, np.isfinite, "finite, and given for every parameter")
        try:
            return np.broadcast_to(values, leaf.shape).ravel()
        except ValueError:
            raise ValueError(f"{name} has shape {values.shape}, which does not fit {leaf.shape}.") from None

    return np.concatenate(jax.tree.leaves(jax.tree.map(entries, x, spread(name, bound, x, default))))


def _unit_points(key: Array, name: str, count: int, size: int, method: str) -> np.ndarray:
    """`count` points in the unit cube of `size` dimensions."""
    from scipy.stats import qmc

    words = np.asarray(key_words("The first argument", key))
    one_of("method", method, METHODS)
    if (count := as_count(name, count)) > MAX_RUNS:
        raise MemoryError(f"{name} is {count:,}, and the limit is {MAX_RUNS:,} runs.")
    rng = np.random.default_rng(words)
    if method == "random":
        return rng.random((count, size))
    if method == "sobol":
        if size > qmc.Sobol.MAXDIM:
            raise ValueError(f"Sobol points have at most {qmc.Sobol.MAXDIM:,} entries, not {size:,}. Use 'latin'.")
        return qmc.Sobol(size, rng=rng).random_base2((count - 1).bit_length())[:count]
    return (qmc.Halton if method == "halton" else qmc.LatinHypercube)(size, rng=rng).random(count)
