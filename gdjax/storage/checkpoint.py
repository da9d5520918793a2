"""Keeps a call's runs in a folder, so that the same call can resume."""

from __future__ import annotations

import dataclasses
import os
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gdjax.engine.group import RunGroup
from gdjax.engine.hosts import Hosts
from gdjax.engine.observers import Observer, Snapshot
from gdjax.run.result import Result
from gdjax.storage import archive, digests, format1, restoring, schema, verify
from gdjax.storage.codec import Encoder
from gdjax.storage.folder import Folder

FIRST_SECONDS, SECONDS, TIME_SHARE = 1.0, 10.0, 0.05  # the first write is early, so that `load` soon has a table
PRUNED_BUDGET, STRATEGY = "budget (which pruning depends on)", "prune or search"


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


class AnotherProblem(ValueError):
    """A checkpoint was written by a call with other arguments."""


class Store(Observer):
    """An open checkpoint. Only the first process locks and writes. All read, so a cluster needs a shared folder."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        hosts: Hosts,
        encode_table: Callable[[list[Result], dict[str, Any]], tuple[dict[str, Any], Encoder]],
        strategy: object,
        search: dict[str, Any],
    ) -> None:
        """`encode_table` takes the results and the problem's digests. `search` is where the `strategy` stands."""
        self._checkpoint, self._hosts, self._encode_table = checkpoint, hosts, encode_table
        self._strategy, self._search = strategy, search
        self._folder = Folder(archive.local_path("checkpoint", checkpoint.folder).absolute())
        self.every = FIRST_SECONDS if checkpoint.every is None else checkpoint.every
        self._saved: list[Any] = []  # a summary of what the folder holds
        self._failed = False
        self._found: dict[str, Any] | None = None  # in the folder, until it is restored
        self._matches: list[list[restoring.Match]] = []  # for each group
        self._about: dict[str, Any] = {}  # the digests of this call
        self._fingerprints: list[np.ndarray] = []

    def close(self) -> None:
        self._folder.unlock()

    def open(self, groups: Sequence[RunGroup]) -> None:
        """Opens the folder, gives the groups the plans that they had, and puts the search back where it stood."""
        with self._hosts.failing_together():
            self._folder.check()
            if not self._folder.has_format_1:  # which has no lock file, and must not gain one if it is refused
                self._lock()
        with self._hosts.failing_together():
            found = self._found = self._folder.read()
            self._identify(groups)
        self._hosts.require_same(
            {"checkpoint's files, which must be on shared storage": found and found.get("write", 1)}
        )
        if found is None:
            return
        for group, matches in zip(groups, self._matches):
            if matches:
                stored = matches[-1].stored
                group.spacing = stored["spacing"]
                if not self._upgraded and not group.workers.sharded and stored["solo"] == group.solo:
                    plan = schema.plan_from(stored["plan"])
                    if plan.backend == group.plan.backend and None not in vars(plan).values():
                        group.plan = plan
        self._search.update(found["search"])

    def restore(self, groups: Sequence[RunGroup]) -> None:
        """Restores the runs' saved state."""
        if (found := self._found) is None:
            return
        new_metrics = [name for name in self._about["metrics"] if name not in found.get("metrics", [name])]
        measured = not self._upgraded and not new_metrics
        with self._hosts.failing_together():
            for group, matches in zip(groups, self._matches):
                try:
                    for match in matches:
                        restoring.restore(group, match, found["format"], measured, new_metrics)
                except ValueError as error:
                    raise self._refusal([f"state ({error})"]) from error
            for group in groups if self._needs_verifying(groups, found) else ():
                if part := next(verify.differences(group), None):
                    raise self._refusal([part])
            self._check_budgets(groups)
            if found["format"] == 1:
                self._lock()
                if not self._folder.has_format_1:
                    raise self._folder.in_use()
        self._saved = [] if new_metrics else self._summary(groups, last=True)
        for group in () if measured else groups:
            group.finalized[:] = False
        self._found, self._matches = None, []

    def update(self, snapshot: Snapshot) -> None:
        groups = snapshot.scheduler.groups
        goes_on = snapshot.scheduler.paused or self._strategy is not None or any(g.unfinished.any() for g in groups)
        if self._hosts.rank == 0 and (snapshot.last or goes_on) and self._summary(groups, snapshot.last) != self._saved:
            self._save(snapshot)

    def _summary(self, groups: Sequence[RunGroup], last: bool) -> list[Any]:
        """Changes whenever there is something new to save."""
        sums = [int(np.sum(a, dtype=np.int64)) for g in groups for a in (g.clock, g.suspended, g.finalized)]
        return [last, self._search.get("rung"), *sums]

    def _save(self, snapshot: Snapshot) -> None:
        """If saving fails the call goes on: its work is still in memory, and a later write may succeed."""
        began, groups = time.monotonic(), snapshot.scheduler.groups
        try:
            table = self._encode_table(snapshot.results(), {"format": archive.FORMAT, "parts": self._about["problem"]})
            contents = {"search": self._search, "groups": [*map(_stored, groups, self._fingerprints)]}
            self._folder.write({"write": uuid.uuid4().hex} | self._about | contents, *table)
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
            self._saved, self._failed = self._summary(groups, snapshot.last), False
        if self._checkpoint.every is None:
            self.every = max(SECONDS, (time.monotonic() - began) / TIME_SHARE)

    @property
    def _upgraded(self) -> bool:
        """Whether another gdjax wrote the folder. Its plans and final measurements are then made anew."""
        found = self._found
        return found is not None and (found["format"] == 1 or found["versions"]["gdjax"] != digests.versions()["gdjax"])

    def _lock(self) -> None:
        try:
            if self._hosts.rank == 0:
                self._folder.lock()
        except OSError:
            if not self._folder.is_labelled:  # a checkpoint that cannot be written can still be read
                raise

    def _identify(self, groups: Sequence[RunGroup]) -> None:
        """Finds the stored runs in the groups, or refuses a checkpoint that is of another problem."""
        jobs, found = [group.job for group in groups], self._found
        parts, budgets = digests.parts_of(jobs), {PRUNED_BUDGET: self._strategy and [job.budget for job in jobs]}
        expected = digests.part_digests(parts) | {STRATEGY: digests.of_strategy(self._strategy)} | budgets
        traces = {groups[0].plan.backend: digests.other_traces(jobs)}  # each kind of device has its own chunks
        metrics = digests.metric_digests(parts)
        self._about = {"versions": digests.versions(), "problem": expected, "traces": traces, "metrics": metrics}
        self._fingerprints = [*map(digests.fingerprints, jobs, parts)]
        if found is None:
            return
        if found["format"] == 1:
            expected = format1.identity(jobs) | {"prune": format1.pruning_text(self._strategy)} | budgets
        forgiven = digests.TRACED if found["versions"] != digests.versions() else ()
        refused = [name for name in expected if found["problem"].get(name) != expected[name] and name not in forgiven]
        if len(found["groups"]) != len(jobs):
            refused = ["axes"]
        if not refused:
            self._matches = [[restoring.whole(job, stored)] for job, stored in zip(jobs, found["groups"])]
        elif self._may_grow(found) and (matches := restoring.grown(jobs, self._fingerprints, found["groups"])):
            self._matches = matches
        else:
            raise self._refusal(refused)

    def _may_grow(self, found: dict[str, Any]) -> bool:
        """Whether this call could add runs and metrics to those found. A strategy's choices depend on all the runs."""
        if self._upgraded or self._strategy is not None or found["problem"][STRATEGY] != digests.of_strategy(None):
            return False
        return all(set(forms) <= set(self._about["metrics"].get(name, ())) for name, forms in found["metrics"].items())

    def _needs_verifying(self, groups: Sequence[RunGroup], found: dict[str, Any]) -> bool:
        """Whether only evaluating the loss can tell if the problem is the same."""
        if found["format"] == 1 or any("pure_callback" in group.signature.user_primitives for group in groups):
            return True
        [(backend, traces)] = self._about["traces"].items()
        forgiven = [name for name in digests.TRACED if found["problem"][name] != self._about["problem"][name]]
        retraced = not set(found["traces"].get(backend, ())) <= set(traces)
        return retraced or (bool(forgiven) and found["versions"] != digests.versions())

    def _check_budgets(self, groups: Sequence[RunGroup]) -> None:
        for group in groups:
            if (reached := int(np.max(group.state.tree.steps))) > group.job.budget:
                raise ValueError(
                    f"The checkpoint in {self._folder.path} is at step {reached:,}, past this call's budget of "
                    f"{group.job.budget:,}. Raise the budget, or use another folder."
                )
        before = [matches[-1].stored["budget"] if matches else 0 for matches in self._matches]
        raised = [(g, budget) for g, budget in zip(groups, before) if g.job.budget > budget and g.unfinished.any()]
        if raised and all(restoring.is_futile(group) for group, _ in raised):
            raise ValueError(
                f"The checkpoint in {self._folder.path} had a budget of {raised[0][1]:,} steps, and its schedule holds "
                "the learning rate at 0 from there on, so a larger budget would change nothing. Use a longer schedule "
                "and another folder, or go on from the result's .params with a new rule."
            )

    def _refusal(self, parts: Iterable[str]) -> AnotherProblem:
        return AnotherProblem(
            f"The checkpoint in {self._folder.path} is of another problem: it differs in its {', '.join(parts)}. "
            "It was left as it is. Make the same call as before, or one that only adds runs or metrics to it, "
            "or use another folder."
        )


def _stored(group: RunGroup, fingerprints: np.ndarray) -> dict[str, Any]:
    layout = {"plan": schema.stored_plan(group.plan), "solo": group.solo, "spacing": group.spacing}
    runs = {"dims": list(group.job.places), "fingerprints": fingerprints, "arrays": restoring.arrays_of(group)}
    return layout | runs | {"budget": group.job.budget}
