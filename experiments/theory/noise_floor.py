"""At a constant rate, SGD settles on a floor that grows with the rate. That is why its rates need decaying steps."""

from collections.abc import Iterator

import numpy as np

import gdjax as gd
from experiments.theory.lab import COLOURS, DASHES, THEORY, Lab
from experiments.theory.verdicts import Verdict, near


def run(lab: Lab) -> Iterator[Verdict]:
    for_noise, for_run = lab.keys(2)
    problem = gd.problems.noisy(gd.problems.quadratic(1, 1, smoothness=2), 0.5, key=for_noise, rows=256)
    rates = np.array([0.01, 0.1, 0.8])
    batches = {"data": problem.data, "val_data": problem.data, "batch_size": 1, "sampling": "replacement"}
    rule = gd.GradientDescent(gd.Axis("lr", rates))
    runs = gd.sweep(problem.loss, problem.start, rule, steps=4000, seeds=200, key=for_run, record_every=10, **batches)
    k = runs.history["step"][0]

    with lab.figure("noise_floor") as panel:
        for lr, floor, dash in zip(rates, gd.analysis.bounds.sgd_floor(rates, 2, 0.25), DASHES):
            gap = runs.sel(lr=lr).history["val_loss"].mean(axis=0)
            yield near(f"SGD's floor at lr = {lr:g}", floor, gap[k > 500].mean(), rel=0.05)
            panel.semilogy(k[k <= 600], gap[k <= 600], ls=dash, color=COLOURS["SGD"], label=f"SGD, lr = {lr:g}")
            panel.axhline(floor, label="predicted floor" if lr == rates[-1] else None, **THEORY)
        panel.set(xlabel="step", ylabel="mean gap over 200 seeds", title="A constant rate has a floor", ylim=(2e-4, 10))
        panel.legend(ncols=2)
