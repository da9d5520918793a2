"""Times a tile's step on one core, for each candidate layout of a generated loss."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import jax

import gdjax as gd
from gdjax.compile import planning
from gdjax.compile.cpu.timing import Layout, Step
from gdjax.compile.programs import Programs

TIMED_SECONDS = 0.02  # of steps, for each of two repeats
LARGEST_NANOSECONDS = 2e6  # of a tile's step, by the rough count


class Planned(Exception):
    pass


def step_of(sweep: Callable[..., gd.Runs]) -> tuple[Step, bool]:
    """What the planner is told of a sweep's step, and whether its matrices could be stored transposed."""

    def stop(works: list[planning.Work], flips: bool, *_: Any) -> None:
        raise Planned(works[-1].step, flips)

    try:
        with mock.patch.object(planning, "_quickest", stop):
            sweep(2, steps=1)
    except Planned as planned:
        return planned.args
    raise AssertionError("The sweep was not planned.")


def candidates(seed: int, step: Step, flips: bool) -> Iterator[Layout]:
    """Each kind of layout, at widths that change with the seed so that the corpus covers them all."""
    narrow, wide = (2, 4, 8)[seed % 3], (16, 32, 64, 128)[seed % 4]
    layouts = [Layout(1), Layout(1, libraries=True), Layout(narrow, libraries=seed % 2 == 0), Layout(wide)]
    layouts += [Layout(wide, libraries=True), Layout(64, -1), Layout((8, 16, 32, 16, 48, 128, 256)[seed % 7], -1)]
    layouts += [Layout(width, 0, True, True) for width in (1, narrow, wide) if flips]
    rough = step.cost.nanoseconds + step.state_bytes / 4
    return (layout for layout in layouts if layout.width * rough < LARGEST_NANOSECONDS)


def nanoseconds(sweep: Callable[..., gd.Runs], layout: Layout) -> float:
    """The processor's time for a step of one tile, from the program that a sweep of that tile compiles."""
    calls = []

    def noting(programs: Programs, stage: Any, device: Any, arguments: Any, call: Any = Programs.call) -> Any:
        calls.append((programs, stage, device, arguments))
        return call(programs, stage, device, arguments)

    with mock.patch.object(Programs, "call", noting):
        sweep(layout.width, steps=1, plan=layout._asdict() | {"fused": True, "one_core": True})
    programs, stage, device, arguments = calls[1]  # the first begins the runs

    def timed(steps: int) -> float:
        controls = arguments.controls.copy()
        controls[1:3] = -1, steps
        began = time.process_time()
        taken = jax.block_until_ready(programs.call(stage, device, arguments._replace(controls=controls)))[-1]
        return (time.process_time() - began) / int(taken.sum())

    steps = 1
    while (seconds := timed(steps) * steps) < TIMED_SECONDS / 8:
        steps *= 4
    return 1e9 * min(timed(max(3, int(steps * TIMED_SECONDS / seconds))) for _ in range(2))
