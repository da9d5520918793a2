"""What every figure shares: its Axes, text, scales, colours and legend."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes

from gdjax.prepare.coordinates import plain
from gdjax.run.result import format_value

WIDE = 30  # the ratio of largest to smallest, above which a scale is logarithmic
LEGEND_ENTRIES, TICKS = 12, 12
CROSS_ROWS = 6  # along the top, which mark failures
FAILURE = "crimson"


def axes_or_new(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(f"ax must be one matplotlib Axes, but is {ax!r:.80}.")
    return ax


def literal(text: Any) -> str:
    """A user's text, escaped so that matplotlib neither typesets it nor, for a leading underscore, hides it."""
    escaped = str(text).replace("$", r"\$")
    return " " + escaped if escaped.startswith("_") else escaped


def is_wide(values: Any) -> bool:
    """Whether a logarithmic scale suits these values. A loss that reaches exactly 0 does not rule it out."""
    finite = np.asarray(values, float)[np.isfinite(values)]
    positive = finite[finite > 0]
    return bool(len(positive) and finite.min() >= 0 and positive.max() > WIDE * positive.min())


def is_geometric(values: np.ndarray) -> bool:
    """Whether rising values are spaced more evenly in their logarithms."""
    if len(values) < 3 or not 0 < values[0] <= values[-1] < np.inf:
        return False
    evenly, middle = np.linspace(0, 1, len(values)), np.asarray(values, float)
    off = [abs((v - v[0]) / (v[-1] - v[0]) - evenly).mean() for v in (np.log(middle), middle)]
    return bool(off[0] < off[1] and values[-1] >= 8 * values[0])


def colours(count: int, graded: bool) -> list[Any]:
    """A run of one colour map for sizes, and else None, which leaves the choice to the Axes' own cycle."""
    if graded and count > 3:
        return list(matplotlib.colormaps["viridis"](np.linspace(0, 0.92, count)))
    return list(matplotlib.colormaps["turbo"](np.linspace(0, 1, count))) if count > 10 else [None] * count


def thinned(count: int, most: int) -> range:
    return range(0, count, math.ceil(count / most) or 1)


def label_ticks(axis: Any, labels: Sequence[Any] | np.ndarray, slant: bool = False) -> None:
    """Ticks at 0, 1, 2, ... that show `labels`: every name, but only some of many numbers."""
    places = thinned(len(labels), 4 * TICKS if isinstance(labels[0], str) else TICKS)
    texts = [literal(format_value(plain(labels[place]))) for place in places]
    crowded = slant and len(texts) * max(map(len, texts)) > 50
    axis.set_ticks(places, texts, **({"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if crowded else {}))


def cross_height(row: int) -> float:
    """The height of a row of crosses, as a share of the Axes' height."""
    return 0.98 - 0.03 * row


def add_legend(ax: Axes, rows_of_crosses: int = 0, **options: Any) -> None:
    """Adds a legend, by default in the emptiest place below the rows of crosses, which it must not hide."""
    if ax.get_legend_handles_labels()[0]:
        room = (0, 0, 1, cross_height(rows_of_crosses - 1) - 0.02 if rows_of_crosses else 1)
        ax.legend(**{"fontsize": "small", "loc": "best", "bbox_to_anchor": room, **options})
