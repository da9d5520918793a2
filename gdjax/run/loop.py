"""The loops around the step, for one run or for a tile of runs in lockstep."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax.data.chunks import batch_at, rows_of
from gdjax.data.sampling import gathered
from gdjax.pytree import PyTree
from gdjax.run.history import blank_record, is_costly, record, restart_loss_sum
from gdjax.run.optimality.verification import verified
from gdjax.run.problem import Problem, RngStreams
from gdjax.run.status import RUNNING
from gdjax.run.step import RunState, accept, evaluate, move, paused_at_budget, review

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]
Carry = tuple[RunState, Array]  # and the clock: the last step taken, -1 at first


def unchanged(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


@dataclasses.dataclass(frozen=True)
class Loop:
    """Advances a problem's runs. The engine supplies `lift` and `fuse`; under the user's trace they do nothing."""

    problem: Problem
    lift: Wrapper = unchanged  # makes a function of one run a function of a tile
    fuse: Wrapper = unchanged  # compiles the innermost loop as one kernel
    gathered: int = 1  # steps whose batches are drawn at once
    rows_ahead: bool = True  # whether their rows are gathered then too, which pays for small batches
    burst: int = 1  # steps between tests of whether any run is left; each costs a GPU a trip to the host
    resumable: bool = False  # whether `until` may be only a pause, which must not cost a pass over the data

    def advance(self, run: RunState, clock: Array, until: Any, marks: Array, count: Any) -> tuple[Carry, PyTree]:
        """Steps to `until`, recording at each of the first `count` marks, or at `until` if that comes sooner.

        A resumable loop leaves a costly record blank short of its mark. A call that asks for no steps takes it.
        """
        start, only_records = clock, clock == until
        if not self.problem.config.recorded:
            return self._steps((run, clock), until), {}

        def to_mark(index: Array, state: tuple[Carry, PyTree]) -> tuple[Carry, PyTree]:
            (run, clock), records = state
            wanted = _any_running(run) & (marks[index] > clock)
            run, clock = self._steps((run, clock), jnp.minimum(marks[index], until))
            if self.resumable:
                wanted = (wanted & (clock == marks[index])) | only_records
            records = jax.tree.map(lambda all_, one: all_.at[index].set(one), records, self._record(run, wanted))
            return (self._restart_loss_sum(run, (start < marks[index]) & (marks[index] <= until)), clock), records

        return lax.fori_loop(0, count, to_mark, ((run, clock), self._blanks(run, len(marks))))

    def finish(self, run: RunState, budget: int, marks: np.ndarray) -> tuple[RunState, PyTree]:
        """Takes one run to its end. The second-order test is outside the loop over marks, so vmap tests all at once."""

        def stretch(run: RunState, clock: Array) -> tuple[RunState, PyTree]:
            (run, _), records = self.advance(run, clock, budget, jnp.asarray(marks), len(marks))
            return run, records

        if not self.problem.verifies:
            return stretch(run, jnp.int32(-1))

        def go_on(state: tuple[RunState, Array, PyTree]) -> tuple[RunState, Array, PyTree]:
            run, clock, earlier = state
            run, records = stretch(run, clock)
            records = jax.tree.map(
                jax.vmap(lax.select), jax.tree.map(lambda _: marks > clock, records), records, earlier
            )
            return verified(self.problem, paused_at_budget(self.problem, run)), run.steps, records

        start = run, jnp.int32(-1), self._blanks(run, len(marks))
        run, _, records = lax.while_loop(lambda state: _goes_on(state[:2], budget), go_on, start)
        return run, records

    def unrolled(self, run: RunState, budget: int, marks: np.ndarray) -> tuple[RunState, PyTree]:
        """The whole run in loops of fixed length, for reverse mode. Memory grows with the root of the budget."""
        length, marks = math.isqrt(budget) + 1, np.minimum(marks, budget)
        steps = np.arange(-(-(budget + 1) // length) * length, dtype=np.int32).reshape(-1, length)

        def take(run: RunState, step: Array) -> RunState:
            run = self._reviewed(self._step(run, step, self._gather(step, 1), 0), step)
            if not self.problem.verifies or self.problem.config.persists:
                return run
            tested = lax.stop_gradient(verified(*lax.stop_gradient((self.problem, run))))
            return run.replace(status=tested.status, trigger=tested.trigger)

        def one(run: RunState, inputs: tuple[Array, Array]) -> tuple[RunState, PyTree]:
            step, marked = inputs
            # Runs that have ended are only masked: reverse mode cannot go through a condition that vmap batches.
            run = lax.cond(step <= budget, take, lambda run, _: run, run, step)
            if not self.problem.config.recorded:
                return run, {}
            return self._restart_loss_sum(run, marked), self._record(run, marked)

        block = jax.checkpoint(lambda run, inputs: lax.scan(jax.checkpoint(one), run, inputs))
        run, records = lax.scan(block, run, (steps, np.isin(steps, marks)))
        return run, jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[marks], records)

    def _steps(self, carry: Carry, end: Array) -> Carry:
        config = self.problem.config
        if config.sampler is None and not self._checks_apart:
            return self._lockstep(carry, end, None, 0)

        def block(carry: Carry) -> Carry:
            clock, last = carry[1], end
            if config.sampler is not None and not self.problem.streamed:
                last = clock + jnp.minimum(end - clock, self.gathered)
            if self._checks_apart:
                last = clock + jnp.minimum(last - clock, config.check_every - clock % config.check_every)
            run, clock = self._lockstep(carry, last, *self._batches_from(clock + 1))
            return self._reviewed(run, clock), clock

        return lax.while_loop(lambda carry: _goes_on(carry, end), block, carry)

    def _batches_from(self, step: Array) -> tuple[PyTree, Any]:
        """Batches that include this step's, and the step that the first of them is for."""
        problem, sampler = self.problem, self.problem.config.sampler
        if sampler is None or not problem.streamed:
            return self._gather(step, self.gathered), step
        block = problem.data.block
        return block, step - (problem.offset + step) % sampler.steps_per_epoch % rows_of(block)

    def _lockstep(self, carry: Carry, end: Array, batches: PyTree, first: Any) -> Carry:
        def one(carry: Carry) -> Carry:
            step = carry[1] + 1
            return self._step(carry[0], step, batches, step - first), step

        def burst(carry: Carry) -> Carry:
            return lax.fori_loop(0, self.burst, lambda _, carry: one(carry), carry)

        if self.burst > 1:  # whole bursts first, so that no step is computed and thrown away
            carry = lax.while_loop(lambda carry: _goes_on(carry, end - self.burst + 1), burst, carry)
        return self.fuse(lambda carry: lax.while_loop(lambda carry: _goes_on(carry, end), one, carry))(carry)

    def _step(self, run: RunState, step: Array, batches: PyTree, index: Any) -> RunState:
        problem, sampler = self.problem, self.problem.config.sampler
        run = self.lift(move)(problem, run, step)

        def on_rows(size: int | None) -> Callable[[], PyTree]:
            def evaluate_batch(problem: Problem, run: RunState, batches: PyTree) -> PyTree:
                rows = batch_at(batches, index, size)
                rows = gathered(problem.data, rows) if self._gathers_late else rows
                return evaluate(problem, run, problem.data if sampler is None else rows, step)

            return lambda: self.lift(evaluate_batch)(problem, run, batches)

        if sampler is not None and sampler.short_size:
            found = lax.cond(sampler.is_short(problem.offset + step), on_rows(sampler.short_size), on_rows(None))
        else:
            found = on_rows(None)()
        return self.lift(accept)(problem, run, found, step)

    def _gather(self, first: Array, count: int) -> PyTree:
        problem, sampler = self.problem, self.problem.config.sampler
        if sampler is None:
            return None
        steps = problem.offset + first + jnp.arange(count, dtype=jnp.int32)
        rngs = None if sampler.sampling == "ordered" else problem.rngs

        def draw(data: PyTree, rngs: RngStreams | None) -> PyTree:
            indices = sampler.indices(jnp.zeros((), jnp.uint32) if rngs is None else rngs.order_word(), steps)
            return indices if self._gathers_late else gathered(data, indices)

        return self.lift(draw)(problem.data, rngs)

    @property
    def _gathers_late(self) -> bool:
        """Whether only row numbers are found ahead, and each step gathers its own rows."""
        return self.problem.config.sampler is not None and not self.problem.streamed and not self.rows_ahead

    @property
    def _checks_apart(self) -> bool:
        config = self.problem.config
        return config.check_every > 1 and not self.problem.reviews_by_pass

    def _reviewed(self, run: RunState, clock: Array) -> RunState:
        if not self._checks_apart:
            return run
        due = clock % self.problem.config.check_every == 0
        return lax.cond(due, lambda run: self.lift(review)(self.problem, run, due), lambda run: run, run)

    def _record(self, run: RunState, wanted: Array) -> PyTree:
        def take() -> PyTree:
            return self.lift(record)(self.problem, run)

        return lax.cond(wanted, take, lambda: self._blank(run)) if is_costly(self.problem) else take()

    def _blanks(self, run: RunState, count: int) -> PyTree:
        return jax.tree.map(lambda a: jnp.broadcast_to(a, (count, *a.shape)), self._blank(run))

    def _blank(self, run: RunState) -> PyTree:
        return self.lift(blank_record)(self.problem, run)

    def _restart_loss_sum(self, run: RunState, due: Array) -> RunState:
        return run if run.loss_sum is None else self.lift(restart_loss_sum)(run, due)


def _any_running(run: RunState) -> Array:
    (status,) = jax.tree.leaves(run.status)
    return jnp.any(status == RUNNING)


def _goes_on(carry: Carry, end: Any) -> Array:
    return (carry[1] < end) & _any_running(carry[0])
