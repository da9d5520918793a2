"""How much memory this process has, within the limits of its container."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# By controller, which version 2 leaves blank: the mount, the files of the limit and the usage, and the prefix of the
# totals in memory.stat. Neither psutil nor the standard library reads these.
CGROUP_FILES = {
    "": ("", "memory.max", "memory.current", ""),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def total_memory() -> int:
    """The machine's memory in bytes, or the container's limit if that is lower."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _cgroup_limits())])


def free_memory() -> int:
    """The bytes that this process can still allocate."""
    return min([psutil.virtual_memory().available, *(limit - used for limit, used in _cgroup_limits())])


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """The limit and usage of this process's control group, and of each above it. File cache does not count as used."""
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, path = line.split(":", 2)
        for controller in CGROUP_FILES.keys() & controllers.split(","):
            mount, limit_file, usage_file, prefix = CGROUP_FILES[controller]
            own = PurePosixPath(path.lstrip("/"))
            for folder in (CGROUPS / mount / group for group in (own, *own.parents)):
                if (limit := _read(folder / limit_file)).isdigit():
                    stats = dict(map(str.split, _read(folder / "memory.stat").splitlines()))
                    cache = sum(int(stats.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))
                    yield int(limit), int(_read(folder / usage_file) or 0) - cache


def _read(path: Path) -> str:
    """The file's text, or "" if it is missing: a container sees only some groups, and other systems have none."""
    try:
        return path.read_text().strip()
    except OSError:
        return ""
