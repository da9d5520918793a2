"""`minimize`: one run."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax import Array

from gdjax.api.checks import (
    check_call,
    check_flags,
    check_traced,
    explains_keywords,
    warn_of_ended_schedules,
    warn_of_unused_seed,
)
from gdjax.api.eager import minimize_eagerly
from gdjax.api.placement import chain_group, prepared_under, solo_group, solved_whole
from gdjax.api.traced import minimize_traced
from gdjax.core.unstable import is_tracing
from gdjax.engine.mesh import without_mesh
from gdjax.engine.observers import Observer
from gdjax.prepare.build import prepare
from gdjax.prepare.call import Call, Execution, Keywords, keywords_of, one_of
from gdjax.prepare.coordinates import Coordinates
from gdjax.prepare.expand import first_swept, jobs_of
from gdjax.prepare.functions import most_dynamic
from gdjax.prepare.sources import with_sources
from gdjax.pytree import PyTree
from gdjax.results.execute import execute
from gdjax.results.runs import Runs
from gdjax.rules.base import Rule, State
from gdjax.rules.lagrangian.conditions import Condition
from gdjax.rules.prox.term import Constraint
from gdjax.run.job import Job
from gdjax.run.result import Result
from gdjax.run.stopping import Criterion
from gdjax.search.hopping import BasinHopping, Chains
from gdjax.storage.checkpoint import Checkpoint


@explains_keywords
def minimize(
    loss: Callable[..., Any],
    start: PyTree,
    rule: Rule | Any = None,
    *,
    data: PyTree = None,
    val_data: PyTree = None,
    batch_size: int | None = None,
    sampling: str = "shuffle",
    chunk_size: int | None = None,
    reduction: str = "mean",
    steps: int | None = None,
    epochs: float | None = None,
    stop: Criterion | Sequence[Criterion] | None = None,
    constraints: Sequence[Condition | Constraint] = (),
    check_every: int | None = None,
    metrics: Mapping[str, Any] | None = None,
    keep: str = "last",
    record_every: int | None = None,
    record_params: bool = False,
    record_aux: bool = False,
    args: Mapping[str, Any] | None = None,
    eval_args: Mapping[str, Any] | None = None,
    has_aux: bool = False,
    has_key: bool = False,
    model_state: PyTree = None,
    accumulate: int = 1,
    skip_nonfinite: int = 0,
    drop_last: bool = False,
    grad: str = "reverse",
    state: State | None = None,
    key: Array | None = None,
    seed: int = 0,
    search: BasinHopping | None = None,
    diff: str | None = None,
    progress: bool | None = None,
    callback: Callable[[Any], Any] | Observer | Sequence[Any] | None = None,
    checkpoint: str | os.PathLike[str] | Checkpoint | None = None,
    devices: Any = None,
) -> Result:
    """Minimizes `loss` from `start`. It works eagerly, and inside `jax.jit`, `jax.vmap` and `jax.grad`.

    >>> result = minimize(lambda x: (x - 3) ** 2, 0.0)
    >>> result.status, round(float(result.params), 4)
    (Status.CONVERGED, 3.0)

    Args:
        loss: `loss(params)`, or `loss(params, batch)` when there is `data`. It returns a scalar.
        start: Any pytree, or a function from a key to one.
        rule: A rule or an optax optimizer. The default is `LBFGS()`, or `LevenbergMarquardt()` for a `SumOfSquares`.
            With `batch_size` one must be named.
        data: A pytree of arrays that share a first axis, or a source of batches that can be iterated again.
        val_data: Held-out data arranged like `data`, for `val_loss` and the metrics.
        batch_size: Rows in each step. None uses all of them.
        sampling: "shuffle" (every row once an epoch), "replacement" or "ordered": how batches are drawn.
        chunk_size: Adds up a batch's gradient over chunks of at most this many rows, to bound memory.
        reduction: "mean" or "sum": how the loss combines its rows.
        steps: The budget in updates. The default is 10,000.
        epochs: The budget in passes over the data, instead of `steps`.
        stop: A criterion, or a tuple of which any ends the run. `()` uses the whole budget. The default is a
            second-order test that has no units, and none for a noisy run.
        constraints: A list of `Equal`, `AtMost` and `AtLeast`, and of sets such as `Box`.
        check_every: Steps between looks at `stop` and `keep`. The default is 1, or an epoch with minibatches.
        metrics: Functions like the loss, by name. Wrap one in `Maximize` or `Minimize` to rank by it.
        keep: "last", "best" (by `val_loss` if there is one, else `loss`), or the name of a metric to be best by.
        record_every: Steps between points of history; 0 keeps none. The default thins a long curve.
        record_params: Also keeps the parameters at each point, as `history["params"]`.
        record_aux: Also keeps `aux` at each point, as `history["aux"]`.
        args: Keyword arguments for the loss. For a schedule, the loss gets its value at each step.
        eval_args: Overrides some of `args` for reported losses and metrics.
        has_aux: The loss returns `(loss, aux)`.
        has_key: The loss takes `key=`, which is new at each step.
        model_state: A tree, or a function of the start's key, that the loss updates. The loss is then
            `loss(params, model_state, batch)`, and returns `(loss, model_state)` or `(loss, (model_state, aux))`.
        accumulate: Averages the gradients of this many batches for each update. Steps count updates.
        skip_nonfinite: Makes no update from a batch whose loss or gradient is not finite, up to this many in a row.
        drop_last: Leaves out an epoch's short last batch.
        grad: "reverse", or "forward" for a loss with a `while_loop`.
        state: An earlier result's `state`, to continue from its `params`.
        key: Needed whenever anything is random.
        seed: Draws what this seed of a sweep draws.
        search: A `BasinHopping`, which descends again and again from near the minima found, and reports the lowest.
        diff: How `jax.grad` goes through the run: "unroll" or "implicit".
        progress: Shows or hides the bar. By default a long call shows it in a terminal or notebook.
        callback: A function that is given the work so far, about once a second and at the end, and may end the call
            by raising `StopIteration`. Or an `Observer` such as `TensorBoard(folder)`, or a list of those.
        checkpoint: A folder that the run is saved to, and that the same call resumes from.
        devices: A device to run on, or several to split each batch across.
    """
    arguments = dict(locals())
    check_flags(arguments)
    with without_mesh() as mesh:
        execution, call = Execution.of(arguments), with_sources(keywords_of(arguments))
        one_of("diff", diff, (None, "unroll", "implicit"))
        for keyword, value in call.items():
            if swept := first_swept(value, keyword):
                raise TypeError(f"minimize makes one run, but {keyword} holds {swept!r}. Call sweep instead.")
        if search is not None and is_tracing():
            raise ValueError("search needs Python between descents, so it cannot be used inside jit, vmap or grad.")
        if jax.config.jax_disable_jit and not is_tracing() and search is None:  # type: ignore[attr-defined]
            return minimize_eagerly(Call.of(call), execution)
        job = prepared_under(mesh, call, _job_of) if search is None else jobs_of(call)[1][0]
        check_call([call], [job])
        warn_of_unused_seed(call, [job])
        if is_tracing() or not job.problem.stop:  # else a criterion may end the run before its schedule ends
            warn_of_ended_schedules([job])
        if is_tracing():
            check_traced(execution)
            return solved_whole(job, lambda job: minimize_traced(job, execution, diff))
        chains = None if search is None else Chains(search, [job])
        group, restore = (
            chain_group(chains, job, execution.devices) if chains else solo_group(job, execution.devices, mesh)
        )
        executed = execute(Runs, [group], execution, call, Coordinates.of([], [job]), chains, restore)
        if job.problem.stop:
            warn_of_ended_schedules([job], executed.results)
        return executed.deliver()


def _job_of(given: Keywords) -> Job:
    call = Call.of(given)
    return most_dynamic(lambda dynamic: prepare(call, {}, dynamic))
