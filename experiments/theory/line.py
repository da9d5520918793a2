"""A line through the origin: the loss is a parabola, its gradient is a line, and neither has a minus sign in front."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import gdjax as gd
from experiments.theory.lab import COLOURS, DASHES, NEUTRAL, THEORY, Lab
from experiments.theory.verdicts import Verdict, at_most, near


def run(lab: Lab) -> Iterator[Verdict]:
    x = np.linspace(0, 2, 50)
    y = 4.5 * x + 0.5 * np.asarray(jax.random.normal(lab.key, x.shape))
    closed_form = x @ y / (x @ x)

    def loss(theta, sign=1.0):
        return sign * jnp.mean((theta * x - y) ** 2) / 2

    signs = {"sign": gd.Axis("sign", [1.0, -1.0])}
    runs = gd.sweep(loss, 0.0, gd.GradientDescent(0.2), args=signs, record_every=1, record_params=True, steps=300)
    right, negated = runs[0], runs[1]
    thetas = np.linspace(-1, 9, 101)
    values, slopes = jax.vmap(jax.value_and_grad(loss))(thetas)

    yield near("Descent reaches the closed-form slope", closed_form, right.params, rel=1e-8)
    yield at_most("The gradient is a line: its largest second difference", 1e-12, abs(np.diff(slopes, 2)).max())
    growth = gd.analysis.fit_rate(abs(negated.history["params"] - closed_form), model="geometric").factor
    claim = "Misstatement: with a leading minus sign, each step multiplies the error by"
    yield near(claim, 1 + 0.2 * np.mean(x * x), growth, rel=1e-6)

    with lab.figure("line", 3) as (parabola, gradient, sign):
        path = right.history["params"][:15]
        for panel, curve, name in (parabola, values, "loss"), (gradient, slopes, "gradient"):
            panel.plot(thetas, curve, color=NEUTRAL)
            panel.plot(path, np.interp(path, thetas, curve), "o", ms=4, color=COLOURS["GD"], label="GD")
            panel.axvline(closed_form, label="closed form", **THEORY)
            panel.set(xlabel=r"$\theta$", ylabel=name, title=f"The {name}")
        for result, dash, name in zip((right, negated), DASHES, ("squared error", "minus squared error")):
            sign.plot(abs(result.history["params"][:30] - closed_form), ls=dash, color=COLOURS["GD"], label=name)
        sign.set(xlabel="step", ylabel="distance from the closed form", yscale="log", title="The sign matters")
