"""Plans for a CPU: the layout that is predicted to finish first, and the settings that follow from it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import jax

from gdjax.compile.cpu.rewrites import IN_LOSS, IN_PROGRAM
from gdjax.compile.cpu.timing import Layout, Step, nanoseconds
from gdjax.compile.hardware import Hardware
from gdjax.compile.plan import LOOPED_WIDTH

FIRST_WIDTHS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)  # the most runs in a tile
LAST_VECTORS = (0.5, 1, 2, 3, 4, 8, 16)  # the same, in vectors
LARGEST_TILE = 32  # caches. No wider tile has been timed, and it would only take memory
# What each doubling of the width must gain. Of two equal tiles the narrower wastes less on runs that end early.
WIDTH_PENALTY = 1.02
UNROLLED_PENALTY = 1.5  # for a few vectors of runs, which LLVM unrolls into code that takes twice as long to compile


def layouts(step: Step, cohort: int, tile_count: int, flips: bool, hardware: Hardware) -> Iterator[Layout]:
    """The candidates for a cohort of runs. Widths are evened out so that its tiles are a multiple of `tile_count`."""
    lanes = hardware.vector_bytes // 4
    first = {math.ceil(cohort / (tile_count * math.ceil(cohort / (limit * tile_count)))) for limit in FIRST_WIDTHS}
    last = {int(vectors * lanes) for vectors in LAST_VECTORS if cohort >= lanes // 2}
    widest = LARGEST_TILE * hardware.cache_bytes // (step.state_bytes + step.own_bytes + 4 * step.cost.largest)
    # LAPACK takes one matrix at a time anyway, and effects may not batch.
    widest = 1 if step.cost.has_effects or step.cost.factorizes else max(1, widest)
    for width in sorted({1} | first | last):
        if width <= widest:
            yield from layouts_of_width(width, flips, first=width == 1 or width in first, last=width in last)


def layouts_of_width(width: int, flips: bool, first: bool = True, last: bool = True) -> Iterator[Layout]:
    if first:
        yield from (Layout(width), Layout(width, libraries=True))
    if first and flips:
        yield Layout(width, libraries=True, flipped=True)
    if last and width > 1:
        yield Layout(width, axis=-1)


def finishing_time(step: Step, layout: Layout, tiles: int, hardware: Hardware) -> float:
    """The predicted time of one step of all the tiles, on the core that has the most."""
    turns = math.ceil(tiles / (hardware.workers * hardware.processes))
    unrolled = layout.axis and 4 * layout.width <= 2 * hardware.vector_bytes
    penalty = WIDTH_PENALTY ** math.log2(layout.width) * (UNROLLED_PENALTY if unrolled else 1)
    return turns * nanoseconds(step, layout, hardware) * penalty


def gains_from_kernel(layout: Layout) -> bool:
    """From JAX 0.12 a wide tile steps as quickly without one, and its operations then compile on several cores."""
    return jax.__version_info__ < (0, 12) or not (layout.axis and layout.width >= LOOPED_WIDTH)


def rewrites_for(step: Step, layout: Layout) -> tuple[str, ...]:
    # From JAX 0.12, XLA vectorizes its own sine. Before it, reductions in blocks are as often slower as quicker.
    unused = {"trigonometry" if jax.__version_info__ >= (0, 12) else "reductions"}
    products = sum(step.cost.counts[name] for name in ("shared_matrix", "own_matrix", "convolved"))
    # A sum that XLA reduces costs about as much as 16 multiplications, so this is under a fifth of the step.
    if layout.libraries and products > 64 * step.cost.counts["reduced"]:
        unused.add("reductions")
    return tuple(name for name in (*IN_LOSS, *IN_PROGRAM) if name not in unused)
