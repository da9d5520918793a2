"""`minimize` under `jax.disable_jit`: the same step in Python's loops, which calls the user's loss on real arrays."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.compile.spacing import DENSITY
from gdjax.prepare.build import prepare
from gdjax.prepare.call import Call, Execution
from gdjax.prepare.functions import Dynamic
from gdjax.results.failure import explained
from gdjax.run.history import Spacing, finished_history
from gdjax.run.loop import Loop
from gdjax.run.outcome import assemble, finalize, judged_status
from gdjax.run.result import Result
from gdjax.run.status import RUNNING, Status
from gdjax.run.step import begin


def minimize_eagerly(call: Call, execution: Execution) -> Result:
    needs = {
        "streamed data": call.rows.source,
        "TimeLimit": call.stopping.seconds < math.inf,
        "checkpoint": execution.checkpoint,
        "callback": execution.observers,
    }
    if name := next(filter(needs.get, needs), None):
        raise ValueError(f"Under jax.disable_jit, minimize runs a plain loop, which cannot take {name}. Leave it out.")
    with jax.disable_jit(False):
        job = prepare(call, {}, Dynamic.NONE, traced=False)
    problem, origin = jax.tree.map(jnp.asarray, (job.problem, job.origin))
    marks = (Spacing(job.record_every) if job.record_every else Spacing(1, DENSITY)).marks(job.budget)
    with jax.debug_nans(False), jax.debug_infs(False):  # a run holds NaN and infinity on purpose
        run, records = Loop(problem).finish(begin(problem, origin), job.budget, marks)
        outcome = finalize(problem, run)
        status = int(judged_status(problem, outcome, run, run.first_loss))
        result = assemble(problem, run, outcome, finished_history(records, marks, np.asarray(run.steps)))
        result = result.replace(steps=int(run.steps), status=Status.MAX_STEPS if status == RUNNING else Status(status))
        return explained(job, run, result)
