"""An epoch visits every row once. Each row gets its own parameter here, so the parameters count the visits."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

import gdjax as gd
from experiments.theory.lab import Lab
from experiments.theory.verdicts import Verdict, equal, near

ROWS, BATCH = 60_000, 10_000


def run(lab: Lab) -> Iterator[Verdict]:
    def loss(visits, rows):
        return -jnp.mean(visits[rows])

    def count(sampling):
        rule, batches = gd.GradientDescent(BATCH), {"data": np.arange(ROWS), "batch_size": BATCH, "sampling": sampling}
        return gd.minimize(loss, np.zeros(ROWS), rule, epochs=1, key=lab.key, **batches)

    shuffled, drawn = count("shuffle"), count("replacement")
    yield equal("60,000 rows in batches of 10,000: steps an epoch", 6, int(shuffled.steps))
    yield equal("Rows used exactly once", ROWS, np.sum(np.round(shuffled.params) == 1))
    yield near("With replacement, the share never used is 1 / e", np.exp(-1), np.mean(drawn.params == 0), within=0.01)
