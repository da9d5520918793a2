"""Logs a call's history for TensorBoard, with TensorBoard's own record writer."""

from __future__ import annotations

import collections
import os
import re
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gdjax.engine.observers import Observer, Snapshot
from gdjax.results.runs import Runs
from gdjax.run.result import flat_entries
from gdjax.storage.archive import local_path

LONGEST_NAME = 200  # bytes of a run's folder name; most file systems allow 255


class TensorBoard(Observer):
    """Logs each point of the history once, in a folder for each run that is named after its settings.

    Pass it as `callback=`. Points that the folder already holds, as after a sweep was killed and resumed, are not
    logged again. It needs the `tensorboard` extra.
    """

    every = 2.0

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = local_path("TensorBoard's folder", folder).absolute()
        try:
            import tensorboard  # noqa: F401
        except ImportError as error:
            raise ImportError("gd.TensorBoard needs TensorBoard: pip install 'gdjax[tensorboard]'.") from error
        self.folder.mkdir(parents=True, exist_ok=True)
        self._logs: list[RunLog] = []

    def update(self, snapshot: Snapshot) -> None:
        table = snapshot.curves()
        lone = not isinstance(table, Runs)
        if not self._logs:
            settings = [{}] if lone else [table.coords.at(run) for run in range(len(table))]
            self._logs = [RunLog(self.folder / name, each) for name, each in zip(_names(settings), settings)]
        names = [name for name in (table.history if lone else table.recorded) if name != "params"]
        history = {
            name: jax.tree.map(lambda a: a[None], table.history[name]) if lone else table.curve(name) for name in names
        }
        if not history:
            raise ValueError("gd.TensorBoard logs the history, and record_every=0 keeps none.")
        steps = history.pop("step")
        curves = {tag: curve for name in history for tag, curve in flat_entries(name, history[name], 2).items()}
        points = np.isfinite(steps).sum(axis=1)
        for run, log in enumerate(self._logs):
            if points[run] > log.points:
                new = slice(log.points, points[run])
                log.append(steps[run, new], {tag: curve[run, new] for tag, curve in curves.items()})

    def close(self) -> None:
        self._logs = []


class RunLog:
    """One call's event file for one run. It is open only while it is written, since there may be thousands."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        self.points = 0  # of the history, that have been dealt with
        self._path = folder / f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:8]}"
        found = [event for path in folder.glob("*.tfevents.*") for event in LegacyEventFileLoader(str(path)).Load()]
        values = [(event.step, value) for event in found for value in event.summary.value]
        self._earlier = {(step, value.tag, repr(value.simple_value)) for step, value in values}
        self._unwritten = [Event(wall_time=time.time(), file_version="brain.Event:2")]
        if settings and not values:
            plain = {name: v if isinstance(v, int | float | str) else str(v) for name, v in settings.items()}
            self._unwritten.append(Event(wall_time=time.time(), summary=hparams_pb(plain, folder.name)))

    def append(self, steps: np.ndarray, curves: dict[str, np.ndarray]) -> None:
        """Logs the next points, but for those that an earlier call logged with the same value."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with np.errstate(over="ignore"):
            points = np.stack(list(curves.values()), axis=1).astype(np.float32).tolist()
        for step, values in zip(steps.astype(int).tolist(), points):
            event = Event(wall_time=time.time(), step=step)
            for tag, value in zip(curves, values):
                if not self._earlier or (step, tag, repr(value)) not in self._earlier:
                    event.summary.value.add(tag=tag, simple_value=value)
            if event.summary.value:
                self._unwritten.append(event)
        self.points += len(steps)
        if self._unwritten and self._unwritten[-1].HasField("summary"):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with open(self._path, "ab") as file:
                writer = RecordWriter(file)
                for event in self._unwritten:
                    writer.write(event.SerializeToString())
            self._unwritten = []


def _names(settings: list[dict[str, Any]]) -> Iterator[str]:
    """A folder name for each run, such as "lr=0.01,seed=2". Those that would be alike are numbered."""
    seen: collections.Counter[str] = collections.Counter()
    for labels in settings:
        name = re.sub(r"[^\w=,.+-]+", "_", ",".join(f"{axis}={label}" for axis, label in labels.items()))
        name = name.encode()[:LONGEST_NAME].decode(errors="ignore")
        seen[name.lower()] += 1
        yield name if seen[name.lower()] == 1 else f"{name}#{seen[name.lower()]}"
