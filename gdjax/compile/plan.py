"""How a group of runs is laid out.

A plan is a pure function of shapes, the loss's jaxpr and the hardware, never of a stopwatch: the width of a tile
changes rounding, and the same call must give the same bits.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax

from gdjax.compile.cost import DISPATCH, MULTIPLICATION, Cost
from gdjax.compile.hardware import Hardware
from gdjax.core.jaxpr import is_plain_product, is_tiny_product, multiplications

VECTOR_WIDTH = 64  # LLVM unrolls a shorter loop over runs, and then fails to vectorize it
CACHE_BYTES = 2**19  # a tile's state should stay in one core's cache
TILE_SET_BYTES = 2**20
TILE_SET_NANOSECONDS = 20_000  # a tile with a longer step is worth a call of its own, which compiles more quickly
BRIEF_TILE_SET = 64 * TILE_SET_NANOSECONDS, 4 * TILE_SET_BYTES
GATHER_BYTES = 2**18
INDEXED_STEPS = 32  # steps whose row numbers are drawn at once, when batches are too large to gather ahead
TILE_STEP_NANOSECONDS = 12_000  # to dispatch the operations of one step that is not one kernel
OWN_PRODUCT_LIMIT = 2**15  # multiplications a step, above which matrix routines beat written-out products
KERNEL_PRODUCTS = 2**14  # multiplications for a whole tile with the run axis first: in a step, or any one product
PARALLEL_SIZE = 2**16  # entries, above which XLA gains by splitting one operation over cores
PARALLEL_NANOSECONDS = 60_000  # of a step, above which waking other cores for its parts pays
PART_NANOSECONDS = 10**6  # the shortest part of a pass that is worth a call and a thread
PARTS_BYTES = 2**27  # of scratch, for all parts; chunks are meant to bound memory


class Work(NamedTuple):
    """What a plan needs to know about a group of runs."""

    runs: int
    cohort: int  # runs that could share their batches or data
    cost: Cost  # of a step, with that sharing
    unshared_cost: Cost
    state_bytes: int  # of one parked run
    batch_bytes: int  # of one minibatch, or 0
    data_bytes: int  # that each run needs for itself when nothing is shared
    flips: bool = False  # whether its matrices are better stored transposed
    pass_cost: Cost | None = None  # of a pass over the data, if cores could share it
    brief: bool = False  # whether most runs take too few steps to be worth a call for each tile


@dataclasses.dataclass(frozen=True)
class Plan:
    """How one group of runs is laid out. The same plan, versions and hardware give the same bits."""

    width: int  # runs in a tile, which step in lockstep
    axis: int  # the position of the run axis: 0 or -1
    shares: bool  # whether the runs of a tile have one seed and one data set
    tiles: int  # tiles in a tile set, which is what one compiled call advances
    gathered: int  # steps whose batches are drawn at once
    rows_ahead: bool  # whether their rows are gathered then too
    burst: int  # steps between tests of whether any run is still running
    fused: bool  # whether the innermost loop may become one CPU kernel
    libraries: bool  # whether XLA's CPU libraries take over products and reductions
    backend: str
    step_nanoseconds: float = dataclasses.field(compare=False)  # for a tile; a guess that only sizes the first calls
    flipped: bool = False  # whether the runs' matrices are stored transposed
    one_core: bool = False  # whether XLA should keep a tile to the thread that called it
    parts: int = 1  # parts of a lone run's pass over its data, each on its own core
    rewrites: tuple[str, ...] = (
        "patches",
        "depthwise",
        "picks",
        "reductions",
        "products",
        "convolutions",
        "pooling",
        *["trigonometry"] * (jax.__version_info__ < (0, 12)),
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "rewrites", tuple(self.rewrites))  # a file holds a list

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
        layout = "" if self.width == 1 else f", run axis {'last' if self.axis else 'first'}"
        layout += ", sharing batches" * (self.shares and self.width > 1) + ", matrices transposed" * self.flipped
        return f"{self.backend}: tiles of {self.width}{layout}"


def make_plan(work: Work, hardware: Hardware, width: int | None) -> Plan:
    if work.cohort == work.runs:
        return _plan(work, hardware, width, shares=work.data_bytes + work.batch_bytes > 0)
    if work.cohort > 1:
        plan = _plan(work, hardware, width, shares=True)
        if filled(work.cohort, plan.width) >= 0.7:
            return plan
    alone = work._replace(cohort=work.runs, cost=work.unshared_cost)
    return _plan(alone, hardware, width, shares=False, own_batches=True)


def filled(runs: int, width: int) -> float:
    """The share of slots in use when `runs` are put in tiles."""
    return runs / (width * -(-runs // width))


def _plan(work: Work, hardware: Hardware, width: int | None, shares: bool, own_batches: bool = False) -> Plan:
    cost, on_cpu = work.cost, hardware.backend == "cpu"
    if cost.has_effects or (on_cpu and cost.factorizations):  # LAPACK takes one matrix at a time anyway
        axis, width = 0, width or 1
    elif on_cpu:
        # With the run axis last, each run's own batch must be transposed, which costs too much for a large one.
        transposes = own_batches and work.batch_bytes > max(2048, 2.5 * cost.nanoseconds)
        axis = -1 if _suits_last_axis(work, hardware, width) and not transposes else 0
        width = width or (_vector_width(work, hardware) if axis else _cached_width(work, hardware))
    else:
        axis, width = 0, width or _device_width(work, hardware)
    tiles = _tiles(work, width)
    own_data = work.data_bytes * (1 if shares else width)
    step_nanoseconds = 300 + width * (cost.nanoseconds + 0.05 * work.state_bytes)
    tile_set_nanoseconds, tile_set_bytes = BRIEF_TILE_SET if work.brief else (TILE_SET_NANOSECONDS, TILE_SET_BYTES)
    room = (
        tile_set_bytes // (width * work.state_bytes + own_data)
        if on_cpu and step_nanoseconds < tile_set_nanoseconds
        else 1
    )
    gather_bytes = work.batch_bytes * (width if own_batches else 1)
    # Only a lone tile has idle cores to split a large gather over.
    room_ahead = GATHER_BYTES * (32 if not on_cpu else 4 if tiles == 1 else 1)
    rows_ahead = gather_bytes <= room_ahead // 16
    # XLA splits a lone tile's products over cores, and does that badly for large weights times a narrow batch.
    splits_badly = tiles < hardware.workers and work.state_bytes > max(2 * CACHE_BYTES, 100 * cost.largest)
    flipped = on_cpu and work.flips and cost.needs_routines and (axis == 0 or width == 1) and not splits_badly
    return Plan(
        width=width,
        axis=axis if width > 1 else 0,
        shares=shares,
        tiles=_floor_power_of_two(min(room, 256, 2 * -(-tiles // hardware.workers) - 1)),
        gathered=min(4096, _floor_power_of_two(room_ahead // max(1, gather_bytes))) if rows_ahead else INDEXED_STEPS,
        rows_ahead=rows_ahead,
        burst=1 if on_cpu else 16,
        fused=on_cpu and (tiles >= hardware.workers or cost.largest * width <= PARALLEL_SIZE),
        libraries=flipped or (axis == 0 and _suits_libraries(cost, width)),
        backend=hardware.backend,
        step_nanoseconds=step_nanoseconds,
        flipped=flipped,
        one_core=on_cpu and step_nanoseconds < PARALLEL_NANOSECONDS,
        parts=_parts(work.pass_cost, hardware) if on_cpu and work.pass_cost else 1,
    )


def _parts(cost: Cost, hardware: Hardware) -> int:
    if cost.has_effects or cost.factorizations:
        return 1
    return max(1, min(hardware.workers, int(cost.nanoseconds / PART_NANOSECONDS), PARTS_BYTES // (1 + cost.scratch)))


def _suits_last_axis(work: Work, hardware: Hardware, width: int | None) -> bool:
    cost = work.cost
    enough = width >= 16 if width else work.runs >= 5 * hardware.workers
    small = 4 * VECTOR_WIDTH * cost.largest <= 8 * CACHE_BYTES and VECTOR_WIDTH * work.state_bytes <= 2 * CACHE_BYTES
    multiplies = (
        cost.shared_products > OWN_PRODUCT_LIMIT / 8 and MULTIPLICATION * cost.shared_products > cost.elementwise
    )
    awkward = cost.awkward > cost.elementwise or cost.own_products > OWN_PRODUCT_LIMIT
    return enough and small and not multiplies and not awkward


def _vector_width(work: Work, hardware: Hardware) -> int:
    if 8 <= work.cohort < min(work.runs, VECTOR_WIDTH):
        return work.cohort
    width = VECTOR_WIDTH
    while width < 256 and width * work.cost.nanoseconds < 1e3 and work.runs >= 8 * width * hardware.workers:
        width *= 2  # a tile this cheap would spend its time starting loops
    if work.runs >= 8 * width * hardware.workers and work.cohort == work.runs:
        return width
    least = 48 if work.cost.nanoseconds < 100 and work.runs >= 48 else 16
    return _quickest(work, hardware, [*[8] * (work.cost.nanoseconds >= 50), *range(least, width + 33, 16)], overhead=16)


def _suits_libraries(cost: Cost, width: int) -> bool:
    if width == 1 and not cost.needs_routines and DISPATCH * cost.operations > cost.nanoseconds:
        return False  # they would keep the loop from being one kernel
    if width > 1 and cost.multiplies_vectors and not cost.sums_short_rows:
        return cost.needs_routines or width * (cost.shared_products + cost.own_products) > KERNEL_PRODUCTS
    products = MULTIPLICATION * (cost.shared_products + cost.own_products)
    multiplies = products + cost.awkward > cost.elementwise and width * products > 1e3
    return multiplies or (width * cost.largest >= 2**12 and not cost.sums_short_rows)


def _cached_width(work: Work, hardware: Hardware) -> int:
    cost = work.cost
    if cost.awkward > cost.nanoseconds / 2 or (
        cost.sums_short_rows and cost.shared_products + cost.own_products < 2**10
    ):
        return 1
    if cost.own_products > max(cost.shared_products, 2**20):  # large products gain nothing from batching
        return 1
    # Each call of a matrix routine has an overhead, which is worth some cache misses.
    room = CACHE_BYTES * (4 if cost.shared_products + cost.own_products > OWN_PRODUCT_LIMIT else 1)
    fits = room // (work.state_bytes + 4 * cost.largest)
    least = min(32, max(4, 8 * CACHE_BYTES // work.state_bytes)) if cost.shared_products > 8 * cost.own_products else 1
    limit = min(max(fits, least), 256, work.cohort)
    return _quickest(work, hardware, range(1, limit + 1), TILE_STEP_NANOSECONDS / (1 + cost.nanoseconds) + 0.25)


def _quickest(work: Work, hardware: Hardware, widths: Iterable[int], overhead: float) -> int:
    """The width at which the busiest worker has least to do. A tile costs `overhead` runs more than it holds."""
    return min(widths, key=lambda width: -(-_tiles(work, width) // hardware.workers) * (width + overhead))


def _tiles(work: Work, width: int) -> int:
    return -(-work.runs // work.cohort) * -(-work.cohort // width)


def _device_width(work: Work, hardware: Hardware) -> int:
    each = 3 * work.state_bytes + work.cost.scratch + work.data_bytes + work.batch_bytes
    share = -(-work.runs // (hardware.workers * hardware.processes))
    return _even_split(work.runs, max(1, min(hardware.memory // 2 // each, share, 2**17)))


def _even_split(runs: int, limit: int) -> int:
    return -(-runs // -(-runs // limit))


def _floor_power_of_two(number: int) -> int:
    return 1 << max(0, number.bit_length() - 1)
