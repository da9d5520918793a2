"""Real processes, joined on loopback."""

import os
import shutil
import signal
import socket
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import gdjax as gd
from gdjax.compile.hardware import Hardware
from gdjax.engine import workers
from gdjax.engine.hosts import Hosts
from gdjax.engine.scheduler import Scheduler
from tests.common import assert_same_bits, finished, himmelblau, python
from tests.engine import long_sweep
from tests.engine.test_checkpoint import latest

DELAY = os.environ.get("GDJAX_HOST_DELAY", 40)  # seconds; XLA's collectives wait for 30


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def start_two(tmp_path):
    port = free_port()
    arguments = [(tmp_path / f"{rank}.npz", tmp_path / "runs", port, 2, rank) for rank in (0, 1)]
    return [python(long_sweep.__file__, *each, JAX_PLATFORMS="cpu") for each in arguments]


def await_writes(count, folder, process):
    for _ in range(count):
        before = latest(folder)
        while latest(folder) == before:
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.002)


def test_two_processes_give_the_one_process_table_and_survive_a_death(tmp_path):
    first, second = start_two(tmp_path)
    try:
        await_writes(3, tmp_path / "runs", first)
        second.kill()
        first.communicate(timeout=120)
    finally:
        first.kill(), second.kill()
    assert first.returncode != 0 and not (tmp_path / "0.npz").exists()

    alone = python(long_sweep.__file__, tmp_path / "alone.npz", tmp_path / "runs")
    await_writes(2, tmp_path / "runs", alone)
    alone.kill(), alone.wait()

    for process in start_two(tmp_path):
        finished(process)
    plain = {f"plain {name}": column for name, column in long_sweep.columns(long_sweep.sweep(300)).items()}
    for rank in (0, 1):
        assert_same_bits(dict(np.load(tmp_path / f"{rank}.npz")), plain | long_sweep.columns(long_sweep.pruned()))


def test_processes_meet_late_fail_together_and_save_at_sigterm(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("checkpoint-format-1.zip"), tmp_path / "old")
    script, port = Path(__file__).with_name("uneven_hosts.py"), free_port()
    processes = [python(script, tmp_path, port, rank, DELAY, JAX_PLATFORMS="cpu") for rank in (0, 1)]
    try:
        outputs = [process.communicate(timeout=300 + float(DELAY))[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert -signal.SIGTERM in [process.returncode for process in processes], "\n".join(outputs)
    assert latest(tmp_path / "ended")


def test_every_one_of_32_processes_gets_a_share_of_the_restarts(monkeypatch):
    """This process stands for all 32, and stops once the runs are dealt."""
    monkeypatch.setattr(jax, "process_count", lambda: 32)
    monkeypatch.setattr(workers, "hardware_of", lambda devices: Hardware("gpu", 1, 2**36))
    monkeypatch.setattr(Hosts, "gathered", lambda hosts, message: [message] * 32)
    monkeypatch.setattr(Scheduler, "_round", lambda scheduler, limits, owners: sys.exit(np.bincount(*owners)))
    with pytest.raises(SystemExit) as dealt:
        gd.sweep(himmelblau, gd.Axis("start", np.zeros((65_536, 2))), gd.Adam(0.1), steps=10, stop=())
    assert dealt.value.code.tolist() == [2048] * 32
