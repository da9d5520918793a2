"""Chooses the default history: the finest curve that takes little of a call's time and memory."""

from __future__ import annotations

import math

from gdjax.compile.signature import GRADIENT_PASSES, Blueprint
from gdjax.data.chunks import rows_of
from gdjax.run.history import Spacing, is_costly
from gdjax.run.job import Job

DENSITY = 16
ENTRIES = 2**23  # for each recorded name, over all runs
UNNOTICED_NANOSECONDS, TIME_SHARE = 2e7, 0.06
FEWEST_POINTS = 8
POINT_NANOSECONDS, TILE_NANOSECONDS = 20, 3000  # to store one run's point, and to leave a tile's loop for it


def spacing_of(job: Job, blueprint: Blueprint, width: int) -> Spacing:
    if job.record_every is not None:
        return Spacing(job.record_every or max(1, job.budget))
    step = blueprint.costs[0].nanoseconds + 0.05 * blueprint.state_bytes
    point = POINT_NANOSECONDS + TILE_NANOSECONDS / width + step * _passes_in_steps(blueprint)
    spacing = Spacing(1, DENSITY)
    if job.runs * spacing.count(job.budget) * point > UNNOTICED_NANOSECONDS:
        wanted = 1 << max(0, int(point / (TIME_SHARE * step)).bit_length() - 1)
        longest = min(math.ceil(job.budget / FEWEST_POINTS), (job.budget - 1) // (FEWEST_POINTS - 1))
        spacing = Spacing(max(1, min(wanted, longest)), DENSITY)
    if (form := job.problem.form).noisy and 1 < form.check_every <= job.budget // 4:
        # Points fall on checks, so that none is better than the one that `keep` or `Plateau` calls the best.
        spacing = Spacing(form.check_every * max(1, spacing.stride // (4 * form.check_every)), DENSITY)
    while spacing.density and spacing.density > 1 and job.runs * spacing.count(job.budget) > ENTRIES:
        spacing = Spacing(spacing.stride, spacing.density // 2)
    return spacing


def _passes_in_steps(blueprint: Blueprint) -> float:
    """What the passes over data that one point of history needs cost, in steps."""
    problem, form = blueprint.problem, blueprint.problem.form
    if not is_costly(problem):
        return 0
    if problem.data is None:
        return 1
    rows = rows_of(blueprint.data)
    held_out = rows if problem.val_data is None else rows_of(problem.val_data)
    passed = held_out * (len(form.signs) - 1) + rows * (problem.rule.traits.looks_ahead or not form.noisy)
    return passed / (GRADIENT_PASSES * (form.sampler.batch_size if form.sampler else rows))
