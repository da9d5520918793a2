"""Decides where a lone run lives: on one device, split by rows across several, or as the user sharded it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from gdjax.engine.fleet import Fleet
from gdjax.engine.job import Job
from gdjax.engine.site import Site
from gdjax.pytree import PyTree
from gdjax.rules.skeleton import Skeleton
from gdjax.run.result import Result
from gdjax.solve.call import local_devices


def solo_fleet(job: Job, devices: tuple[Any, ...] | None) -> tuple[Fleet, Callable[[Result], Result]]:
    """The fleet, and a function that gives its result's parameters the sharding of the start."""
    arrays: list[Any] = [leaf for leaf in jax.tree.leaves((job.origin, job.problem)) if isinstance(leaf, jax.Array)]
    spread = next(filter(_is_spread, arrays), None)
    if spread is None and (devices is None or len(devices) == 1):
        home = next((tuple(leaf.devices()) for leaf in arrays if leaf.committed), None)
        return Fleet(job, Site(devices or home or local_devices()[:1]), None, solo=True), lambda result: result
    if spread is not None and devices is not None and set(devices) != spread.sharding.device_set:
        raise ValueError("devices differs from the devices that the start or the data is sharded over. Leave it out.")
    mesh = _automatic(spread.sharding.mesh) if spread is not None else row_mesh(devices or ())
    placed = split_by_rows(job, mesh) if devices else job
    problem, origin = jax.tree.map(lambda leaf: _on_mesh(leaf, mesh), (placed.problem, placed.origin))
    site = Site(tuple(mesh.devices.flat), sharded=True)

    def restore(result: Result) -> Result:
        if job.origin.arrays is None:
            return result
        skeleton = Skeleton.of(result.params)
        x = jax.tree.map(_sharded_like, skeleton.trainable(result.params), job.origin.arrays[0])
        return result.replace(params=skeleton.join(x, skeleton.riders(result.params)))

    return Fleet(dataclasses.replace(job, problem=problem, origin=origin), site, None, solo=True), restore


def row_mesh(devices: Sequence[Any]) -> Mesh:
    return Mesh(np.array(devices), ("rows",), axis_types=(AxisType.Auto,))


def split_by_rows(job: Job, mesh: Mesh) -> Job:
    """The job with each batch split across the mesh. XLA adds up the gradient, whatever the loss does with rows."""
    problem, by_rows = job.problem, NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    if problem.data is None:
        raise ValueError("Several devices split each batch by rows, so minimize needs data. Or pass one device.")

    def spread_out(data: PyTree) -> PyTree:
        whole = problem.form.sampler is None and problem.form.chunk is None  # else any device may need any row
        return jax.tree.map(lambda a: jax.device_put(a, by_rows) if whole and len(a) % mesh.size == 0 else a, data)

    losses = {name: getattr(problem, name) for name in ("loss", "reported_loss")}
    losses = {name: loss and loss.replace(rows_sharding=by_rows) for name, loss in losses.items()}
    return dataclasses.replace(job, problem=problem.replace(data=spread_out(problem.data), **losses))


def _automatic(mesh: Mesh) -> Mesh:
    """With explicit axes, shardings are part of types, and the loss was traced without them."""
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def _on_mesh(leaf: Any, mesh: Mesh) -> Any:
    if _is_spread(leaf):
        return jax.device_put(leaf, NamedSharding(_automatic(leaf.sharding.mesh), leaf.sharding.spec))
    return (
        jax.device_put(leaf, NamedSharding(mesh, PartitionSpec())) if isinstance(leaf, jax.Array | np.ndarray) else leaf
    )


def _sharded_like(leaf: Any, start: Any) -> Any:
    return jax.device_put(leaf, start.sharding) if _is_spread(start) else leaf


def _is_spread(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1
