"""The in-process cache of compiled programs. Keys and values must hold no function and no array of the user's."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax

CACHED = 64  # entries, each with its compiled programs
T = TypeVar("T")
_lock = threading.Lock()
_shelves: weakref.WeakSet[_Shelf] = weakref.WeakSet()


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
