"""`minimize` under the user's jit, vmap or grad: the same step, in one loop."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from gdjax.api.placement import row_mesh, split_by_rows
from gdjax.compile.plan import GATHER_BYTES
from gdjax.compile.signature import Signature, new_signature, rule_trace
from gdjax.compile.spacing import spacing_of
from gdjax.data.chunks import rows_of
from gdjax.prepare.call import Execution
from gdjax.pytree import PyTree, tree_bytes
from gdjax.rules.selection import has_user_code
from gdjax.rules.wrapper import innermost_name
from gdjax.run.history import finished_history
from gdjax.run.implicit import with_implicit_derivative
from gdjax.run.job import Job
from gdjax.run.loop import Loop
from gdjax.run.outcome import Outcome, assemble, finalize, last_loss
from gdjax.run.problem import Origin, Problem
from gdjax.run.result import Result
from gdjax.run.status import RUNNING, Status, looks_diverged
from gdjax.run.step import RunState, begin

Finished = tuple[RunState, Outcome, dict[str, PyTree]]


def minimize_traced(job: Job, execution: Execution, diff: str | None) -> Result:
    if job.seconds < math.inf or execution.checkpoint:
        name = "checkpoint" if execution.checkpoint else "TimeLimit"
        raise ValueError(f"{name} needs Python between steps, so it cannot be used inside jit, vmap or grad.")
    if execution.devices and len(execution.devices) > 1:
        job = split_by_rows(job, row_mesh(execution.devices))
    signature, _ = new_signature(job)
    marks = spacing_of(job, signature).marks(job.budget)
    problem, origin = jax.tree.map(_as_array, (job.problem, job.origin))
    solver = _Solver(job.budget, marks, diff)
    if diff == "implicit":
        run, outcome, records = solver.looped(*lax.stop_gradient((problem, origin)))
        outcome = with_implicit_derivative(problem, begin(problem, origin), outcome)
    elif _closes_over_a_tracer(signature):  # which a custom derivative cannot see
        run, outcome, records = solver.unrolled(problem, origin)
    else:
        run, outcome, records = solver.differentiable(problem, origin)
    return assemble(problem, run, outcome, finished_history(records, marks, run.steps))


@dataclasses.dataclass(frozen=True)
class _Solver:
    budget: int
    marks: np.ndarray
    diff: str | None

    def looped(self, problem: Problem, origin: Origin) -> Finished:
        sampler, first = problem.config.sampler, begin(problem, origin)
        batch_bytes = tree_bytes(problem.data) // rows_of(problem.data) * sampler.batch_size if sampler else 1
        loop = Loop(problem, gathered=int(np.clip(GATHER_BYTES // batch_bytes, 1, min(1024, self.budget + 1))))
        run, records = loop.finish(first, self.budget, self.marks)
        return run, _outcome(problem, first, run), records

    def unrolled(self, problem: Problem, origin: Origin) -> Finished:
        first = begin(problem, origin)
        run, records = Loop(problem).unrolled(first, self.budget, self.marks)
        return run, _outcome(problem, first, run), records

    def differentiable(self, problem: Problem, origin: Origin) -> Finished:
        """`looped`, which stops early, unless a derivative is asked for."""
        solve = jax.custom_jvp(self.looped)
        solve.defjvp(self._derivative, symbolic_zeros=True)
        return solve(problem, origin)

    def _derivative(self, primals: tuple[Problem, Origin], tangents: PyTree) -> tuple[Finished, Finished]:
        rule = primals[0].rule
        if rule.traits.searches:
            raise ValueError(
                f"The steps of {innermost_name(rule)} come from a line search, and unrolling them does not give the "
                "derivative of the answer. Pass diff='implicit', or use a rule with a fixed step and diff='unroll'."
            )
        (leaves, treedef), changes = jax.tree.flatten(primals), jax.tree.leaves(tangents)
        moving = [index for index, change in enumerate(changes) if not isinstance(change, SymbolicZero)]

        def solve(*values: Any) -> Finished:
            given = dict(zip(moving, values))
            problem, origin = treedef.unflatten(given.get(index, leaf) for index, leaf in enumerate(leaves))
            return self.unrolled(problem.replace(config=dataclasses.replace(problem.config, persists=persists)), origin)

        # A run that starts at its answer has converged long before its derivative has, so under the default stop
        # the derivative is that of the whole budget.
        persists = primals[0].verifies
        found, slopes = jax.jvp(solve, [leaves[index] for index in moving], [changes[index] for index in moving])
        return self.looped(*lax.stop_gradient(primals)) if persists else found, slopes


def _outcome(problem: Problem, first: RunState, run: RunState) -> Outcome:
    outcome = finalize(problem, run)
    problem, first, run, loss = lax.stop_gradient((problem, first, run, last_loss(problem, outcome, run)))
    diverged = functools.partial(looks_diverged, outcome.status, loss, x=run.x, grad=run.grad)
    suspect = diverged(run.first_loss)
    if not problem.knows_loss:  # the first batch's loss may have been unusually low
        suspect = lax.cond(suspect, lambda: diverged(finalize(problem, first).values["loss"]), lambda: False)
    status = jnp.where(outcome.status == RUNNING, Status.MAX_STEPS, outcome.status)
    return outcome._replace(status=jnp.where(suspect, Status.DIVERGED, status).astype(jnp.int32))


def _closes_over_a_tracer(signature: Signature) -> bool:
    custom = has_user_code((signature.problem.rule, signature.problem.stop))
    return custom and any(isinstance(const, jax.core.Tracer) for const in rule_trace(signature)[0].consts)


def _as_array(leaf: Any) -> Any:
    return leaf if isinstance(leaf, jax.Array) else jnp.asarray(np.asarray(leaf))
