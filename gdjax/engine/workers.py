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

Task = Callable[[Any], "Task | None"]  # takes the device to run on, and may return a follow-up task


class Workers(NamedTuple):
    devices: tuple[Any, ...]
    sharded: bool = False  # one run spans all the devices, and its arrays' shardings place it
    agreed: Hardware | None = None  # the hardware to plan for, when several processes must make the same plans

    @property
    def hardware(self) -> Hardware:
        return self.agreed or hardware_of(self.devices)

    @property
    def lanes(self) -> tuple[Any, ...]:
        """The device of each worker."""
        if self.sharded:
            return (None,)
        return tuple(self.devices[index % len(self.devices)] for index in range(hardware_of(self.devices).workers))

    def run(self, tasks: Sequence[Task]) -> None:
        """Each worker takes the next task as soon as it is free. A single task runs on the calling thread."""
        pending = collections.deque(tasks)
        if len(tasks) <= 1:
            _work_through(pending, self.lanes[0], lambda: False)
            return
        x64, abandoned = jax.enable_x64.value, threading.Event()

        def work(device: Any) -> None:
            with jax.enable_x64(x64), undebugged():  # the caller may have set it for its own thread only
                _work_through(pending, device, abandoned.is_set)

        futures = {threads().submit(work, device) for device in self.lanes[: len(tasks)]}
        try:
            while futures:
                done, futures = wait(futures, timeout=0.1, return_when="FIRST_COMPLETED")  # signals get in between
                for future in done:
                    future.result()
                    # No task is left for a worker that is still queued behind a compilation.
                    futures = {other for other in futures if not other.cancel()}
        finally:
            abandoned.set()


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
    """Turns JAX's debugging switches off, since runs hold NaN and infinity on purpose and are always compiled."""
    with jax.debug_nans(False), jax.debug_infs(False), jax.disable_jit(False):
        yield
