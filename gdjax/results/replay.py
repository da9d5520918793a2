"""What a table keeps of the call that made it, so that its jobs, and any of its runs, can be made again."""

from __future__ import annotations

import dataclasses
import platform
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.compile.plan import Plan
from gdjax.engine.group import RunGroup
from gdjax.engine.scheduler import run_alone
from gdjax.engine.workers import Workers
from gdjax.prepare.call import KEYWORDS, Keywords
from gdjax.prepare.expand import jobs_of
from gdjax.pytree import as_count
from gdjax.run.history import Spacing
from gdjax.run.job import Job
from gdjax.run.result import Result
from gdjax.run.status import RUNNING
from gdjax.storage.digests import LIBRARIES, versions
from gdjax.storage.tables import differing_parts, digests_of

LIMITS = ("steps", "epochs", "stop")


class Part(NamedTuple):
    """The runs of one job that a table holds, and how they were made."""

    result: Result  # whose arrays have one entry a run
    plan: Plan
    spacing: Spacing
    limits: np.ndarray  # for each run: where it was stopped from outside, or else the budget
    rows: np.ndarray | None = None  # of the job, for each run; None if they are all here, in order
    steps_per_epoch: int = 0  # or 0 if there is no data

    @classmethod
    def of(cls, group: RunGroup, result: Result) -> Part:
        problem, limits = group.job.problem, np.where(group.status == RUNNING, group.clock, group.job.budget)
        epoch = problem.config.sampler.steps_per_epoch if problem.config.sampler else int(problem.data is not None)
        return cls(result, group.plan, group.spacing, limits, None, epoch)

    def in_job(self, rows: Any) -> Any:
        return rows if self.rows is None else self.rows[rows]


@dataclasses.dataclass(frozen=True)
class Recipe:
    """A sweep's keywords, with its jobs or, if it was loaded from a file, their digests."""

    call: Keywords
    traced: list[Job]  # so that a rerun solves the problem as it was, whatever the user's globals are now
    sizes: list[int]  # of the jobs
    provenance: dict[str, Any]
    stored_digests: dict[str, Any] | None = None
    missing: tuple[str, ...] = ()  # the keywords that must be given again

    @classmethod
    def of(cls, call: Keywords, jobs: list[Job], backend: str) -> Recipe:
        return cls(call, jobs, [job.runs for job in jobs], _provenance(backend))

    @property
    def x64(self) -> bool:
        return self.provenance["x64"]

    @property
    def digests(self) -> dict[str, Any]:
        return self.stored_digests or digests_of(self.traced)

    def changes(self) -> list[str]:
        """How this machine differs from the one that made the runs."""
        here = _provenance(self.provenance["device"]["backend"])
        then, now = (facts["versions"] | facts["device"] for facts in (self.provenance, here))
        return [f"{name} was {then[name]} and is {now[name]}" for name in now if then.get(name, now[name]) != now[name]]

    def jobs(self, again: Mapping[str, Any]) -> list[Job]:
        """The sweep's jobs. `again` holds arguments of `sweep` that are given anew, and must be as they were."""
        if unknown := [name for name in again if name not in KEYWORDS or name == "seed"]:
            raise TypeError(f"{unknown[0]!r} is not an argument of sweep that can be given again, like loss or data.")
        if self.traced and not again:
            return self.traced
        if missing := [f"{name}=" for name in self.missing if name not in again]:
            raise ValueError(
                f"A saved table holds no functions or data. Pass {', '.join(missing)} again, as given to sweep."
            )
        pad = self.digests["format"] > 1
        jobs = jobs_of({**self.call, **again}, pad)[1]
        then, now = self.provenance["versions"], versions()
        different = differing_parts(self.digests, jobs, upgraded=any(then[name] != now[name] for name in LIBRARIES))
        # No digest covers the budget or the time limit.
        original = {name: self.call[name] for name in LIMITS if name in again and name not in self.missing}
        if original and not different and _limits(jobs) != _limits(jobs_of({**self.call, **again, **original}, pad)[1]):
            raise ValueError(
                "A run is made again with the budget and the time limit that it had. To go further, pass its .params "
                "and .state to minimize, or give the sweep a checkpoint and then a larger budget."
            )
        if different or [job.runs for job in jobs] != self.sizes:
            raise ValueError(
                f"This is not the problem that the sweep solved: it differs in its {', '.join(different) or 'axes'}. "
                "Pass what was given to sweep."
            )
        return jobs


def replay(job: Job, part: Part, row: int, record_every: int | None, record_params: bool) -> Result:
    """Run `row` of `part`, alone in a tile of the same width. The result's arrays have a first axis of length 1."""
    problem, spacing = job.problem, part.spacing
    if record_every is not None or record_params:
        recorded = ("loss", "grad_norm", *list(dict(problem.config.signs))[1:], *["params"] * record_params)
        problem = problem.replace(config=dataclasses.replace(problem.config, recorded=recorded))
        spacing = Spacing(as_count("record_every", 1 if record_every is None else record_every))
    job = dataclasses.replace(job.only(part.in_job(row)), problem=problem, seconds=np.inf, budget=int(part.limits[row]))
    group = RunGroup(job, Workers((jax.local_devices(backend=part.plan.backend)[0],)), part.plan.width)
    known = {name: value for name, value in vars(part.plan).items() if value is not None}  # a file's may lack some
    group.plan, group.spacing = dataclasses.replace(group.plan, **known), spacing
    run_alone(group)
    return group.result(RUNNING)


def _limits(jobs: list[Job]) -> list[tuple[int, float]]:
    return [(job.budget, job.seconds) for job in jobs]


def _provenance(backend: str) -> dict[str, Any]:
    kind = jax.local_devices(backend=backend)[0].device_kind
    return {
        "versions": versions() | {"python": platform.python_version()},
        "device": {"backend": backend, "kind": kind, "machine": platform.machine()},
        "x64": jax.dtypes.canonicalize_dtype(float) == "float64",
    }
