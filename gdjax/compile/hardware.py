"""What a plan knows of the machine, and the host threads that compile and run on it."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax

DEFAULT_DEVICE_BYTES = 2**33


class Hardware(NamedTuple):
    backend: str
    workers: int  # cores of a CPU, or accelerators
    memory: int  # bytes on each accelerator
    processes: int = 1  # that share the runs, each with such workers


@functools.cache
def threads() -> ThreadPoolExecutor:
    """The shared pool, with a thread a core. XLA spreads one small program over cores badly, and threads do it well."""
    return ThreadPoolExecutor(max(cpu_cores(), jax.local_device_count()), thread_name_prefix="gdjax")


@functools.cache
def cpu_cores() -> int:
    """The cores that this process may use, after affinity and a container's quota."""
    import joblib

    return int(joblib.cpu_count())


@functools.cache
def hardware_of(devices: tuple[Any, ...]) -> Hardware:
    if devices[0].platform == "cpu":
        return Hardware("cpu", max(cpu_cores(), len(devices)), 0)
    memory = (devices[0].memory_stats() or {}).get("bytes_limit", DEFAULT_DEVICE_BYTES)
    return Hardware(devices[0].platform, len(devices), memory)
