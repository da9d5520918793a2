"""Divides a sweep's runs among the processes that `jax.distributed` has joined, and exchanges their progress."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from gdjax.compile.hardware import Hardware
from gdjax.core.unstable import live_devices, process_allgather
from gdjax.engine.group import RunGroup
from gdjax.engine.workers import Workers
from gdjax.run.job import Job
from gdjax.storage.digests import identity


class Hosts:
    """The processes of one call. Each holds every run, advances its share, and receives the rest at each exchange."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        alone = sum(job.runs for job in jobs) <= 1
        self.size: int = 1 if alone else jax.process_count()
        self.rank: int = 0 if alone else jax.process_index()
        self._jobs = jobs

    def agree(self, workers: Workers) -> Workers:
        """`workers`, set to plan as the first process does. Refuses processes that were given different problems."""
        if self.size == 1:
            return workers
        self.require_same(identity(self._jobs) | {"budget": [job.budget for job in self._jobs]})
        first = Hardware(*json.loads(self.gathered(json.dumps(workers.hardware).encode())[0]))
        return workers._replace(agreed=first._replace(processes=self.size))

    def require_same(self, parts: dict[str, Any]) -> None:
        if self.size == 1:
            return
        heard = [json.loads(message) for message in self.gathered(json.dumps(parts).encode())]
        if different := [name for name in parts if any(theirs[name] != parts[name] for theirs in heard)]:
            raise ValueError(f"Every process must make the same call, but they differ in their {', '.join(different)}.")

    def owners(self, groups: Sequence[RunGroup], pending: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The process that takes each pending run, or -1. Whole tiles are assigned round-robin."""
        owners, dealt = [], 0
        for group, mask in zip(groups, pending):
            if self.size == 1:
                owners.append(mask.astype(np.int8) - 1)
                continue
            tiles = dealt + (np.cumsum(mask) - 1) // group.plan.width
            owners.append(np.where(mask, tiles % self.size, -1))
            dealt = tiles[-1] + 1
        return owners

    def exchange(self, groups: Sequence[RunGroup], owners: Sequence[np.ndarray]) -> None:
        if self.size == 1:
            return
        tables = [(array, owner) for group, owner in zip(groups, owners) for array in jax.tree.leaves(group.columns())]
        mine = b"".join(array[owner == self.rank].tobytes() for array, owner in tables)
        for rank, message in enumerate(self.gathered(mine)):
            start = 0
            for array, owner in tables:
                rows = np.flatnonzero(owner == rank)
                theirs = np.frombuffer(message, array.dtype, len(rows) * array[0].size, start)
                array[rows], start = theirs.reshape(len(rows), *array.shape[1:]), start + theirs.nbytes

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """If the block raises in one process, it raises in all, and none is left waiting."""
        try:
            yield
        except Exception as error:
            self.gathered(f"Process {self.rank} failed: {error}".encode(errors="replace"))
            raise
        if message := next(filter(None, self.gathered(b"")), None):
            raise ValueError(message.decode())

    def gathered(self, message: bytes) -> list[bytes]:
        """Every process's message."""
        if self.size == 1:
            return [message]
        # A collective times out on a late process within a minute. This barrier waits while that process lives.
        if jax.distributed.is_initialized():
            with live_devices(jax.devices()):
                pass
        lengths = process_allgather(np.frombuffer(np.int64(len(message)).tobytes(), np.uint8)).view(np.int64)[:, 0]
        padded = message.ljust(1 << int(lengths.max()).bit_length())  # few sizes, so few compilations
        return [line[:n].tobytes() for line, n in zip(process_allgather(np.frombuffer(padded, np.uint8)), lengths)]
