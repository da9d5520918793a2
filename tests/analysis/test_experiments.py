"""The harness of `python -m experiments.theory`, which CI trusts to fail."""

import gzip
import sys

import jax
import numpy as np
import pytest

from experiments import fashion_mnist
from experiments.theory import __main__ as command
from experiments.theory import stopping
from experiments.theory.verdicts import FAILS, at_least, at_most, equal, near, skipped

SLOW = at_least("fast", 2, 1, timed=True)


@pytest.mark.parametrize(
    ("verdict", "flags", "code"),
    [(near("a", 1, 1.2, rel=0.1), ["--quick"], 1), (SLOW, [], 1), (SLOW, ["--quick"], 0), (skipped("a", "b"), [], 0)],
)
def test_the_exit_code_follows_the_verdicts(verdict, flags, code, monkeypatch, tmp_path):
    monkeypatch.setattr(stopping, "run", lambda lab: [equal("fine", 1, 1), verdict])
    monkeypatch.setattr(sys, "argv", ["theory", "stopping", "--out", str(tmp_path), *flags])
    assert command.main() == code
    assert (FAILS in (tmp_path / "verdicts.md").read_text()) == bool(code)
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("judge", [near, at_most, at_least, equal])
def test_nan_never_holds(judge):
    assert judge("a", 1.0, np.nan).verdict == FAILS


def test_the_loader_reads_idx_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="dataset-fashion-mnist"):
        fashion_mnist.load(tmp_path)
    for split, rows in ("train", 3), ("t10k", 2):
        for name, array in ("images-idx3", np.full((rows, 28, 28), 51)), ("labels-idx1", np.arange(rows)):
            content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + bytes(array.astype("u1"))
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
    (x, y), (test_x, _) = fashion_mnist.load(tmp_path)
    assert (x.shape, x.dtype, test_x.shape, y.tolist()) == ((3, 784), np.float32, (2, 784), [0, 1, 2])
    assert np.allclose(x, 0.2)
