"""Chooses the default history: the finest curve that takes little of a call's time and memory."""

from __future__ import annotations

import math

from gdjax.compile.signature import GRADIENT_PASSES, Signature
from gdjax.data.chunks import rows_of
from gdjax.run.history import Spacing, is_costly
from gdjax.run.job import Job

DENSITY = 16
ENTRIES = 2**23  # for each recorded name, over all runs
UNNOTICED_NANOSECONDS, TIME_SHARE = 2e7, 0.06
FEWEST_POINTS = 8
POINT_NANOSECONDS, TILE_NANOSECONDS = 20, 3000  # to store one run's point, and to leave a tile's loop for it


def spacing_of(job: Job, signature: Signature, width: int) -> Spacing:
    if job.record_every is not None:
        return Spacing(job.record_every or max(1, job.budget))
    step = signature.costs[0].nanoseconds + 0.05 * signature.state_bytes
    point = POINT_NANOSECONDS + TILE_NANOSECONDS / width + step * _passes_in_steps(signature)
    spacing = Spacing(1, DENSITY)
    if job.runs * spacing.count(job.budget) * point > UNNOTICED_NANOSECONDS:
        wanted = 1 << max(0, int(point / (TIME_SHARE * step)).bit_length() - 1)
        longest = min(math.ceil(job.budget / FEWEST_POINTS), (job.budget - 1) // (FEWEST_POINTS - 1))
        spacing = Spacing(max(1, min(wanted, longest)), DENSITY)
    if (config := job.problem.config).noisy and 1 < config.check_every <= job.budget // 4:
        # Points fall on checks, so that none is better than the one that `keep` or `Plateau` calls the best.
        spacing = Spacing(config.check_every * max(1, spacing.stride // (4 * config.check_every)), DENSITY)
    while spacing.density and spacing.density > 1 and job.runs * spacing.count(job.budget) > ENTRIES:
        spacing = Spacing(spacing.stride, spacing.density // 2)
    return spacing


def _passes_in_steps(signature: Signature) -> float:
    """The cost, in steps, of the passes over the data that one point of history needs."""
    problem, config = signature.problem, signature.problem.config
    if not is_costly(problem):
        return 0
    if problem.data is None:
        return 1
    rows = rows_of(signature.data)
    held_out = rows if problem.val_data is None else rows_of(problem.val_data)
    passed = held_out * (len(config.signs) - 1) + rows * (problem.rule.traits.looks_ahead or not config.noisy)
    return passed / (GRADIENT_PASSES * (config.sampler.batch_size if config.sampler else rows))
