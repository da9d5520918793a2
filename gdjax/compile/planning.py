"""The plan for a job."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from gdjax.compile.cpu import planner, timing
from gdjax.compile.cpu.rewrites import IN_LOSS, IN_PROGRAM
from gdjax.compile.cpu.timing import Layout, Step
from gdjax.compile.hardware import Hardware
from gdjax.compile.plan import GATHER_BYTES, Plan, needs_own_slots
from gdjax.compile.signature import Signature
from gdjax.compile.stages import can_share_passes
from gdjax.pytree import as_count
from gdjax.run.job import Job

Pinned = tuple[tuple[str, Any], ...]  # fields of a plan that the user has set

# Nanoseconds of a tile's step and bytes of all their state, up to which tiles share a call. A longer step is worth a
# call of its own, which compiles more quickly, unless most runs take only a few steps, as under pruning or a search.
TILE_SET, BRIEF_TILE_SET = (20_000, 2**20), (1_280_000, 2**22)
INDEXED_STEPS = 32  # steps whose row numbers are drawn at once, when batches are too large to gather ahead
PARALLEL_SIZE = 2**16  # entries, above which XLA gains by splitting one operation over idle cores
PARALLEL_NANOSECONDS = 60_000  # of a step, above which waking other cores for its parts pays
PART_NANOSECONDS = 10**6  # the shortest part of a pass that is worth a call and a thread
PARTS_BYTES = 2**27  # of scratch, for all parts; chunks are meant to bound memory
BURST = 16  # an accelerator's steps between trips to the host
WIDEST = 2**17  # runs, which fill any accelerator


class Work(NamedTuple):
    """The runs to be put in tiles, and the step of each if they share batches, or do not."""

    runs: int
    cohort: int  # runs that a tile may be made from
    shares: bool
    step: Step

    def tiles(self, width: int) -> int:
        return math.ceil(self.runs / self.cohort) * math.ceil(self.cohort / width)


def plan_for(
    job: Job,
    signature: Signature,
    hardware: Hardware,
    pinned: Pinned = (),
    *,
    solo: bool = False,
    sharded: bool = False,
    together: float = 1,
) -> Plan:
    """How the job's runs are laid out.

    Args:
        solo: Whether the job is a lone run, which stays on its device.
        sharded: Whether that run spans several devices.
        together: The share of the runs that will be live at once, for most of the time.
    """
    key = job.runs, job.cohort, hardware, pinned, solo, sharded, together
    if key in signature.kept:
        return signature.kept[key]
    fixed: dict[str, Any] = dict(pinned) | ({"width": 1} if solo else {})
    if sharded:  # XLA must be free to split each operation over the devices
        fixed |= {"fused": False, "flipped": False, "rewrites": ()}
    if signature.calls_back:  # a callback may be slow, and a call takes every tile through at least one step
        fixed |= {"tiles": 1}
    if any(name.startswith("debug_") for name in signature.user_primitives):  # padding and ended runs would print too
        fixed = {"width": 1, "burst": 1} | fixed
    works = list(_works(signature, math.ceil(together * job.runs), math.ceil(together * job.cohort), fixed))
    if hardware.backend == "cpu":
        work, layout = _quickest(works, signature.flips, hardware, fixed, together < 1)
        work = work._replace(runs=job.runs, cohort=job.cohort if work.shares else job.runs)
        brief = together < 1 or work.step.searches
        plan = _cpu_plan(work, layout, signature, hardware, BRIEF_TILE_SET if brief else TILE_SET)
        if solo and not sharded and can_share_passes(job.problem):
            plan = dataclasses.replace(plan, parts=_parts(signature, hardware))
    else:
        plan = _accelerator_plan(works, signature, hardware, fixed.get("width"))
    derived = {name: value for name, value in fixed.items() if name not in (*Layout._fields, "shares")}
    return signature.kept.setdefault(key, dataclasses.replace(plan, **derived))


def pinned_fields(plan: Plan | Mapping[str, Any] | None, width: int | None = None) -> Pinned:
    """The user's `plan=` and `width=`, checked."""
    if not isinstance(plan, Plan | Mapping | None):
        raise TypeError(f"plan must be one of a table's plans, or a dict of some of its fields, but is {plan!r:.80}.")
    types = {field.name: field.type for field in dataclasses.fields(Plan)}
    fields: dict[str, Any] = dict(vars(plan) if isinstance(plan, Plan) else plan or {})
    fields |= {} if width is None else {"width": width}
    for name in ("backend", "step_nanoseconds", "parts"):  # these follow from the devices and the call
        del types[name]
        if isinstance(plan, Plan):
            del fields[name]
    for name, value in fields.items():
        if name not in types:
            raise ValueError(f"A plan has no field {name!r} to set, only {', '.join(types)}.")
        if name == "rewrites":
            if unknown := set(value) - {*IN_LOSS, *IN_PROGRAM}:
                raise ValueError(f"There is no rewrite {unknown.pop()!r}, only {', '.join([*IN_LOSS, *IN_PROGRAM])}.")
            fields[name] = tuple(value)
        elif name == "axis" or types[name] == "bool":
            if value not in (allowed := (0, -1) if name == "axis" else (False, True)):
                raise ValueError(f"A plan's {name} must be {allowed[0]} or {allowed[1]}, but is {value!r:.80}.")
        else:
            fields[name] = as_count(name, value)
    return tuple(fields.items())


def _works(signature: Signature, runs: int, cohort: int, fixed: Mapping[str, Any]) -> Iterator[Work]:
    """The runs as cohorts that share their batches, and as single runs, where each is possible."""
    own_bytes, searches = signature.batch_bytes or signature.cohort_bytes, signature.problem.rule.traits.searches
    shared, unshared = (Step(cost, signature.state_bytes, 0, searches) for cost in signature.costs)
    if cohort == runs:
        yield Work(runs, runs, own_bytes > 0, shared)
        return
    if fixed.get("shares", cohort > 1):
        yield Work(runs, cohort, True, shared)
    if not fixed.get("shares"):
        yield Work(runs, runs, False, unshared._replace(own_bytes=own_bytes))


def _quickest(
    works: list[Work], flips: bool, hardware: Hardware, fixed: Mapping[str, Any], pruned: bool
) -> tuple[Work, Layout]:
    def layouts(work: Work) -> Iterator[Layout]:
        if "width" in fixed:
            return planner.layouts_of_width(fixed["width"], flips)
        cores = hardware.workers * hardware.processes
        return planner.layouts(
            work.step, work.cohort, cores // math.gcd(cores, work.tiles(work.cohort)), flips, hardware
        )

    def finishing_time(pair: tuple[Work, Layout]) -> float:
        work, layout = pair
        tiles = work.tiles(layout.width)
        if pruned and needs_own_slots(layout.width, layout.axis):  # the fullest slot decides how many tiles there are
            tiles += round(math.sqrt(2 * tiles * math.log(layout.width)))
        return planner.finishing_time(work.step, layout, tiles, hardware)

    wanted = {name: fixed[name] for name in Layout._fields if name in fixed}.items()
    pairs = [(work, layout) for work in works for layout in layouts(work) if wanted <= layout._asdict().items()]
    if not pairs:
        raise ValueError(f"These runs have no layout with {dict(wanted)}. Set fewer of the plan's fields.")
    return min(pairs, key=finishing_time)


def _cpu_plan(work: Work, layout: Layout, signature: Signature, hardware: Hardware, limits: tuple[int, int]) -> Plan:
    width, tiles = layout.width, work.tiles(layout.width)
    nanoseconds = timing.nanoseconds(work.step, layout, hardware)
    tile_bytes = width * signature.state_bytes + signature.cohort_bytes * (1 if work.shares else width)
    busy = tiles >= hardware.workers  # no core is idle
    room = limits[1] // tile_bytes if nanoseconds < limits[0] else 1
    return Plan(
        **layout._asdict(),
        # Only a lone tile has idle cores to split a large gather over.
        **_gathering(work, width, signature, GATHER_BYTES * (4 if tiles == 1 else 1)),
        tiles=_floor_power_of_two(min(room, 256, 2 * math.ceil(tiles / hardware.workers) - 1)),
        burst=1,
        fused=planner.gains_from_kernel(layout) and (busy or work.step.cost.largest * width <= PARALLEL_SIZE),
        backend=hardware.backend,
        step_nanoseconds=nanoseconds,
        one_core=busy or nanoseconds < PARALLEL_NANOSECONDS,
        rewrites=planner.rewrites_for(work.step, layout),
    )


def _accelerator_plan(works: list[Work], signature: Signature, hardware: Hardware, width: int | None) -> Plan:
    """One tile for each device of each process, or as few more as fit its memory."""
    work, cost = works[-1], works[-1].step.cost
    each = 3 * signature.state_bytes + max(cost.scratch, signature.pass_scratch) + work.step.own_bytes
    limit = min(hardware.memory // 2 // each, math.ceil(work.runs / (hardware.workers * hardware.processes)), WIDEST)
    limit = 1 if cost.has_effects else max(1, limit)
    if works[0].cohort >= (width or limit):  # sharing must not make the tiles narrower
        work = works[0]
    width = width or math.ceil(work.cohort / math.ceil(work.cohort / limit))
    return Plan(
        **Layout(width)._asdict(),
        **_gathering(work, width, signature, 32 * GATHER_BYTES),
        tiles=1,
        burst=BURST,
        fused=False,
        backend=hardware.backend,
        step_nanoseconds=width * work.step.cost.nanoseconds + 300,
    )


def _gathering(work: Work, width: int, signature: Signature, room: int) -> dict[str, Any]:
    step_bytes = signature.batch_bytes * (1 if work.shares else width)
    rows_ahead = 16 * step_bytes <= room
    gathered = min(4096, _floor_power_of_two(room // max(1, step_bytes))) if rows_ahead else INDEXED_STEPS
    return {"shares": work.shares, "gathered": gathered, "rows_ahead": rows_ahead}


def _parts(signature: Signature, hardware: Hardware) -> int:
    cost = signature.pass_cost
    if cost.has_effects or cost.factorizes:
        return 1
    return max(1, min(hardware.workers, int(cost.nanoseconds / PART_NANOSECONDS), PARTS_BYTES // (1 + cost.scratch)))


def _floor_power_of_two(number: int) -> int:
    return 1 << max(0, number.bit_length() - 1)
