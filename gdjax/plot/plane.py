"""Figures in the plane of a problem that has two parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import jax
import matplotlib
import numpy as np
from jax import Array
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from gdjax.compile.mapping import map_runs
from gdjax.compile.standalone import compiled
from gdjax.core.partition import Partition
from gdjax.engine.mesh import without_mesh
from gdjax.plot import canvas
from gdjax.plot.pivot import checked, line_label
from gdjax.pytree import PyTree, real_dtype, unflatten
from gdjax.results.minima.listing import Minima
from gdjax.results.runs import Runs
from gdjax.results.table import require_recorded
from gdjax.results.vectors import as_vectors, entry_names, floats
from gdjax.run.metrics import measure
from gdjax.run.result import Result
from gdjax.run.status import Status
from gdjax.run.step import begin
from gdjax.search.ranking import objective_axis

MAX_PATHS, MAX_POINTS = 200, 100_000
MAX_MARKERS = 1000  # over all the paths, unless they are asked for
GRID, LEVELS = 120, 18
PALETTE = [colour for place, colour in enumerate(matplotlib.color_sequences["tab10"]) if place != 7]  # 7 is grey


@without_mesh()
def paths(
    runs: Runs | Result | Mapping[str, Result],
    loss: Callable[[PyTree], Any] | None = None,
    ax: Axes | None = None,
    *,
    box: tuple[Any, Any] | None = None,
    markers: bool | None = None,
) -> Axes:
    """Each run's path, from a hollow point to a full one, or to a cross if it failed. Needs `record_params=True`.

    Args:
        runs: A table, a result, or a dict from label to result.
        loss: A function of the parameters alone, whose contours are drawn. A table that was not loaded knows its own.
        box: The corners to show, as (low, high). By default it holds every run that did not fail, and every start.
        markers: Puts a dot at each recorded step, which shows how long the steps are. By default, if there are few.
    """
    labelled = _labelled(runs)
    tracks = []
    for _, result in labelled:
        require_recorded("params", list(result.history))
        tracks.append(_pairs(result.history["params"])[~np.isnan(result.history["step"])])
    failed = [bool(result.status >= Status.DIVERGED) for _, result in labelled]
    low, high = _corners(box, np.concatenate([track[:1] if out else track for track, out in zip(tracks, failed)]))
    params = labelled[0][1].params
    height = _height(runs, loss, params)
    ax = canvas.axes_or_new(ax)
    if height is not None:
        _draw_contours(ax, height, Partition.of(params).trainable(params), low, high)
    labels = list(dict.fromkeys(label for label, _ in labelled))
    colours = dict(zip(labels, canvas.colours(len(labels), False)))
    unnamed = set(labels if len(labels) <= canvas.LEGEND_ENTRIES else ())
    dotted = sum(map(len, tracks)) <= MAX_MARKERS if markers is None else markers
    style: dict[str, Any] = {"linewidth": 1.2, "marker": "." if dotted else "", "markersize": 4}
    for (label, _), track, out in zip(labelled, tracks, failed):
        line = ax.plot(*track.T, color=colours[label], label=label or None if label in unnamed else None, **style)
        colours[label] = colour = line[0].get_color()
        unnamed.discard(label)
        ax.plot(*track[0], "o", color=colour, markerfacecolor="white", markersize=4)
        ax.plot(*track[-1], "x" if out else "o", color=colour, markersize=5)
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), **_axis_labels(params))
    canvas.add_legend(ax)
    return ax


@without_mesh()
def basins(runs: Runs, minima: Minima | None = None, ax: Axes | None = None, **again: Any) -> Axes:
    """Each start, in the colour of the minimum that it led to. Stars mark the minima, and grey what was left out.

    Starts from two axes, one for each parameter, fill a grid. `minima` is by default `runs.minima()`, and a loaded
    table takes its functions and data `again`.
    """
    params = checked(runs)[0].params
    _pairs(runs[:1].params)
    if settings := [name for name in runs.coords.varying() if name not in runs.coords.restarts]:
        raise ValueError(f"Each value of {settings[0]!r} has its own basins. Select one: runs.sel({settings[0]}=...).")
    minima = runs.minima(**again) if minima is None else minima
    if not isinstance(minima, Minima) or len(minima.of_run) != len(runs):
        raise ValueError("minima must be what minima() returned for these same runs.")
    starts, ax = _starts(runs, again), canvas.axes_or_new(ax)
    shown = min(len(minima), len(PALETTE))
    shades = ListedColormap(["0.85", *PALETTE[:shown], "0.35"])
    style: dict[str, Any] = {"cmap": shades, "vmin": -1.5, "vmax": shown + 0.5, "rasterized": True}
    number = minima.of_run.clip(max=shown)
    (xs, column), (ys, row) = (np.unique(side, return_inverse=True) for side in starts.T)
    if min(len(xs), len(ys)) > 1 and len(xs) * len(ys) == len(runs):
        grid = np.full((len(ys), len(xs)), np.nan)
        grid[row, column] = number
        ax.pcolormesh(xs, ys, grid, shading="nearest", **style)
    else:
        some = slice(None, None, -(-len(runs) // MAX_POINTS))
        ax.scatter(
            starts[some, 0],
            starts[some, 1],
            c=number[some],
            s=np.clip(3e4 / len(number[some]), 1, 30),
            linewidths=0,
            **style,
        )
    for place, point in enumerate(_pairs(runs[minima.run[:shown]].params) if shown else ()):
        label = f"loss {minima.loss[place]:.4g}: {_share(minima.counts[place], len(runs))}"
        ax.plot(*point, "*", color=PALETTE[place], markeredgecolor="black", markersize=13, label=label)
    for count, colour, words in (
        ((number == shown).sum(), "0.35", "higher minima"),
        ((number < 0).sum(), "0.85", "none"),
    ):
        if count:
            ax.plot([], [], "s", color=colour, label=f"{words}: {_share(count, len(runs))}")
    ax.set(**_axis_labels(params))
    canvas.add_legend(ax, loc="upper left", bbox_to_anchor=(1.01, 1), borderaxespad=0, frameon=False)
    return ax


def _share(count: int, total: int) -> str:
    return f"{100 * count / total:.3g}%"


def _labelled(runs: Runs | Result | Mapping[str, Result]) -> list[tuple[str, Result]]:
    if isinstance(runs, Result):
        return [("", runs)]
    if isinstance(runs, Mapping) and runs and all(isinstance(result, Result) for result in runs.values()):
        return [(canvas.literal(label), result) for label, result in runs.items()]
    table = checked(runs)
    if len(table) > MAX_PATHS:
        raise ValueError(f"{len(table):,} paths are too many to see. Select at most {MAX_PATHS}, as in runs[:20].")
    names = [name for name in table.coords.varying() if name != "seed" and name not in table.coords.restarts]
    return [(line_label(table.coords, run, names), result) for run, result in enumerate(table)]


def _pairs(stack: PyTree) -> np.ndarray:
    """Two columns from parameters that have a first axis. One complex number counts as two."""
    arrays = [array for _, array in floats(stack)]
    points = as_vectors(arrays, arrays[0].shape[:1]).astype(float)
    if points.shape[1] != 2:
        raise ValueError(f"This figure needs a problem with two parameters, but this one has {points.shape[1]:,}.")
    return points


def _axis_labels(params: PyTree) -> dict[str, str]:
    return dict(zip(("xlabel", "ylabel"), map(canvas.literal, entry_names(params))))


def _corners(box: tuple[Any, Any] | None, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    if box is not None:
        low, high = (np.broadcast_to(np.asarray(corner, float), 2) for corner in box)
        if not (np.isfinite([low, high]).all() and (low < high).all()):
            raise ValueError(f"box must be finite corners (low, high), with low below high, but is {box!r:.80}.")
        return low, high
    points = points[np.isfinite(points).all(axis=1)]
    low, high = (points.min(axis=0), points.max(axis=0)) if len(points) else (np.zeros(2), np.zeros(2))
    margin = 0.15 * np.where(high > low, high - low, (high - low).max() or 1)
    return low - margin, high + margin


def _height(runs: Any, loss: Callable[[PyTree], Any] | None, params: PyTree) -> Callable[[PyTree], Any] | None:
    """The loss as a function of what trains, if it is known and is the same for every run."""
    partition = Partition.of(params)
    buffers = partition.buffers(params)
    if loss is not None:
        return lambda x: loss(partition.join(x, buffers))
    if not isinstance(runs, Runs) or runs.loaded or objective_axis(runs.coords, ()):
        return None
    problem = runs.problem(0)
    # A pass over streamed data for each point would take too long, and with model state the surface keeps changing.
    if problem.streamed or problem.config.moves_buffers:
        return None
    return lambda x: measure(problem, x, buffers, ["loss"])["loss"]


def _draw_contours(ax: Axes, height: Callable[[PyTree], Any], like: PyTree, low: np.ndarray, high: np.ndarray) -> None:
    xs, ys = np.meshgrid(*np.linspace(low, high, GRID).T)
    points = np.stack([xs.ravel(), ys.ravel()], axis=1)
    points = points.astype(real_dtype(like))

    def heights(points: Array) -> Array:
        return jax.lax.map(lambda point: height(unflatten(point, like)), points, batch_size=GRID)

    values = np.asarray(compiled(heights, points)(points), float)
    if values.ndim > 1:
        raise ValueError(f"loss must return one number, but returns shape {values.shape[1:]}.")
    finite = values[np.isfinite(values)]
    # Levels by rank, and closer near the floor, suit a loss of any scale or sign.
    levels = np.unique(np.quantile(finite, np.linspace(0.04, 0.98, LEVELS) ** 2)) if len(finite) else finite
    if len(levels) > 1:
        ax.contour(xs, ys, np.ma.masked_invalid(values.reshape(xs.shape)), levels, colors="0.75", linewidths=0.7)


def _starts(runs: Runs, again: Mapping[str, Any]) -> np.ndarray:
    """Where each run began, made again from the call, since a table keeps only where they ended."""
    starts = np.empty((len(runs), 2))
    with jax.enable_x64(runs.provenance["x64"]):
        for job, rows, places, _ in runs.by_job(**again):
            starts[places] = _pairs(map_runs(lambda given: begin(*given).x, job, (job.problem, job.origin), rows))
    return starts
