"""GD, minibatch GD and SGD are one rule with three batch sizes: their paths, and their loss against three clocks."""

import functools
from collections.abc import Iterator

import jax
import numpy as np

import gdjax as gd
from experiments.theory.lab import COLOURS, Lab, contours, seconds
from experiments.theory.verdicts import Verdict, at_least, at_most, equal, near

BATCHES = {"SGD": 1, "minibatch": 32, "GD": None}


def run(lab: Lab) -> Iterator[Verdict]:
    for_data, for_run = lab.keys(2)
    rows, steps, start = 50_000, 300, np.array([-3.0, 4.0])
    x, noise = np.split(np.asarray(jax.random.normal(for_data, (rows, 3))) * [1, 0.6, 1], [2], axis=1)
    problem = gd.problems.least_squares(x, x @ [2, -1] + noise[:, 0])
    rule = gd.GradientDescent(0.1)
    paths, gaps, flops, times = {}, {}, {}, {}
    for name, size in BATCHES.items():
        batches = {"batch_size": size, "sampling": "replacement", "data": problem.data, "key": for_run, "stop": ()}
        recording = {"steps": steps, "record_every": 1, "record_params": True}
        runs = gd.sweep(problem.loss, start, rule, seeds=400 if size else 1, **recording, **batches)
        paths[name] = runs.history["params"]
        # The loss is quadratic, so its gap over all the rows follows from the path.
        errors = paths[name] - problem.minimizers[0]
        gaps[name] = np.einsum("rki,ij,rkj->k", errors, x.T @ x / rows, errors) / (2 * len(runs))
        flops[name] = gd.analysis.step_cost(problem.loss, start, problem.data, batch_size=size).flops
        many = 50_000 if size else 500  # enough to hide the cost of the call itself
        solve = functools.partial(gd.minimize, problem.loss, start, rule, steps=many, record_every=0, **batches)
        times[name] = seconds(solve) / many

    drift = np.linalg.norm(paths["SGD"].mean(axis=0) - paths["GD"][0], axis=1).max()
    yield at_most("SGD's mean path over 400 seeds strays from GD's, 7 long, by", 0.5, drift)
    floors = {name: gap[-100:].mean() for name, gap in gaps.items()}
    yield near(
        "At one rate, a batch of 32 lowers SGD's final gap by a factor of",
        32,
        floors["SGD"] / floors["minibatch"],
        rel=0.35,
    )
    reached = {name: np.argmax(gap < 0.2) for name, gap in gaps.items()}
    yield near("Steps to a gap of 0.2: minibatch over GD", 1, reached["minibatch"] / reached["GD"], rel=0.1)
    work, wait = ({name: reached[name] * cost[name] for name in BATCHES} for cost in (flops, times))
    yield equal("FLOPs to that gap, fewest first", "SGD, minibatch, GD", ", ".join(sorted(work, key=work.get)))
    yield at_least("Wall time to that gap: GD over minibatch", 5, wait["GD"] / wait["minibatch"], timed=True)

    with lab.figure("variants", 2, 2) as (plane, *clocks):
        contours(plane, lambda w: problem.loss(w, (x[:2000], problem.data[1][:2000])), (-4, -3), (4.5, 5))
        plane.set(xlabel="first weight", ylabel="second weight", title="One run of each")
        for name in BATCHES:
            plane.plot(*paths[name][0, :150].T, color=COLOURS[name], lw=1.2, label=name)
            for panel, unit in zip(clocks, (1, flops[name], times[name])):
                panel.loglog(unit * np.arange(1, steps + 1), gaps[name][1:], color=COLOURS[name], label=name)
        for panel, clock in zip(clocks, ("steps", "FLOPs", "seconds")):
            panel.set(xlabel=clock, ylabel="mean gap", ylim=(1e-4, 30), title=f"Against {clock}")
