"""The arguments of `minimize` and `sweep`, as two records: what to solve, and how to run it."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax

from gdjax.pytree import as_count
from gdjax.storage.checkpoint import Checkpoint


class Call(NamedTuple):
    """What to solve.

    In a sweep an `Axis` may stand anywhere in it, and the fields' order is that of the table's axes.
    """

    loss: Any
    start: Any
    rule: Any
    args: Any
    eval_args: Any
    data: Any
    val_data: Any
    batch_size: Any
    sampling: Any
    chunk_size: Any
    reduction: Any
    steps: Any
    epochs: Any
    stop: Any
    check_every: Any
    metrics: Any
    keep: Any
    record_every: Any
    record_params: Any
    has_aux: Any
    has_key: Any
    state: Any
    key: Any
    seed: Any

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Call:
        return cls._make(map(arguments.__getitem__, cls._fields))


class Execution(NamedTuple):
    """Where and how to run. Only `width` and the kind of device can change a result, and only by rounding."""

    devices: tuple[Any, ...] | None
    width: int | None
    progress: bool | None
    checkpoint: Checkpoint | None
    started: float

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Execution:
        width, checkpoint = arguments.get("width"), arguments.get("checkpoint")
        return cls(
            _as_devices(arguments.get("devices")),
            None if width is None else as_count("width", width),
            arguments.get("progress"),
            checkpoint if checkpoint is None or isinstance(checkpoint, Checkpoint) else Checkpoint(checkpoint),
            time.monotonic(),
        )


def local_devices() -> tuple[Any, ...]:
    """All of this process's devices, unless the user has chosen a default one."""
    chosen = jax.default_device.value
    return (chosen,) if isinstance(chosen, jax.Device) else tuple(jax.local_devices(backend=chosen))


def _as_devices(devices: Any) -> tuple[Any, ...] | None:
    if devices is None:
        return None
    listed = tuple(devices) if isinstance(devices, list | tuple) else (devices,)
    if not listed or not all(isinstance(device, jax.Device) for device in listed):
        raise TypeError(f"devices must be a device or a list of them, as from jax.devices(), but is {devices!r:.80}.")
    if len(set(listed)) < len(listed) or any(device.process_index != jax.process_index() for device in listed):
        raise ValueError(f"devices must be distinct devices of this process, but is {devices!r:.200}.")
    return listed
