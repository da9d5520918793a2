"""Fits a loss history to a power law or a geometric rate."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gdjax.pytree import as_number

MODELS = ("power", "geometric")
FEWEST = 3  # points; two would fit either model exactly


@dataclasses.dataclass(frozen=True, repr=False)
class RateFit:
    """A line through log(gap): against log(k) for "power", and against k for "geometric". Call it for the curve."""

    model: str
    slope: float  # for a power law, the exponent
    intercept: float
    misfit: float  # the root mean square of log(gap / fit); 0.05 is about 5%
    window: tuple[float, float]  # the first and last step used

    @property
    def factor(self) -> float:
        """What each step multiplies the gap by."""
        if self.model != "geometric":
            raise ValueError("A power law has no fixed factor. Read .slope, or fit with model='geometric'.")
        return math.exp(self.slope)

    def __call__(self, steps: Any) -> np.ndarray:
        with np.errstate(divide="ignore"):
            return np.exp(self.intercept + self.slope * _abscissa(self.model, np.asarray(steps, float)))

    def steps_to(self, gap: float) -> float:
        """The step at which the fitted curve reaches `gap`. It is infinite if the curve does not fall."""
        gap = as_number("gap", gap, lambda v: v > 0, "above 0")
        place = (math.log(gap) - self.intercept) / self.slope if self.slope < 0 else math.inf
        with np.errstate(over="ignore"):
            return float(np.exp(place) if self.model == "power" else max(place, 0))

    def __repr__(self) -> str:
        law = f"k^{self.slope:.3g}" if self.model == "power" else f"{self.factor:.6g}^k"
        first, last = self.window
        text = f"The gap goes as {law} over steps {first:,.0f} to {last:,.0f} (misfit {self.misfit:.2g})"
        levelled = self(last) > 0.9 * self(first)
        return text + "\n  it has all but stopped falling; is `minimum` the lowest loss?" * bool(levelled)


def fit_rate(
    history: Any,
    minimum: float = 0.0,
    *,
    steps: Any = None,
    model: str | None = None,
    window: tuple[float, float] | None = None,
) -> RateFit:
    """Fits the gap `loss - minimum` to a "power" law or a "geometric" rate, by default whichever fits better.

    `history` is a `Result`, `Runs`, a history mapping, or losses at `steps` (by default 0, 1, 2, ...). A sweep's
    seeds are averaged first, which gives the expected gap. Points lost in rounding are dropped, and so is the first
    tenth of the steps, unless `window=(first, last)` says which to use.

    >>> round(fit_rate([8, 4, 2, 1, 0.5]).factor, 6)
    0.5
    """
    if model not in (None, *MODELS):
        raise ValueError(f"model must be 'power', 'geometric' or None, but is {model!r}.")
    minimum = float(as_number("minimum", minimum, np.isfinite, "finite"))
    k, gap = _above_rounding(*_mean_curve(history, steps), minimum)
    first, last = (k.max(initial=0) / 10, np.inf) if window is None else window
    used = (k >= first) & (k <= last) & (k > 0)
    if len(np.unique(k[used])) < FEWEST:
        raise ValueError(
            f"A fit needs {FEWEST} points after step 0 that are clear of the minimum, but has {used.sum()}. "
            "Record more often, run longer or widen the window."
        )
    fits = [_line(name, k[used], np.log(gap[used])) for name in ((model,) if model else MODELS)]
    return min(fits, key=lambda fit: fit.misfit)


def _abscissa(model: str, steps: np.ndarray) -> np.ndarray:
    return np.log(steps) if model == "power" else steps


def _line(model: str, steps: np.ndarray, logs: np.ndarray) -> RateFit:
    slope, intercept = np.polyfit(place := _abscissa(model, steps), logs, 1)
    misfit = np.sqrt(np.mean((intercept + slope * place - logs) ** 2))
    return RateFit(model, float(slope), float(intercept), float(misfit), (float(steps.min()), float(steps.max())))


def _mean_curve(history: Any, steps: Any) -> tuple[np.ndarray, np.ndarray, Any]:
    """The steps that every run reached, the mean loss at each, and the limits of the losses' dtype."""
    for name, values in getattr(history, "coords", {}).items():
        if name != "seed" and isinstance(values, np.ndarray) and (values != values[:1]).any():
            raise ValueError(f"These runs differ in {name}, so their mean has no one rate. Pick with sel({name}=...).")
    losses = getattr(history, "history", history)
    if isinstance(losses, Mapping):
        if "loss" not in losses:
            raise ValueError("The history holds no losses. Run again without record_every=0.")
        losses, steps = losses["loss"], losses.get("step") if steps is None else steps
    losses = np.atleast_2d(np.asarray(losses))
    steps = np.atleast_2d(np.asarray(np.arange(losses.shape[-1]) if steps is None else steps, float))
    if losses.ndim != 2 or steps.shape not in (losses.shape, (1, losses.shape[1])):
        raise ValueError(f"The losses have shape {losses.shape} and steps {steps.shape}. Give each loss a step.")
    shared = np.isfinite(losses).all(axis=0) & (steps == steps[:1]).all(axis=0)
    limits = np.finfo(losses.dtype if losses.dtype.kind == "f" else float)
    return steps[0, shared], losses[:, shared].mean(axis=0, dtype=float), limits


def _above_rounding(steps: np.ndarray, losses: np.ndarray, limits: Any, minimum: float) -> tuple[np.ndarray, ...]:
    """Steps and gaps, up to where the gap is first lost in rounding."""
    gap, eps = losses - minimum, float(limits.eps)
    if (gap < -math.sqrt(eps) * max(abs(minimum), abs(gap[:1]).sum())).any():
        raise ValueError(f"minimum is {minimum:g}, but the loss reached {losses.min():g}. Pass its lowest value.")
    floor = max(32 * eps * abs(minimum), float(limits.tiny))
    # Parameters rounded by eps leave a loss near eps^2 even where the minimum is 0, and the curve levels off there.
    if (lowest := gap.min(where=gap > 0, initial=np.inf)) < 1e4 * eps**2 * gap[:1].sum():
        floor = max(floor, 100 * lowest)
    clear = np.logical_and.accumulate(gap > floor)
    return steps[clear], gap[clear]
