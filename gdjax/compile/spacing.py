"""Chooses the default history: the finest curves that take little of a call's time and memory."""

from __future__ import annotations

import dataclasses
import math

from gdjax.compile.signature import GRADIENT_PASSES, Signature, signature_of
from gdjax.data.chunks import rows_of
from gdjax.pytree import PyTree
from gdjax.run.history import Spacing, is_costly
from gdjax.run.job import Job

DENSITY = 16
ENTRIES = 2**23  # for each recorded name, over all runs
TIME_SHARE = 0.05  # of a call, that its history may take
UNNOTICED_NANOSECONDS = 10**7  # a tenth of the shortest call whose time anyone feels
FEWEST_POINTS, FEWEST_PASSES = 8, 4  # that make a curve, if points are cheap and if each takes a pass over data
POINT_NANOSECONDS, TILE_NANOSECONDS = 20, 3000  # to store one run's point, and to leave a tile's loop for it
TILE_RUNS = 64  # a usual tile. The history does not follow the plan, so that pruning or pinning leaves it alike


def with_affordable_history(job: Job) -> Job:
    """The job, with `val_loss` and metrics measured only at the end if even the shortest curve would cost too much."""
    config = job.problem.config
    held_out = tuple(name for name, _ in config.signs if name != "loss" and name in config.recorded)
    if job.record_every is not None or not held_out or config.keep or config.needs.intersection(held_out):
        return job
    signature, _ = signature_of(job)
    extra = FEWEST_PASSES * _held_out_steps(signature)
    if extra <= TIME_SHARE * job.budget or job.runs * extra * _step_nanoseconds(signature) <= UNNOTICED_NANOSECONDS:
        return job
    return dataclasses.replace(job, problem=job.problem.replace(config=dataclasses.replace(config, last_only=held_out)))


def spacing_of(job: Job, signature: Signature, burst: int = 1) -> Spacing:
    """`burst` is the number of steps that an accelerator takes without the host."""
    if job.record_every is not None:
        return Spacing(job.record_every or max(1, job.budget))
    step, passes = _step_nanoseconds(signature), _passes_in_steps(signature)
    point = POINT_NANOSECONDS + TILE_NANOSECONDS / min(job.runs, TILE_RUNS) + step * passes
    stride, fewest = burst, FEWEST_PASSES if passes else FEWEST_POINTS
    if job.runs * Spacing(1, DENSITY).count(job.budget) * point > UNNOTICED_NANOSECONDS:
        room = max(TIME_SHARE * job.budget * step, UNNOTICED_NANOSECONDS / job.runs) / point
        while stride < job.budget and Spacing(stride, DENSITY).count(job.budget) > room:
            stride *= 2
    stride = max(1, min(stride, math.ceil(job.budget / fewest), (job.budget - 1) // (fewest - 1)))
    if (config := job.problem.config).noisy and 1 < config.check_every <= job.budget // 4:
        # Points fall on checks, so that none is better than the one that `keep` or `Plateau` calls the best.
        stride = config.check_every * max(1, stride // (4 * config.check_every))
    density = DENSITY
    while density > 1 and job.runs * Spacing(stride, density).count(job.budget) > ENTRIES:
        density //= 2
    return Spacing(stride, density)


def _step_nanoseconds(signature: Signature) -> float:
    return signature.costs[0].nanoseconds + 0.05 * signature.state_bytes


def _passes_in_steps(signature: Signature) -> float:
    """The cost, in steps, of the passes over the data that one point of history needs."""
    problem, config = signature.problem, signature.problem.config
    if not is_costly(problem):
        return 0
    over_data = problem.rule.traits.looks_ahead or "aux" in config.recorded or not (config.noisy or problem.knows_loss)
    held_out = _held_out_steps(signature)
    return held_out + over_data * _rows_in_steps(signature, signature.data)


def _held_out_steps(signature: Signature) -> float:
    problem = signature.problem
    held_out = signature.data if problem.val_data is None else problem.val_data
    return (len(problem.config.signs) - 1) * _rows_in_steps(signature, held_out)


def _rows_in_steps(signature: Signature, data: PyTree) -> float:
    """The cost, in steps, of evaluating the loss on `data`."""
    sampler = signature.problem.config.sampler
    if data is None or signature.data is None:
        return 1 / GRADIENT_PASSES
    return rows_of(data) / (GRADIENT_PASSES * (sampler.batch_size if sampler else rows_of(signature.data)))
