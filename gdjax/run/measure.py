"""Moved to `metrics.py`."""

from gdjax.run.metrics import measure, tested_loss

__all__ = ["measure", "tested_loss"]
