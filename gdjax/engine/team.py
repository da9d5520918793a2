"""Divides a sweep's runs among the processes that `jax.distributed` has joined, and shares what each has done."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import numpy as np

from gdjax.engine.fleet import Fleet


class Team:
    """Every process holds the whole table, advances a share of it, and hears of the rest at each exchange."""

    def __init__(self, alone: bool) -> None:
        self.size, self.rank = (1, 0) if alone else (jax.process_count(), jax.process_index())

    def owners(self, fleets: Sequence[Fleet], pending: Sequence[np.ndarray]) -> list[np.ndarray]:
        """The process that takes each pending run, or -1. Whole tiles are dealt round in turn."""
        owners, dealt = [], 0
        for fleet, mask in zip(fleets, pending):
            if self.size == 1:
                owners.append(mask.astype(np.int8) - 1)
                continue
            tiles = dealt + (np.cumsum(mask) - 1) // fleet.plans[-1][1].width
            owners.append(np.where(mask, tiles % self.size, -1))
            dealt = tiles[-1] + 1
        return owners

    def exchange(self, fleets: Sequence[Fleet], owners: Sequence[np.ndarray]) -> None:
        if self.size == 1:
            return
        tables = [(array, owner) for fleet, owner in zip(fleets, owners) for array in fleet.arrays().values()]
        mine = b"".join(array[owner == self.rank].tobytes() for array, owner in tables)
        for rank, message in enumerate(self.gathered(mine)):
            start = 0
            for array, owner in tables:
                rows = np.flatnonzero(owner == rank)
                theirs = np.frombuffer(message, array.dtype, len(rows) * array[0].size, start)
                array[rows], start = theirs.reshape(len(rows), *array.shape[1:]), start + theirs.nbytes

    def gathered(self, message: bytes) -> list[bytes]:
        """Every process's message."""
        if self.size == 1:
            return [message]
        from jax.experimental.multihost_utils import process_allgather

        lengths = process_allgather(np.frombuffer(np.int64(len(message)).tobytes(), np.uint8)).view(np.int64)[:, 0]
        padded = message.ljust(1 << int(lengths.max()).bit_length())  # few sizes, so few compilations
        return [line[:n].tobytes() for line, n in zip(process_allgather(np.frombuffer(padded, np.uint8)), lengths)]
