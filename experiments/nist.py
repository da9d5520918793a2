"""Fit NIST's 27 nonlinear regressions from both of their starts, with the default stop and no tuning.

    python experiments/nist.py FOLDER [RULE ...]      FOLDER holds the StRD files: Misra1a.dat, Thurber.dat, ...

RULE is LevenbergMarquardt or LBFGS; by default both. Exits 1 if a rule has fewer fits
converged with 4 certified digits of every parameter than its goal, or a longer median, or if a missed fit is
reported as converged away from a stationary point.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.numpy import arctan, cos, exp, pi, polyval, sin

import gdjax as gd

DIGITS, STEPS = 4, 20_000
GOALS = {"LevenbergMarquardt": (54, 15), "LBFGS": (52, 100)}  # fits, and their median steps
STATIONARY = 1e-5  # the largest relative gradient at which a missed fit may be called converged


def saturation(b: Array, x: Array) -> Array:
    return b[0] * (1 - exp(-b[1] * x))


def chwirut(b: Array, x: Array) -> Array:
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def gauss(b: Array, x: Array) -> Array:
    return b[0] * exp(-b[1] * x) + b[2] * exp(-(((x - b[3]) / b[4]) ** 2)) + b[5] * exp(-(((x - b[6]) / b[7]) ** 2))


def lanczos(b: Array, x: Array) -> Array:
    return b[0] * exp(-b[1] * x) + b[2] * exp(-b[3] * x) + b[4] * exp(-b[5] * x)


def rational(b: Array, x: Array) -> Array:
    top, bottom = b[: len(b) // 2 + 1], b[len(b) // 2 + 1 :]
    return polyval(top[::-1], x) / (1 + x * polyval(bottom[::-1], x))


def enso(b: Array, x: Array) -> Array:
    cycles = (12, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8])
    return b[0] + sum(u * cos(2 * pi * x / period) + v * sin(2 * pi * x / period) for period, u, v in cycles)


MODELS: dict[str, Callable[..., Array]] = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "BoxBOD": saturation,
    "Chwirut1": chwirut,
    "Chwirut2": chwirut,
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    "Gauss1": gauss,
    "Gauss2": gauss,
    "Gauss3": gauss,
    "Hahn1": rational,
    "Kirby2": rational,
    "Lanczos1": lanczos,
    "Lanczos2": lanczos,
    "Lanczos3": lanczos,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": saturation,
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x1, x2: b[0] - b[1] * x1 * exp(-b[2] * x2),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
    "Thurber": rational,
}


class Regression(NamedTuple):
    loss: gd.SumOfSquares
    starts: np.ndarray
    certified: np.ndarray


def read(folder: Path, name: str) -> Regression:
    text = (folder / f"{name}.dat").read_text()
    table = np.loadtxt(re.findall(r"^ *b\d+ *=(.*)$", text, re.MULTILINE))
    y, *columns = np.loadtxt(text.rsplit("Data:", 1)[1].splitlines()[1:]).T
    y = np.log(y) if "log[y]" in text else y
    return Regression(gd.SumOfSquares(lambda b: MODELS[name](b, *columns) - y), table.T[:2], table.T[2])


def digits(found: Any, certified: np.ndarray) -> float:
    """How many digits the worst parameter has right, out of the 11 that NIST certifies."""
    error = np.max(abs(np.asarray(found) / certified - 1))
    return float(-np.log10(np.clip(np.nan_to_num(error, nan=1), 1e-11, 1)))


def relative_gradient(problem: Regression, found: Array) -> float:
    """The largest ratio of a relative change of the loss to that of a parameter, apart from what the solver says."""
    value, grad = jax.value_and_grad(problem.loss)(found)
    return float(np.max(abs(grad * found)) / value)


def fit_all(folder: Path, rule: str) -> bool:
    """Prints each fit, and returns whether the rule met its goals."""
    print(f"{rule}\n{'problem':10}start  digits  steps  status")
    found, false, steps, statuses = 0, 0, [], Counter[str]()
    for name in MODELS:
        problem = read(folder, name)
        for number, start in enumerate(problem.starts, 1):
            result = gd.minimize(problem.loss, start, getattr(gd, rule)(), steps=STEPS, record_every=0)
            right, status, note = digits(result.params, problem.certified), gd.Status(int(result.status)), ""
            if right >= DIGITS:
                found += status == gd.Status.CONVERGED
            else:
                slope = relative_gradient(problem, result.params)
                false += status == gd.Status.CONVERGED and not slope <= STATIONARY
                note = f"  missed, with a relative gradient of {slope:.1e}"
            steps.append(int(result.steps))
            statuses[status.words] += 1
            print(f"{name:10}{number:5}{right:8.1f}{steps[-1]:7}  {status.words}{note}", flush=True)
    print(
        f"{rule}: {found} of {len(steps)} fits converge to {DIGITS} digits, in a median of {np.median(steps):g} steps; "
        + ", ".join(f"{count} {words}" for words, count in statuses.most_common())
        + f"; {false} converged away from a stationary point\n"
    )
    fits, median = GOALS[rule]
    return bool(found >= fits and np.median(steps) <= median and not false)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rules", nargs="*", default=list(GOALS))
    given = parser.parse_args()
    if missing := [f"{name}.dat" for name in MODELS if not (given.folder / f"{name}.dat").is_file()]:
        parser.error(f"{given.folder} lacks {len(missing)} of NIST's {len(MODELS)} files, such as {missing[0]}.")
    if unknown := set(given.rules) - set(GOALS):
        parser.error(f"RULE must be one of {', '.join(GOALS)}, not {unknown.pop()}.")
    jax.config.update("jax_enable_x64", True)
    return int(sum(not fit_all(given.folder, rule) for rule in given.rules) > 0)


if __name__ == "__main__":
    sys.exit(main())
