"""On 20 million rows read from disk, stochastic steps match the least-squares fit after seeing a sliver of them."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import jax
import numpy as np

import gdjax as gd
from experiments.theory.lab import Lab
from experiments.theory.verdicts import Verdict, at_most, near

FEATURES, BATCH, STEPS, FULL_STEPS = 100, 250, 2000, 1000
SPREAD = 74  # the standard deviation of a uniform byte
FLOAT64 = False


def loss(w, batch):
    codes, y = batch
    return gd.problems.squared_error(w, (codes.astype(w.dtype) / SPREAD, y))


def run(lab: Lab) -> Iterator[Verdict]:
    rows = 1_000_000 if lab.quick else 20_000_000
    for_data, for_run = lab.keys(2)
    with tempfile.TemporaryDirectory(dir=lab.out) as folder:
        data, moments = _write(for_data, Path(folder), rows)
        rule, start = gd.Averaged(gd.GradientDescent(0.2), after=50), np.zeros(FEATURES)
        batches = {"data": gd.Stream(data), "batch_size": BATCH, "key": for_run}
        result = gd.minimize(loss, start, rule, steps=STEPS, record_every=0, **batches)
        full, small = (gd.analysis.step_cost(loss, start, data, batch_size=size) for size in (None, BATCH))

    gram, cross, square = moments[:-1, :-1], moments[:-1, -1], moments[-1, -1]
    lowest = (square - cross @ np.linalg.solve(gram, cross)) / 2  # what any number of full steps can reach at best
    touched = int(result.steps) * BATCH
    yield near(
        f"{rows:,} rows by 100: FLOPs of 1,000 full steps, 4 an entry and 2 to decode it",
        6 * FULL_STEPS * rows * FEATURES,
        FULL_STEPS * full.flops,
        rel=0.05,
    )
    yield near(f"The loss over all rows, after {touched:,} were seen", lowest, result.loss, rel=1e-3)
    yield at_most(
        "Their share of those FLOPs", 2 * touched / (FULL_STEPS * rows), STEPS * small.flops / (FULL_STEPS * full.flops)
    )


def _write(key, folder: Path, rows: int, block: int = 100_000):
    """Byte features and their targets as memory maps, and the exact second moments of both together."""
    rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    codes = np.memmap(folder / "x", np.int8, "w+", shape=(rows, FEATURES))
    y = np.memmap(folder / "y", np.float32, "w+", shape=(rows,))
    truth, moments = rng.normal(size=FEATURES) / 10, 0
    table = np.empty((block, FEATURES + 1), np.float32)
    for part in (slice(first, first + block) for first in range(0, rows, block)):
        codes[part] = rng.integers(-128, 128, (block, FEATURES), np.int8)
        np.divide(codes[part], np.float32(SPREAD), out=table[:, :-1])
        y[part] = table[:, -1] = table[:, :-1] @ truth.astype(np.float32) + rng.normal(size=block) / 2
        moments += (table.T @ table).astype(float) / rows
    return (codes, y), moments
