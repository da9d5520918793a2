"""One report that joins the measurements into advice on rate, momentum and batch size."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Unpack

import numpy as np
from jax import Array

from gdjax.analysis.chords import CHORDS, Convexity, measure_convexity
from gdjax.analysis.cost import StepCost, measure_cost
from gdjax.analysis.flat_loss import FlatLoss, Options, generator
from gdjax.analysis.lanczos import BLOCK, extremes
from gdjax.analysis.noise import DRAWS, GradientNoise, measure_noise
from gdjax.analysis.rates import RateFit, fit_rate
from gdjax.analysis.spectrum import TOLERANCE, Curvature, measure_curvature
from gdjax.engine.mesh import without_mesh
from gdjax.pytree import PyTree
from gdjax.rules import FastGradient, GradientDescent, Momentum, Nesterov, Rule

FEW_ROWS = 5000  # up to here a full gradient takes so little time that noise is not worth having
SMALLEST_BATCH = 32  # below this, a step's overhead outweighs its arithmetic
PRODUCTS = 200


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Report:
    """Pass `rule` and `batch_size` to `minimize`, or sweep around them. All of it was measured at one point."""

    curvature: Curvature
    convexity: Convexity
    noise: GradientNoise | None  # None without data
    cost: StepCost  # of the step advised
    rate: RateFit | None  # None without a history
    rule: Rule | None  # None where curvature gives no scale for a rate
    batch_size: int | None
    reasons: tuple[str, ...]

    def __repr__(self) -> str:
        found = (self.curvature, self.convexity, self.noise, self.cost, self.rate)
        advice = f"Try {self.rule!r}, batch_size={self.batch_size}" if self.rule else "No rate can be advised"
        return "\n".join([*(repr(part) for part in found if part is not None), "\n  ".join([advice, *self.reasons])])


@without_mesh()
def report(
    loss: Callable[..., Any],
    params: PyTree,
    data: PyTree = None,
    *,
    key: Array,
    history: Any = None,
    minimum: float = 0.0,
    **options: Unpack[Options],
) -> Report:
    """Makes every measurement at `params` and advises a rule and batch size. Print it.

    It costs up to about a thousand passes over the data, so give it a sample of a large set. With a `history` and the
    loss's `minimum`, it also fits the rate so far.
    """
    rate = None if history is None else fit_rate(history, minimum)
    flat, rng = FlatLoss.of(loss, params, data, options), generator(key)
    noise = measure_noise(flat, rng, None, "replacement", DRAWS) if flat.rows else None
    curvature = measure_curvature(flat, rng, TOLERANCE, PRODUCTS)
    convexity = measure_convexity(flat, rng, None, CHORDS // 4)
    batch_size, reasons = _batch_size(noise)
    convex, rule = convexity.witness is None and not curvature.negative, None
    if math.isinf(curvature.max_rate):
        reasons += ["nothing curves upward here: ask again after a few steps, or sweep the rate"]
    elif noise is None or batch_size is None:
        rule, why = _full_batch_rule(curvature, convex)
        reasons += [why]
    else:
        sharpest = max(curvature.largest, _batch_curvature(flat, rng, batch_size))
        rule = GradientDescent(_rounded_down(1 / (sharpest * (1 + noise.critical_batch_size / batch_size))))
        reasons += ["the rate is 1 / L for the sharpest batch seen, less the share of the gradient that is noise"]
        reasons += ["momentum adds little to noisy steps: with beta=0.9, start from a tenth of this rate"]
        reasons += ["noise takes over as the loss falls, so decay the rate or grow the batch"]
    if not convex:
        reasons += ["curvature will change along the way, and other starts may end lower: sweep rates and seeds"]
    elif 1e4 < curvature.condition < math.inf:
        reasons += ["the condition number is large: standardize the features, or use LBFGS()"]
    cost = measure_cost(flat, rule or GradientDescent(0.1), batch_size or flat.rows)
    return Report(curvature, convexity, noise, cost, rate, rule, batch_size, tuple(reasons))


def _batch_size(noise: GradientNoise | None) -> tuple[int | None, list[str]]:
    if noise is None:
        return None, []
    if noise.rows <= FEW_ROWS:
        return None, [f"with no more than {FEW_ROWS:,} rows, exact gradients are cheap"]
    if noise.critical_batch_size > noise.rows / 8:
        return None, ["any batch much smaller than the data would be mostly noise"]
    size = 2 ** math.ceil(math.log2(max(noise.critical_batch_size, SMALLEST_BATCH)))
    why = f"batches beyond {math.ceil(noise.critical_batch_size)} stop paying for now"
    return size, [why + f", but under {SMALLEST_BATCH} a step is mostly overhead" * (size == SMALLEST_BATCH)]


def _full_batch_rule(curvature: Curvature, convex: bool) -> tuple[Rule, str]:
    """The rule to advise, and why.

    It avoids the optimal heavy ball, which can cycle on a loss that is not quadratic.
    """
    lr = _rounded_down(curvature.safe_rate)
    if not convex:
        return Momentum(lr, beta=0.9), "the rate is 1 / L, and beta is only the customary value"
    if not curvature.positive:
        return FastGradient(lr, restart=True), "the rate is 1 / L; with mu unknown, restarts find the momentum"
    if curvature.condition < 2:
        return GradientDescent(lr), "the rate is 1 / L, and so round a bowl needs no momentum"
    root = math.sqrt(curvature.condition)
    why = f"the rate is 1 / L, and this beta should save a factor of about {root:.3g} in steps"
    return Nesterov(lr, beta=1 - _rounded_down(2 / (root + 1))), why


def _batch_curvature(flat: FlatLoss, rng: np.random.Generator, size: int) -> float:
    """The largest curvature among a few batches. It exceeds the whole loss's, and is what a step must survive."""
    batches = (flat.on_rows(rng.choice(flat.rows, size)) for _ in range(8))
    start, eps = rng.standard_normal(flat.x.size), flat.partition.eps
    return max(extremes(batch.hessian_at(flat.x), start, eps, 0, BLOCK).values[1] for batch in batches)


def _rounded_down(value: float) -> float:
    """Rounded down to three digits, so that the printed rule is exactly the advised one."""
    digits = 2 - math.floor(math.log10(value))
    return round(math.floor(value * 10.0**digits) / 10.0**digits, digits)
