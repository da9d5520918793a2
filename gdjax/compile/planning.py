"""The plan for a job."""

from __future__ import annotations

import dataclasses
import math

from gdjax.compile.hardware import Hardware
from gdjax.compile.plan import Plan, Work, make_plan
from gdjax.compile.signature import Signature
from gdjax.compile.stages import can_share_passes
from gdjax.data.chunks import rows_of
from gdjax.pytree import tree_bytes
from gdjax.run.job import Job


def plan_for(
    job: Job,
    signature: Signature,
    hardware: Hardware,
    width: int | None,
    *,
    solo: bool = False,
    sharded: bool = False,
    together: float = 1,
) -> Plan:
    """How the job's runs are laid out.

    Args:
        width: The width that the user asked for, if any.
        solo: Whether the job is a lone run, which stays on its device.
        sharded: Whether that run spans several devices.
        together: The share of the runs that will be live at once, for most of the time.
    """
    sampler, data = job.problem.config.sampler, signature.data
    batch_bytes = tree_bytes(data) // rows_of(data) * sampler.batch_size if sampler else 0
    sizes = signature.state_bytes, batch_bytes, signature.cohort_bytes
    pass_cost = signature.pass_cost if solo and not sharded and can_share_passes(job.problem) else None
    work = Work(job.runs, job.cohort, *signature.costs, *sizes, signature.flips, pass_cost)
    live = work._replace(runs=math.ceil(together * job.runs), cohort=math.ceil(together * job.cohort))
    prints = any(name.startswith("debug_") for name in signature.user_primitives)  # padding would print too
    plan = make_plan(live, hardware, 1 if solo or (prints and not width) else width)
    if together < 1:  # every run starts, and most take only a few steps
        plan = dataclasses.replace(plan, tiles=make_plan(work._replace(brief=True), hardware, plan.width).tiles)
    if signature.calls_back:  # a callback may be slow, and a call takes every tile through at least one step
        plan = dataclasses.replace(plan, tiles=1)
    return dataclasses.replace(plan, fused=False, flipped=False, rewrites=()) if sharded else plan
