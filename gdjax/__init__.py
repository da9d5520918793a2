"""Gradient descent in JAX: pure update rules, a solver, and fast, repeatable sweeps."""

import importlib
from typing import TYPE_CHECKING, Any

from gdjax import rules
from gdjax.api.minimize import minimize
from gdjax.api.sweep import sweep
from gdjax.compile.cache import use_cache
from gdjax.compile.options import COMPILER_OPTIONS
from gdjax.compile.plan import Plan
from gdjax.data.batches import Batches
from gdjax.data.source import SourceError
from gdjax.data.stream import Stream
from gdjax.engine.observers import Observer, Snapshot
from gdjax.prepare.axis import Axis, derive
from gdjax.pytree import fraction, nonnegative, number, positive, static
from gdjax.results.minima.listing import Minima, Minimum
from gdjax.results.runs import Runs, concat, load
from gdjax.results.tensorboard import TensorBoard
from gdjax.rules import *  # noqa: F403
from gdjax.run.metrics import Maximize, Minimize
from gdjax.run.objective import SumOfSquares
from gdjax.run.plateau import ReduceOnPlateau
from gdjax.run.result import Result
from gdjax.run.status import Status
from gdjax.run.stopping import Criterion, GradNorm, LossBelow, Plateau, Reading, Stationary, StepSize, TimeLimit
from gdjax.search.halving import SuccessiveHalving
from gdjax.search.hopping import BasinHopping
from gdjax.search.samplers import LogUniform, Uniform, log_range, random_axes, starts_in_box
from gdjax.search.strategy import Advance, Population, Strategy
from gdjax.storage.checkpoint import Checkpoint

if TYPE_CHECKING:
    from gdjax import analysis, plot, problems  # noqa: F401

__version__ = "0.2.0"
__all__ = [
    "COMPILER_OPTIONS",
    "Advance",
    "Axis",
    "BasinHopping",
    "Batches",
    "Checkpoint",
    "Criterion",
    "GradNorm",
    "LogUniform",
    "LossBelow",
    "Maximize",
    "Minima",
    "Minimize",
    "Minimum",
    "Observer",
    "Plan",
    "Plateau",
    "Population",
    "Reading",
    "ReduceOnPlateau",
    "Result",
    "Runs",
    "Snapshot",
    "SourceError",
    "Stationary",
    "Status",
    "StepSize",
    "Strategy",
    "Stream",
    "SuccessiveHalving",
    "SumOfSquares",
    "TensorBoard",
    "TimeLimit",
    "Uniform",
    "concat",
    "derive",
    "fraction",
    "load",
    "log_range",
    "minimize",
    "nonnegative",
    "number",
    "positive",
    "random_axes",
    "starts_in_box",
    "static",
    "sweep",
    "use_cache",
]
__all__ += rules.__all__


def __getattr__(name: str) -> Any:
    """Imports `plot`, `analysis` and `problems` on first use, so that `import gdjax` needs no matplotlib."""
    if name in ("analysis", "plot", "problems"):
        return importlib.import_module(f"gdjax.{name}")
    raise AttributeError(f"module 'gdjax' has no attribute {name!r}")
