"""Momentum damps a zigzag, crosses a plateau, rolls past a shallow minimum, and needs its beta tuned."""

from collections.abc import Iterator

import jax
import numpy as np

import gdjax as gd
from experiments.theory.lab import COLOURS, THEORY, Lab, contours
from experiments.theory.verdicts import Verdict, at_least, at_most, equal, near


def race(problem, lr: float, beta: float, **options):
    """GD and momentum at the same rate, with their paths."""
    rules = gd.Axis("rule", {"GD": gd.GradientDescent(lr), "Momentum": gd.Momentum(lr, beta)})
    return gd.sweep(problem.loss, problem.start, rules, record_every=1, record_params=True, **options)


def run(lab: Lab) -> Iterator[Verdict]:
    valley, plateau, wells = gd.problems.valley(), gd.problems.plateau(), gd.problems.double_well()

    plain, idle = race(valley, 1.9, 0.0, steps=40, stop=()).history["params"]
    yield equal("With beta = 0, the path's largest difference from GD's", 0.0, abs(plain - idle).max())
    zigzag = race(valley, 1.9, 0.5, steps=40, stop=()).history["params"]
    x, m = valley.start, 0
    for _ in range(40):
        m = 0.5 * m + x * [1, 1 / 50]
        x = x - 1.9 * m
    yield at_most("Difference from m = beta m + g, x = x - lr m, by hand", 1e-12, abs(zigzag[1, -1] - x).max())
    across = abs(np.diff(zigzag[..., 0])).sum(axis=1)
    yield at_most("In a valley, travel from wall to wall: momentum over GD", 0.5, across[1] / across[0])

    crossing = race(plateau, 0.1, 0.9, steps=6000, stop=gd.LossBelow(0.5))
    yield near("On a plateau, momentum is faster by 1 / (1 - beta)", 10, crossing.steps[0] / crossing.steps[1], rel=0.1)

    rolling = race(wells, 0.05, 0.9, steps=1000)
    shallow = np.roots([1, 0, -1, -0.25]).min()
    yield near("GD stops in the shallow minimum", shallow, rolling.params[0], within=1e-6)
    yield near("Momentum rolls on to the deep one", wells.minimizers[0], rolling.params[1], within=1e-6)

    betas, lr = np.linspace(0, 0.99, 100), 1.0
    tuning = gd.sweep(
        valley.loss, valley.start, gd.Momentum(lr, gd.Axis("beta", betas)), stop=gd.GradNorm(1e-12), steps=10_000
    )
    critical = (1 - np.sqrt(lr * valley.strong_convexity)) ** 2
    yield near("The best beta just damps the slowest direction", critical, betas[np.argmin(tuning.steps)], within=0.03)
    yield at_least("Steps at beta = 0.99 over those at the best", 10, tuning.steps[-1] / tuning.steps.min())

    with lab.figure("momentum", 2, 2) as (plane, plain, hills, dial):
        contours(plane, lambda p: valley.loss(p[::-1]), (-11, -1.5), (2, 1.5))
        span = np.linspace(*wells.box, 200)
        hills.plot(span, jax.vmap(wells.loss)(span), color="0.75")
        for i, name in enumerate(("GD", "Momentum")):
            look = {"color": COLOURS[name], "label": name}
            plane.plot(*zigzag[i].T[::-1], ".-", lw=1, **look)
            plain.plot(crossing.history["loss"][i], **look)
            path = rolling.history["params"][i, :60]
            hills.plot(path, jax.vmap(wells.loss)(path), ".", ms=(11, 5)[i], **look)
        plane.set(xlabel="along the valley", ylabel="across it", title="A narrow valley, 40 steps")
        plain.set(xlabel="step", ylabel="loss", title="A plateau")
        hills.set(xlabel="x", ylabel="loss", title="A shallow minimum, from the left")
        dial.semilogy(betas, tuning.steps, color=COLOURS["Momentum"], label="Momentum")
        dial.axvline(critical, label="critical damping", **THEORY)
        dial.set(xlabel="beta", ylabel="steps to converge", title="Tuning beta in the valley")
