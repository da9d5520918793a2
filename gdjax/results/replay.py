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
from gdjax.prepare.call import KEYWORDS, Keywords, keywords_of
from gdjax.prepare.expand import Cell, jobs_of
from gdjax.prepare.picks import Pick, Prepared, prepare_picks
from gdjax.pytree import PyTree, as_count
from gdjax.results.failure import explained
from gdjax.run.history import Spacing
from gdjax.run.job import Job
from gdjax.run.result import Result
from gdjax.run.status import RUNNING
from gdjax.search.hopping import Chains
from gdjax.storage.digests import LIBRARIES, versions
from gdjax.storage.tables import differing_parts, digests_of

LIMITS = ("steps", "epochs", "stop")


class Part(NamedTuple):
    """The runs of one job that a table holds, and how they were made."""

    result: Result  # whose arrays have one entry a run
    plan: Plan
    spacing: Spacing
    limits: np.ndarray  # for each run: where it was stopped from outside, or else the budget
    rows: np.ndarray | None  # of the job, for each run; None if they are all here, in order
    steps_per_epoch: int  # or 0 if there is no data
    slots: int  # of history. The result may lack the last ones, if no run reached them
    job: int  # its place among the recipe's
    recipe: Recipe

    @classmethod
    def of(cls, group: RunGroup, result: Result, job: int, recipe: Recipe) -> Part:
        problem = group.job.problem
        epoch = problem.config.sampler.steps_per_epoch if problem.config.sampler else int(problem.data is not None)
        return cls(result, group.plan, group.spacing, group.limits, None, epoch, group.slots, job, recipe)

    def in_job(self, rows: Any) -> Any:
        return rows if self.rows is None else self.rows[rows]


@dataclasses.dataclass(frozen=True, eq=False)
class Recipe:
    """A sweep's keywords, with its jobs or, if it was loaded from a file, their digests."""

    call: Keywords  # with "picks" among them, if it made only some of the sweep's runs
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
        return self.traced if self.traced and not again else [each.job for each in self.prepared(again)[1]]

    def prepared(self, again: Mapping[str, Any]) -> tuple[list[Cell], list[Prepared]]:
        """The sweep's cells and this recipe's jobs, traced anew. They are checked against a file's, or if `again`."""
        if unknown := [name for name in again if name not in KEYWORDS or name == "seed"]:
            raise TypeError(f"{unknown[0]!r} is not an argument of sweep that can be given again, like loss or data.")
        if "picks" in self.missing:
            raise ValueError(
                "These runs were resumed or refitted from starts that the file does not hold whole. Load a model with "
                "like=. A start function is never saved."
            )
        if missing := [f"{name}=" for name in self.missing if name not in again]:
            raise ValueError(
                f"A saved table holds no functions or data. Pass {', '.join(missing)} again, as given to sweep."
            )
        cells, prepared = self._prepared(again)
        jobs, different = [each.job for each in prepared], []
        if again or not self.traced:
            then, now = self.provenance["versions"], versions()
            different = differing_parts(self.digests, jobs, upgraded=any(then[name] != now[name] for name in LIBRARIES))
        # No digest covers the budget or the time limit.
        original = {name: self.call[name] for name in LIMITS if name in again and name not in self.missing}
        if original and not different and _limits(prepared) != _limits(self._prepared({**again, **original})[1]):
            raise ValueError(
                "A run is made again with the budget and the time limit that it had. To go further, call resume, or "
                "pass its .params and .state to minimize."
            )
        if different or [job.runs for job in jobs] != self.sizes:
            raise ValueError(
                f"This is not the problem that the sweep solved: it differs in its {', '.join(different) or 'axes'}. "
                "Pass what was given to sweep."
            )
        return cells, prepared

    def _prepared(self, again: Mapping[str, Any]) -> tuple[list[Cell], list[Prepared]]:
        call = keywords_of({**self.call, **again})
        cells, jobs = jobs_of(call)
        if "picks" not in self.call and len(jobs) != len(self.sizes):  # gdjax 0.1 had a job for each length of data
            cells, jobs = jobs_of(call, pad=False)
        if "picks" in self.call:
            return cells, prepare_picks(cells, [Pick(**pick) for pick in self.call["picks"]])
        wholes = [Pick(number, job.places, np.arange(job.runs), {}, {}) for number, job in enumerate(jobs)]
        return cells, list(map(Prepared, jobs, (cell.call for cell in cells), wholes))


def replay(job: Job, part: Part, row: int, record_every: int | None, record_params: bool) -> Result:
    """Run `row` of `part`, alone in its own slot of a tile. The result's arrays have a first axis of length 1."""
    problem, spacing = job.problem, part.spacing
    search = part.recipe.call["search"]
    if search is not None and record_every is not None:
        raise ValueError("A chain's history has a point for each descent, so record_every cannot change it.")
    if search is None and (record_every is not None or record_params):
        asked = {"params": record_params, "aux": "aux" in problem.config.recorded}
        recorded = ("loss", "grad_norm", *list(dict(problem.config.signs))[1:], *filter(asked.get, asked))
        problem = problem.replace(config=dataclasses.replace(problem.config, recorded=recorded, last_only=()))
        spacing = Spacing(as_count("record_every", 1 if record_every is None else record_every))
    first_row = part.in_job(row) % (job.cohort if part.plan.shares else job.runs)
    job = dataclasses.replace(job.only(part.in_job(row)), problem=problem, seconds=np.inf, budget=int(part.limits[row]))
    chains = search and Chains(search, [job], last_hop=int(np.isfinite(part.result.history["step"][row]).sum()) - 1)
    workers = Workers((jax.local_devices(backend=part.plan.backend)[0],))
    group = (chains.group if chains else RunGroup)(job, workers, (("width", part.plan.width),))
    known = {name: value for name, value in vars(part.plan).items() if value is not None}  # a file's may lack some
    group.plan, group.spacing = dataclasses.replace(group.plan, **known), spacing
    group.first_row = first_row
    run_alone(group, chains.act if chains else None)
    result = explained(job, group.state.tree, group.result(RUNNING))
    return result.replace(history=with_slots(result.history, group.slots))


def with_slots(curves: PyTree, slots: int) -> PyTree:
    """Curves with a line for each run, filled up with NaN to this many slots."""

    def padded(array: np.ndarray) -> np.ndarray:
        extra = [(0, 0), (0, slots - array.shape[1]), *[(0, 0)] * (array.ndim - 2)]
        return array if array.shape[1] == slots else np.pad(array, extra, constant_values=np.nan)

    return jax.tree.map(padded, curves)


def _limits(prepared: list[Prepared]) -> list[tuple[int, float]]:
    return [(each.job.budget, each.job.seconds) for each in prepared]


def _provenance(backend: str) -> dict[str, Any]:
    kind = jax.local_devices(backend=backend)[0].device_kind
    return {
        "versions": versions() | {"python": platform.python_version()},
        "device": {"backend": backend, "kind": kind, "machine": platform.machine()},
        "x64": jax.dtypes.canonicalize_dtype(float) == "float64",
    }
