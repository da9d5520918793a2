"""Measures time, memory and the machine."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib.metadata
import platform
import statistics
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import joblib
import psutil

PACKAGES = ("gdjax", "jax", "jaxlib", "optax", "optimistix", "optuna", "scikit-learn", "scipy", "numpy")
MB = 1e6
Call = Callable[[], Any]


def timed(call: Call) -> tuple[float, Any]:
    began = time.perf_counter()
    value = jax.block_until_ready(call())
    return time.perf_counter() - began, value


def in_turns(calls: Mapping[Any, Call], repeats: int) -> dict[Any, float]:
    """Median seconds of each call. They take turns, so that a busy spell falls on all alike."""
    rounds = [{name: timed(call)[0] for name, call in calls.items()} for _ in range(repeats)]
    return {name: statistics.median(seconds[name] for seconds in rounds) for name in calls}


def warm(calls: Mapping[Any, Call], repeats: int) -> dict[Any, float]:
    in_turns(calls, 1)
    return in_turns(calls, repeats)


def host_bytes() -> int:
    """Resident memory of this process, less the pages of files where the system tells them apart."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def device_bytes() -> int:
    if jax.default_backend() == "cpu":
        return host_bytes()
    return sum((device.memory_stats() or {}).get("bytes_in_use", 0) for device in jax.local_devices())


class PeakMemory:
    """Samples `read` every 2 ms while its block runs: the system's own high-water marks cannot be reset."""

    def __init__(self, read: Callable[[], int] = device_bytes) -> None:
        self._read, self._done = read, threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> PeakMemory:
        gc.collect()
        with contextlib.suppress(OSError, AttributeError, TypeError):  # glibc only
            ctypes.CDLL(None).malloc_trim(0)  # or a call would reuse freed pages unseen
        self.before = self.peak = self._read()
        self._thread.start()
        return self

    def __exit__(self, *error: Any) -> None:
        self._done.set()
        self._thread.join()
        self.peak = max(self.peak, self._read())

    def _watch(self) -> None:
        while not self._done.wait(0.002):
            self.peak = max(self.peak, self._read())

    @property
    def added(self) -> int:
        return self.peak - self.before


def matrix_peak() -> float:
    """The most float32 operations a second seen in square products: one large one, or a smaller one on each core."""
    product, cores = jax.jit(jnp.matmul), joblib.cpu_count()
    trials = [(2048, 1), (1024, cores)] if jax.default_backend() == "cpu" else [(8192, 1)]

    def rate(size: int, threads: int) -> float:
        matrix = jax.random.normal(jax.random.key(0), (size, size), jnp.float32)
        with ThreadPoolExecutor(threads) as pool:

            def products() -> list[jax.Array]:
                return list(pool.map(lambda m: product(m, m).block_until_ready(), [matrix] * threads))

            return 2 * size**3 * threads / min(timed(products)[0] for _ in range(8))

    return max(rate(*trial) for trial in trials)


def machine() -> dict[str, Any]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    hardware = f"{_processor()}, {joblib.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    if jax.default_backend() != "cpu":
        hardware = f"{jax.local_device_count()} x {jax.devices()[0].device_kind} ({hardware})"
    return {"hardware": hardware, "system": platform.system(), "versions": versions}


def describe(found: Mapping[str, Any]) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in found["versions"].items())
    return f"{found['hardware']}, {found['system']}; {versions}"


def _processor() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
