"""Compiles traced functions in the background, and keeps as many as the process has room for.

Each kernel of a CPU program takes three memory mappings, and Linux ends a process that has too many.
"""

from __future__ import annotations

import collections
import threading
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import Any, NamedTuple

import jax

from gdjax.compile.cache import forget
from gdjax.core.jaxpr import with_equations
from gdjax.core.unstable import eval_jaxpr
from gdjax.core.weak import Weak, weakened
from gdjax.pytree import PyTree

MOST_LOADED = 600  # programs, of several megabytes each
MAPPING_SHARE = 0.6  # of the system's limit, above which no more programs are kept
MAPPINGS, MAPPING_LIMIT = Path("/proc/self/maps"), Path("/proc/sys/vm/max_map_count")
_loaded: weakref.WeakSet[Any] = weakref.WeakSet()
_recent: collections.deque[Any] = collections.deque(maxlen=16)  # the latest programs that there was no room to keep


class Source(NamedTuple):
    """A traced function of one argument, ready to lower. All of the user's Python has already run."""

    closed: Any  # its jaxpr
    argument: PyTree
    out_tree: Any
    options: dict[str, Any]

    def lower(self) -> Any:
        # JAX keeps an executable for as long as its jaxpr lives, so each gets a jaxpr of its own.
        def program(argument: PyTree) -> PyTree:
            outputs = eval_jaxpr(self.closed, *jax.tree.leaves(argument))
            return self.out_tree.unflatten(outputs)

        return jax.jit(program).lower(self.argument)


class Executables:
    """Compiled programs by key. They refer to the user's callbacks weakly, and hold nothing else of their call."""

    def __init__(self) -> None:
        self._compiled: dict[Hashable, tuple[Any, list[Weak]]] = {}
        self._in_use: weakref.WeakValueDictionary[Hashable, Future[Any]] = weakref.WeakValueDictionary()

    def get(self, key: Hashable, trace: Callable[[], Source], pool: Executor) -> Future[Any]:
        """Traces in this thread, under the caller's JAX settings, and compiles in `pool`. Keep the future while the
        program is in use.
        """
        compiled, references = self._compiled.get(key, (None, []))
        callbacks = [reference.target() for reference in references]
        if compiled is not None and all(callback is not None for callback in callbacks):
            future: Future[Any] = Future()
            future.set_result(Program(compiled, callbacks))
            return future
        if (begun := self._in_use.get(key)) is not None and not (begun.done() and begun.exception()):
            return begun
        source, references = trace(), []

        def with_weak_callback(eqn: Any, _: Any) -> Any:
            if "callback" not in eqn.params:
                return eqn
            return eqn.replace(params=eqn.params | {"callback": weakened(eqn.params["callback"], references.append)})

        closed = with_equations(source.closed, with_weak_callback)
        callbacks = [reference.target() for reference in references]
        source = source._replace(closed=closed)
        lowered = source.lower()

        def compile() -> Any:
            if not _has_room():
                return Program(OnDemand(source), callbacks)
            _loaded.add(compiled := lowered.compile(source.options))
            self._compiled[key] = compiled, references
            return Program(compiled, callbacks)

        future = self._in_use[key] = pool.submit(compile)
        return future


class Program(NamedTuple):
    compiled: Any
    callbacks: list[Any]  # kept alive while the program runs

    def __call__(self, argument: PyTree) -> PyTree:
        return self.compiled(argument)


class OnDemand:
    """A program that is compiled when it is called, unless it is among the last few that were."""

    def __init__(self, source: Source) -> None:
        self._source, self._lock = source, threading.Lock()
        self._compiled: Callable[[], Any] = lambda: None

    def __call__(self, argument: PyTree) -> PyTree:
        with self._lock:
            if (compiled := self._compiled()) is None:
                compiled = self._source.lower().compile(self._source.options)
                self._compiled = weakref.ref(compiled)
                _recent.append(compiled)
        return compiled(argument)


def _has_room() -> bool:
    """Whether another program may be kept. If there is no room, those of earlier calls are dropped first."""
    if not _crowded():
        return True
    forget()
    return not _crowded()


def _crowded() -> bool:
    if len(_loaded) >= MOST_LOADED:
        return True
    return MAPPING_LIMIT.exists() and MAPPINGS.read_bytes().count(b"\n") > MAPPING_SHARE * int(
        MAPPING_LIMIT.read_text()
    )
