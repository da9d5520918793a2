"""Decides where a lone run lives: on one device, split by rows across several, or as the user sharded it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from gdjax.core.partition import Partition
from gdjax.data.arrays import is_spread
from gdjax.engine.group import RunGroup
from gdjax.engine.workers import Workers
from gdjax.prepare.call import Keywords, local_devices, with_wrapped_functions
from gdjax.pytree import PyTree
from gdjax.results.replay import with_slots
from gdjax.results.table import one_result
from gdjax.rules.placement import replicated
from gdjax.run.job import Job
from gdjax.run.result import Result
from gdjax.search.hopping import Chains


def solo_group(
    job: Job, devices: tuple[Any, ...] | None, ambient: Mesh | None = None
) -> tuple[RunGroup, Callable[[Result], Result]]:
    """A lone run's group, and a function that shards its result like the start. `ambient` is from `jax.set_mesh`."""
    arrays: list[Any] = [leaf for leaf in jax.tree.leaves((job.origin, job.problem)) if isinstance(leaf, jax.Array)]
    spread = next(filter(is_spread, arrays), None)
    given = spread.sharding.mesh if spread is not None else None if devices else ambient
    if given is None and (devices is None or len(devices) == 1):
        home = next((tuple(leaf.devices()) for leaf in arrays if leaf.committed), None)
        return RunGroup(job, Workers(devices or home or local_devices()[:1]), solo=True), lambda result: result
    if spread is not None and devices is not None and set(devices) != spread.sharding.device_set:
        raise ValueError("devices differs from the devices that the start or the data is sharded over. Leave it out.")
    mesh = row_mesh(devices or ()) if given is None else _automatic(given)
    placed = split_by_rows(job, mesh) if devices else job
    problem, origin = jax.tree.map(lambda leaf: _on_mesh(leaf, mesh), (placed.problem, placed.origin))
    workers = Workers(tuple(mesh.devices.flat), sharded=True)

    def restore(result: Result) -> Result:
        if ambient is not None and _automatic(ambient) == mesh:
            result = jax.tree.map(lambda leaf: _with_axes_of(ambient, leaf), result)
        return _sharded_like_start(result, job)

    return RunGroup(dataclasses.replace(job, problem=problem, origin=origin), workers, solo=True), restore


def chain_group(
    chains: Chains, job: Job, devices: tuple[Any, ...] | None
) -> tuple[RunGroup, Callable[[Result], Result]]:
    """Like `solo_group`, for a lone chain of descents. It is run as a sweep's would be, on one device."""
    group = chains.group(job, Workers((devices or local_devices())[:1]), ())
    return group, lambda columns: one_result(columns.replace(history=with_slots(columns.history, group.slots)), 0, {})


def prepared_under(ambient: Mesh | None, call: Keywords, prepare: Callable[[Keywords], Job]) -> Job:
    """`prepare(call)`. A loss is shown the caller's mesh only if it needs it, since that ties its trace to the mesh."""
    try:
        return prepare(call)
    except Exception:
        if ambient is None or not callable(call["loss"]):
            raise
    return prepare(with_wrapped_functions(call, functools.partial(_within_mesh, ambient)))


def _within_mesh(mesh: Mesh, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapped(*args: Any, **keywords: Any) -> Any:
        leaves, treedef = jax.tree.flatten((args, keywords))
        arrays = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

        def of_arrays(arrays: dict[int, Any]) -> Any:
            args, keywords = treedef.unflatten(arrays.get(place, leaf) for place, leaf in enumerate(leaves))
            return function(*args, **keywords)

        with jax.sharding.use_abstract_mesh(_automatic(mesh).abstract_mesh):
            if not mesh.explicit_axes:
                return function(*args, **keywords)
            return jax.sharding.explicit_axes(of_arrays, axes=mesh.explicit_axes, in_sharding=PartitionSpec())(arrays)

    return wrapped


def solved_whole(job: Job, solve: Callable[[Job], Result]) -> Result:
    """`solve(job)` under a trace. A line search keeps flat vectors, which explicit axes cannot split."""
    whole = replicated(job.origin) if job.problem.rule.traits.searches else job.origin
    return (
        solve(job) if whole is job.origin else _sharded_like_start(solve(dataclasses.replace(job, origin=whole)), job)
    )


def row_mesh(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices), ("rows",), axis_types=(AxisType.Auto,))


def split_by_rows(job: Job, mesh: Mesh) -> Job:
    """The job with each batch split across the mesh. XLA adds up the gradient, whatever the loss does with rows."""
    problem, by_rows = job.problem, NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    if problem.data is None:
        raise ValueError("Several devices split each batch by rows, so minimize needs data. Or pass one device.")

    def spread_out(data: PyTree) -> PyTree:
        whole = problem.config.sampler is None and problem.config.chunk is None  # else any device may need any row
        return jax.tree.map(lambda a: jax.device_put(a, by_rows) if whole and len(a) % mesh.size == 0 else a, data)

    losses = {name: getattr(problem, name) for name in ("loss", "reported_loss")}
    losses = {name: loss and loss.replace(rows_sharding=by_rows) for name, loss in losses.items()}
    return dataclasses.replace(job, problem=problem.replace(data=spread_out(problem.data), **losses))


def _automatic(mesh: Mesh) -> Mesh:
    """The mesh with automatic axes. With explicit ones shardings are part of types, and the loss was traced without."""
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def _on_mesh(leaf: Any, mesh: Mesh) -> Any:
    if is_spread(leaf):
        return jax.device_put(leaf, NamedSharding(_automatic(leaf.sharding.mesh), leaf.sharding.spec))
    return (
        jax.device_put(leaf, NamedSharding(mesh, PartitionSpec())) if isinstance(leaf, jax.Array | np.ndarray) else leaf
    )


def _with_axes_of(mesh: Mesh, leaf: Any) -> Any:
    placed = isinstance(leaf, jax.Array) and isinstance(leaf.sharding, NamedSharding)
    return jax.device_put(leaf, NamedSharding(mesh, leaf.sharding.spec)) if placed else leaf


def _sharded_like_start(result: Result, job: Job) -> Result:
    if job.origin.arrays is None:
        return result
    partition = Partition.of(result.params)
    x = jax.tree.map(_sharded_like, partition.trainable(result.params), job.origin.arrays[0])
    return result.replace(params=partition.join(x, partition.buffers(result.params)))


def _sharded_like(leaf: Any, start: Any) -> Any:
    if isinstance(start, jax.core.Tracer):
        sharding = jax.typeof(start).sharding
        return jax.sharding.reshard(leaf, sharding) if sharding.mesh.explicit_axes else leaf
    return jax.device_put(leaf, start.sharding) if is_spread(start) else leaf
