"""Measures the costs of a sweep on one and on two processes, and projects them to 8 and 256 devices.

A device here is one process, pinned to one core where the system allows. The processes talk over loopback, so a real
network's latency is likely to be higher. The projection is a model, and nothing beyond two devices is measured:

    time = runs * table + work + rounds * (round + latency * log2(devices) + runs * transfer)

`work` is that of the device with the most tiles. `table` is what a run costs in a sweep of one step; it is charged to
every process, since each holds the whole table. A round is the work between two exchanges.
"""

from __future__ import annotations

import argparse
import contextlib
import functools
import json
import math
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
import psutil
from jax.experimental.multihost_utils import sync_global_devices

import gdjax as gd
from experiments.benchmarks.goals import table
from experiments.benchmarks.instruments import describe, machine, timed, warm
from experiments.benchmarks.models import normal, rosenbrock
from gdjax.engine.hosts import Hosts
from gdjax.engine.scheduler import EXCHANGE_SECONDS

WIDTH, FEW, MANY, STEPS = 128, 256, 65_536, 4000
MODULE, PATIENCE = "experiments.benchmarks.cluster", 120  # seconds


def sweep(runs: int, steps: int, **options: Any) -> gd.Runs:
    starts = gd.Axis("start", _starts(runs))
    return gd.sweep(rosenbrock, starts, gd.Adam(1e-2), steps=steps, stop=(), record_every=0, width=WIDTH, **options)


@functools.cache
def _starts(runs: int) -> np.ndarray:
    return normal(0, runs, 10)


def alone() -> dict[str, float]:
    rounds = 16

    def in_rounds() -> gd.Runs:
        with mock.patch("gdjax.engine.pacing.Pace.round_steps", lambda *_: rounds):
            return sweep(FEW, rounds**2 - 1)

    calls = {
        "long": lambda: sweep(MANY, STEPS),
        "one step": lambda: sweep(MANY, 1),
        "one round": lambda: sweep(FEW, rounds**2 - 1),
        "rounds": in_rounds,
    }
    seconds = warm(calls, 5)
    return {
        "one_device": seconds["long"],
        "step": (seconds["long"] - seconds["one step"]) / (MANY * (STEPS - 1)),
        "table": seconds["one step"] / MANY,
        "round": (seconds["rounds"] - seconds["one round"]) / (rounds - 1),
    }


def exchange_seconds(runs: int) -> float:
    """Of sharing the table and the wish to halt, as each round does, without the wait for a slower process."""
    exchange, seconds = Hosts.exchange, []

    def timed_exchange(hosts: Hosts, groups: Any, owners: Any) -> None:
        sync_global_devices("exchange")
        took = timed(lambda: exchange(hosts, groups, owners))[0]
        if any((owner >= 0).any() for owner in owners):
            seconds.append(took + timed(lambda: hosts.gathered(b"\0"))[0])

    with mock.patch.object(Hosts, "exchange", timed_exchange):
        for _ in range(9):
            sweep(runs, 1)
    return float(np.median(seconds))


def together() -> dict[str, float]:
    few, many = exchange_seconds(FEW), exchange_seconds(MANY)
    transfer = (many - few) / (MANY - FEW)
    return {"latency": few - FEW * transfer, "transfer": transfer} | warm(
        {"two_devices": lambda: sweep(MANY, STEPS)}, 5
    )


def work(rank: int, size: int, port: int) -> None:
    """One process. The first prints its figures."""
    with contextlib.suppress(AttributeError):  # macOS cannot pin
        process = psutil.Process()
        cores = process.cpu_affinity()
        process.cpu_affinity([cores[rank % len(cores)]])
    jax.config.update("jax_platforms", "cpu")
    if size > 1:
        address = f"127.0.0.1:{port}"
        local = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
        jax.distributed.initialize(address, size, rank, **local)
    figures = together() if size > 1 else alone()
    if rank == 0:
        print(json.dumps(figures))


@contextlib.contextmanager
def started(*arguments: int, log: Path) -> Iterator[subprocess.Popen]:
    command = [sys.executable, "-m", MODULE, "--worker", *map(str, arguments)]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, cwd=Path(__file__).parents[2]) as process:
        try:
            yield process
        finally:
            process.kill()


def launch(size: int) -> dict[str, float]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        logs = [Path(folder, str(rank)) for rank in range(size)]
        processes = [stack.enter_context(started(rank, size, port, log=log)) for rank, log in enumerate(logs)]
        if any(process.wait(PATIENCE) for process in processes):
            sys.exit("A process failed; its error is above.")
        return json.loads(next(line for line in logs[0].read_text().splitlines() if line.startswith("{")))


class Costs(NamedTuple):
    """In seconds."""

    step: float  # of one run
    table: float  # for each run
    round: float
    latency: float  # of an exchange between two processes
    transfer: float  # for each run in an exchange
    one_device: float  # the whole sweep, to test the model against
    two_devices: float

    def seconds(self, runs: int, steps: int, devices: int) -> float:
        work = math.ceil(runs / WIDTH / devices) * WIDTH * steps * self.step
        exchange = self.latency * math.log2(devices) + runs * self.transfer if devices > 1 else 0
        return runs * self.table + work + math.ceil(work / EXCHANGE_SECONDS) * (self.round + exchange)


def report(costs: Costs) -> str:
    measured = [
        ("A step of one run (Adam on Rosenbrock, 10 parameters)", f"{1e9 * costs.step:.3g} ns"),
        ("table: each run, once", f"{1e6 * costs.table:.3g} us"),
        ("round", f"{1e3 * costs.round:.3g} ms"),
        ("latency: each exchange", f"{1e3 * costs.latency:.3g} ms"),
        ("transfer: each run, each exchange", f"{1e6 * costs.transfer:.3g} us"),
        (f"{MANY:,} runs x {STEPS:,} steps on one device", f"{costs.one_device:.2f} s"),
        ("The same on two", f"{costs.two_devices:.2f} s (the model gives {costs.seconds(MANY, STEPS, 2):.2f} s)"),
    ]
    projected = []
    for runs, steps in ((MANY, STEPS), (MANY, 10**6), (10**6, 10**4), (10**6, 10**6)):
        one, *more = (costs.seconds(runs, steps, devices) for devices in (1, 8, 256))
        projected.append((f"{runs:,} x {steps:,}", f"{one:,.1f} s", *(f"{s:,.2f} s ({one / s:.1f}x)" for s in more)))
    parts = "Measured:", table(("Cost", "Time"), measured), "A projection, not a measurement (compilation left out):"
    return "\n\n".join([*parts, table(("Runs x steps", "1 device", "8 devices", "256 devices"), projected)])


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(prog=f"python -m {MODULE}", description=__doc__, formatter_class=formatter)
    parser.add_argument("--worker", nargs=3, type=int, help=argparse.SUPPRESS)
    if worker := parser.parse_args().worker:
        work(*worker)
    else:
        costs = Costs(**launch(1), **launch(2))
        jax.config.update("jax_platforms", "cpu")
        print(describe(machine()), report(costs), sep="\n\n")


if __name__ == "__main__":
    main()
