"""Basin hopping: each run is a chain of descents, and all the chains hop together."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.compile.mapping import at_rows
from gdjax.compile.planning import Pinned
from gdjax.core.partition import Partition
from gdjax.engine.group import RunGroup
from gdjax.engine.workers import Workers
from gdjax.pytree import PyTree, Record, as_count, as_number, static, tree_bytes
from gdjax.rules.base import State
from gdjax.run.job import Job, dims_of
from gdjax.run.packing import unpacked
from gdjax.run.problem import KEY_KIND
from gdjax.run.result import Result
from gdjax.run.status import RUNNING, Status
from gdjax.search.ranking import costs_of
from gdjax.search.strategy import Search
from gdjax.storage import schema

LEAVING = 0.6  # the share of hops that should leave their basin; with more, most change too much at once
TEMPERATURE = 0.25  # of a typical rise in the loss, so that about one such hop in 50 is accepted
LEAST_GAIN = 0.05  # of the adaptation, which so follows about the last 20 hops
FARTHEST = 1e3  # times the first step size; a loss with one basin would raise it without end
NEAR = 0.1  # of the step size, within which a descent has come back to where it hopped from
ROUNDING = 16  # machine epsilons, by which two descents to one minimum may differ in their loss
HOPS = 2**16  # sets a chain's random stream apart from those of `Purpose`


class Hop(NamedTuple):
    """The descents that have just ended, with one entry a chain."""

    number: int  # 0 for those from the starts
    points: np.ndarray  # each as one real vector
    losses: np.ndarray  # NaN for a failure
    draws: np.ndarray  # uniform on [0, 1): one for each coordinate, and one more
    eps: float  # of the parameters


class BasinHopping(Record):
    """Basin hopping (Wales and Doye 1997): perturb a minimum, descend again, and accept by the Metropolis rule.

    Pass it as `search=`, with a `key`. Each start becomes a chain, and reports the lowest minimum that it found.
    `steps` and `stop` are for each descent, and the history has a point for each.

    >>> import gdjax as gd
    >>> result = gd.minimize(lambda x: (x * x - 1) ** 2 + x / 4, 1.0, search=BasinHopping(20), key=jax.random.key(0))
    >>> round(float(result.params), 2)
    -1.03

    Attributes:
        hops: The descents after the first.
        step_size: The most by which a hop moves a coordinate. By default it adapts, so that 3 hops in 5 leave their
            basin.
        temperature: A rise of this much in the loss is accepted with probability 1/e. By default it is a quarter of
            the chain's typical rise.
    """

    hops: int = static()
    step_size: float | None = static(None)
    temperature: float | None = static(None)

    def __post_init__(self) -> None:
        vars(self)["hops"] = as_count("BasinHopping's hops", self.hops, 0)
        if self.step_size is not None:
            as_number(
                "BasinHopping's step_size", self.step_size, lambda v: (v > 0) & (v < np.inf), "finite and above 0"
            )
        if self.temperature is not None:
            as_number("BasinHopping's temperature", self.temperature, lambda v: v >= 0, "at least 0")

    def next_starts(self, hop: Hop, state: dict[str, Any]) -> np.ndarray:
        """Moves each chain to its new minimum if that is accepted, and returns where the next descents begin."""
        if hop.number == 0:
            size, count = np.sqrt(np.mean(hop.points**2, axis=1)), len(hop.losses)
            first = np.where(size > hop.eps**0.5, size / 2, 1.0)  # a point at the origin shows no scale
            state.update(points=hop.points, losses=hop.losses, step_size=first, farthest=FARTHEST * first)
            state.update(rise=np.full(count, np.nan), left=np.zeros(count, bool), reversals=np.zeros(count))
        else:
            with np.errstate(all="ignore"):
                self._judge(hop, state)
        step_size = state["step_size"][:, None] if self.step_size is None else self.step_size
        return state["points"] + step_size * (2 * hop.draws[:, 1:] - 1)

    def _judge(self, hop: Hop, state: dict[str, Any]) -> None:
        rise, step_size = hop.losses - state["losses"], self.step_size or state["step_size"]
        level = abs(rise) <= hop.eps**0.5 * abs(hop.losses)  # as along a symmetry
        left = ~level & ~(abs(hop.points - state["points"]).max(axis=1) < NEAR * step_size)
        # Kesten's rule: the gain falls only when the error changes sign, so a poor first size is soon put right.
        reversals = state["reversals"] + (left != state["left"])
        gain = np.maximum(2 / (1 + reversals), LEAST_GAIN)
        adapted = np.minimum(state["step_size"] * np.exp(gain * (LEAVING - left)), state["farthest"])
        # The typical rise is a geometric mean, so that a few huge ones count for little.
        typical = state["rise"] * (rise / state["rise"]) ** np.minimum(gain, 0.5)
        typical = np.where(np.isnan(state["rise"]), rise, typical)
        typical = np.where(left & (rise > 0), typical, state["rise"])
        temperature = TEMPERATURE * typical if self.temperature is None else self.temperature
        accepted = (rise <= 0) | (hop.draws[:, 0] < np.exp(-rise / temperature))
        accepted |= np.isnan(state["losses"]) & ~np.isnan(hop.losses)
        state.update(step_size=adapted, rise=typical, left=left, reversals=reversals)
        state.update(points=np.where(accepted[:, None], hop.points, state["points"]))
        state.update(losses=np.where(accepted, hop.losses, state["losses"]))


schema.RECORDS["BasinHopping"] = BasinHopping, "hops step_size temperature"  # storage cannot import this floor


class ChainGroup(RunGroup):
    """Runs that descend again and again. Each keeps a copy of its best descent, and a log of them all."""

    def __init__(self, job: Job, workers: Workers, pinned: Pinned, hops: int) -> None:
        super().__init__(job, workers, pinned)
        self.hops = hops

    @property
    def bytes_needed(self) -> tuple[int, int]:
        log = self.job.runs * (self.hops + 1) * (tree_bytes(self.signature.run.x) + 24)
        return 2 * super().bytes_needed[0], 2 * log

    def allocate(self) -> None:
        super().allocate()
        blank = functools.partial(np.full, (self.job.runs, self.hops + 1), np.nan)
        self.log = {"step": blank(), "loss": blank(self.job.problem.config.dtype), "status": blank(np.float32)}
        self.log["params"] = jax.tree.map(
            lambda like: np.full((self.job.runs, self.hops + 1, *like.shape), np.nan, like.dtype), self.signature.run.x
        )

    def compile(self, copies: dict[Any, Any]) -> None:
        super().compile(copies)
        self.best: RunGroup = copy.copy(self)
        RunGroup.allocate(self.best)
        self.best.outcomes = self.outcomes and self.outcomes.blank()

    def stored_columns(self) -> dict[str, PyTree]:
        return self.columns() | {"best": self.best.columns(), "hops": self.log}

    @property
    def descents(self) -> int:
        """The number that each chain has ended."""
        return int(np.isfinite(self.log["step"][0]).sum())

    @property
    def slots(self) -> int:
        return self.hops + 1

    @property
    def limits(self) -> np.ndarray:
        return np.full(self.job.runs, self.job.budget) if self.descents else super().limits

    def end_descent(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        """Logs the descents that have just ended, and keeps the better ones. Returns their points and losses."""
        outcome, log = self.outcome, self.log
        status = np.where(outcome.status == RUNNING, Status.MAX_STEPS, outcome.status)
        losses = costs_of(outcome.values["loss"], 1, status)
        better = np.ones(len(losses), bool)
        if number:
            best = self.best.outcome
            lowest = costs_of(best.values["loss"], 1, best.status)
            rounding = ROUNDING * self.job.problem.config.partition.eps * abs(lowest)
            proved = np.sign((status == Status.CONVERGED).astype(int) - (best.status == Status.CONVERGED))
            better = (losses < lowest + proved * rounding) | (np.isnan(lowest) & ~np.isnan(losses))
        for kept, new in zip(jax.tree.leaves(self.best.columns()), jax.tree.leaves(self.columns())):
            kept[better] = new[better]
        total = self.steps + (log["step"][:, number - 1] if number else 0)
        point = {"step": total, "loss": outcome.values["loss"], "status": status, "params": outcome.x}
        for table, new in zip(jax.tree.leaves(log), jax.tree.leaves(point)):
            table[:, number] = new
        return np.concatenate([*map(_as_real_rows, jax.tree.leaves(outcome.x))], axis=1, dtype=float), losses

    def restart_from(self, points: np.ndarray) -> None:
        leaves = [*map(_as_real_rows, jax.tree.leaves(self.state.tree.point))]
        for leaf, new in zip(leaves, np.split(points, np.cumsum([leaf.shape[1] for leaf in leaves]), axis=1)):
            with np.errstate(over="ignore"):
                leaf[...] = new
        self.restart()

    def result(self, halt: int) -> Result:
        """Each chain's best descent, with the steps of all that have ended; or its first, if none has."""
        return self._of_chains(RunGroup.result(self.best if self.descents else self, halt), halt)

    def result_so_far(self) -> Result:
        return self.result(RUNNING) if self.descents else self._of_chains(super().result_so_far(), RUNNING)

    def _of_chains(self, result: Result, halt: int) -> Result:
        if self.descents <= self.hops:
            result = result.replace(status=np.full_like(result.status, halt))
        if self.descents:
            result = result.replace(steps=self.log["step"][:, self.descents - 1].astype(int))
        log = jax.tree.map(lambda table: table[:, : max(1, self.descents)], self.log)
        losses = np.where(log["status"] < Status.DIVERGED, log["loss"], np.nan)
        return result.replace(history=unpacked(log) | {"best_loss": np.fmin.accumulate(losses, axis=1)})


class Chains(Search):
    """Basin hopping at work on one call. Every rung is a whole descent."""

    strategy: BasinHopping

    def __init__(self, strategy: Any, jobs: Sequence[Job], last_hop: int | None = None) -> None:
        if not isinstance(strategy, BasinHopping):
            raise TypeError(f"search must be a gd.BasinHopping(hops), but is {strategy!r:.80}.")
        if any(job.problem.config.moves_buffers for job in jobs):
            raise ValueError("BasinHopping compares minima of one loss, so no model_state or schedule can change it.")
        super().__init__(strategy, until=1.0)
        self._last_hop = strategy.hops if last_hop is None else last_hop

    def group(self, job: Job, workers: Workers, pinned: Pinned) -> RunGroup:
        return ChainGroup(job, workers, pinned, self.strategy.hops)

    @property
    def progress(self) -> float:
        return self.saved["rung"] / (self.strategy.hops + 1)

    def act(self, groups: Sequence[Any]) -> bool:
        saved, number = self.saved, self.saved["rung"]
        if number > self._last_hop:
            return False
        states = saved.setdefault("state", [{} for _ in groups])
        for group, state in zip(groups, states):
            points, losses = group.end_descent(number)
            if number < self._last_hop:
                draws = _uniform(*_streams(group.job), np.uint32(number), 1 + points.shape[1])
                hop = Hop(number, points, losses, np.asarray(draws, float), group.job.problem.config.partition.eps)
                group.restart_from(self.strategy.next_starts(hop, state))
        saved["rung"] += 1
        return number < self._last_hop


def descents_of(columns: Result) -> tuple[np.ndarray, Result]:
    """Each descent in the history of some chains, as if it were a run of its own; and the row of its chain."""
    history, partition = columns.history, Partition.of(columns.params)
    rows, hops = np.nonzero(np.isfinite(history["step"]))
    x, buffers = jax.tree.map(lambda a: a[rows, hops], history["params"]), partition.buffers(columns.params)
    unknown = np.full(len(rows), np.nan)
    return rows, columns.replace(
        params=partition.join(x, [buffer[rows] for buffer in buffers]),
        loss=history["loss"][rows, hops],
        status=history["status"][rows, hops].astype(np.int32),
        steps=np.diff(history["step"], prepend=0)[rows, hops].astype(int),
        state=State(np.zeros(len(rows), np.int32), None, None),
        **{"grad_norm": unknown, "aux": None, "val_loss": None, "metrics": {}, "history": {}, "kept_step": None},
    )


def _streams(job: Job) -> tuple[jax.Array, np.ndarray]:
    """The key, and what tells each chain's draws from another's: its seed, and its place among the starts."""
    rngs, rows = job.problem.rngs, np.arange(job.runs)
    assert rngs is not None
    labels = [at_rows(job, rngs.seed, rows), *(job.places[dim] for dim in dims_of(job.origin.arrays))]
    return rngs.key_data, np.stack([np.broadcast_to(label, job.runs) for label in labels], axis=1).astype(np.uint32)


@functools.partial(jax.jit, static_argnums=3)
def _uniform(key_data: jax.Array, labels: jax.Array, hop: jax.Array, count: int) -> jax.Array:
    def of_chain(labels: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(key_data, impl=KEY_KIND)
        return jax.random.uniform(functools.reduce(jax.random.fold_in, [HOPS, *labels, hop], key), (count,), np.float32)

    return jax.vmap(of_chain)(labels)


def _as_real_rows(leaf: np.ndarray) -> np.ndarray:
    """A view with one row of real numbers for each run."""
    return leaf.reshape(len(leaf), -1).view(np.finfo(leaf.dtype).dtype)
