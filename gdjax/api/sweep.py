"""`sweep`: many runs."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

from gdjax.api.checks import check_call, check_flags, explains_keywords, warn_of_ended_schedules, warn_of_unused_seed
from gdjax.compile.plan import Plan
from gdjax.core.unstable import is_tracing
from gdjax.data.arrays import Padded
from gdjax.engine.group import RunGroup
from gdjax.engine.hosts import Hosts
from gdjax.engine.mesh import without_mesh
from gdjax.engine.observers import Observer
from gdjax.engine.workers import Workers
from gdjax.prepare.axis import Axis
from gdjax.prepare.call import Execution, Keywords, keywords_of, local_devices
from gdjax.prepare.coordinates import Coordinates
from gdjax.prepare.expand import MAX_RUNS, Cell, jobs_of
from gdjax.pytree import PyTree, as_count
from gdjax.results.execute import execute
from gdjax.results.runs import Runs
from gdjax.rules.base import State
from gdjax.run.job import Job
from gdjax.search.hopping import BasinHopping, Chains
from gdjax.search.strategy import Pruning, Search, Strategy
from gdjax.storage.checkpoint import AnotherProblem, Checkpoint


@explains_keywords
def sweep(
    loss: Callable[..., Any] | Axis,
    start: PyTree,
    rule: Any = None,
    *,
    data: PyTree = None,
    val_data: PyTree = None,
    batch_size: int | Axis | None = None,
    sampling: str | Axis = "shuffle",
    chunk_size: int | Axis | None = None,
    reduction: str = "mean",
    steps: int | Axis | None = None,
    epochs: float | Axis | None = None,
    stop: Any = None,
    constraints: Any = (),
    check_every: int | Axis | None = None,
    metrics: Mapping[str, Any] | None = None,
    keep: str | Axis = "last",
    record_every: int | None = None,
    record_params: bool = False,
    record_aux: bool = False,
    args: Mapping[str, Any] | Axis | None = None,
    eval_args: Mapping[str, Any] | None = None,
    has_aux: bool = False,
    has_key: bool = False,
    model_state: PyTree = None,
    accumulate: int | Axis = 1,
    skip_nonfinite: int | Axis = 0,
    drop_last: bool | Axis = False,
    grad: str | Axis = "reverse",
    state: State | None = None,
    key: Array | None = None,
    seeds: int | Sequence[int] | None = None,
    search: BasinHopping | None = None,
    prune: Strategy | None = None,
    width: int | None = None,
    plan: Plan | Mapping[str, Any] | None = None,
    progress: bool | None = None,
    callback: Callable[[Any], Any] | Observer | Sequence[Any] | None = None,
    checkpoint: str | os.PathLike[str] | Checkpoint | None = None,
    devices: Any = None,
) -> Runs:
    """`minimize` for every combination of the `Axis` objects among its arguments, all at once.

    >>> import gdjax as gd
    >>> runs = sweep(lambda x: (x - 3) ** 2, 0.0, gd.GradientDescent(gd.Axis("lr", [0.01, 0.5, 2])), steps=20)
    >>> runs.best_setting()
    {'lr': 0.5}

    It takes the arguments of `minimize`, except `seed` and `diff`, and these:

    Args:
        seeds: Adds an axis "seed" with this many values, or with these. Runs of one seed share their random start,
            batch order and noise.
        prune: A `SuccessiveHalving` or another `Strategy`, to stop the worse settings early.
        width: The number of runs that step in lockstep, in place of the plan's own choice.
        plan: One of an earlier table's `plans`, or a dict of some of its fields, to use in place of gdjax's choice.
        devices: Where to run. The default is every local device.
    """
    arguments = dict(locals()) | {"seed": _seed_axis(seeds)}
    check_flags(arguments)
    with without_mesh():
        call, execution = keywords_of(arguments), Execution.of(arguments)
        if is_tracing():
            raise TypeError("sweep schedules its runs from Python, so it cannot be traced. Inside jit, vmap minimize.")
        if not isinstance(prune, Strategy | None):
            raise TypeError(f"prune must be a gd.SuccessiveHalving() or another gd.Strategy, but is {prune!r:.80}.")
        if prune is not None and search is not None:
            raise ValueError("A chain of BasinHopping may find its best minimum at any hop, so it cannot be pruned.")
        cells, jobs = jobs_of(call)
        try:
            return _swept(call, cells, jobs, execution, prune, search)
        except AnotherProblem:
            if not any(isinstance(rows, Padded) for job in jobs for rows in (job.problem.data, job.problem.val_data)):
                raise
        # A checkpoint that gdjax 0.1 began has a job for each length of data.
        return _swept(call, *jobs_of(call, pad=False), execution, prune, search)


def _swept(
    call: Keywords,
    cells: list[Cell],
    jobs: list[Job],
    execution: Execution,
    prune: Strategy | None,
    search: BasinHopping | None,
) -> Runs:
    signs = dict(jobs[0].problem.config.signs)
    if any(dict(job.problem.config.signs) != signs for job in jobs):
        raise ValueError("Every run of a sweep must report the same metrics, so val_data and metrics cannot be absent.")
    if len({job.seconds for job in jobs}) > 1:
        raise ValueError("A TimeLimit covers the whole call, so it cannot differ between runs.")
    check_call([cell.call for cell in cells], jobs)
    warn_of_unused_seed(call, jobs)
    may_stop = any(job.problem.stop for job in jobs)  # before their schedules end
    if not may_stop:
        warn_of_ended_schedules(jobs)
    workers = Hosts(jobs).agree(Workers(execution.devices or local_devices()))
    coords = Coordinates.of(cells, jobs)
    acting: Search | None = None if prune is None else Pruning(prune, cells, jobs, coords)
    acting = acting if search is None else Chains(search, jobs)
    groups = [(acting.group if acting else RunGroup)(job, workers, execution.pinned) for job in jobs]
    executed = execute(Runs, groups, execution, call, coords, acting)
    if may_stop:
        warn_of_ended_schedules(jobs, executed.results)
    return executed.deliver()


def _seed_axis(seeds: Any) -> Any:
    if seeds is None:
        return 0
    if np.ndim(seeds):
        return Axis("seed", np.asarray(seeds))
    if (count := as_count("seeds", seeds)) > MAX_RUNS:
        raise MemoryError(f"seeds is {count:,}, and the limit is {MAX_RUNS:,} runs.")
    return Axis("seed", np.arange(count, dtype=np.int32))
