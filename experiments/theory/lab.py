"""What every script is given, and the look that their figures share."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

# One colour a rule, in every figure. Settings of one rule differ by line style.
COLOURS = {
    "GD": "#0072b2",
    "minibatch": "#009e73",
    "SGD": "#e69f00",
    "SVRG": "#6a7b00",
    "Momentum": "#d55e00",
    "FastGradient": "#7b3fb5",
    "OptimizedGradient": "#8c564b",
    "RMSProp": "#56b4e9",
    "Adam": "#cc79a7",
    "AMSGrad": "#8a9a00",
    "Lion": "#b2182b",
    "LBFGS": "#114b4f",
}
DASHES = ("-", "--", "-.", (0, (1, 1)))
THEORY = {"color": "black", "linestyle": ":", "linewidth": 1.3}
NEUTRAL = "0.45"
LOOK = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 11,
    "legend.fontsize": 9,
    "legend.framealpha": 0.9,
    "legend.edgecolor": "none",
}


@dataclasses.dataclass(frozen=True)
class Lab:
    key: jax.Array
    quick: bool
    out: Path
    wine: Path | None
    fashion_mnist: Path

    def keys(self, count: int) -> jax.Array:
        return jax.random.split(self.key, count)

    @contextmanager
    def figure(self, name: str, columns: int = 1, rows: int = 1) -> Iterator[Any]:
        """Yields the panels, and saves the figure once each has its labels."""
        with mpl.rc_context(LOOK):
            figure = Figure(figsize=(max(4.2 * columns, 6), 3.6 * rows), layout="constrained")
            panels = figure.subplots(rows, columns, squeeze=False).ravel()
            yield panels if len(panels) > 1 else panels[0]
            for panel in panels:
                if not (panel.get_xlabel() and panel.get_ylabel()):
                    raise ValueError(f"A panel of {name} has an axis without a label.")
                if panel.get_legend() is None and panel.get_legend_handles_labels()[0]:
                    panel.legend()
            figure.savefig(self.out / f"{name}.png", dpi=100)


def contours(panel: Any, loss: Callable[[Any], Any], low: Any, high: Any) -> None:
    """Grey level curves of a loss in two parameters."""
    grid = np.stack(np.meshgrid(*np.linspace(low, high, 120).T), axis=-1)
    values = np.asarray(jax.jit(jax.vmap(jax.vmap(loss)))(grid))
    levels = np.quantile(values, np.linspace(0.06, 0.95, 11) ** 2)
    panel.contour(*grid.T.swapaxes(1, 2), values, levels, colors="0.8", linewidths=0.8, linestyles="solid", zorder=0)


def seconds(call: Callable[[], Any]) -> float:
    """The shortest of three calls, so not the one that compiles."""
    times = []
    for _ in range(3):
        began = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - began)
    return min(times)
