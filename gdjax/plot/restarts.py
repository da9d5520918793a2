"""The waterfall plot of restarts."""

from __future__ import annotations

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gdjax.plot import canvas
from gdjax.plot.pivot import checked, line_label
from gdjax.results.runs import Runs
from gdjax.run.status import FAILED, Status

MAX_DOTS = 300  # on each line
LEAST_RANGE = 1e-3  # of the losses' size, so that rounding is not drawn as several minima


def waterfall(runs: Runs, ax: Axes | None = None) -> Axes:
    """The final losses of the restarts in rising order (Raue et al. 2013), with a line for each setting.

    Each level stretch is a minimum, and its length is the number of starts that reached it. A run that did not
    converge is hollow, and one that failed is a cross along the top.
    """
    coords = checked(runs).coords
    names = [name for name in coords.varying() if name != "seed" and name not in coords.restarts]
    groups = coords.groups(names)
    settings = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    if len(settings) > canvas.LEGEND_ENTRIES:
        raise ValueError(f"{len(settings):,} settings are too many to see. Select some: runs.sel({names[0]}=...).")
    ax, failed = canvas.axes_or_new(ax), np.isin(runs.status, FAILED) | ~np.isfinite(runs.loss)
    losses, cross_rows = np.where(failed, np.nan, runs.loss), 0
    for places, colour in zip(settings, canvas.colours(len(settings), False)):
        order, ranks = places[np.argsort(losses[places])], np.arange(1, len(places) + 1)
        label = line_label(coords, order[0], names) or None
        colour = ax.plot(ranks, losses[order], color=colour, linewidth=1, label=label)[0].get_color()
        converged, lost = runs.status[order] == Status.CONVERGED, failed[order]
        for chosen, face in ((converged, colour), (~converged & ~lost, "white")):
            shown = _thinned(chosen)
            ax.plot(ranks[shown], losses[order[shown]], "o", color=colour, markerfacecolor=face, markersize=3.5)
        if lost.any():
            shown, height = _thinned(lost), canvas.cross_height(cross_rows % canvas.CROSS_ROWS)
            ax.plot(ranks[shown], np.full(len(shown), height), "x", color=colour, transform=ax.get_xaxis_transform())
            cross_rows += 1
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set(xlabel="runs, best first", ylabel="loss", yscale="log" if canvas.is_wide(losses) else "linear")
    if not failed.all() and np.ptp(losses[~failed]) < (least := LEAST_RANGE * np.max(abs(losses[~failed]))):
        ax.update_datalim([(1, losses[~failed][0] + sign * least) for sign in (-1, 1)])
    ax.margins(y=0.05 + 0.04 * min(cross_rows, canvas.CROSS_ROWS))
    canvas.add_legend(ax, min(cross_rows, canvas.CROSS_ROWS))
    return ax


def _thinned(chosen: np.ndarray) -> np.ndarray:
    places = np.flatnonzero(chosen)
    return places[canvas.thinned(len(places), MAX_DOTS)]
