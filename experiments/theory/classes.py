"""Convex, smooth, strongly convex: estimating L and mu, and finding a witness when a loss is not convex."""

from collections.abc import Iterator

import jax
import numpy as np

import gdjax as gd
from experiments.theory.lab import NEUTRAL, THEORY, Lab
from experiments.theory.verdicts import Verdict, at_least, equal, near


def run(lab: Lab) -> Iterator[Verdict]:
    for_data, key = lab.keys(2)
    size = 10_000 if lab.quick else 1_000_000
    bowl = gd.problems.quadratic(100, size, smoothness=8)
    found = gd.analysis.curvature(bowl.loss, bowl.start, key=key, tol=0.005)
    yield near(f"L of a quadratic in {size:,} parameters", bowl.smoothness, found.largest, rel=0.01)
    yield near("Its mu", bowl.strong_convexity, found.smallest, rel=0.01)

    x, y = gd.problems.regression_data(for_data, 500, 5, noise=1)
    ridge = gd.problems.logistic_regression(x, y > 0, l2=0.01)
    centre, far = (gd.analysis.curvature(ridge.loss, w, ridge.data, key=key) for w in (ridge.start, np.full(5, 1e4)))
    yield near("Logistic regression: L is the curvature at 0", ridge.smoothness, centre.largest, rel=0.01)
    yield near("Far away, only the penalty's mu is left", ridge.strong_convexity, far.smallest, rel=0.01)
    yield equal(
        "Witnesses against its convexity",
        None,
        gd.analysis.convexity(ridge.loss, ridge.start, ridge.data, key=key).witness,
    )

    humps = gd.problems.himmelblau()
    witness = gd.analysis.convexity(humps.loss, humps.minimizers[2], key=key).witness
    along = np.linspace(-0.15, 1.15, 131)
    values = jax.vmap(humps.loss)(witness.a + along[:, None] * (witness.b - witness.a))
    ends = float(humps.loss(witness.a)), float(humps.loss(witness.b))
    yield at_least(
        "Himmelblau, probed from a minimum: height above the witness's chord", 1e-6, values[65] - np.mean(ends)
    )

    with lab.figure("classes", 2) as (between, chord):
        best, reach = ridge.minimizers[0], np.linspace(-6, 6, 121)
        line = best + reach[:, None] * best / np.linalg.norm(best)
        between.plot(
            reach,
            jax.vmap(ridge.loss, (0, None))(line, ridge.data) - ridge.minimum,
            color=NEUTRAL,
            label="logistic loss",
        )
        between.plot(reach, centre.largest * reach**2 / 2, label="curvature L", **THEORY)
        between.plot(reach, far.smallest * reach**2 / 2, "k--", lw=1, label="curvature mu")
        between.set(xlabel="distance from the optimum", ylabel="gap", ylim=(0, 1.5), title="Smooth and strongly convex")
        chord.plot(along, values, color=NEUTRAL, label="Himmelblau")
        chord.plot((0, 1), ends, "ko--", lw=1, label="the witness's chord")
        chord.set(xlabel="position from a to b", ylabel="loss", title="Not convex")
