"""The container of a saved table: a zip file with one JSON manifest, and arrays in NumPy's format."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

FORMAT = 1
MANIFEST = "gdjax-runs.json"
FilePath: TypeAlias = str | os.PathLike[str]


class Mismatch(ValueError):
    """The file is not damaged, but it is not what the caller takes it for."""


def write(path: FilePath, manifest: dict[str, Any], arrays: Sequence[np.ndarray]) -> None:
    """Replaces the file in one move, so that it is at every moment either the old one or the whole new one."""
    target = _as_path(path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Give the name of a file, such as runs.gdjax.")
    if target.exists() and not target.is_file():
        raise ValueError(f"{target} is not an ordinary file, so it cannot be replaced.")
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".gdjax-{uuid.uuid4().hex}.draft")
    try:
        with open(draft, "xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(MANIFEST, json.dumps({"format": FORMAT, **manifest}, allow_nan=False))
                for number, array in enumerate(arrays):
                    with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


@contextlib.contextmanager
def opened(path: FilePath) -> Iterator[tuple[dict[str, Any], Callable[[int], np.ndarray]]]:
    """The manifest, and a reader of arrays. Whatever goes wrong while they are decoded is reported as damage."""
    source = _as_path(path)
    foreign = Mismatch(f"{source} is not a table saved by gdjax's Runs.save.")
    if source.is_dir():
        raise IsADirectoryError(f"{source} is a folder, and a saved table is a file. A checkpoint resumes in sweep.")
    with open(source, "rb") as file:
        head = file.read(256)
        if head and not zipfile.is_zipfile(file) and MANIFEST.encode() not in head:
            raise foreign
        try:
            with zipfile.ZipFile(file) as archive:
                if MANIFEST not in archive.namelist():
                    raise foreign
                manifest = json.loads(archive.read(MANIFEST))
                if manifest["format"] > FORMAT:
                    raise Mismatch(
                        f"{source} has format {manifest['format']}, and this gdjax reads up to {FORMAT}. Upgrade gdjax."
                    )

                def read(number: int) -> np.ndarray:
                    with archive.open(f"{number:d}.npy") as member:
                        array = np.lib.format.read_array(member, allow_pickle=False)
                        member.read()  # the checksum is tested at the end
                    return array

                yield manifest, read
        except Mismatch as error:
            raise ValueError(str(error)) from None
        except MemoryError:
            raise
        except Exception as error:  # the zip, JSON and NumPy readers each have their own kinds
            raise ValueError(f"{source} is damaged or cut short, and cannot be read: {error!r:.200}") from error


def _as_path(path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file's path, but is {path!r:.80}.")
    return Path(os.path.expanduser(path))
