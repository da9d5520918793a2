"""Draws gdjax's speed beside the best peer's and the usual form's."""

from __future__ import annotations

import math
from pathlib import Path
from statistics import geometric_mean

from matplotlib.figure import Figure

from experiments.benchmarks.case import Record
from experiments.benchmarks.report import standings

AHEAD, BEHIND, GREY = "#2a6fb0", "#d1603d", "#666666"


def draw(figures: Record, path: Path) -> None:
    rows = standings(figures)
    places, ratios, usual = range(len(rows)), [row.ahead for row in rows], [row.ahead_of_usual for row in rows]
    figure = Figure(figsize=(8.5, 1.9 + 0.26 * len(rows)), layout="constrained")
    ax = figure.subplots()
    colours = [AHEAD if ratio >= 1 else BEHIND for ratio in ratios]
    ax.barh(places, [ratio - 1 for ratio in ratios], left=1, height=0.65, color=colours)
    ax.plot(usual, places, "o", color=GREY, markerfacecolor="white", markersize=5)
    ax.axvline(1, color="black", linewidth=0.8)
    ax.set_xscale("log", base=2)
    powers = range(math.floor(math.log2(min(*ratios, 0.99))), math.ceil(math.log2(max(*usual, 2))) + 1)
    ax.set_xticks([2.0**power for power in powers], [f"{2.0**power:g}x" for power in powers])
    ax.set_yticks(places, [row.name + " (less work)" * bool(row.ours["fault"]) for row in rows])
    ax.set_ylim(-0.7, len(rows) - 0.3)
    ax.set_xlabel("Bars: against the fastest peer, named on the right. Circles: against the usual form.")
    right = ax.secondary_yaxis("right")
    right.set_yticks(places, [f"{row.ahead:.2f}x  {row.peer}" for row in rows], fontsize=9, color=GREY)
    for axes in (ax, right):
        axes.tick_params(axis="y", length=0)
        axes.spines[:].set_visible(False)
    ax.grid(axis="x", color="#e4e4e4")
    ax.set_axisbelow(True)
    found = figures["machine"]
    figure.suptitle(f"gdjax's speed over the best hand-written peer: {geometric_mean(ratios):.2f}x in geometric mean")
    ax.set_title(f"Warm calls, float32, {found['hardware']}, JAX {found['versions']['jax']}", fontsize=9, color=GREY)
    figure.savefig(path, dpi=130)
