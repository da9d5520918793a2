"""Where runs advance: the devices, and the host threads that keep them busy."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, NamedTuple

import jax

DEFAULT_DEVICE_BYTES = 2**33
Task = Callable[[Any], "Task | None"]  # is given the device to run on, and may return what is left of it


class Hardware(NamedTuple):
    backend: str
    workers: int  # cores of a CPU, or accelerators
    memory: int  # bytes on each accelerator


class Site(NamedTuple):
    devices: tuple[Any, ...]
    sharded: bool = False  # one run spans all the devices, so its arrays say where they live
    agreed: Hardware | None = None  # what plans are made for, when several processes must make the same ones

    @property
    def hardware(self) -> Hardware:
        return self.agreed or _hardware(self.devices)

    @property
    def lanes(self) -> tuple[Any, ...]:
        """The device of each worker."""
        if self.sharded:
            return (None,)
        return tuple(self.devices[index % len(self.devices)] for index in range(_hardware(self.devices).workers))

    def run(self, tasks: Sequence[Task], waiting: Callable[[], None]) -> None:
        """Each worker takes the next task as soon as it is free. `waiting` is called now and then meanwhile."""
        pending = collections.deque(tasks)
        if len(tasks) == 1:
            return _work_through(pending, self.lanes[0], lambda: False)
        x64, abandoned = jax.enable_x64.value, threading.Event()

        def work(device: Any) -> None:
            with jax.enable_x64(x64), undebugged():  # the caller may have set it for its own thread only
                _work_through(pending, device, abandoned.is_set)

        futures = [threads().submit(work, device) for device in self.lanes[: len(tasks)]]
        try:
            while futures:
                done, left = wait(futures, timeout=0.1, return_when="FIRST_EXCEPTION")
                for future in done:
                    future.result()
                futures = list(left)
                waiting()
        finally:
            abandoned.set()
        return None


def _work_through(pending: collections.deque[Task], device: Any, abandoned: Callable[[], bool]) -> None:
    while not abandoned():
        try:
            task = pending.popleft()
        except IndexError:
            return
        if rest := task(device):
            pending.append(rest)


@contextlib.contextmanager
def undebugged() -> Iterator[None]:
    """Runs hold NaN and infinity on purpose, and are always compiled, so JAX's debugging switches must be off."""
    with jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
        yield


@functools.cache
def threads() -> ThreadPoolExecutor:
    """XLA spreads one small program over cores badly, and one host thread a core very well."""
    return ThreadPoolExecutor(max(cpu_cores(), jax.local_device_count()), thread_name_prefix="gdjax")


@functools.cache
def cpu_cores() -> int:
    """The cores that this process may use, after affinity and a container's quota."""
    import joblib

    return int(joblib.cpu_count())


@functools.cache
def _hardware(devices: tuple[Any, ...]) -> Hardware:
    if devices[0].platform == "cpu":
        return Hardware("cpu", max(cpu_cores(), len(devices)), 0)
    memory = (devices[0].memory_stats() or {}).get("bytes_limit", DEFAULT_DEVICE_BYTES)
    return Hardware(devices[0].platform, len(devices), memory)
