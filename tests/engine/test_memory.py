"""The memory guard, in made-up containers."""

import numpy as np
import psutil
import pytest

import gdjax as gd
from gdjax.engine import memory
from tests.common import quadratic

MB = 10**6
VERSION_2 = {"memory.max": 300 * MB, "memory.current": 250 * MB, "memory.stat": f"anon 1\ninactive_file {50 * MB}"}
VERSION_1 = {
    "memory.limit_in_bytes": 300 * MB,
    "memory.usage_in_bytes": 250 * MB,
    "memory.stat": f"inactive_file 1\ntotal_inactive_file {30 * MB}\ntotal_active_file {20 * MB}",
}


@pytest.fixture
def container(tmp_path, monkeypatch):
    def make(own, folders):
        (tmp_path / "own").write_text(own)
        for folder, files in folders.items():
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            for name, text in files.items():
                (tmp_path / folder / name).write_text(f"{text}\n")

    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    return make


@pytest.mark.parametrize(
    ("own", "folders"),
    [
        ("0::/", {"": VERSION_2}),
        ("0::/job/step", {"job": VERSION_2, "job/step": {"memory.max": "max"}}),
        ("5:cpu:/\n4:memory:/docker/unseen\n0::/", {"memory": VERSION_1}),
        ("4:memory,hugetlb:/job", {"memory/job": VERSION_1, "memory": {"memory.limit_in_bytes": 2**63 - 4096}}),
    ],
)
def test_the_tightest_limit_counts_and_file_cache_does_not(container, own, folders):
    container(own, folders)
    assert (memory.total_memory(), memory.free_memory()) == (300 * MB, 100 * MB)


def test_without_control_groups_the_machine_counts(container):
    assert memory.total_memory() == psutil.virtual_memory().total


def test_a_sweep_that_the_container_cannot_hold_is_refused(container, compilations):
    container("0::/", {"": VERSION_2})
    with pytest.raises(MemoryError, match="1,000 runs"):
        gd.sweep(quadratic, np.ones(20_000), gd.Adam(gd.Axis("lr", np.linspace(0.1, 1, 1000))))
    assert not compilations
