"""Recorded values against the step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from gdjax.plot import canvas
from gdjax.plot.pivot import checked, line_axes, line_label, others, pivot, value_label
from gdjax.prepare.call import one_of
from gdjax.prepare.coordinates import Names
from gdjax.pytree import PyTree
from gdjax.results.runs import Runs
from gdjax.results.table import require_recorded
from gdjax.run.result import Result, flat_entries
from gdjax.run.status import Status

MAX_LINES, MAX_CROSSES = 32, 200
HEADROOM = 100  # times the highest first value, above which a run that blows up leaves the picture


def curves(
    runs: Runs | Result,
    metric: str | None = None,
    by: Names = None,
    ax: Axes | None = None,
    *,
    over: Names = "seed",
    label: str | None = None,
    x: str = "step",
) -> Axes:
    """A recorded value against the step, for one `Result` or a table. `label` goes before each line's own.

    Each line is the median over `over`, in a band that holds the middle 80% of the runs. There is one for each value
    of `by`, at the best value of any other axis. A run that finished early keeps its last value in the median, and
    one that failed leaves it at a cross. The default is the loss, and for a `Result` its `val_loss` too.
    For a table, `x="epoch"` counts passes over the data in place of steps, so that batch sizes compare. One entry
    of a metric that is a tree is named like "norms/w".
    """
    one_of("x", x, ("step",) if isinstance(runs, Result) else ("step", "epoch"))
    if metric == "params":
        raise ValueError("curves draws numbers. For the parameters' path, use gd.plot.paths.")
    beside = ["val_loss"] if metric is None else []
    metric, heading = metric or "loss", None
    if isinstance(runs, Result):
        shown = [metric, *(name for name in beside if name in runs.history)]
        lines_of = {
            key: v for name in shown for key, v in _entries(name, list(runs.history), runs.history.get, 1).items()
        }
        failed = np.atleast_1d(np.asarray(runs.status) >= Status.DIVERGED)
        ax, ylabel, drawn = canvas.axes_or_new(ax), canvas.literal(metric), []
        for name, values in lines_of.items():
            steps, values = (np.atleast_2d(np.asarray(each, float)) for each in (runs.history["step"], values))
            text = ", ".join(filter(None, [label, name if len(lines_of) > 1 else None]))
            drawn.append(_draw_band(ax, steps, values, failed, {"label": canvas.literal(text) or None}))
    else:
        entries = _entries(metric, checked(runs).recorded, runs.curve, 2)
        if len(entries) > 1:
            raise ValueError(f"{metric!r} holds {len(entries):,} numbers. Name one, such as {next(iter(entries))!r}.")
        (values,) = entries.values()
        steps, failed = runs.curve(x), runs.status >= Status.DIVERGED
        lines = line_axes(runs.coords, by, others(runs.coords, [], over))
        ranker = metric if runs.signs.get(metric) and metric != "loss" else None
        table, ylabel = pivot(runs, lines, ranker, over), value_label(runs, metric, lines, over)
        # Starts and data sets are a sample and do not compete: the best of them would hide how the rest ended.
        sample = (runs.coords.numbered | runs.coords.restarts).issuperset(lines)
        order = np.argsort(table.place)
        count = min(MAX_LINES, len(order))
        chosen = np.sort(order[np.linspace(0, len(order) - 1 if sample else count - 1, count).round().astype(int)])
        colours = canvas.colours(len(chosen), len(lines) == 1 and runs.coords.is_quantity(lines[0]))
        ax, named, drawn = canvas.axes_or_new(ax), canvas.thinned(len(chosen), canvas.LEGEND_ENTRIES), []
        for number, (entry, colour) in enumerate(zip(chosen, colours)):
            own = table.of_run == entry
            words = filter(None, [label and canvas.literal(label), line_label(runs.coords, table.run[entry], lines)])
            style = {"color": colour, "label": ", ".join(words) or None if number in named else None}
            drawn.append(_draw_band(ax, steps[own], values[own], failed[own], style))
        if len(chosen) < len(table.run):
            share = f"{count} of {len(order):,}"
            ax.set_title(
                f"{share}, from the best to the worst" if sample else f"The best {share} settings", size="medium"
            )
        if len(named) < count:
            heading = f"{len(named)} of {count} lines"
    _fit_height(ax, np.array([first for first, _ in drawn]), np.concatenate([line for _, line in drawn]))
    ax.set(xlabel=x, ylabel=ylabel)
    canvas.add_legend(ax, rows_of_crosses=1, title=heading, title_fontsize="small")
    return ax


def _entries(name: str, recorded: list[str], curve: Callable[[str], PyTree], leading: int) -> dict[str, np.ndarray]:
    """The curve of each number in a recorded value, or in the part of it that a name like "norms/w" picks."""
    whole = name if name in recorded else name.split("/")[0]
    require_recorded(whole, recorded)
    entries = flat_entries(whole, curve(whole), leading)
    picked = {key: values for key, values in entries.items() if f"{key}/".startswith(f"{name}/")}
    if not picked:
        raise ValueError(f"The history holds no {name!r}, only {list(entries)!r:.200}.")
    return picked


def _draw_band(
    ax: Axes, steps: np.ndarray, values: np.ndarray, failed: np.ndarray, style: dict[str, Any]
) -> tuple[float, np.ndarray]:
    """Draws one setting, from arrays with a line for each run. Returns the median's first value, and all of them."""
    last = (~np.isnan(steps)).sum(axis=1).clip(min=1) - 1
    slots, each = np.arange(last.max() + 1), np.arange(len(steps))
    marks = np.fmax.reduce(steps[:, slots], axis=0)
    if ((steps[:, slots] != marks) & (slots < last[:, None])).any():
        raise ValueError("These runs were recorded at different steps, so they form no band. Set record_every.")
    held = np.take_along_axis(values, np.minimum(slots, last[:, None]), axis=1)
    held = np.where(np.isfinite(held) & ~(failed[:, None] & (slots > last[:, None])), held, np.nan)
    low, median, high = quantiles = np.full((3, len(slots)), np.nan)
    some = ~np.isnan(held).all(axis=0)
    if some.any():
        quantiles[:, some] = np.nanquantile(held[:, some], [0.1, 0.5, 0.9], axis=0)
    colour = ax.plot(marks, median, marker="." if len(slots) == 1 else "", **style)[0].get_color()
    if len(steps) > 1:
        ax.fill_between(marks, low, high, color=colour, alpha=0.2, linewidth=0)
    if failed.any():
        ends = each[failed][:MAX_CROSSES]
        top = np.full(len(ends), canvas.cross_height(0))
        ax.plot(steps[ends, last[ends]], top, "x", c=colour, transform=ax.get_xaxis_transform())
    return median[0], median


def _fit_height(ax: Axes, firsts: np.ndarray, values: np.ndarray) -> None:
    """Keeps a run that blew up from flattening the others."""
    if not np.isfinite(firsts).any() or not np.isfinite(values).any():
        return
    first, lowest, highest = np.nanmax(firsts), np.nanmin(values), np.nanmax(values)
    if canvas.is_wide(values):
        ax.set_yscale("log")
        if highest > HEADROOM * first > 0:
            least = values[values > 0].min()
            ax.set_ylim(least / (HEADROOM * first / least) ** 0.05, HEADROOM * first)
    elif lowest < 0 and highest - lowest > HEADROOM * -lowest:  # a steep start above a negative floor
        ax.set_yscale("symlog", linthresh=-lowest)
        ax.set_ylim(bottom=1.2 * lowest)
