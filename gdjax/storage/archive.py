"""The container of a table or a checkpoint: a zip file with arrays in NumPy's format, and one JSON manifest."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import uuid
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

FORMAT = 2
URL = re.compile(r"^[a-z][\w+.-]+:[/\\:]|://", re.IGNORECASE)  # pathlib turns gs://bucket into gs:/bucket
FilePath: TypeAlias = str | os.PathLike[str]


class Mismatch(ValueError):
    """A file is not what the caller takes it for."""


def local_path(name: str, path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be a path, but is {path!r:.80}.")
    if URL.search(os.fspath(path)) or URL.search(str(path)):
        raise ValueError(
            f"{name} is the URL {path}, but gdjax reads and writes only mounted file systems. Mount that storage, or "
            "use a local path and copy the files."
        )
    return Path(os.path.expanduser(path))


@contextlib.contextmanager
def replacing(target: Path, draft: Path | None = None) -> Iterator[Any]:
    """A file that replaces `target` in one move, so that `target` is always the old one or the whole new one."""
    draft = draft or target.with_name(f".gdjax-{uuid.uuid4().hex}.draft")
    try:
        with open(draft, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)


def write(file: Any, manifest_name: str, manifest: dict[str, Any], arrays: Sequence[np.ndarray]) -> None:
    """Writes an archive. Each member has zip's CRC-32, and the manifest repeats the arrays', which ties them to it."""
    with zipfile.ZipFile(file, "w") as archive:
        for number, array in enumerate(arrays):
            with archive.open(f"gdjax-arrays/{number}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
        members = [{"name": member.filename, "crc32": member.CRC} for member in archive.infolist()]
        archive.writestr(manifest_name, json.dumps({"format": FORMAT, **manifest, "arrays": members}, allow_nan=False))


@contextlib.contextmanager
def opened(source: Path, manifest_name: str, kind: str) -> Iterator[tuple[dict[str, Any], Callable[[int], np.ndarray]]]:
    """The manifest, and a reader of arrays. Whatever goes wrong while they are decoded is reported as damage."""
    foreign = Mismatch(f"{source} is not {kind}.")
    with open(source, "rb") as file, reporting_damage(source):
        head = file.read(256)
        if head and not zipfile.is_zipfile(file) and b"gdjax-" not in head:
            raise foreign
        with zipfile.ZipFile(file) as archive:
            if not any(name.startswith("gdjax-") for name in archive.namelist()):
                raise foreign
            manifest = json.loads(archive.read(manifest_name))
            check_format(source, manifest["format"])

            def read(number: int) -> np.ndarray:
                entry = manifest["arrays"][number] if manifest["format"] > 1 else {"name": f"{number:d}.npy"}
                info = archive.getinfo(entry["name"])
                if entry.get("crc32", info.CRC) != info.CRC:
                    raise zipfile.BadZipFile(f"{info.filename} is not the array that was saved")
                with archive.open(info) as member:
                    array = np.lib.format.read_array(member, allow_pickle=False)
                    member.read()  # the checksum is tested at the end
                return array

            yield manifest, read


def check_format(source: Path, found: int) -> None:
    if found > FORMAT:
        raise Mismatch(f"{source} has format {found}, and this gdjax reads up to {FORMAT}. Upgrade gdjax.")


@contextlib.contextmanager
def reporting_damage(source: Path) -> Iterator[None]:
    try:
        yield
    except (Mismatch, MemoryError, ImportError, PermissionError):
        raise
    except Exception as error:  # the zip, JSON and NumPy readers each have their own kinds
        raise Mismatch(f"{source} is damaged or cut short, and was left as it is: {error!r:.200}") from error
