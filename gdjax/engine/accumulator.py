"""Adds up a pass over the data from blocks that several threads take."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from gdjax.compile.stages import Stage
from gdjax.engine.workers import Task
from gdjax.pytree import PyTree


class PassAccumulator:
    """The sum of a pass's blocks.

    It adds in 64 bits, since there may be very many blocks, and in row order, so that the threads change no bit.
    """

    def __init__(self, loaded: Any, stage: Stage) -> None:
        self._loaded, self._stage, self.device = loaded, stage, loaded.device
        self._parts: dict[int, PyTree] = {}
        self._sums: PyTree = None

    def task(self, first_row: int, chunks: int, block: PyTree = None) -> Task:
        def add(_: Any) -> None:
            totals = self._loaded.call(self._stage, self._loaded.clock, first_row, chunks, block=block)
            self._parts[first_row] = jax.tree.map(lambda a: np.asarray(a, np.result_type(a.dtype, np.float64)), totals)

        return add

    def gather(self) -> None:
        """Adds the parts from the finished tasks to the sum."""
        with np.errstate(all="ignore"):
            for part in map(self._parts.pop, sorted(self._parts)):
                self._sums = part if self._sums is None else jax.tree.map(np.add, self._sums, part)

    @property
    def totals(self) -> PyTree:
        with np.errstate(over="ignore"):
            shapes = self._loaded.programs.shapes(self._stage)
            return jax.tree.map(lambda total, like: np.asarray(total, like.dtype), self._sums, shapes)
