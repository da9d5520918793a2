"""What a plan knows of the machine, and the host threads that compile and run on it."""

from __future__ import annotations

import functools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

DEFAULT_DEVICE_BYTES, DEFAULT_CACHE_BYTES = 2**33, 2**20
CACHE_SIZE = Path("/sys/devices/system/cpu/cpu0/cache/index2/size")  # Linux's report of the second level, in KiB
VECTOR_BYTES = {"X86_V4": 64, "AVX512F": 64, "X86_V3": 32, "AVX2": 32}  # by NumPy's names; any other CPU has 16


class Hardware(NamedTuple):
    backend: str
    workers: int  # cores of a CPU, or accelerators
    memory: int  # bytes on each accelerator
    processes: int = 1  # that share the runs, each with so many workers
    cache_bytes: int = DEFAULT_CACHE_BYTES  # of one core's own cache
    vector_bytes: int = 64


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
        cache = 1024 * int(CACHE_SIZE.read_text().strip("K\n")) if CACHE_SIZE.exists() else DEFAULT_CACHE_BYTES
        extensions = np.show_config("dicts")["SIMD Extensions"]
        vector = max(VECTOR_BYTES.get(name, 16) for name in ("", *extensions["baseline"], *extensions.get("found", ())))
        return Hardware("cpu", max(cpu_cores(), len(devices)), 0, cache_bytes=cache, vector_bytes=vector)
    memory = (devices[0].memory_stats() or {}).get("bytes_limit", DEFAULT_DEVICE_BYTES)
    return Hardware(devices[0].platform, len(devices), memory)
