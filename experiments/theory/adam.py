"""RMSProp and Adam are built of running averages, and the one of g^2 can forget too fast: Adam's counterexample."""

from collections.abc import Iterator

import numpy as np

import gdjax as gd
from experiments.theory.lab import COLOURS, THEORY, Lab
from experiments.theory.verdicts import Verdict, near


def running_mean(values: np.ndarray, decay: float) -> np.ndarray:
    return np.convolve(values, (1 - decay) * decay ** np.arange(len(values)))[: len(values)]


def run(lab: Lab) -> Iterator[Verdict]:
    problem = gd.problems.adam_counterexample()
    rows = {"data": problem.data, "batch_size": 1, "sampling": "ordered", "record_params": True}

    g, t = problem.data, np.arange(1, 102)
    mean, square = running_mean(g, 0.9), running_mean(g * g, 0.99)
    rules = {
        "RMSProp": (gd.RMSProp(0.01, decay=0.99), g / np.sqrt(square)),
        "Adam": (gd.Adam(0.01, b2=0.99), mean / (1 - 0.9**t) / np.sqrt(square / (1 - 0.99**t))),
    }
    for name, (rule, steps) in rules.items():
        result = gd.minimize(problem.loss, problem.start, rule, epochs=1, **rows)
        yield near(f"{name}, from running averages by hand", -0.01 * steps.sum(), result.params, rel=1e-6)

    lr, box = gd.InverseSqrt(0.5), gd.Box(*problem.box)
    pair = gd.Axis("rule", {"Adam": gd.Adam(lr, b2=0.99), "AMSGrad": gd.AMSGrad(lr, b2=0.99)})
    runs = gd.sweep(problem.loss, problem.start, gd.Constrained(pair, box), epochs=20_000, record_every=101, **rows)
    yield near("The optimum is -1, yet Adam goes to", 1, runs.params[0], within=0.05)
    yield near("AMSGrad goes to", -1, runs.params[1], within=0.05)

    with lab.figure("adam") as panel:
        for name, k, x in zip(runs.coords["rule"], runs.history["step"], runs.history["params"]):
            panel.semilogx(k[1:], x[1:], color=COLOURS[name], label=name)
        panel.axhline(-1, label="optimum", **THEORY)
        panel.set(xlabel="step", ylabel="x", title="One gradient of 1010, then a hundred of -10, repeated")
