"""Caches of compiled programs: one in the process, and JAX's on disk.

Keys and values in the process must hold no function and no array of the user's.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeVar

import jax
import platformdirs

from gdjax.core.unstable import reopen_compilation_cache

CACHED = 64  # entries, each with its compiled programs
DISK_BYTES = 2 * 10**9
T = TypeVar("T")
_lock = threading.Lock()
_shelves: weakref.WeakSet[_Shelf] = weakref.WeakSet()


def use_cache(folder: str | os.PathLike[str] | None = None) -> Path:
    """Keeps compiled programs on disk, so that a script's next launch does not compile them again.

    It turns on JAX's persistent cache for the whole process, and for quick programs too, which JAX would skip.
    Whoever can write to the folder can run code in this process, so keep it private.

    Args:
        folder: The default is the one that JAX has been given, or else the user's cache folder.

    Returns:
        The folder, which is kept under 2 GB and may be deleted at any time.
    """
    given = jax.config.values["jax_compilation_cache_dir"]
    folder = Path(folder or given or platformdirs.user_cache_dir("gdjax")).expanduser()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    jax.config.update("jax_compilation_cache_dir", str(folder))
    jax.config.update("jax_compilation_cache_max_size", DISK_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    reopen_compilation_cache()
    return folder


def cached(key: Hashable, make: Callable[[], T]) -> T:
    """The value kept under `key`, or a new one. The least recently used is dropped."""
    shelf = _shelf.trace().out_info
    with _lock:
        if (entry := shelf.values.pop(key, None)) is not None:
            shelf.values[entry[0]] = entry
            return entry[1]
    value = make()
    with _lock:
        if len(shelf.values) >= CACHED:
            shelf.values.popitem(last=False)
        return shelf.values.setdefault(key, (key, value))[1]


def forget() -> None:
    """Drops every entry. Calls that are in progress keep their own."""
    with _lock:
        for shelf in _shelves:
            shelf.values.clear()


@jax.tree_util.register_static
class _Shelf:
    def __init__(self) -> None:
        self.values: OrderedDict[Hashable, Any] = OrderedDict()
        with _lock:
            _shelves.add(self)


# Kept in JAX's own cache of traces, so there is one for each JAX configuration and jax.clear_caches() drops it.
_shelf = jax.jit(lambda: _Shelf())
