"""How a run ended."""

from __future__ import annotations

import enum


class Status(enum.IntEnum):
    """Why a run ended. Arrays of statuses hold these as integers, so `runs.status == Status.CONVERGED` works."""

    CONVERGED = 1  # the gradient test passed; nothing else earns this
    TARGET_REACHED = 2  # LossBelow fired
    STALLED = 3  # steps or gains became small, or precision ran out, without the gradient test passing
    MAX_STEPS = 4
    TIMED_OUT = 5
    PRUNED = 6
    INTERRUPTED = 7
    DIVERGED = 8  # the loss blew up, even if it is still finite
    NONFINITE = 9  # the loss or gradient was NaN or infinite for another reason

    @property
    def words(self) -> str:
        return self.name.lower().replace("_", " ")

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Status.{self.name}"


RUNNING = 0  # never reaches users
FAILED = (Status.DIVERGED, Status.NONFINITE)
