"""How a group of runs is laid out."""

from __future__ import annotations

import dataclasses
from typing import Any

from gdjax.core.jaxpr import is_plain_product, is_tiny_product, multiplications

CACHE_BYTES = 2**19  # that a chunk of rows may take. It is fixed, since a chunk's size is stored and changes rounding
GATHER_BYTES = 2**18  # of batches that are gathered ahead, which must leave room in the cache
LOOPED_WIDTH = 64  # runs, in four of the widest vectors
KERNEL_PRODUCTS = 2**14  # multiplications for a whole tile, up to which a product is written out


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one group of runs is laid out. The same plan, versions and hardware give the same bits.

    It is a pure function of shapes, the loss's operations, JAX's version and the hardware, and never of a stopwatch.
    """

    width: int  # runs in a tile, which step in lockstep
    axis: int  # the position of the run axis: 0 or -1
    shares: bool  # whether the runs of a tile have one seed and one data set
    tiles: int  # tiles in a tile set, which is what one compiled call advances
    gathered: int  # steps whose batches are drawn at once
    rows_ahead: bool  # whether their rows are gathered then too
    burst: int  # steps between tests of whether any run is still running
    fused: bool  # whether the innermost loop may become one CPU kernel
    libraries: bool  # whether XLA's CPU library takes over products
    backend: str
    step_nanoseconds: float = dataclasses.field(compare=False)  # for a tile; a guess that only sizes the first calls
    flipped: bool = False  # whether the runs' matrices are stored transposed
    one_core: bool = False  # whether XLA should keep a tile to the thread that called it
    parts: int = 1  # parts of a lone run's pass over its data, each on its own core
    rewrites: tuple[str, ...] = ()  # of operations, for a CPU

    def __post_init__(self) -> None:
        object.__setattr__(self, "rewrites", tuple(self.rewrites))  # a file holds a list

    @property
    def keeps_slots(self) -> bool:
        return self.backend == "cpu" and needs_own_slots(self.width, self.axis)

    def leading(self, by_tile: bool = False) -> tuple[int, ...]:
        """The axes that a tile set puts before one run's array. Those of length 1 are left out."""
        return tuple(size for size in (self.tiles, 1 if by_tile else self.width) if size > 1)

    def writes_out(self, eqn: Any) -> bool:
        """Whether an operation is a product to make a multiply and a sum, so that it can be part of a kernel."""
        if self.libraries or not is_plain_product(eqn):
            return False
        if eqn.outvars[0].aval.ndim < 2 and self.width > 1 and self.axis == 0:  # the tile would make it a matrix
            return self.width * multiplications(eqn) <= KERNEL_PRODUCTS
        return is_tiny_product(eqn)

    def __str__(self) -> str:
        features = {
            f"run axis {'last' if self.axis else 'first'}": self.width > 1,
            "sharing batches": self.shares and self.width > 1,
            "matrices transposed": self.flipped,
        }
        return ", ".join([f"{self.backend}: tiles of {self.width}", *filter(features.get, features)])


def needs_own_slots(width: int, axis: int) -> bool:
    """Whether each run must always take the same slot of a tile on a CPU.

    LLVM fuses multiplies and adds differently in a vector loop, in its remainder and in unrolled code, so the slot can
    change rounding. Only a last run axis of whole, long vector loops treats all slots alike.
    """
    return width > 1 and not (axis and width % LOOPED_WIDTH == 0)
