"""On real tables, `curvature` finds the dense eigenvalues, and a sweep diverges from the rate that it names."""

from collections.abc import Iterator

import numpy as np

import gdjax as gd
from experiments.theory.lab import COLOURS, THEORY, Lab
from experiments.theory.verdicts import Verdict, at_most, near, skipped


def run(lab: Lab) -> Iterator[Verdict]:
    from sklearn.datasets import load_diabetes

    tables = {"diabetes": load_diabetes(return_X_y=True, scaled=False)}
    for colour in ("red", "white") if lab.wine else ():
        table = np.loadtxt(lab.wine / f"winequality-{colour}.csv", delimiter=";", skiprows=1)
        tables[f"{colour} wine"] = table[:, :-1], table[:, -1]
    if not lab.wine:
        yield skipped("The same on the wine tables", "no --wine folder")

    shares = np.concatenate([np.geomspace(0.05, 0.95, 8), np.arange(0.975, 1.03, 0.01), [1.3, 2]])
    with lab.figure("stability", len(tables)) as panels:
        for panel, (name, (x, y)) in zip(np.atleast_1d(panels), tables.items()):
            for form, features, marker in ("raw", x, "o"), ("standardized", (x - x.mean(0)) / x.std(0), "s"):
                problem = gd.problems.least_squares(features, y, intercept=True)
                found = gd.analysis.curvature(problem.loss, problem.start, problem.data, key=lab.key)
                rates = shares * found.max_rate
                rule = gd.GradientDescent(gd.Axis("lr", rates))
                runs = gd.sweep(problem.loss, problem.start, rule, data=problem.data, steps=2000, record_every=0)
                failed = runs.status == gd.Status.DIVERGED

                error = max(
                    abs(found.largest / problem.smoothness - 1), abs(found.smallest / problem.strong_convexity - 1)
                )
                yield at_most(
                    f"{name}, {form} (condition {found.condition:.2g}): relative error of L and mu", 0.01, error
                )
                yield near(f"{name}, {form}: first rate to diverge", found.max_rate, rates[failed].min(), rel=0.01)

                loss = runs.loss / problem.minimum
                panel.semilogx(
                    rates[~failed], loss[~failed], marker + "-", ms=4, color=COLOURS["GD"], label=f"GD, {form}"
                )
                panel.axvline(found.max_rate, label="predicted 2 / L" * (form != "raw") or None, **THEORY)
                top = panel.get_xaxis_transform()
                label = "diverged" if form != "raw" else None
                panel.plot(rates[failed], np.full(failed.sum(), 0.97), "kx", transform=top, label=label)
            panel.set(xlabel="learning rate", ylabel="loss after 2,000 steps / lowest loss", title=name.capitalize())
            panel.margins(y=0.15)
            panel.legend(loc=(0.42, 0.55), fontsize=8)
