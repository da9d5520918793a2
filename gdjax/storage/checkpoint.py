"""Keeps a call's runs in a folder, so that the same call can resume."""

from __future__ import annotations

import dataclasses
import os
import time
import uuid
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gdjax.engine.group import Fleet
from gdjax.engine.hosts import Team
from gdjax.engine.loaded import Voyage
from gdjax.storage import archive, digests, format1, groups, schema, verify
from gdjax.storage.budget import is_futile
from gdjax.storage.folder import Folder

SECONDS, TIME_SHARE = 10.0, 0.05
PRUNED_BUDGET = "budget (which pruning depends on)"


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A folder to resume from, written about `every` seconds.

    By default that is every 10 seconds, or less often if writing would take over a twentieth of the time.
    """

    folder: str | os.PathLike[str]
    every: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.folder, str | os.PathLike):
            raise TypeError(f"checkpoint must be a folder's path or a Checkpoint, but is {self.folder!r:.80}.")
        archive.local_path("checkpoint", self.folder)
        if self.every is not None and not self.every >= 0:
            raise ValueError(f"Checkpoint's every must be at least 0 seconds, but is {self.every}.")


class Store:
    """Only the first process locks and writes. Every process reads, so on a cluster the folder must be shared."""

    def __init__(self, checkpoint: Checkpoint, team: Team, pruning: Any) -> None:
        self._checkpoint, self._team, self._pruning = checkpoint, team, pruning
        self._folder = Folder(archive.local_path("checkpoint", checkpoint.folder).absolute())
        self.every = SECONDS if checkpoint.every is None else checkpoint.every
        self._saved_at, self._failed = time.monotonic(), False
        self._saved_clocks: list[int] = []
        self._found: dict[str, Any] | None = None
        self._identity: dict[str, Any] = {}
        self._traces: dict[str, str] = {}
        self._doubted = False  # whether only the numbers can tell if the problem is the same

    def close(self) -> None:
        self._folder.unlock()

    def recall(self, fleets: Sequence[Fleet]) -> int:
        """Opens the folder, gives the fleets the plans that they had, and returns the number of rungs passed."""
        with self._team.failing_together():
            self._folder.check()
            if not self._folder.has_format_1:  # which has no lock file, and must not gain one if it is refused
                self._lock()
        with self._team.failing_together():
            found = self._found = self._folder.read()
            self._identify(fleets)
        self._team.require_same(
            {"checkpoint's files, which must be on shared storage": found and found.get("write", 1)}
        )
        if found is None:
            return 0
        for fleet, group in zip(fleets, found["groups"], strict=True):
            fleet.spacing = group["spacing"]
            if not self._upgraded and not fleet.site.sharded and group["solo"] == fleet.solo:
                plan = schema.plan_from(group["plan"])
                if plan.backend == fleet.plan.backend and None not in vars(plan).values():
                    fleet.plan = plan
        return int(found["rungs"])

    def restore(self, fleets: Sequence[Fleet]) -> None:
        """Puts the runs back where they stood."""
        if self._found is None:
            return
        with self._team.failing_together():
            for fleet, group in zip(fleets, self._found["groups"]):
                self._restore(fleet, group, self._found["format"])
            for fleet in fleets if self._doubted else ():
                if part := next(verify.differences(fleet), None):
                    raise self._refusal([part])
            self._check_budgets(fleets, [group["budget"] for group in self._found["groups"]])
            if self._found["format"] == 1:
                self._lock()
                if not self._folder.has_format_1:
                    raise self._folder.in_use()
        self._saved_clocks = _clocks(fleets)
        for fleet in fleets if self._upgraded else ():
            fleet.concluded[:] = False
        self._found = None

    def save_if_due(self, fleets: Sequence[Fleet], rungs: int) -> None:
        if time.monotonic() - self._saved_at >= self.every and any(fleet.unfinished.any() for fleet in fleets):
            self.save(fleets, rungs)

    def save(self, fleets: Sequence[Fleet], rungs: int) -> None:
        """If the write fails, the call goes on: its work is still in memory, and a later write may succeed."""
        if self._team.rank or self._saved_clocks == (clocks := _clocks(fleets)):
            return
        began = time.monotonic()
        contents = {"write": uuid.uuid4().hex, "versions": digests.versions(), "problem": self._identity}
        try:
            self._folder.write(contents | {"traces": self._traces, "rungs": rungs, "groups": [*map(_group, fleets)]})
        except (OSError, MemoryError) as error:
            if not self._failed:
                warnings.warn(
                    f"The checkpoint in {self._folder.path} could not be written, and is as it was: {error}. The call "
                    "goes on and returns its result, but that work cannot be resumed unless a later write succeeds.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            self._failed = True
        else:
            self._saved_clocks, self._failed = clocks, False
        self._saved_at = time.monotonic()
        if self._checkpoint.every is None:
            self.every = max(SECONDS, (self._saved_at - began) / TIME_SHARE)

    @property
    def _upgraded(self) -> bool:
        """Whether another gdjax wrote the folder. Its plans and final measurements are then made anew."""
        found = self._found
        return found is not None and (found["format"] == 1 or found["versions"]["gdjax"] != digests.versions()["gdjax"])

    def _lock(self) -> None:
        try:
            if self._team.rank == 0:
                self._folder.lock()
        except OSError:
            if not self._folder.is_labelled:  # a checkpoint that cannot be written can still be read
                raise

    def _identify(self, fleets: Sequence[Fleet]) -> None:
        """Refuses a checkpoint whose digests show it to be of another problem."""
        jobs, found = [fleet.job for fleet in fleets], self._found
        budgets = {PRUNED_BUDGET: self._pruning and [job.budget for job in jobs]}
        policy = digests.digest(self._pruning and vars(self._pruning))
        expected = self._identity = digests.identity(jobs) | {"prune": policy} | budgets
        self._traces = {fleets[0].plan.backend: digests.other_traces(jobs)}  # each kind of device has its own chunks
        if found is None:
            return
        if len(found["groups"]) != len(jobs):
            raise self._refusal(["axes"])
        if found["format"] == 1:
            expected = format1.identity(jobs) | {"prune": format1.pruning_text(self._pruning)} | budgets
        different = [name for name, value in expected.items() if found["problem"].get(name) != value]
        forgiven = digests.TRACED if found["versions"] != digests.versions() else ()
        if refused := [name for name in different if name not in forgiven]:
            raise self._refusal(refused)
        opaque = any("pure_callback" in fleet.blueprint.user_primitives for fleet in fleets)
        retraced = any(found.get("traces", {}).get(name, value) != value for name, value in self._traces.items())
        self._doubted = bool(different) or found["format"] == 1 or opaque or retraced

    def _restore(self, fleet: Fleet, group: dict[str, Any], format: int) -> None:
        if format == 1:  # what it lacks starts afresh
            for slab in fleet.slabs(np.arange(fleet.job.runs)):
                fleet.state.put(slab, Voyage(fleet, slab, -1).board(fleet.site.lanes[0]).run)
        arrays = groups.arrays_of(fleet)
        try:
            if format == 1:
                saved = format1.named_arrays(fleet.job, fleet.blueprint.run, fleet.records, group["arrays"])
                groups.fill(fleet.job, *format1.in_common(arrays, saved), format1.row_dims(fleet.job))
            elif self._upgraded:
                saved = groups.without_outcome(group["arrays"])
                groups.fill(fleet.job, groups.without_outcome(arrays), saved, group["dims"])
            else:
                groups.fill(fleet.job, arrays, group["arrays"], group["dims"])
        except ValueError as error:
            raise self._refusal([f"state ({error})"]) from error

    def _check_budgets(self, fleets: Sequence[Fleet], before: Sequence[int]) -> None:
        for fleet in fleets:
            if (reached := int(np.max(fleet.state.tree.steps))) > fleet.job.budget:
                raise ValueError(
                    f"The checkpoint in {self._folder.path} is at step {reached:,}, past this call's budget of "
                    f"{fleet.job.budget:,}. Raise the budget, or use another folder."
                )
        raised = [(f, budget) for f, budget in zip(fleets, before) if f.job.budget > budget and f.unfinished.any()]
        if raised and all(is_futile(fleet) for fleet, _ in raised):
            raise ValueError(
                f"The checkpoint in {self._folder.path} had a budget of {raised[0][1]:,} steps, and its schedule holds "
                "the learning rate at 0 from there on, so a larger budget would change nothing. Use a longer schedule "
                "and another folder, or go on from the result's .params with a new rule."
            )

    def _refusal(self, parts: Iterable[str]) -> ValueError:
        return ValueError(
            f"The checkpoint in {self._folder.path} is of another problem: it differs in its {', '.join(parts)}. "
            "It was left as it is. Make the same call as before, or use another folder."
        )


def _group(fleet: Fleet) -> dict[str, Any]:
    layout = {"plan": schema.stored_plan(fleet.plan), "solo": fleet.solo, "spacing": fleet.spacing}
    return layout | {"budget": fleet.job.budget, "dims": list(fleet.job.places), "arrays": groups.arrays_of(fleet)}


def _clocks(fleets: Sequence[Fleet]) -> list[int]:
    """Changes whenever there is something new to save."""
    return [int(np.sum(a, dtype=np.int64)) for f in fleets for a in (f.clock, f.pruned, f.concluded)]
