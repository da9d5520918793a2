"""On a convex loss every start agrees. On a non-convex one, enough random starts find the global minimum."""

from collections.abc import Iterator

import numpy as np

import gdjax as gd
from experiments.theory.lab import COLOURS, DASHES, THEORY, Lab
from experiments.theory.verdicts import Verdict, at_most, equal, near


def run(lab: Lab) -> Iterator[Verdict]:
    for_data, key = lab.keys(2)
    x, y = gd.problems.regression_data(for_data, 200, 5, noise=1)
    convex = gd.problems.logistic_regression(x, y > 0)
    runs = gd.sweep(convex.loss, convex.init, data=convex.data, seeds=100, key=key, record_every=0)
    yield at_most(
        "Logistic regression: the farthest of 100 restarts from the optimum",
        1e-5,
        abs(runs.params - convex.minimizers[0]).max(),
    )

    humps = gd.problems.himmelblau()
    basins = gd.sweep(
        humps.loss, humps.init, gd.GradientDescent(0.005), seeds=1500, key=key, record_every=10_000, record_params=True
    )
    yield equal("Himmelblau: distinct minima found", 4, len(basins.minima()))

    problems = {
        "Six-hump camel": gd.problems.six_hump_camel(),
        "Branin": gd.problems.branin(),
        "Styblinski-Tang, 4 dimensions": gd.problems.styblinski_tang(4),
        "Thomson, 16 charges": gd.problems.thomson(16),
        "Lennard-Jones, 13 atoms": gd.problems.lennard_jones(13),
    }
    energies = {}
    for name, problem in problems.items():
        energies[name] = gd.sweep(problem.loss, problem.init, seeds=300, steps=1000, key=key, record_every=0).loss
        yield near(f"{name}: best of 300 restarts", problem.minimum, np.nanmin(energies[name]), within=1e-6)

    with lab.figure("restarts", 3) as (plane, spread, odds):
        ends, starts = np.array(humps.minimizers), basins.history["params"][:, 0]
        nearest = np.linalg.norm(basins.params[:, None] - ends, axis=2).argmin(axis=1)
        plane.scatter(*starts.T, c=nearest, s=9, cmap="Greys", vmin=-1.8, vmax=3.5, linewidths=0)
        plane.plot(*ends.T, "*", color=COLOURS["GD"], ms=14, mec="white")
        plane.set(xlabel="x", ylabel="y", title="Himmelblau: GD's starts, shaded by their end")
        cluster = "Lennard-Jones, 13 atoms"
        spread.hist(energies[cluster], np.arange(-45, -34, 0.25), color=COLOURS["LBFGS"], label="LBFGS")
        spread.axvline(problems[cluster].minimum, label="global minimum", **THEORY)
        spread.set(xlabel="final energy", ylabel="runs", title=cluster)
        tries = np.geomspace(1, 300, 100)
        for name, dash in zip(list(problems)[2:], DASHES):
            share = np.mean(energies[name] < problems[name].minimum + 1e-5)
            odds.semilogx(
                tries,
                1 - (1 - share) ** tries,
                ls=dash,
                color=COLOURS["LBFGS"],
                label=f"{name.split(',')[0]}: {share:.0%}",
            )
        odds.set(xlabel="restarts", ylabel="chance of the global minimum", title="From each start's measured odds")
