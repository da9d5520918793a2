"""The two ways in which data reaches the runs: it is resident on their device, or it is streamed a block at a time.

The work on a tile set is the same for both. It is a generator, which yields a `Request` whenever a stage needs a block
of batches or the totals of a pass. A feed decides which tile sets are loaded at once, and answers their requests.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from gdjax.data.chunks import rows_of
from gdjax.data.source import Order, Source, SourceError
from gdjax.engine import pacing
from gdjax.engine.loaded import Block, Fed, Request
from gdjax.engine.workers import Task, Workers
from gdjax.pytree import PyTree
from gdjax.run.job import Job

T = TypeVar("T")


class Work(NamedTuple):
    """What is to be done with one tile set."""

    job: Job
    start: Callable[[Any], Fed[Work | None]]  # takes the device; the generator may return the work that is left
    steps: bool = False  # whether it reads the steps' batches, or only makes passes


class Part(NamedTuple):
    """Some rows of a pass."""

    first_row: int
    chunks: int
    block: PyTree = None  # the rows, if they are streamed


def feed(works: Sequence[Work], workers: Workers) -> None:
    """Does all the work. Streamed work that reads the same data in the same order is done together."""
    workers.run([functools.partial(_resident, work) for work in works if work.job.source is None])
    streamed = [work for work in works if work.job.source is not None]
    for (source, order), sharing in _grouped(streamed, _reading).items():
        _streamed(sharing, source, order, workers)


def _reading(work: Work) -> tuple[Source | None, Order]:
    return work.job.source, work.job.order if work.steps else work.job.pass_order


def _resident(work: Work, device: Any) -> Task | None:
    """Does one tile set's work. Only a lone run makes requests, for a pass that the idle cores share."""
    running, totals = work.start(device), None
    while True:
        try:
            request = running.send(totals)
        except StopIteration as stop:
            return stop.value and functools.partial(_resident, stop.value)
        group, problem = request.loaded.group, work.job.problem
        rows, size = rows_of(problem.data), problem.config.pass_chunk or 0
        chunks = -(-rows // (size * group.plan.parts))
        [totals] = _totals([request], [[Part(row, chunks) for row in range(0, rows, chunks * size)]], group.workers)


def _streamed(works: Sequence[Work], source: Source, order: Order, workers: Workers) -> None:
    """Loads all the tile sets, and keeps them in step so that each block that is read serves them all."""
    waiting: dict[Fed[Any], Request] = {}

    def resume(running: Fed[Any], answer: Any, _: Any) -> None:
        with contextlib.suppress(StopIteration):
            waiting[running] = running.send(answer)

    def send(answers: dict[Fed[Any], Any]) -> None:
        for running in answers:
            waiting.pop(running, None)
        workers.run([functools.partial(resume, *pair) for pair in answers.items()])

    def end_round() -> None:
        send({running: None for running, request in waiting.items() if request.can_wait})

    deadline = time.monotonic() + pacing.ROUND
    send({work.start(device): None for work, device in zip(works, itertools.cycle(workers.lanes))})
    while waiting:
        try:
            answers = _next_pass(waiting, source, workers) or _next_block(waiting, source, order)
        except SourceError:
            end_round()
            raise
        send(answers)
        if time.monotonic() > deadline:
            end_round()


def _next_block(waiting: dict[T, Request], source: Source, order: Order) -> dict[T, Block]:
    """Reads the block that the earliest runs need. Those that are further on wait for them."""
    offsets = {key: int(request.loaded.group.job.problem.offset) for key, request in waiting.items()}
    wanted = {key: offsets[key] + request.loaded.clock + 1 for key, request in waiting.items()}
    block, end = source.block(order, min(wanted.values()), ahead=True)
    served = {key: request for key, request in waiting.items() if wanted[key] < end}
    copies = _copies(block, served.values())
    return {key: Block(copies[request.loaded.device], end - 1 - offsets[key]) for key, request in served.items()}


def _next_pass(waiting: dict[T, Request], source: Source, workers: Workers) -> dict[T, PyTree]:
    """Makes one pass for all who want it in the same chunks, if any wants a pass."""
    wanting = [key for key, request in waiting.items() if request.stage.totals]
    for order, keys in _grouped(wanting, lambda key: waiting[key].loaded.group.job.pass_order).items():
        requests = [waiting[key] for key in keys]
        parts = (Part(row, rows_of(block), block) for row, block in source.blocks(order))
        at_once = max(1, workers.lanes.count(requests[0].loaded.device) // len(keys))  # idle cores take further blocks
        return dict(zip(keys, _totals(requests, _batched(parts, at_once), workers)))
    return {}


def _totals(requests: Sequence[Request], waves: Iterable[Sequence[Part]], workers: Workers) -> list[PyTree]:
    """Each request's sum over all the parts. The parts of a wave are evaluated at the same time.

    It adds in 64 bits, since there may be very many parts, and in row order, so that the threads change no bit.
    """
    sums: list[PyTree] = [None] * len(requests)
    found: dict[tuple[int, int], PyTree] = {}

    def evaluate(index: int, part: Part, copies: dict[Any, PyTree], _: Any) -> None:
        loaded, stage = requests[index]
        totals = loaded.call(stage.totals, loaded.clock, part.first_row, part.chunks, block=copies[loaded.device])
        found[index, part.first_row] = jax.tree.map(lambda a: np.asarray(a, np.result_type(a.dtype, float)), totals)

    for wave in waves:
        placed = [(part, _copies(part.block, requests)) for part in wave]
        workers.run([functools.partial(evaluate, index, *pair) for pair in placed for index in range(len(requests))])
        with np.errstate(all="ignore"):
            for index, row in sorted(found):
                totals = found.pop((index, row))
                sums[index] = totals if sums[index] is None else jax.tree.map(np.add, sums[index], totals)
    shapes = [loaded.programs.shapes(stage.totals) for loaded, stage in requests]
    with np.errstate(over="ignore"):
        return jax.tree.map(lambda total, like: np.asarray(total, like.dtype), sums, shapes)


def _copies(block: PyTree, requests: Iterable[Request]) -> dict[Any, PyTree]:
    devices = {request.loaded.device for request in requests}
    return {device: block if device is None else jax.device_put(block, device) for device in devices}


def _batched(parts: Iterable[Part], size: int) -> Iterable[list[Part]]:
    remaining = iter(parts)
    while wave := list(itertools.islice(remaining, size)):
        yield wave


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
