"""Which variant to use: the steps and rows that each batch size needs for a good fit, each at its own best rate."""

from collections.abc import Iterator

import jax
import numpy as np

import gdjax as gd
from experiments.theory.lab import COLOURS, Lab
from experiments.theory.verdicts import Verdict, at_least, at_most, equal

FEATURES, SEEDS = 4, 20


def steps_needed(problem, size: int, target: float, key) -> float:
    """The first step at which the mean gap over the seeds is below `target`, at the best of a range of rates."""
    x, rates = np.asarray(problem.data[0]), np.geomspace(1e-3, 1, 13) / problem.smoothness
    batches = {"batch_size": size, "sampling": "replacement", "seeds": SEEDS, "key": key} if size < len(x) else {}
    rule, steps = gd.GradientDescent(gd.Axis("lr", rates)), 8000 // size + 20
    runs = gd.sweep(
        problem.loss,
        problem.start,
        rule,
        data=problem.data,
        steps=steps,
        stop=(),
        record_every=1,
        record_params=True,
        **batches,
    )
    errors = runs.history["params"].reshape(len(rates), -1, steps + 1, FEATURES) - problem.minimizers[0]
    with np.errstate(all="ignore"):  # some rates diverge
        gaps = np.mean(np.sum(errors @ (x.T @ x / len(x)) * errors, axis=3), axis=1) / 2
    return np.flatnonzero((gaps < target).any(axis=0)).min()


def run(lab: Lab) -> Iterator[Verdict]:
    for_data, key = lab.keys(2)
    cases = {
        "100 rows": (100, 1.0),
        "100,000 rows, little noise": (100_000, 0.01),
        "100,000 rows, noisy": (100_000, 1.0),
    }
    sizes, needed = {}, {}
    for name, (rows, noise) in cases.items():
        table = np.asarray(jax.random.normal(for_data, (rows, FEATURES + 1)))
        problem = gd.problems.least_squares(table[:, 1:], table[:, 1:].sum(axis=1) + noise * table[:, 0])
        sizes[name] = np.array([size for size in (1, 8, 64, 512) if size < rows] + [rows])
        needed[name] = np.array([steps_needed(problem, int(size), 0.005, key) for size in sizes[name]])

    small, clean, noisy = ((needed[name], needed[name] * sizes[name]) for name in cases)
    yield equal(
        "Small data: the batch size that reads the fewest rows is all of them",
        100,
        sizes["100 rows"][small[1].argmin()],
    )
    yield equal(
        "Large data, little noise: the batch size that reads the fewest rows",
        1,
        sizes["100,000 rows, little noise"][clean[1].argmin()],
    )
    yield at_least("Large noisy data: a batch of 64 divides SGD's steps by", 32, noisy[0][0] / noisy[0][2])
    yield at_most("It multiplies the rows that SGD reads by", 2, noisy[1][2] / noisy[1][0])
    yield at_least("And it divides the rows that GD reads by", 30, noisy[1][-1] / noisy[1][2])

    with lab.figure("batch_choice", 3) as panels:
        for panel, name in zip(panels, cases):
            steps, rows = needed[name], needed[name] * sizes[name]
            panel.loglog(steps, rows, color="0.8")
            for variant, part in ("SGD", slice(1)), ("minibatch", slice(1, -1)), ("GD", slice(-1, None)):
                panel.plot(steps[part], rows[part], "o", color=COLOURS[variant], label=variant)
            for size, place in zip(sizes[name][1:-1], zip(steps[1:], rows[1:])):
                panel.annotate(f"b = {size}", place, xytext=(4, 6), textcoords="offset points", fontsize=9)
            panel.set(xlabel="steps to the target", ylabel="rows read", title=name, xlim=(0.6, 5000), ylim=(10, 1e6))
