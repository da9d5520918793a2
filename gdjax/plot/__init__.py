"""Figures of runs, on matplotlib. Each function draws on `ax`, or on a new figure, and returns the Axes."""

try:
    import matplotlib  # noqa: F401
except ImportError as error:
    raise ImportError("gd.plot needs matplotlib. Install it with: pip install 'gdjax[plot]'") from error

from gdjax.plot.history import curves
from gdjax.plot.plane import basins, paths
from gdjax.plot.restarts import waterfall
from gdjax.plot.settings import against, heatmap

__all__ = ["against", "basins", "curves", "heatmap", "paths", "waterfall"]
