"""Four ways to stop. On x^2 / 2 from 1, x is (1 - lr)^k, so the step at which each fires is known."""

from collections.abc import Iterator

import numpy as np

import gdjax as gd
from experiments.theory.lab import COLOURS, Lab
from experiments.theory.verdicts import Verdict, equal


def run(lab: Lab) -> Iterator[Verdict]:
    lr, budget = 0.1, 200
    stops = {  # the criterion, the x at which it fires, and the status
        "StepSize(1e-3)": (gd.StepSize(1e-3), 1e-3 * (1 - lr) / lr, "STALLED"),
        "LossBelow(1e-8)": (gd.LossBelow(1e-8), 2e-8**0.5, "TARGET_REACHED"),
        "GradNorm(1e-6)": (gd.GradNorm(1e-6), 1e-6, "CONVERGED"),
        "steps=200": ((), None, "MAX_STEPS"),
    }
    results = {}
    for name, (stop, x, status) in stops.items():
        result = results[name] = gd.minimize(lambda x: x * x / 2, 1.0, gd.GradientDescent(lr), steps=budget, stop=stop)
        step = np.ceil(np.log(x) / np.log(1 - lr)) if stop else budget
        yield equal(f"{name} ends the run", f"{status} at {step:.0f}", f"{result.status.name} at {result.steps}")

    with lab.figure("stopping") as panel:
        history = results["steps=200"].history
        panel.semilogy(history["step"], history["loss"], color=COLOURS["GD"])
        for (name, result), marker in zip(results.items(), "osD^"):
            panel.plot(result.steps, result.loss, marker, color="black", label=f"{name}: {result.status.name}")
        panel.set(xlabel="step", ylabel="loss", title="One descent, four ends")
