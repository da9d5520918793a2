"""Fits a regression file of 20,000,000 x 100 float32 (8 GB) by streamed minibatches. Exits 1 if a goal is missed.

The file is written to a temporary folder and removed afterwards. Where memory allows, the system still has it in its
page cache when it is read, so the times are those of gdjax and scikit-learn and not of the disk.
"""

from __future__ import annotations

import argparse
import functools
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import gdjax as gd
from experiments.benchmarks.goals import Goal, judge
from experiments.benchmarks.instruments import PeakMemory, describe, host_bytes, in_turns, machine, timed, warm
from experiments.benchmarks.models import Rows, squared_error

ROWS, SMALL_ROWS, COLUMNS = 20_000_000, 800_000, 100  # even the small file is large enough to be streamed unasked
IN_MEMORY_ROWS, BLOCK_ROWS = 4_000_000, 50_000
BATCH, LR = 256, 0.01


class Moments(NamedTuple):
    """The mean products of the columns and the target, which give the exact loss anywhere without gdjax."""

    matrix: np.ndarray

    def loss(self, weights: Any) -> float:
        direction = np.append(np.asarray(weights, np.float64), -1)
        return direction @ self.matrix @ direction / 2

    def excess(self, weights: Any) -> float:
        """Over the optimal loss, in percent."""
        best = np.linalg.solve(self.matrix[:-1, :-1], self.matrix[:-1, -1])
        return 100 * (self.loss(weights) / self.loss(best) - 1)


def write(folder: Path, rows: int) -> tuple[Rows, Moments]:
    rng, products = np.random.default_rng(0), np.zeros((COLUMNS + 1, COLUMNS + 1))
    truth, paths = rng.standard_normal(COLUMNS, np.float32), (folder / "x.f32", folder / "y.f32")
    with paths[0].open("wb") as x_file, paths[1].open("wb") as y_file:
        for _ in range(rows // BLOCK_ROWS):
            x = rng.standard_normal((BLOCK_ROWS, COLUMNS), np.float32)
            y = x @ truth + rng.standard_normal(BLOCK_ROWS, np.float32)
            x.tofile(x_file)
            y.tofile(y_file)
            both = np.concatenate([x, y[:, None]], axis=1, dtype=np.float64)
            products += both.T @ both
    data = np.memmap(paths[0], np.float32, "r", shape=(rows, COLUMNS)), np.memmap(paths[1], np.float32, "r")
    return data, Moments(products / rows)


def with_gdjax(data: Any) -> gd.Result:
    """One shuffled epoch, and a second pass for the final loss."""
    start, rule = np.zeros(COLUMNS, np.float32), gd.GradientDescent(LR)
    return gd.minimize(squared_error, start, rule, data=data, batch_size=BATCH, epochs=1, key=jax.random.key(0))


def with_scikit_learn(data: Rows) -> np.ndarray:
    """One epoch at the same rate for each row, over blocks in a random order. It computes no final loss."""
    from sklearn.linear_model import SGDRegressor

    model = SGDRegressor(penalty=None, fit_intercept=False, learning_rate="constant", eta0=LR / BATCH, random_state=0)
    for first in np.random.default_rng(0).permutation(np.arange(0, len(data[1]), BLOCK_ROWS)):
        model.partial_fit(*(array[first : first + BLOCK_ROWS] for array in data))
    return model.coef_


def measure(folder: Path, rows: int) -> tuple[list[Goal], list[Goal]]:
    """Goals of correctness, and goals of cost."""
    data, moments = write(folder, rows)
    with PeakMemory(host_bytes) as memory:
        cold, result = timed(lambda: with_gdjax(data))
    error = 100 * abs(float(result.loss) / moments.loss(result.params) - 1)
    correctness = [
        Goal(f"Above the optimal loss after one epoch of {rows:,} rows", moments.excess(result.params), None, 1, "%"),
        Goal("Error of the reported loss", error, most=0.1, unit="%"),
    ]
    part = tuple(array[:IN_MEMORY_ROWS] for array in data)
    weights = with_scikit_learn(data)
    ours, theirs = in_turns({fit: functools.partial(fit, data) for fit in (with_gdjax, with_scikit_learn)}, 3).values()
    sources = gd.Stream(part), jax.device_put(tuple(map(np.array, part)))
    streamed, resident = warm(dict(enumerate(functools.partial(with_gdjax, s) for s in sources)), 3).values()
    epochs = f"{len(part[1]):,} rows streamed in {streamed:.2f} s, over in memory in {resident:.2f} s"
    rivals = f"partial_fit's {theirs:.2f} s (ends {moments.excess(weights):.2g}% above), over {ours:.2f} s"
    return correctness, [
        Goal("The whole process's peak memory, beyond the page cache", memory.peak / 1e9, most=1, unit=" GB"),
        Goal(f"An epoch of {epochs}", streamed / resident, most=1.5),
        Goal(f"The whole file: {rivals} (cold {cold:.2f} s)", theirs / ours, 3),
    ]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments.streaming", description=__doc__)
    parser.add_argument("--small", action="store_true", help="a 320 MB file, and only correctness sets the exit status")
    parser.add_argument("--folder", type=Path, help="on a disk with room for the file; by default the temporary one")
    options = parser.parse_args()
    if options.folder and not options.folder.is_dir():
        parser.error(f"--folder {options.folder} is not a folder")
    print(describe(machine()), flush=True)
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        correctness, cost = measure(Path(folder), SMALL_ROWS if options.small else ROWS)
    wrong, costly = judge(correctness), judge(cost)
    return int(wrong or (costly and not options.small))


if __name__ == "__main__":
    sys.exit(main())
