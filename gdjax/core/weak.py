"""Refers to the user's functions without keeping them alive, for the keys of caches."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])


class Weak:
    """Stands in for a function, and does not keep it alive. Once that is gone, it equals no other."""

    def __init__(self, function: Any) -> None:
        self.target: Any = weakref.WeakMethod(function) if inspect.ismethod(function) else weakref.ref(function)
        self._hash = hash(function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.target()(*args, **kwargs)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Weak) and self.target == other.target

    def __repr__(self) -> str:
        return repr(self.target())


def weakened(value: Any, note: Callable[[Weak], None] = lambda _: None) -> Any:
    """`value`, with a `Weak` for the function that it is or wraps, if any. `note` is given that."""
    if hasattr(value, "callback_func"):  # JAX wraps a callback anew in every trace
        return dataclasses.replace(value, callback_func=weakened(value.callback_func, note))
    owner = value.__self__ if inspect.ismethod(value) else value
    by_identity = inspect.ismethod(value) or type(value).__eq__ is object.__eq__
    if not callable(value) or not by_identity or not type(owner).__weakrefoffset__:
        return value
    note(weak := Weak(value))
    return weak


def memoized(key: Callable[..., Hashable]) -> Callable[[F], F]:
    """Like `functools.lru_cache`, but it keeps `key(*arguments)` and not the arguments."""

    def decorate(function: Any) -> Any:
        slot_for: Callable[[Hashable], list[Any]] = functools.lru_cache(maxsize=256)(lambda _: [])

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            if not (slot := slot_for(key(*arguments))):
                slot.append(function(*arguments))
            return slot[0]

        return call

    return decorate
