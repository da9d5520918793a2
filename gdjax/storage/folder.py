"""A checkpoint's folder: a label, a lock, and one archive that each write replaces."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gdjax.storage import archive, format1
from gdjax.storage.codec import Decoder, Encoder

LABEL, LOCK, ARCHIVE, DRAFT = "gdjax-checkpoint.json", "gdjax.lock", "runs.zip", "gdjax-checkpoint.json.draft"
MANIFEST = "gdjax-state.json"
# gdjax 0.1 reads both keys before it says that it must be upgraded.
LABEL_TEXT = json.dumps({"format": archive.FORMAT, "problem": f"see {ARCHIVE}"}).encode()


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock: Any = None

    def check(self) -> None:
        """Refuses a folder that belongs to something else, before anything is written to it."""
        found = {entry.name for entry in self.path.glob("*")}
        if self.path.is_file() or (LABEL not in found and not found <= {LOCK, DRAFT}):
            raise ValueError(f"{self.path} is not empty, and holds no gdjax checkpoint. Use another folder.")

    @property
    def is_labelled(self) -> bool:
        return (self.path / LABEL).exists()

    @property
    def has_format_1(self) -> bool:
        """Whether the folder is in format 1. An archive takes precedence: it is written before the old files go."""
        return self._has_old_label and not (self.path / ARCHIVE).exists() and bool(format1.steps_in(self.path))

    @property
    def _has_old_label(self) -> bool:
        return self.is_labelled and (self.path / LABEL).read_bytes() != LABEL_TEXT

    def lock(self) -> None:
        """Becomes the one writer. The system releases the lock when the process ends, however it ends."""
        import filelock

        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / LOCK)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            raise self.in_use() from None
        self._lock = lock
        if not self.is_labelled:
            self._write_label()

    def unlock(self) -> None:
        if self._lock is not None:
            self._lock.release()
            self._lock = None

    def in_use(self) -> ValueError:
        return ValueError(
            f"The checkpoint in {self.path} is in use by another call. Wait for it, or use another folder."
        )

    def read(self) -> dict[str, Any] | None:
        """What was last written, or None."""
        with archive.reporting_damage(self.path):
            label = json.loads((self.path / LABEL).read_bytes()) if self.is_labelled else {}
            archive.check_format(self.path, label.get("format", archive.FORMAT))
            if self.has_format_1:
                return format1.read_checkpoint(self.path, label)
        if not (self.path / ARCHIVE).exists():
            return None
        with archive.opened(self.path / ARCHIVE, MANIFEST, "a gdjax checkpoint") as (manifest, read):
            return {"format": manifest["format"]} | Decoder(read)(manifest["contents"])

    @contextlib.contextmanager
    def opened_table(self) -> Iterator[tuple[dict[str, Any], Callable[[int], np.ndarray]]]:
        """The manifest of the last table written, and a reader of its arrays. It takes no lock, and writes nothing."""
        if not self.is_labelled:
            raise IsADirectoryError(f"{self.path} is a folder, but holds no gdjax checkpoint.")
        if self.has_format_1:
            raise ValueError(f"gdjax 0.1 kept no table in the checkpoint in {self.path}. Make its call again instead.")
        if not (self.path / ARCHIVE).exists():
            raise FileNotFoundError(f"Nothing has been written to the checkpoint in {self.path} yet.")
        with archive.opened(self.path / ARCHIVE, MANIFEST, "a gdjax checkpoint") as (manifest, read):
            yield manifest["table"] | {"format": manifest["format"]}, read

    def write(self, contents: Mapping[str, Any], table: dict[str, Any], encode: Encoder) -> None:
        """Writes what a call resumes from, and its table. The two share the arrays that `encode` has seen."""
        if self._lock is None:
            raise PermissionError(f"{self.path} could not be locked")
        manifest = {"contents": encode(contents), "table": table}
        with archive.replacing(self.path / ARCHIVE, self.path / DRAFT) as file:
            archive.write(file, MANIFEST, manifest, encode.arrays)
        if self._has_old_label:
            format1.remove_steps(self.path)
            self._write_label()

    def _write_label(self) -> None:
        with archive.replacing(self.path / LABEL, self.path / DRAFT) as file:
            file.write(LABEL_TEXT)
