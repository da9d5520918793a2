"""What a benchmark case is, and how one is timed and checked."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

import gdjax as gd
from experiments.benchmarks.instruments import Call, PeakMemory, in_turns, timed

OURS = "gdjax"
REPEATS = 3
HOPELESS = 2.0  # a peer this many times slower than the best one is not repeated
QUANTILES = (0.1, 0.5, 0.75)
Record = dict[str, Any]


class Unavailable(Exception):
    """A case needs something that this machine lacks."""


class Peer(NamedTuple):
    call: Call  # returns each run's final loss
    picks: np.ndarray | None = None  # a slow loop makes only these runs, and its time is scaled up to all


@dataclasses.dataclass
class Case:
    about: str
    ours: Call  # returns a Result or Runs
    peers: dict[str, Peer]  # the usual form first
    steps: int | None = None  # that all runs together must make, if the budget is fixed
    rtol: float = 0.01  # by which final losses may be above the usual form's
    atol: float = 1e-4
    flops: float | None = None  # in matrix products, if those are most of the work
    metric: str = "loss"  # that the peers return


def measure(case: Case) -> Record:
    calls = {name: peer.call for name, peer in case.peers.items()}
    rows, losses = {}, {}
    for name, call in calls.items():
        rows[name], value = _first_calls(call)
        losses[name] = np.concatenate([np.ravel(part) for part in jax.tree.leaves(value)])
    usual = next(iter(losses.values()))
    for name, (_, picks) in case.peers.items():
        rows[name]["scale"] = usual.size / losses[name].size
        rows[name]["warm"] *= rows[name]["scale"]
        fault = _higher(losses[name], _quantiles(usual if picks is None else usual[picks]), case)
        rows[name]["fault"] = None if case.steps else fault  # on a fixed budget, unlucky draws are still equal work
    record = {"about": case.about, "runs": usual.size, "losses": _quantiles(usual), "peers": rows}
    best = min(row["warm"] for row in rows.values() if not row["fault"])
    return _with_ours(case, record, {name: calls[name] for name in rows if rows[name]["warm"] < HOPELESS * best})


def measure_ours(case: Case, earlier: Record) -> Record:
    if earlier["about"] != case.about:
        raise Unavailable("it has changed since its peers were timed")
    return _with_ours(case, earlier, {})


def _with_ours(case: Case, record: Record, rivals: dict[str, Call]) -> Record:
    ours, result = _first_calls(case.ours)
    ours |= {"fault": _fault(result, case, record), "scale": 1, "plan": getattr(result, "plan", None)}
    rows = record["peers"] | {OURS: ours}
    for name, seconds in in_turns(rivals | {OURS: case.ours}, REPEATS).items():
        rows[name]["warm"] = seconds * rows[name]["scale"]
    return record | {OURS: ours, "flops": case.flops}


def _first_calls(call: Call) -> tuple[Record, Any]:
    jax.clear_caches()
    cold, value = timed(call)
    with PeakMemory() as memory:
        seconds, _ = timed(call)
    return {"cold": cold, "warm": seconds, "bytes": memory.added}, value


def _fault(result: Any, case: Case, record: Record) -> str | None:
    """Why gdjax's work was not the usual form's, if it was not."""
    losses, steps = np.ravel(getattr(result, case.metric)), np.ravel(result.steps)
    if losses.size != record["runs"]:
        return f"made {losses.size} runs, not {record['runs']}"
    if case.steps is not None and steps.sum() != case.steps:
        return f"made {steps.sum():,} steps, not {case.steps:,}"
    failed = np.isin(np.ravel(result.status), [gd.Status.DIVERGED, gd.Status.NONFINITE])
    return _higher(np.where(failed, np.inf, losses), record["losses"], case)


def _quantiles(losses: np.ndarray) -> list[float]:
    """Runs cannot be compared one by one: rounding and batch order send them to different minima."""
    return np.quantile(np.where(np.isfinite(losses), losses, 1e38), QUANTILES, method="lower").tolist()


def _higher(losses: np.ndarray, usual: list[float], case: Case) -> str | None:
    for share, found, wanted in zip(QUANTILES, _quantiles(losses), usual):
        if found > wanted + case.rtol * abs(wanted) + case.atol:
            return f"the {share:g} quantile of its losses is {found:.5g}, and the usual form's {wanted:.5g}"
    return None
