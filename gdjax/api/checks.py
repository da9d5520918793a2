"""Refuses a keyword that cannot be obeyed. Warns of one with no effect, and of a call that would waste its work."""

from __future__ import annotations

import difflib
import functools
import inspect
import itertools
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

from gdjax.compile.mapping import at_rows
from gdjax.core.jaxpr import spread
from gdjax.data.batches import Batches
from gdjax.prepare.axis import Axis, Swept
from gdjax.prepare.call import Execution, Keywords, local_devices
from gdjax.rules.schedule import rate_schedules
from gdjax.run.job import Job
from gdjax.run.result import Result
from gdjax.run.status import Status

IDLE_AT_ZERO, IDLE_AT_FLOOR = 0.1, 0.5  # shares of the budget that may follow a schedule's end without a warning
CHECKED_RUNS = 1024  # the most runs of one job whose schedules are read
USER = 4  # the stack level of the user's call, seen from a check

# What to write in place of the keywords of SciPy's minimize, least_squares and curve_fit, and of the other entry point.
INSTEAD = {
    "fun f func": "Pass the loss first, or as loss=. For residuals, pass gd.SumOfSquares(residuals).",
    "x0 p0": "Pass the start second, or as start=.",
    "method solver optimizer": "Pass a rule third, or as rule=: gd.LBFGS(), gd.Newton(), gd.Adam(1e-3) and so on.",
    "jac hess hessp fprime": "JAX finds the derivatives of the loss. To give your own, use jax.custom_jvp.",
    "bounds": "Pass constraints=[gd.Box(lo, hi)].",
    "tol gtol ftol xtol": "The default stop needs none. To set one, pass stop=gd.GradNorm(tol) or gd.StepSize(tol).",
    "options": "Its entries are keywords here: steps= for maxiter, stop= for tolerances and progress= for disp.",
    "maxiter max_iter max_steps maxfev maxfun max_nfev": "The budget is steps= or epochs=.",
    "disp verbose": "Pass progress=True for a bar, or callback= to watch, and print the result.",
    "xdata ydata": "Pass data=(x, y), and gd.SumOfSquares(lambda params, data: f(data[0], *params) - data[1]).",
    "sigma absolute_sigma": "Divide the residuals by sigma. For error bars, see gd.analysis.uncertainty.",
    "x_scale": "The default rules do not depend on the parameters' units, so leave it out.",
    "kwargs": "Pass the loss's keywords as a dict, args=.",
    "lr learning_rate": "A rate belongs to its rule, as in gd.Adam(1e-3).",
    "seeds prune search width plan": "It is a keyword of sweep.",
    "diff": "It is a keyword of minimize.",
}
P = ParamSpec("P")
T = TypeVar("T")


def explains_keywords(function: Callable[P, T]) -> Callable[P, T]:
    """Makes the error for an unknown keyword say what to write instead."""
    known = inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*args: P.args, **keywords: P.kwargs) -> T:
        for name in keywords:
            if name not in known:
                hints = [hint for names, hint in INSTEAD.items() if name in names.split()]
                hints += [f"Did you mean {close}=?" for close in difflib.get_close_matches(name, known, 1)]
                raise TypeError(" ".join([f"{function.__name__} has no keyword {name!r}.", *hints[:1]]))
        return function(*args, **keywords)

    return checked


def check_flags(arguments: Mapping[str, Any]) -> None:
    """Refuses a flag that is no boolean. A key given as `has_key` or a number as `progress` would pass for True."""
    for name in ("has_aux", "has_key", "drop_last", "record_params", "record_aux", "progress"):
        value = arguments[name]
        if not isinstance(value, int | np.bool_ | Swept | None) or (isinstance(value, int) and value not in (0, 1)):
            raise TypeError(f"{name} must be True or False, but is {value!r:.80}.")
    if isinstance(arguments["progress"], Swept):
        raise TypeError("progress is for the whole call, so it cannot be an Axis.")


def check_call(calls: Sequence[Keywords], jobs: Sequence[Job]) -> None:
    """Checks the jobs of one call. A keyword need act in only one, since an axis may disable it in others."""
    if any(call["sampling"] == "replacement" for call in calls):
        if isinstance(calls[0]["data"], Batches):
            raise ValueError("sampling='replacement' cannot act on data that yields its own batches. Leave it out.")
        if all(call["batch_size"] is None for call in calls):
            warnings.warn("sampling has no effect without batch_size: every step uses all the rows.", stacklevel=USER)
    checks = any(job.problem.stop or job.problem.config.needs for job in jobs)
    if not checks and any(call["check_every"] is not None for call in calls):
        warnings.warn(
            "check_every has no effect: there is no stop criterion but time, and keep is 'last'. Pass stop= or keep=, "
            "or use record_every to space the history.",
            stacklevel=USER,
        )


def check_traced(execution: Execution) -> None:
    if execution.progress or execution.observers:
        name = "progress" if execution.progress else "callback"
        raise ValueError(f"{name} needs Python between steps, so it cannot be used inside jit, vmap or grad.")
    if execution.devices and len(execution.devices) == 1 and execution.devices != local_devices()[:1]:
        raise ValueError("Inside jit, vmap or grad the arguments choose the device, and devices cannot. Leave it out.")


def warn_of_unused_seed(call: Keywords, jobs: Sequence[Job]) -> None:
    swept = isinstance(call["seed"], Axis)
    chosen = len(call["seed"]) > 1 if swept else isinstance(call["seed"], jax.core.Tracer) or np.any(call["seed"] != 0)
    if chosen and call["search"] is None and not any(map(_is_random, jobs)):
        warnings.warn(
            "Nothing is random, so every seed gives the same run. Make the start a function that draws from its key "
            f"with jax.random, use minibatches or has_key=True, or leave out {'seeds' if swept else 'seed'}.",
            stacklevel=USER,
        )


def _is_random(job: Job) -> bool:
    config, draw = job.problem.config, job.origin.draw
    shuffles = config.sampler is not None and config.sampler.sampling != "ordered"
    draws = draw is not None and any(spread(draw.code.jaxpr, draw.code.flags(draw.code.arguments)))
    return config.has_key or shuffles or draws


def warn_of_ended_schedules(jobs: Sequence[Job], results: Sequence[Result] = ()) -> None:
    """Warns if a learning rate ends well before the budget. Given `results`, only if a run was left unfinished then."""
    for job, result in itertools.zip_longest(jobs, results):
        if isinstance(job.problem.offset, jax.core.Tracer) or not job.budget:
            continue
        first = int(job.problem.offset)
        last = reached = first + job.budget - 1
        if result is not None:
            unfinished = np.isin(result.status, (Status.STALLED, Status.MAX_STEPS, Status.TIMED_OUT))
            reached = first + np.max(result.steps, where=unfinished, initial=-first - 1)
        for schedule in rate_schedules(job.problem.rule) if reached >= 0 else ():
            rows = np.random.default_rng(0).choice(job.runs, CHECKED_RUNS) if job.runs > CHECKED_RUNS else slice(None)
            try:
                end = at_rows(job, schedule, rows).ending(last)
            except jax.errors.TracerArrayConversionError:  # its numbers are not known yet
                continue
            if end is None or end.step > reached:
                continue
            idle = last + 1 - max(end.step, first)
            if idle > max(1, math.ceil((IDLE_AT_FLOOR if end.rate else IDLE_AT_ZERO) * job.budget)):
                made = f", after the {first:,} that state has made" if first else ""
                warnings.warn(
                    f"A learning rate's schedule ends at step {end.step:,} and stays at {end.rate:.3g}, but the budget "
                    f"is {job.budget:,} steps{made}. A schedule counts steps, not epochs: make it span {last + 1:,}. "
                    "A WarmupCosine without steps does.",
                    stacklevel=USER,
                )
                return
