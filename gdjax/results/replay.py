"""Makes one run of a sweep again, with the same bits."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import jax
import numpy as np

from gdjax.compile.plan import Plan
from gdjax.engine.group import RunGroup
from gdjax.engine.workers import Workers
from gdjax.prepare.call import Execution
from gdjax.pytree import as_count
from gdjax.results.execute import execute
from gdjax.run.history import Spacing
from gdjax.run.job import Job
from gdjax.run.result import Result
from gdjax.run.status import RUNNING


class Layout(NamedTuple):
    """The plan, history spacing and step limits with which a group of runs was made."""

    plan: Plan
    spacing: Spacing
    limits: np.ndarray  # for each run: where it was stopped from outside, or else the budget

    @classmethod
    def of(cls, group: RunGroup) -> Layout:
        return cls(group.plan, group.spacing, np.where(group.status == RUNNING, group.clock, group.job.budget))


def replay(job: Job, layout: Layout, row: int, record_every: int | None, record_params: bool) -> Result:
    """Run `row` of `job`, alone in a tile of the same width. The result's arrays have a first axis of length 1."""
    problem, spacing = job.problem, layout.spacing
    if record_every is not None or record_params:
        recorded = ("loss", "grad_norm", *list(dict(problem.config.signs))[1:], *["params"] * record_params)
        problem = problem.replace(config=dataclasses.replace(problem.config, recorded=recorded))
        spacing = Spacing(as_count("record_every", 1 if record_every is None else record_every))
    job = dataclasses.replace(job.only(row), problem=problem, seconds=np.inf, budget=int(layout.limits[row]))
    group = RunGroup(job, Workers((jax.local_devices(backend=layout.plan.backend)[0],)), layout.plan.width)
    known = {name: value for name, value in vars(layout.plan).items() if value is not None}  # a file's may lack some
    group.plan, group.spacing = dataclasses.replace(group.plan, **known), spacing
    executed = execute([group], Execution.of({}))
    return executed.deliver(executed.results[0])
