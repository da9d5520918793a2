"""Nesterov's method turns 1 / k into 1 / k^2, and the published worst cases are met exactly."""

from collections.abc import Iterator

import numpy as np

import gdjax as gd
from experiments.theory.lab import COLOURS, Lab
from experiments.theory.verdicts import Verdict, at_least, at_most, near

bounds = gd.analysis.bounds


def final_gap(problem, rule, steps: int) -> float:
    result = gd.minimize(problem.loss, problem.start, rule, steps=steps, stop=(), record_every=0)
    return float(result.loss) - problem.minimum


def run(lab: Lab) -> Iterator[Verdict]:
    flat = gd.problems.quadratic(1e12, 200)
    rules = {"GD": gd.GradientDescent(1.0), "FastGradient": gd.FastGradient(1.0)}
    runs = gd.sweep(flat.loss, flat.start, gd.Axis("rule", rules), steps=10_000, stop=())
    fit = gd.analysis.fit_rate(runs.sel(rule="FastGradient"), window=(100, 10_000))
    yield near("Convex, smooth: FastGradient's exponent", -2, fit.slope, within=0.1)

    n = np.array([3, 15, 63])
    huber = [final_gap(gd.problems.huber_worst_case(k), rules["GD"], k) for k in n]
    chain = [final_gap(gd.problems.nesterov_worst_case(k), rules["FastGradient"], k) for k in n]
    optimized = [final_gap(gd.problems.quadratic(1), gd.OptimizedGradient(1.0, k), k) for k in n]
    travel = 197  # the sum of 63 silver steps
    silver = final_gap(gd.problems.huber_worst_case(travel), gd.GradientDescent(gd.Silver(1.0)), 63)
    yield near("63 steps of GD on its worst case", bounds.gradient_descent(63, 1, 1), huber[-1], rel=1e-6)
    yield at_most("Silver steps on their own hard case", bounds.silver(63, 1, 1), silver)
    yield near("OptimizedGradient on its worst case", bounds.optimized_gradient(63, 1, 1), optimized[-1], rel=1e-6)
    yield at_most("FastGradient on Nesterov's chain", bounds.fast_gradient(63, 1, 1), chain[-1])
    yield at_least("No method does much better there", bounds.first_order_limit(63, 1, 1), chain[-1])

    narrow = gd.problems.quadratic(400, 20)
    found = gd.analysis.curvature(narrow.loss, narrow.start, key=lab.key)
    tuned = {"GD": gd.GradientDescent(found.best_rate), "Momentum": gd.Momentum(found.momentum_rate, found.momentum)}
    race = gd.sweep(narrow.loss, narrow.start, gd.Axis("rule", tuned), steps=2500, stop=())
    for name, factor in ("GD", 399 / 401), ("Momentum", 19 / 21):
        slope = gd.analysis.fit_rate(race.sel(rule=name), model="geometric", window=(1200, 2500)).slope
        yield near(f"Condition 400: log of {name}'s factor a step", 2 * np.log(factor), slope, rel=0.01)

    with lab.figure("acceleration", 3) as (laws, worst, geometric):
        k = runs.history["step"][0, 1:]
        for name, loss, bound in zip(rules, runs.history["loss"], (bounds.gradient_descent, bounds.fast_gradient)):
            laws.loglog(k, loss[1:], color=COLOURS[name], label=name)
            laws.loglog(k, bound(k, 1, 1), ":", color=COLOURS[name], label="its bound")
        laws.set(xlabel="step k", ylabel="gap", title="Convex and smooth")
        span = np.arange(2, 80)
        cases = {
            "GD": (huber, bounds.gradient_descent),
            "FastGradient": (chain, bounds.fast_gradient),
            "OptimizedGradient": (optimized, bounds.optimized_gradient),
        }
        for name, (gaps, bound) in cases.items():
            worst.loglog(n, gaps, "o", color=COLOURS[name], label=name)
            worst.loglog(span, bound(span, 1, 1), ":", color=COLOURS[name])
        worst.loglog(span, bounds.first_order_limit(span, 1, 1), "k--", lw=1, label="limit for any method")
        worst.set_xticks(n, n)
        worst.minorticks_off()
        worst.set(xlabel="steps allowed", ylabel="final gap", title="Hard cases, and bounds (dotted)")
        for name, k, loss in zip(tuned, race.history["step"], race.history["loss"]):
            geometric.semilogy(k, loss, color=COLOURS[name], label=name)
        geometric.set(xlabel="step k", ylabel="gap", ylim=(1e-13, 10), title="Condition number 400, best settings")
