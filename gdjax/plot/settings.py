"""Final values against one axis, or two."""

from __future__ import annotations

from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize

from gdjax.plot import canvas
from gdjax.plot.pivot import Pivot, checked, line_axes, line_label, others, pivot, value_label
from gdjax.prepare.coordinates import ABSENT, Names
from gdjax.results.runs import Runs

MAX_LINES, MAX_CELLS = 64, 10_000_000
NUMBERED_SIDE = 8  # cells, up to which each has room for its number
OUTLYING = 8  # times the median's distance from the best, beyond which a cell is off the colour scale


def against(
    runs: Runs, x: str, metric: str | None = None, by: Names = None, ax: Axes | None = None, *, over: Names = "seed"
) -> Axes:
    """A metric against the axis `x`: its mean over `over`, with one standard error either side.

    There is a line for each value of `by`, at the best value of any other axis. A cross along the top marks a
    setting in which a run failed, and a pruned setting is a hollow point at the value that it had reached.
    """
    runs = _having(runs, x)
    coords, (labels, places) = runs.coords, runs.coords.levels(x)
    free = others(coords, [x], over)
    lines = line_axes(coords, by, free)
    companions = [name for name in coords.named(x) if name in coords.varying() and name != x]  # in a random search
    table = pivot(runs, [*lines, x, *companions], metric, over)
    line = np.unique(coords.families(lines)[table.run], return_inverse=True)[1]
    if (count := int(line.max()) + 1) > MAX_LINES:
        raise ValueError(f"{', '.join(lines)} would make {count:,} lines. Name fewer in by=, or average with over=.")
    quantity, ax = labels.dtype.kind in "iuf", canvas.axes_or_new(ax)
    position = (labels if quantity else np.arange(len(labels))).astype(float)[places[table.run]]
    named = canvas.thinned(count, canvas.LEGEND_ENTRIES)
    for number, colour in enumerate(canvas.colours(count, len(lines) == 1 and coords.is_quantity(lines[0]))):
        own = np.flatnonzero(line == number)
        label = line_label(coords, table.run[own[0]], lines) if number in named else None
        style = {"color": colour, "label": label or None, "linestyle": "-" if quantity and not companions else ""}
        _draw_line(ax, position[own], table, own, style, canvas.cross_height(number % canvas.CROSS_ROWS))
    if table.failed.any():
        ax.plot([], [], "x", color="black", label="failed")
    if table.pruned.any():
        ax.plot([], [], "o", color="black", markerfacecolor="none", markersize=4, label="pruned")
    if not quantity:
        canvas.label_ticks(ax.xaxis, labels, slant=True)
    elif canvas.is_geometric(labels):
        ax.set_xscale("log")
    elif labels[0] == 0 and canvas.is_wide(labels) and (len(labels) == 3 or canvas.is_geometric(labels[1:])):
        ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(labels[1])), linscale=0.9)  # 0, a decade further on
        ax.autoscale_view(scaley=False)
    rows_of_crosses = min(count, canvas.CROSS_ROWS) if table.failed.any() else 0
    _fit_height(ax, table, rows_of_crosses)
    ax.set(xlabel=canvas.literal(x), ylabel=value_label(runs, metric, [x, *lines], over))
    canvas.add_legend(ax, rows_of_crosses)
    return ax


def heatmap(
    runs: Runs, x: str, y: str, metric: str | None = None, ax: Axes | None = None, *, over: Names = "seed"
) -> Axes:
    """A metric over the axes `x` and `y`: its mean over `over`, at the best value of any other axis.

    A star marks the best setting, a cross one in which a run failed, and a dot one that was pruned.
    """
    runs = _having(_having(runs, x), y)
    if runs.coords.dims[x] == runs.coords.dims[y]:
        raise ValueError(f"{x!r} and {y!r} move together, so they form no grid. Use gd.plot.against for each.")
    (xs, columns), (ys, rows) = runs.coords.levels(x), runs.coords.levels(y)
    if len(xs) * len(ys) > MAX_CELLS:
        raise ValueError(f"{x!r} and {y!r} would make {len(xs) * len(ys):,} cells. Select fewer values first.")
    table = pivot(runs, [x, y], metric, over)
    column, row, grid = columns[table.run], rows[table.run], np.full((len(ys), len(xs)), np.nan)
    grid[row, column] = np.where(table.pruned, np.nan, table.mean)
    ax, sign = canvas.axes_or_new(ax), runs.signs.get(metric or "loss") or 1
    norm, extend = _colour_scale(grid, sign)
    shades = matplotlib.colormaps["viridis" if sign == -1 else "viridis_r"].with_extremes(bad="0.88")
    shown = grid.clip(min=grid[grid > 0].min()) if isinstance(norm, LogNorm) and (grid == 0).any() else grid
    image = ax.imshow(shown, shades, norm, aspect="auto", origin="lower")
    ax.figure.colorbar(image, ax=ax, label=value_label(runs, metric, [x, y], over), extend=extend)
    if max(grid.shape) <= NUMBERED_SIDE:
        for j, i in np.argwhere(np.isfinite(grid)):
            ink = "black" if shades(norm(shown[j, i]))[1] > 0.55 else "white"
            ax.text(i, j - 0.25, f"{grid[j, i]:.3g}", color=ink, ha="center", va="center", fontsize="x-small")
    size = float(np.clip(160 / max(grid.shape), 1, 7))
    for marked, marker, colour, label in (
        (table.failed > 0, "x", canvas.FAILURE, "failed"),
        (table.pruned, ".", "0.4", "pruned"),
        (table.rank == 0, "*", "black", "best"),
    ):
        if marked.any():
            ax.plot(column[marked], row[marked], marker, color=colour, label=label, ms=10 if marker == "*" else size)
    canvas.label_ticks(ax.xaxis, xs, slant=True)
    canvas.label_ticks(ax.yaxis, ys)
    ax.set(xlabel=canvas.literal(x), ylabel=canvas.literal(y))
    canvas.add_legend(ax, loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False, borderaxespad=0)
    return ax


def _colour_scale(grid: np.ndarray, sign: int) -> tuple[Normalize, str]:
    """A scale that a few hopeless settings do not use up, and the end at which they run off it."""
    values = grid[np.isfinite(grid)]
    if not len(values):
        return Normalize(0, 1), "neither"
    wide = canvas.is_wide(values)
    values = values[values > 0] if wide else values
    costs = sign * (np.log(values) if wide else values)
    usual = np.median(costs) - costs.min()
    within = costs - costs.min() <= (OUTLYING * usual or np.inf)
    extend = "neither" if within.all() else "max" if sign > 0 else "min"
    return (LogNorm if canvas.is_wide(values[within]) else Normalize)(
        values[within].min(), values[within].max()
    ), extend


def _having(runs: Runs, name: str) -> Runs:
    """The runs that the axis applies to."""
    applies = checked(runs).coords.levels(name)[1] != ABSENT
    if not applies.any():
        raise ValueError(f"The axis {name!r} applies to none of these runs.")
    return runs if applies.all() else runs[applies]


def _draw_line(ax: Axes, x: np.ndarray, table: Pivot, own: np.ndarray, style: dict[str, Any], height: float) -> None:
    mean, error, pruned = table.mean[own], table.error[own], table.pruned[own]
    finished = np.where(pruned, np.nan, mean)
    colour = ax.plot(x, finished, marker="o", markersize=4, **style)[0].get_color()
    if style["linestyle"]:
        ax.fill_between(x, finished - error, finished + error, color=colour, alpha=0.2, linewidth=0)
    else:
        ax.vlines(x, finished - error, finished + error, color=colour, alpha=0.5)
    if pruned.any():
        ax.plot(x[pruned], mean[pruned], "o", color=colour, markerfacecolor="none", markersize=4)
    if (failed := table.failed[own] > 0).any():
        ax.plot(x[failed], np.full(failed.sum(), height), "x", color=colour, transform=ax.get_xaxis_transform())


def _fit_height(ax: Axes, table: Pivot, rows_of_crosses: int) -> None:
    """Sets the y limits, with room for crosses above. On a log scale a band may go below 0, so means set the bottom."""
    if canvas.is_wide(table.mean):
        ax.set_yscale("log")
        positive = table.mean[table.mean > 0]
        margin = (positive.max() / positive.min()) ** 0.06
        ax.set_ylim(positive.min() / margin, positive.max() * margin)
    if rows_of_crosses:
        scale = ax.yaxis.get_transform()
        low, high = scale.transform(np.array(ax.get_ylim()))
        ax.set_ylim(top=scale.inverted().transform(np.array([high + 0.036 * rows_of_crosses * (high - low)]))[0])
