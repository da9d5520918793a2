"""How a run ended."""

from __future__ import annotations

import enum


class Status(enum.IntEnum):
    """Why a run ended. Arrays of statuses hold these as integers, so `runs.status == Status.CONVERGED` works."""

    CONVERGED = 1  # a local minimum to working precision, or within GradNorm's tolerance
    TARGET_REACHED = 2  # LossBelow fired
    STALLED = 3  # steps or gains became small, or precision ran out, short of that
    MAX_STEPS = 4
    TIMED_OUT = 5
    PRUNED = 6
    INTERRUPTED = 7
    DIVERGED = 8  # the loss blew up, even if it is still finite
    NONFINITE = 9  # the loss or gradient was NaN or infinite for another reason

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


# These never reach users. The last two await the second-order test. If it fails, a PAUSED run goes on, and a HALTED one
# has stalled.
RUNNING, PAUSED, HALTED = 0, -1, -2
FAILED = (Status.DIVERGED, Status.NONFINITE)
ADVICE = {
    Status.STALLED: "try float64, another start or another rule",
    Status.MAX_STEPS: "raise steps or epochs, or try another rate",
    Status.TIMED_OUT: "allow more time, or continue from state=",
    Status.PRUNED: "sweep this setting without prune to see where it ends",
    Status.INTERRUPTED: "continue from state=, or from the checkpoint",
    Status.DIVERGED: "try a smaller learning rate, and check that the loss is bounded below",
    Status.NONFINITE: "check the data and the start, and keep the parameters in the loss's domain with a Box",
}
