"""Where runs advance: the devices, and the host threads that keep them busy."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from typing import Any, NamedTuple

import jax

from gdjax.compile.hardware import Hardware, hardware_of, threads

Task = Callable[[Any], "Task | None"]  # is given the device to run on, and may return what is left of it


class Workers(NamedTuple):
    devices: tuple[Any, ...]
    sharded: bool = False  # one run spans all the devices, so its arrays say where they live
    agreed: Hardware | None = None  # what plans are made for, when several processes must make the same ones

    @property
    def hardware(self) -> Hardware:
        return self.agreed or hardware_of(self.devices)

    @property
    def lanes(self) -> tuple[Any, ...]:
        """The device of each worker."""
        if self.sharded:
            return (None,)
        return tuple(self.devices[index % len(self.devices)] for index in range(hardware_of(self.devices).workers))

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
