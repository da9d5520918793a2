"""The six textbook rates, each on a problem where it is tight. GD and SGD share a rate in the first class only."""

from collections.abc import Iterator

import numpy as np

import gdjax as gd
from experiments.theory.lab import COLOURS, THEORY, Lab
from experiments.theory.verdicts import Verdict, equal, near

KINKED, SMOOTH, STRONG = "Convex, bounded subgradients", "Convex, smooth", "Strongly convex, smooth"
STEPS = 100_000
FACTOR = (9 / 11) ** 2  # ((kappa - 1) / (kappa + 1))^2


def expected_gap(problem, rule, lab: Lab) -> dict[str, np.ndarray]:
    """SGD's gap, averaged over seeds, when each row adds noise of variance 1 to the gradient."""
    for_noise, for_run = lab.keys(2)
    noisy = gd.problems.noisy(problem, 1.0, key=for_noise, rows=64)
    # A noisy run's own history holds batch losses, so all the rows serve again as val_data.
    rows = {"data": noisy.data, "val_data": noisy.data, "batch_size": 1, "sampling": "replacement"}
    seeds = 100 if lab.quick else 400
    runs = gd.sweep(noisy.loss, noisy.start, rule, steps=STEPS, record_every=100, seeds=seeds, key=for_run, **rows)
    return {"step": runs.history["step"][0], "loss": runs.history["val_loss"].mean(axis=0)}


def run(lab: Lab) -> Iterator[Verdict]:
    decaying = gd.Averaged(gd.GradientDescent(gd.InverseSqrt(0.1)))
    problems = {
        KINKED: gd.problems.absolute(1e6, 40),
        SMOOTH: gd.problems.quadratic(1e9, 40),
        STRONG: gd.problems.quadratic(10, 40),
    }
    cells = {  # the rule, and the exponent of k that theory gives it
        (KINKED, "GD"): (decaying, -0.5),
        (KINKED, "SGD"): (decaying, -0.5),
        (SMOOTH, "GD"): (gd.GradientDescent(1.0), -1),
        (SMOOTH, "SGD"): (decaying, -0.5),
        (STRONG, "GD"): (gd.GradientDescent(2 / 1.1), None),
        (STRONG, "SGD"): (gd.GradientDescent(gd.InverseTime(1.0, timescale=20)), -1),  # near 2 / (mu k)
    }
    curves, fits = {}, {}
    for (kind, name), (rule, exponent) in cells.items():
        problem, steps = problems[kind], STEPS if exponent else 200
        if name == "GD":
            curve = gd.minimize(problem.loss, problem.start, rule, steps=steps, stop=()).history
        else:
            curve = expected_gap(problem, rule, lab)
        fit = gd.analysis.fit_rate(curve, window=(1000 if exponent else 50, steps))
        curves[kind, name], fits[kind, name] = curve, fit
        if exponent:
            yield near(f"{kind}: {name}'s exponent", exponent, fit.slope, within=0.1)
        else:
            yield near(f"{kind}: GD's factor a step", FACTOR, fit.factor, rel=0.01)

    hard, rule = gd.problems.nonsmooth_worst_case(400), gd.Averaged(gd.GradientDescent(400**-0.5))
    gap = gd.minimize(hard.loss, hard.start, rule, steps=400, stop=()).loss
    yield near(
        "With kinks, 400 steps on the worst case leave G R / sqrt(k)",
        gd.analysis.bounds.subgradient(400, 1, 1),
        gap,
        rel=0.01,
    )

    for kind, expected in (KINKED, 0), (SMOOTH, 0.5):
        lag = fits[kind, "SGD"].slope - fits[kind, "GD"].slope
        yield near(f"Misstatement: SGD's exponent less GD's. {kind}", expected, lag, within=0.1)
    laws = f"{fits[STRONG, 'GD'].model}, {fits[STRONG, 'SGD'].model}"
    yield equal(f"Misstatement: GD's law and SGD's. {STRONG}", "geometric, power", laws)

    with lab.figure("rates", 3) as panels:
        for (kind, name), (_, exponent) in cells.items():
            panel, fit = panels[list(problems).index(kind)], fits[kind, name]
            k, gap = (np.asarray(curves[kind, name][column][1:], float) for column in ("step", "loss"))
            law = f"$k^{{{fit.slope:.2f}}}$" if exponent else f"${fit.factor:.4f}^k$"
            panel.loglog(k, gap, color=COLOURS[name], lw=2, label=f"{name}: {law}")
            theory = gap[-1] * ((k / k[-1]) ** exponent if exponent else FACTOR ** (k - k[-1]))
            shown = k >= (100 if exponent else 5)
            panel.loglog(k[shown], theory[shown], label="theory's slope" if name == "SGD" else None, **THEORY)
            panel.set(xlabel="step k", ylabel="expected gap", title=kind)
        panels[2].set_ylim(1e-8, 1)
