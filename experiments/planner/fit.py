"""Fits the coefficients of `gdjax.compile.cpu.timing` to timings, and measures the regret of the plans it picks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from gdjax.compile.cpu.planner import finishing_time
from gdjax.compile.cpu.timing import Layout, Step, features
from gdjax.compile.hardware import Hardware

# A plan depends only on how layouts compare on one loss, so most of a loss's own mean error is forgiven.
FORGIVEN = 0.7
SHARED_PULL, KIND_PULL = 0.03, 0.2  # of the priors: toward a rough guess, and of each kind toward all kinds
Fit = dict[str, dict[str, float]]


class Timed(NamedTuple):
    step: Step
    nanoseconds: dict[Layout, float]


def fitted(losses: list[Timed], hardware: Hardware, prior: Fit | None = None) -> Fit:
    """For each kind of layout, the coefficient of each feature. It minimizes a robust error in log time.

    `prior` is a fit for another version of JAX, from which this one strays only where the timings ask it to.
    """
    rows = [(index, loss.step, *pair) for index, loss in enumerate(losses) for pair in loss.nanoseconds.items()]
    described = [features(step, layout, hardware) for _, step, layout, _ in rows]
    names = [sorted({name for pair in described for name in pair[part]}) for part in (0, 1)]
    terms, exponents = (np.array([[pair[i].get(name, 0) for name in names[i]] for pair in described]) for i in (0, 1))
    kinds, kind = np.unique([layout.kind for _, _, layout, _ in rows], return_inverse=True)
    loss_of, logs = np.array([row[0] for row in rows]), np.log([row[3] for row in rows])
    count = len(names[0])
    # At first each term is a twentieth of the time, where it is present.
    shares = np.where(terms > 0, np.exp(logs)[:, None] / np.maximum(terms, 1) / 20, np.nan)
    guess = np.append(np.log(np.nanmedian(shares, axis=0)), np.zeros(len(names[1])))
    if prior is not None:
        guess = np.array([[prior[kind][name] for name in (*names[0], *names[1])] for kind in kinds])
        guess[:, :count] = np.log(guess[:, :count])
    size, pulls = guess.shape[-1], (SHARED_PULL, KIND_PULL) if prior is None else (KIND_PULL, 2 * KIND_PULL)
    scale = np.append(np.ones(count), np.full(len(names[1]), 0.2))

    def table(vector: np.ndarray) -> np.ndarray:
        shared, *own = vector.reshape(-1, size) * scale
        return guess + shared + np.array(own)

    def residuals(vector: np.ndarray) -> np.ndarray:
        used = table(vector)[kind]
        errors = np.log((terms * np.exp(used[:, :count])).sum(1)) + (exponents * used[:, count:]).sum(1) - logs
        errors -= FORGIVEN * (np.bincount(loss_of, errors) / np.bincount(loss_of))[loss_of]
        return np.concatenate([errors, pulls[0] * vector[:size], pulls[1] * vector[size:]])

    found = least_squares(residuals, np.zeros((1 + len(kinds)) * size), loss="soft_l1", f_scale=0.3, ftol=1e-4)
    values = table(found.x)
    values[:, :count] = np.exp(values[:, :count])
    return {
        str(kind): {name: float(f"{value:.3g}") for name, value in zip([*names[0], *names[1]], row)}
        for kind, row in zip(kinds, values)
    }


def regret(loss: Timed, hardware: Hardware) -> float:
    """The time of a run under the layout that the planner picks from those timed, over that under the best."""
    runs = 2**20 * 3  # so many that every width divides them among the cores
    picked = min(loss.nanoseconds, key=lambda layout: finishing_time(loss.step, layout, runs // layout.width, hardware))
    each = {layout: nanoseconds / layout.width for layout, nanoseconds in loss.nanoseconds.items()}
    return each[picked] / min(each.values())
