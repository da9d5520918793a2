"""Finds the axes along which `val_loss` measures different things, so that it cannot rank their values.

A loss is a model's predictions, and then a measure of them. An axis that changes only the predictions, such as an
activation, leaves `val_loss` comparable. One that changes the measure, such as a penalty's weight, does not.
"""

from __future__ import annotations

import types
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.core.jaxpr import flags_of, varying, walk
from gdjax.core.tracing import fingerprint
from gdjax.core.unstable import Literal, bound, opened
from gdjax.pytree import Column, is_key, one_run
from gdjax.run.job import Job
from gdjax.run.objective import batch_name

# Operations that set predictions against targets. A product may be a mask or a weight, which is part of the measure.
COMPARISONS = ("sub", "gather", "take_along_axis")


class Measure(NamedTuple):
    operations: tuple[str, ...]
    shapes: Hashable  # of its inputs
    fingerprint: Hashable  # depends on the shapes, and so compares only where those are the same
    leaves: list[Any]  # the data and numbers that it reads


def rival_dims(dims: Iterable[str], jobs: Sequence[Job]) -> set[str]:
    """Those of `dims` along which `val_loss` is another measure."""
    measures = [_measure(job) for job in jobs]
    return {dim for dim in dims if _differs_along(dim, jobs, measures)}


def _differs_along(dim: str, jobs: Sequence[Job], measures: Sequence[Measure]) -> bool:
    pairs = [(job, measure) for job, measure in zip(jobs, measures) if dim in job.choices]
    others = sorted(set.intersection(*(set(job.choices) for job, _ in pairs)) - {dim})
    firsts: dict[Hashable, tuple[tuple[str, ...], list[Any]]] = {}
    fingerprints: dict[Hashable, Hashable] = {}
    for job, measure in pairs:
        elsewhere = tuple(int(job.choices[other][0]) for other in others)
        if fingerprints.setdefault((elsewhere, measure.shapes), measure.fingerprint) != measure.fingerprint:
            return True
        for values in _values_along(dim, job, measure.leaves):
            operations, first_values = firsts.setdefault(elsewhere, (measure.operations, values))
            if operations != measure.operations or not all(map(_equal, values, first_values)):
                return True
    return False


def _values_along(dim: str, job: Job, leaves: list[Any]) -> Iterator[list[Any]]:
    moves = any(isinstance(leaf, Column) and leaf.dim == dim for leaf in leaves)
    for place in job.choices[dim] if moves else job.choices[dim][:1]:
        at = {other: places[0] for other, places in job.choices.items()} | {dim: place}
        yield [leaf.values[leaf.index[at[leaf.dim]]] if isinstance(leaf, Column) else leaf for leaf in leaves]


def _equal(a: Any, b: Any) -> bool:
    a, b = (jax.random.key_data(value) if is_key(value) else value for value in (a, b))
    return a is b or np.array_equal(a, b, equal_nan=True)


def _measure(job: Job) -> Measure:
    """The part of the reported loss that follows the predictions. If none are found, that is all of it."""
    problem = job.problem
    loss = problem.reported_loss or problem.loss
    traced = loss.traces[batch_name(one_run(problem.val_data)) if problem.data is None else loss.first]
    like = [
        jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype, weak_type=v.aval.weak_type) for v in traced.code.jaxpr.invars
    ]
    closed = jax.make_jaxpr(lambda *inputs: walk(traced.code.jaxpr, inputs, _inlined))(*like)
    jaxpr, batch = opened(closed), jax.tree.leaves(problem.val_data)
    # The inputs are the captured arrays, the parameters, the batch, the args and perhaps a key.
    parameters = len(traced.code.arguments) - len(batch) - len(loss.args) - problem.config.has_key
    sources = ["captured"] * len(traced.consts) + ["model"] * parameters + ["data"] * len(batch)
    of_model, of_data = (varying(jaxpr, [source == kind for source in sources]) for kind in ("model", "data"))
    values = [*closed.consts, *traced.consts, *[None] * parameters, *batch, *loss.args]
    given = dict(zip([*jaxpr.constvars, *jaxpr.invars], values))
    targets = of_data - of_model
    predictions: set[Any] = set()
    for eqn in jaxpr.eqns:
        if eqn.params.get("name", eqn.primitive.name) in COMPARISONS and any(flags_of(eqn.invars, targets)):
            predictions.update(var for var, flag in zip(eqn.invars, flags_of(eqn.invars, of_model)) if flag)
    needed = dict.fromkeys(_variables(jaxpr.outvars[:1]))
    kept: list[Any] = []
    for eqn in reversed(jaxpr.eqns):
        if any(var in needed and var not in predictions for var in eqn.outvars):
            kept.insert(0, eqn)
            needed |= dict.fromkeys(_variables(eqn.invars))
    inputs = [var for var in needed if var in predictions or var in given or var in jaxpr.invars]
    part = types.SimpleNamespace(constvars=[], invars=inputs, eqns=kept, outvars=jaxpr.outvars[:1])
    operations, shapes = tuple(eqn.primitive.name for eqn in kept), tuple(var.aval.shape for var in inputs)
    return Measure(operations, shapes, fingerprint(part), [given[var] for var in inputs if given.get(var) is not None])


def _inlined(eqn: Any, arrays: list[Any]) -> list[Any]:
    opens = eqn.primitive.name == "jit" and eqn.params["name"] not in COMPARISONS
    return walk(eqn.params["jaxpr"], arrays, _inlined) if opens else bound(eqn, *arrays)


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]
