"""Keeps a call's runs in a folder, with Orbax, so that the same call can resume."""

from __future__ import annotations

import dataclasses
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gdjax.engine.fleet import Fleet
from gdjax.engine.identity import TRACED, identity, versions
from gdjax.engine.plan import Plan
from gdjax.engine.team import Team
from gdjax.engine.voyage import Voyage
from gdjax.run.history import Spacing

FORMAT = 1
LABEL = "gdjax-checkpoint.json"
SECONDS, TIME_SHARE = 10.0, 0.05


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
        if self.every is not None and not self.every >= 0:
            raise ValueError(f"Checkpoint's every must be at least 0 seconds, but is {self.every}.")


class Store:
    """Only the first process writes. Every process reads, so on a cluster the folder must be shared."""

    def __init__(self, checkpoint: Checkpoint, fleets: Sequence[Fleet], team: Team, pruning: Any) -> None:
        self._checkpoint, self._team = checkpoint, team
        self._folder = Path(checkpoint.folder).expanduser().absolute()
        self.every = SECONDS if checkpoint.every is None else checkpoint.every
        self._saved_at = time.monotonic()
        self._saved_clocks: list[int] = []
        budgets = [fleet.job.budget for fleet in fleets]
        pruned = {"prune": repr(pruning), "budget (which pruning depends on)": pruning and budgets}
        self._claim(identity([fleet.job for fleet in fleets]) | pruned)
        self._manager = self._open()
        self._latest = json.loads(team.gathered(json.dumps(self._manager.latest_step()).encode())[0])

    def recall(self, fleets: Sequence[Fleet]) -> int:
        """Gives the fleets the plans that they had, and returns the number of rungs that they had passed."""
        if self._latest is None:
            return 0
        about = self._read("about")
        for fleet, known in zip(fleets, about["groups"], strict=True):
            fleet.plan = Plan(**known["plan"]) if known["plan"]["backend"] == fleet.plan.backend else fleet.plan
            fleet.spacing = Spacing(*known["spacing"])
        return int(about["rungs"])

    def restore(self, fleets: Sequence[Fleet]) -> None:
        """Puts the runs back where they stood."""
        if self._latest is None:
            return
        arrays = self._read("runs")
        for index, fleet in enumerate(fleets):
            saved = arrays[str(index)]
            if (reached := int(saved["steps"].max())) > fleet.job.budget:
                raise ValueError(
                    f"The checkpoint in {self._folder} is at step {reached:,}, past this call's budget of "
                    f"{fleet.job.budget:,}. Raise the budget, or use another folder."
                )
            fresh = _first_losses(fleet) if self._doubted else None
            fleet.restore(saved)
            if fresh is not None and not np.allclose(
                np.ravel(fleet.state.tree.first_loss)[: len(fresh)], fresh, 1e-4, 0, True
            ):
                raise self._refusal()
        self._saved_clocks = _clocks(fleets)

    def _read(self, item: str) -> Any:
        from orbax.checkpoint import args

        how = args.JsonRestore() if item == "about" else args.PyTreeRestore()
        try:
            return self._manager.restore(self._latest, args=args.Composite(**{item: how}))[item]
        except Exception as error:
            raise ValueError(f"The checkpoint in {self._folder} is damaged, and was left as it is: {error}") from error

    def save_if_due(self, fleets: Sequence[Fleet], rungs: int) -> None:
        if time.monotonic() - self._saved_at >= self.every and any(fleet.unfinished.any() for fleet in fleets):
            self.save(fleets, rungs)

    def save(self, fleets: Sequence[Fleet], rungs: int) -> None:
        from orbax.checkpoint import args

        if self._team.rank or self._saved_clocks == (clocks := _clocks(fleets)):
            return
        began = time.monotonic()
        groups = [{"plan": dataclasses.asdict(fleet.plan), "spacing": fleet.spacing} for fleet in fleets]
        arrays = {str(i): {k: a for k, a in fleet.arrays().items() if a.size} for i, fleet in enumerate(fleets)}
        for index, fleet in enumerate(fleets):
            arrays[str(index)]["steps"] = np.ravel(fleet.state.tree.steps)
        items = args.Composite(about=args.JsonSave({"rungs": rungs, "groups": groups}), runs=args.PyTreeSave(arrays))
        self._manager.save((self._manager.latest_step() or 0) + 1, args=items)
        self._saved_at, self._saved_clocks = time.monotonic(), clocks
        if self._checkpoint.every is None:
            self.every = max(SECONDS, (self._saved_at - began) / TIME_SHARE)

    def _claim(self, parts: dict[str, Any]) -> None:
        """Labels an empty folder as this problem's, and refuses one that belongs to anything else."""
        label, draft = self._folder / LABEL, self._folder / f"{LABEL}.draft"
        if self._team.rank == 0 and not self._folder.is_file() and set(self._folder.glob("*")) <= {draft}:
            self._folder.mkdir(parents=True, exist_ok=True)
            draft.write_text(json.dumps({"format": FORMAT, "versions": versions(), "problem": parts}, indent=1))
            draft.replace(label)
        self._team.gathered(b"")  # the others wait for the label
        try:
            found = json.loads(label.read_text())
            version, known = found["format"], found["problem"]
        except (OSError, ValueError, KeyError, TypeError):
            raise ValueError(
                f"{self._folder} is not empty, and holds no gdjax checkpoint. Use another folder."
            ) from None
        if version > FORMAT:
            raise ValueError(f"The checkpoint in {self._folder} has format {version}. Upgrade gdjax to read it.")
        self._doubted = [name for name, digest in parts.items() if known.get(name) != digest]
        # Other versions trace the same function differently, so `restore` then tries it at the start instead.
        if self._doubted and (found.get("versions") == versions() or not set(self._doubted) <= set(TRACED)):
            raise self._refusal()

    def _refusal(self) -> ValueError:
        return ValueError(
            f"The checkpoint in {self._folder} is of another problem: it differs in its {', '.join(self._doubted)}. "
            "It was left as it is. Make the same call as before, or use another folder."
        )

    def _open(self) -> Any:
        import orbax.checkpoint as ocp

        rank = self._team.rank
        alone = ocp.options.MultiprocessingOptions(rank, {rank}, f"gdjax{rank}")
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(1),
            create=False,
            read_only=rank > 0,
            cleanup_tmp_directories=rank == 0,
            enable_async_checkpointing=False,
            multiprocessing_options=alone,
        )
        handlers = {
            "about": ocp.JsonCheckpointHandler(multiprocessing_options=alone),
            "runs": ocp.PyTreeCheckpointHandler(multiprocessing_options=alone),
        }
        return ocp.CheckpointManager(self._folder, options=options, item_handlers=handlers)


def _first_losses(fleet: Fleet) -> np.ndarray:
    """Of the first few runs. Those of streamed data cannot be had so quickly, and match nothing."""
    if fleet.job.source is not None:
        return np.array([-np.inf])
    count = min(fleet.job.runs, fleet.job.cohort, fleet.plan.width)
    voyage = Voyage(fleet, fleet.slabs(np.arange(count))[0], -1).board(fleet.site.lanes[0])
    voyage.advance(0, lambda: False)
    assert voyage.run is not None
    return voyage.slab.unpack(voyage.run.first_loss)[:count]


def _clocks(fleets: Sequence[Fleet]) -> list[int]:
    """Changes whenever there is something new to save."""
    return [int(np.sum(a, dtype=np.int64)) for f in fleets for a in (f.clock, f.pruned, f.concluded)]
