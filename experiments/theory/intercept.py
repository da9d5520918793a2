"""Intercept and slope under a summed loss, with gradients by hand beside those of autodiff."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import gdjax as gd
from experiments.theory.lab import COLOURS, NEUTRAL, Lab, contours
from experiments.theory.verdicts import Verdict, at_most, equal, near

X, Y = np.array([0.5, 1.1, 1.9, 2.4, 3.2]), np.array([1.6, 1.7, 2.7, 2.6, 3.5])


def squared_residuals(params):
    intercept, slope = params
    return jnp.sum((Y - intercept - slope * X) ** 2)


def by_hand(params):
    residuals = Y - params[0] - params[1] * X
    return np.array([-2 * residuals.sum(), -2 * residuals @ X])


def run(lab: Lab) -> Iterator[Verdict]:
    derivatives = {
        "the summed squares": (squared_residuals, by_hand),
        "7x² + 3x + 9": (lambda p: 7 * p[0] ** 2 + 3 * p[0] + 9, lambda p: np.array([14 * p[0] + 3, 0])),
        "x² + y²": (lambda p: p[0] ** 2 + p[1] ** 2, lambda p: 2 * p),
    }
    points = np.asarray(jax.random.normal(lab.key, (20, 2)))
    for name, (loss, derivative) in derivatives.items():
        error = np.abs(jax.jit(jax.vmap(jax.grad(loss)))(points) - np.array([derivative(p) for p in points])).max()
        yield at_most(f"Autodiff differs from the hand gradient of {name} by", 1e-12, error)

    lr, tol = 0.01, 1e-4
    rule, stop = gd.GradientDescent(lr), gd.StepSize(tol)
    result = gd.minimize(squared_residuals, (0, 1), rule, steps=10_000, stop=stop, record_params=True)
    point, steps, moved = np.array([0.0, 1.0]), 0, np.inf
    while moved > tol and steps < 10_000:
        step = lr * by_hand(point)
        point, steps, moved = point - step, steps + 1, np.linalg.norm(step)
    best = np.polyfit(X, Y, 1)[::-1]
    mu = gd.analysis.curvature(squared_residuals, (0, 1), key=lab.key).smallest

    yield equal("From (0, 1), the step falls below 1e-4 when a hand loop's does", steps, int(result.steps))
    yield near(
        "It stops 1e-4 / (lr mu) short of the fit", tol / (lr * mu), np.linalg.norm(result.params - best), rel=0.05
    )

    with lab.figure("intercept", 2) as (fit, plane):
        fit.plot(X, Y, "o", color=NEUTRAL, label="data")
        fit.plot(X, X, "--", color=COLOURS["GD"], label="start")
        fit.plot(X, result.params[0] + result.params[1] * X, color=COLOURS["GD"], label=f"GD, {steps} steps")
        fit.set(xlabel="x", ylabel="y", title="The fit")
        contours(plane, squared_residuals, (-0.2, 0.3), (1.7, 1.5))
        plane.plot(*result.history["params"], ".-", color=COLOURS["GD"], label="GD")
        plane.plot(*best, "k*", ms=10, label="least squares")
        plane.set(xlabel="intercept", ylabel="slope", title="The path")
