"""Runs the scheduler over run groups, and collects their results."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from gdjax.data.arrays import first_nonfinite
from gdjax.engine.group import RunGroup
from gdjax.engine.hosts import Hosts
from gdjax.engine.progress import Progress
from gdjax.engine.scheduler import Scheduler
from gdjax.engine.workers import undebugged
from gdjax.prepare.call import Execution
from gdjax.run.history import finished_history
from gdjax.run.job import Job
from gdjax.run.metrics import ranking_metric
from gdjax.run.outcome import assemble
from gdjax.run.packing import Packed
from gdjax.run.result import Remarks, Result
from gdjax.run.status import RUNNING, Status
from gdjax.run.stopping import GradNorm, LossBelow, Plateau
from gdjax.search.halving import HalvingState
from gdjax.storage.checkpoint import Store

T = TypeVar("T")


class Executed(NamedTuple):
    results: list[Result]  # one for each group
    interrupted: bool

    def deliver(self, answer: T) -> T:
        """Returns `answer`, or after Ctrl-C raises `KeyboardInterrupt` with it as `.partial`."""
        if not self.interrupted:
            return answer
        error: Any = KeyboardInterrupt("The work so far is in this exception's .partial.")
        error.partial = answer
        raise error


@undebugged()
def execute(groups: Sequence[RunGroup], execution: Execution, halving: HalvingState | None = None) -> Executed:
    hosts, pruning = Hosts([group.job for group in groups]), halving and halving.policy
    hosts.require_same({"prune": repr(pruning), "checkpoint": execution.checkpoint is not None})
    rungs = halving.rungs([group.job.budget for group in groups]) if halving else []
    progress = Progress(
        groups, execution.progress if hosts.rank == 0 else False, halving.expected_share if halving else 1
    )
    scheduler = Scheduler(groups, hosts, execution.started, progress)
    with contextlib.ExitStack() as stack:
        for source in filter(None, (group.job.source for group in groups)):
            stack.callback(source.close)
        store = Store(execution.checkpoint, hosts, pruning) if execution.checkpoint else None
        if store:
            stack.callback(store.close)
        try:
            scheduler.run(rungs, store)
        except KeyboardInterrupt as error:  # while compiling, or for the second time
            error.partial = None  # type: ignore[attr-defined]
            raise
        results = [collect(group, halt) for group, halt in zip(groups, scheduler.halts)]
        results = [result.replace(remarks=_remarks(group.job, result)) for group, result in zip(groups, results)]
    return Executed(results, scheduler.interrupted)


def _remarks(job: Job, result: Result) -> Remarks:
    problem, limits, note = job.problem, {}, None
    for criterion in problem.stop:
        if isinstance(criterion, GradNorm) and isinstance(criterion.tol, float):
            limits["grad_norm"] = f"(tolerance {criterion.tol:g})"
        if isinstance(criterion, GradNorm):
            passed = "the gradient's norm is within its tolerance"
            limits[Status.CONVERGED.name] = f"a local minimum, or {passed}" if problem.verifies else passed
        if isinstance(criterion, LossBelow) and isinstance(criterion.value, float):
            limits["loss"] = f"(target {criterion.value:g})"
        if isinstance(criterion, Plateau) and problem.config.noisy and len(problem.stop) == 1:
            metric = criterion.metric or ranking_metric(None, dict(problem.config.signs))
            limits[Status.STALLED.name] = f"{metric} had stopped improving"
            limits[f"{Status.STALLED.name} advice"] = "to go further, raise the patience or lower the learning rate"
    if np.any(result.status == Status.NONFINITE):
        source = job.source
        note = source.first_nonfinite(job.pass_order) if source else first_nonfinite(problem.data, "data")
    if not note and result.val_loss is not None and not np.isfinite(result.val_loss).all():
        note = first_nonfinite(problem.val_data, "val_data")
    return Remarks(limits=limits, note=note or "")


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
