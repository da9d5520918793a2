"""The step size: slow, overshooting or diverging, at rates that the curvature L sets and habit does not."""

from collections.abc import Iterator

import numpy as np

import gdjax as gd
from experiments.theory.lab import COLOURS, DASHES, THEORY, Lab
from experiments.theory.verdicts import Verdict, equal, near


def run(lab: Lab) -> Iterator[Verdict]:
    def loss(x, curvature=4.0):
        return curvature * x * x / 2

    units = np.arange(0.05, 2.5, 0.1)  # rates, in units of 1 / L
    rule = gd.GradientDescent(gd.Axis("lr", units / 4))
    runs = gd.sweep(loss, 1.0, rule, steps=1000, record_every=1, record_params=True)
    paths, diverged = runs.history["params"], runs.status == gd.Status.DIVERGED

    slowdown = np.log(1 - units[1]) / np.log(1 - units[0])
    slow, fast = np.argmax(abs(paths[:2]) < 1e-12, axis=1)  # the steps to one distance from the minimum
    yield near("A third of a small rate multiplies the steps by", slowdown, slow / fast, rel=0.02)
    yield near("Overshooting begins at lr L =", 1, _boundary(units, paths[:, 1] < 0), within=0.05)
    yield near("Divergence begins at lr L =", 2, _boundary(units, diverged), within=0.05)

    banana, small = gd.problems.rosenbrock(), np.geomspace(1e-7, 1e-3, 13)
    once = gd.sweep(banana.loss, banana.start, gd.GradientDescent(gd.Axis("lr", small)), steps=1, record_every=1)
    fall, expected = once.history["loss"][:, 0] - once.loss, small * once.history["grad_norm"][:, 0] ** 2
    yield near("On Rosenbrock, a small step's gain over lr g² is", 1, fall[0] / expected[0], within=1e-3)

    curvatures, rates = np.logspace(-2, 6, 9), np.geomspace(1.05e-8, 1e3, 111)
    rule, args = gd.GradientDescent(gd.Axis("lr", rates)), {"curvature": gd.Axis("L", curvatures)}
    grid = gd.sweep(loss, 1.0, rule, args=args, steps=100, stop=(), record_every=0)
    left = np.array([abs(grid.sel(L=c).params) for c in curvatures]).T  # of the distance to the optimum
    works = left < 0.01
    centres = [np.exp(np.log(rates[column]).mean()) for column in works.T]
    habit = works[(rates >= 1e-5) & (rates <= 1e-3)]
    slope = np.polyfit(np.log(curvatures), np.log(centres), 1)[0]
    yield near("Misstatement: the rates that work are not fixed, but go as L to the power", -1, slope, within=0.02)
    yield equal("Misstatement: rates from 1e-5 to 1e-3 that work at L = 1 or 1e6", 0, habit[:, [2, 8]].sum())

    with lab.figure("step_size", 3) as (regimes, gain, band):
        for i, dash, name in zip((0, 6, 17, 20), DASHES, ("slow", "good", "overshoots", "diverges")):
            regimes.plot(paths[i, :11], ls=dash, color=COLOURS["GD"], label=f"{units[i]:.2f} / L: {name}")
        regimes.set(xlabel="step", ylabel="x", ylim=(-2.9, 1.8), title="GD on a parabola")
        regimes.legend(ncols=2, loc="lower center")
        gain.loglog(small, fall, "o", color=COLOURS["GD"], label="GD, measured")
        gain.loglog(small, expected, label=r"lr $|g|^2$", **THEORY)
        gain.set(xlabel="learning rate", ylabel="fall in the loss", title="One step on Rosenbrock")
        rows, columns = np.nonzero(works)
        band.axhspan(1e-5, 1e-3, color="0.88", label="1e-5 to 1e-3")
        band.loglog(curvatures[columns], rates[rows], "s", ms=4, color=COLOURS["GD"], label="within 1% in 100 steps")
        band.loglog(curvatures, 2 / curvatures, label="2 / L", **THEORY)
        band.set(xlabel="curvature L", ylabel="learning rate", title="The rates that work")


def _boundary(values: np.ndarray, happens: np.ndarray) -> float:
    """Midway between the last value without and the first with, or NaN if they interleave."""
    below, above = values[~happens].max(), values[happens].min()
    return (below + above) / 2 if below < above else np.nan
