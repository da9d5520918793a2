"""Turns a group's parked runs into a `Result`."""

from __future__ import annotations

import jax
import numpy as np

from gdjax.engine.group import RunGroup
from gdjax.run.history import finished_history
from gdjax.run.packing import Packed
from gdjax.run.report import assemble
from gdjax.run.result import Result
from gdjax.run.status import RUNNING, Status


def collect(group: RunGroup, halt: int) -> Result:
    """One run's result if the group is `solo`, and else a result whose arrays have one entry a run."""
    run, outcome = group.state.tree, group.outcome
    stopped = np.where(group.pruned, Status.PRUNED, np.where(group.clock < group.job.budget, halt, Status.MAX_STEPS))
    status = np.where(outcome.status == RUNNING, stopped, outcome.status).astype(np.int32)
    steps = np.asarray(run.steps).reshape(-1)
    history = finished_history(group.records, group.marks, steps)
    if not group.solo:
        return assemble(group.job.problem, run.replace(steps=steps), outcome._replace(status=status), history)
    history = jax.tree.map(lambda array: array[0], history)
    result = assemble(group.job.problem, run.replace(steps=steps[0]), outcome, history)
    if isinstance(outcome.x, Packed):  # it was unpacked on the host
        result = result.replace(
            params=jax.tree.map(lambda a: jax.device_put(a) if isinstance(a, np.ndarray) else a, result.params)
        )
    return result.replace(steps=int(steps[0]), status=Status(status[0]))
