"""How a run can end, and the test of whether it has diverged.

Each test compares a loss with a loss, so none depends on units. A run is never cut short for being high, since Adam
can come back from any height. It ends when it overflows.
"""

from __future__ import annotations

import enum
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree

BLOWN_UP = 100  # times the first loss


class Status(enum.IntEnum):
    """Why a run ended. Arrays of statuses hold these as integers, so `runs.status == Status.CONVERGED` works."""

    RUNNING = 0  # only in what a callback is shown, and in the table of a checkpoint
    CONVERGED = 1  # a local minimum to working precision, or within GradNorm's tolerance
    TARGET_REACHED = 2  # LossBelow fired
    STALLED = 3  # steps or gains became small, or precision ran out, short of that
    MAX_STEPS = 4
    TIMED_OUT = 5
    PRUNED = 6
    INTERRUPTED = 7
    DIVERGED = 8  # the loss blew up, even if it is still finite
    NONFINITE = 9  # the loss or gradient was NaN or infinite for another reason
    INFEASIBLE = 10  # the constraints are broken, and no point was found that breaks them less

    @property
    def words(self) -> str:
        return self.name.lower().replace("_", " ")

    @property
    def advice(self) -> str:
        """What to try next, or nothing after a success."""
        return ADVICE.get(self, "")

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Status.{self.name}"


# The last two await the second-order test, and never reach users. If it fails, a PAUSED run goes on, and a HALTED one
# has stalled.
RUNNING, PAUSED, HALTED = 0, -1, -2
FAILED = (Status.DIVERGED, Status.NONFINITE, Status.INFEASIBLE)
MEANINGS = {
    Status.RUNNING: "it has not ended yet",
    Status.CONVERGED: "a local minimum, to working precision",
    Status.TARGET_REACHED: "the loss fell to its target",
    Status.STALLED: "progress stopped where no minimum could be established",
    Status.MAX_STEPS: "the budget ran out",
    Status.TIMED_OUT: "the time limit passed",
    Status.PRUNED: "other runs were doing better",
    Status.INTERRUPTED: "the call was interrupted",
    Status.DIVERGED: "the loss blew up",
    Status.NONFINITE: "the loss or its gradient was NaN or infinite",
    Status.INFEASIBLE: "the constraints are broken, and no point was found that breaks them less",
}
ADVICE = {
    Status.STALLED: "try float64, another start or another rule",
    Status.MAX_STEPS: "raise steps or epochs, or try another rate",
    Status.TIMED_OUT: "allow more time, or continue from state=",
    Status.PRUNED: "sweep this setting without prune to see where it ends",
    Status.INTERRUPTED: "continue from state=, or from the checkpoint",
    Status.DIVERGED: "try a smaller learning rate, and check that the loss is bounded below",
    Status.NONFINITE: "check the data and the start, and keep the parameters in the loss's domain with a Box",
    Status.INFEASIBLE: "relax a limit, or try another start",
}


def blown_up(loss: Any, first_loss: Any) -> Any:
    return loss - first_loss > BLOWN_UP * abs(first_loss)


def failure_status(loss: Array, last_loss: Array, first_loss: Array, first: Array, noisy: bool) -> Array:
    """The status of a run whose loss or gradient is not finite. One batch's infinite loss may come from the data."""
    overflowed = blown_up(last_loss, first_loss) | (loss == -jnp.inf) | (blown_up(loss, first_loss) & (not noisy))
    return jnp.where(overflowed & ~first, Status.DIVERGED, Status.NONFINITE)


def looks_diverged(status: Any, loss: Any, first_loss: Any, x: PyTree, grad: PyTree) -> Any:
    """Whether a run that did not fail on the way ended far above its start. Takes NumPy or JAX arrays of any runs.

    A run that starts at a minimum of about 0 and jitters there also rises many times over. But its rise is small
    beside gradient times parameters, since it has moved by only a small share of them.
    """
    pairs = zip(jax.tree.leaves(x), jax.tree.leaves(grad))
    span = sum(abs(a * g).sum(tuple(range(loss.ndim, a.ndim))).astype(loss.dtype) for a, g in pairs)
    jitters = (BLOWN_UP * (loss - first_loss) < span) & (span < float("inf"))
    return ((status == RUNNING) | (status == Status.STALLED)) & blown_up(loss, first_loss) & ~jitters
