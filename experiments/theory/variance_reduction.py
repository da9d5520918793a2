"""At the constant rate that leaves SGD on a floor, SVRG converges geometrically."""

from collections.abc import Iterator

import numpy as np

import gdjax as gd
from experiments.theory.lab import COLOURS, THEORY, Lab
from experiments.theory.verdicts import Verdict, at_least, at_most, equal, near

ROWS, FEATURES, EVERY, SNAPSHOTS = 200, 5, 1000, 40


def run(lab: Lab) -> Iterator[Verdict]:
    for_data, for_run = lab.keys(2)
    x, y = map(np.asarray, gd.problems.regression_data(for_data, ROWS, FEATURES, noise=1.0, condition=10))
    best, hessian = np.linalg.lstsq(x, y)[0], x.T @ x / ROWS
    lr = 0.05 / np.max(np.sum(x * x, axis=1))  # well below 1 / (4 L), for the largest curvature L of any row

    def loss(w, rows):
        return ((rows[0] @ w - rows[1]) ** 2).mean() / 2

    rules = gd.Axis("rule", {"SGD": gd.GradientDescent(lr), "SVRG": gd.SVRG(lr, every=EVERY)})
    batches = {"data": (x, y), "batch_size": 1, "sampling": "replacement", "steps": EVERY * SNAPSHOTS}
    runs = gd.sweep(
        loss, np.zeros(FEATURES), rules, seeds=20, key=for_run, record_every=EVERY, record_params=True, **batches
    )
    k, gaps = runs.history["step"][0], {}
    for name in ("SGD", "SVRG"):
        error = runs.sel(rule=name).history["params"] - best
        gaps[name] = np.einsum("ski,ij,skj->sk", error, hessian, error).mean(axis=0) / 2

    # Once the noise is gone, the slowest direction shrinks as it does under full-batch descent.
    factor = (1 - lr * np.linalg.eigvalsh(hessian)[0]) ** 2
    fit = gd.analysis.fit_rate({"step": k, "loss": gaps["SVRG"]}, window=(k[SNAPSHOTS // 4], k[-1]))
    yield equal("SVRG's law at a constant rate", "geometric", fit.model)
    yield near("The log of its factor a step is GD's", np.log(factor), np.log(fit.factor), rel=0.1)
    yield at_least("SGD's last gap over its gap halfway", 0.5, gaps["SGD"][-1] / gaps["SGD"][SNAPSHOTS // 2])
    yield at_most("SVRG's last gap over SGD's", 1e-6, gaps["SVRG"][-1] / gaps["SGD"][-1])

    with lab.figure("variance_reduction") as panel:
        for name, gap in gaps.items():
            panel.semilogy(k, gap, color=COLOURS[name], lw=2, label=name)
        panel.semilogy(k, gaps["SVRG"][-1] * factor ** (k - k[-1]), label="full-batch GD's factor", **THEORY)
        panel.set(xlabel="step", ylabel="mean gap over 20 seeds", title="Variance reduction removes the floor")
