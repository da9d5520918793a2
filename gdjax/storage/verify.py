"""Checks numerically that restored runs belong to a problem, when an upgrade has changed how it is traced."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.engine.group import RunGroup
from gdjax.engine.scheduler import run_alone
from gdjax.pytree import Column, PyTree
from gdjax.rules.base import Rule, Tick
from gdjax.rules.selection import has_user_code
from gdjax.run.job import Job
from gdjax.run.packing import unpacked
from gdjax.run.problem import Origin
from gdjax.run.status import RUNNING

NUDGES = (4, -8, 16)  # in units of the last place; what they change is taken as the rounding
ROUNDINGS = 16  # by which two evaluations of one function may differ
REPLAYED_RUNS, REPLAYED_STEPS = 64, 4


class Evaluation(NamedTuple):
    """Host arrays with one entry a run."""

    loss: np.ndarray
    grad: np.ndarray  # as one vector
    grad_norm: np.ndarray  # less what a constraint or penalty holds back; NaN for a noisy run


class Still(Rule):
    """A rule that has the objective of another, and takes no step."""

    rule: Rule

    def start(self, x: PyTree) -> PyTree:
        return ()

    def step(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, PyTree]:
        return x, memory

    def feasible(self, x: PyTree) -> PyTree:
        return x if self.rule.traits.looks_ahead else self.rule.feasible(x)

    def penalty(self, x: PyTree) -> Any:
        return self.rule.penalty(x)

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        return self.rule.slope(x, g)


def differences(group: RunGroup) -> Iterator[str]:
    """The parts of the problem that do not reproduce the numbers which `group` holds."""
    rows = np.flatnonzero(group.clock >= 0)
    if len(rows):
        run = jax.tree.map(lambda leaf: leaf[rows], group.state.columns())
        with np.errstate(all="ignore"):
            if not ParkedPoints(group, rows, run).agree():
                yield "loss, penalty or constraint"
            if not group.restarted.any():
                yield from _differences_at_start(group, rows, run)


class ParkedPoints:
    """Evaluates the loss and its gradient again where the runs stand, each on the batch and key of its last step."""

    def __init__(self, group: RunGroup, rows: np.ndarray, run: Any) -> None:
        self.group, self.rows, self.run = group, rows, run
        self.noisy = group.job.problem.config.noisy
        self.eps = max(float(np.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(run.x))
        self.tolerance = self.eps**0.6
        self._plan: Any = None

    def agree(self) -> bool:
        run = self.run
        point, x, grad = map(_vectors, (run.point, run.x, run.grad))
        at_point = self._at(point)
        at_x = at_point if np.array_equal(x, point) else self._at(x)
        # A noisy run that has ended goes on evaluating later batches while its tile lives.
        has_grad = np.isfinite(grad).all(1) & np.isfinite(x).all(1) & ((run.status == RUNNING) | (not self.noisy))
        error = np.where(has_grad[:, None], at_x.grad - grad, 0)

        loss_agrees = _close(at_point.loss, run.loss, self.tolerance * abs(run.loss))
        grad_agrees = ~has_grad | (_norms(error) <= self.tolerance * _norms(grad))
        for nudge in NUDGES:
            if loss_agrees.all() and grad_agrees.all():
                break
            factors = 1 + nudge * self.eps * np.random.default_rng(abs(nudge)).choice([-1, 1], x.shape[1])
            loss_rounding = abs(self._at(point * factors).loss - at_point.loss)
            loss_agrees |= abs(at_point.loss - run.loss) <= ROUNDINGS * loss_rounding
            grad_agrees |= _norms(error) <= ROUNDINGS * _norms(self._at(x * factors).grad - at_x.grad)
        if not grad_agrees.all():
            # At a minimum the gradient is only rounding. Its error is harmless if a step too short to change the loss
            # makes up for it.
            step = error * np.where(grad_agrees, 0, self.eps * abs(at_x.loss) / _norms(error) ** 2)[:, None]
            change = _norms(self._at(x + step).grad - at_x.grad)
            grad_agrees |= np.isfinite(error).all(1) & ~(change < _norms(error))
        if not self.noisy:  # this tells one bound from another
            stored = run.sizes["grad_norm"]
            allowed = self.tolerance * (_norms(grad) + stored) + 2 * _norms(error)
            grad_agrees &= _close(at_x.grad_norm, stored, allowed) | ~has_grad | (x != point).any(1)
        return bool(loss_agrees.all() and grad_agrees.all())

    def _at(self, vectors: np.ndarray) -> Evaluation:
        found = Evaluation(np.empty(len(vectors)), np.empty_like(vectors), np.full(len(vectors), np.nan))
        start = unpacked(_like(self.run.x, vectors)), self.run.buffers
        steps = self.run.steps if self.noisy else np.zeros_like(self.run.steps)
        for step in np.unique(steps):
            chosen = np.flatnonzero(steps == step)
            run = self._evaluated(start, chosen, step)
            found.loss[chosen], found.grad[chosen] = run.loss, _vectors(run.grad)
            found.grad_norm[chosen] = run.sizes.get("grad_norm", np.nan)
        return found

    def _evaluated(self, start: PyTree, chosen: np.ndarray, step: Any) -> Any:
        """Step 0 of new runs from these points, which count on from `step`."""
        job = _for_rows(self.group.job, self.rows[chosen])
        arrays = jax.tree.map(lambda a: a[0] if self.group.solo else Column(a, "run", chosen, a[0]), start)
        config = dataclasses.replace(job.problem.config, needs=frozenset(), check_every=1, keep=None, recorded=())
        problem = job.problem.replace(
            rule=Still(job.problem.rule), stop=(), offset=job.problem.offset + step, config=config
        )
        job = dataclasses.replace(job, problem=problem, origin=Origin(arrays, None, None), budget=0, record_every=0)
        probe = RunGroup(job, self.group.workers, solo=self.group.solo)
        probe.plan = self._plan = self._plan or probe.plan  # one program serves every step
        run_alone(probe, measured=False)
        return probe.state.columns()


def _differences_at_start(group: RunGroup, rows: np.ndarray, run: Any) -> Iterator[str]:
    """Makes the first steps of some runs again, to try the functions that the parked points say nothing of."""
    problem = group.job.problem
    compared = dict.fromkeys(problem.metrics, "metrics")
    if problem.reported_loss is not None:
        compared["val_loss"] = "loss"
    if has_user_code(problem.rule):
        compared["loss"] = "rule's code"
    compared = {name: part for name, part in compared.items() if name in group.records}
    marks = group.marks[group.marks <= run.steps.max()]
    slots = max(2, np.sum(marks <= REPLAYED_STEPS)) if compared and not problem.rule.traits.searches else 1
    marks = marks[:slots]

    chosen = np.flatnonzero(run.steps >= marks[-1])
    chosen = chosen[:: -(-len(chosen) // REPLAYED_RUNS)]
    job = dataclasses.replace(_for_rows(group.job, rows[chosen]), budget=int(marks[-1]))
    again = RunGroup(job, group.workers, solo=group.solo)
    again.spacing = group.spacing
    run_alone(again, measured=False)

    tolerance = float(np.finfo(problem.config.dtype).eps) ** 0.5
    first, scale = run.first_loss[chosen], np.fmin(abs(run.loss[chosen]), np.median(abs(run.first_loss)))
    found = np.ravel(again.state.tree.first_loss)
    unset = (found == 0) | (first == 0)  # a run that starts at 0 may take a later loss as its first
    if not (_close(found, first, tolerance * (abs(first) + scale)) | unset).all():
        yield "start function" if group.job.origin.draw else "loss"
    reached = np.ravel(again.state.tree.steps) >= marks[-1]  # a new stopping test may end a run sooner
    for name, part in compared.items():
        stored, found = (_curves(each.records[name], len(marks)) for each in (group, again))
        allowed = tolerance * np.fmax.reduce(abs(stored[rows[chosen]]), axis=1, keepdims=True)
        agrees = _close(found, stored[rows[chosen]], allowed).all((1, 2)) | ~reached
        if agrees.mean() <= 0.5:  # an unstable run may amplify rounding
            yield part


def _curves(records: PyTree, points: int) -> np.ndarray:
    """The first points of one entry of the history, as an array of runs by points by numbers."""
    return np.concatenate([a[:, :points].reshape(len(a), points, -1) for a in jax.tree.leaves(records)], axis=2)


def _for_rows(job: Job, rows: np.ndarray) -> Job:
    """Those runs of the job, along one dimension, with no time limit."""

    def narrowed(leaf: Any) -> Any:
        if not isinstance(leaf, Column):
            return leaf
        return Column(leaf.values, "run", leaf.index[job.places[leaf.dim][rows]], leaf.example)

    problem, origin = jax.tree.map(narrowed, (job.problem, job.origin))
    return dataclasses.replace(
        job, problem=problem, origin=origin, choices={"run": np.arange(len(rows))}, seconds=np.inf
    )


def _close(found: np.ndarray, stored: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(stored), abs(found - stored) <= allowed, ~np.isfinite(found))


def _vectors(tree: PyTree) -> np.ndarray:
    """One line a run, in 64 bits."""
    vectors = np.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(tree)], axis=1)
    return vectors.astype(np.result_type(vectors, np.float64))


def _like(tree: PyTree, vectors: np.ndarray) -> PyTree:
    """The inverse of `_vectors`."""
    leaves, treedef = jax.tree.flatten(tree)
    pieces = np.split(vectors, np.cumsum([leaf[0].size for leaf in leaves])[:-1], axis=1)
    pieces = [piece if np.iscomplexobj(leaf) else piece.real for piece, leaf in zip(pieces, leaves)]
    return treedef.unflatten(piece.reshape(leaf.shape).astype(leaf.dtype) for piece, leaf in zip(pieces, leaves))


def _norms(vectors: np.ndarray) -> np.ndarray:
    return np.linalg.norm(vectors, axis=1)
