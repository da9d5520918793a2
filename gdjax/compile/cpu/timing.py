"""Predicts the time of a tile's step on one core, from the counts of a `Cost`.

The time is a sum over features, each with a coefficient for each kind of layout, times factors for a tile that
overflows the cache or is narrower than a few vectors. `python -m experiments.planner` fits `coefficients.json`.
"""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import jax

from gdjax.compile.cost import Cost
from gdjax.compile.hardware import Hardware

COEFFICIENTS = Path(__file__).with_name("coefficients.json")
BY_RUN = (
    *("arithmetic", "short_arithmetic", "functions", "short_functions", "reduced", "short_reduced", "indexed", "other"),
    *("tiny", "shared_vector", "shared_matrix", "own_vector", "own_matrix", "convolved"),
    *("own_factors", "own_products", "product_entries", "indices", "other_calls"),
)
BY_TILE = ("shared_factors", "indices", "other_calls", "iterations")


class Step(NamedTuple):
    """One run's step."""

    cost: Cost
    state_bytes: int
    own_bytes: int  # of the batch or the data, if each run has its own
    searches: bool


class Layout(NamedTuple):
    """The fields of a `Plan` that decide how fast a step is."""

    width: int
    axis: int = 0
    libraries: bool = False
    flipped: bool = False

    @property
    def kind(self) -> str:
        place = "lone" if self.width == 1 else "last" if self.axis else "first"
        return place + (" flipped" if self.flipped else " libraries" if self.libraries else "")


def features(step: Step, layout: Layout, hardware: Hardware) -> tuple[dict[str, float], dict[str, float]]:
    """The terms of a tile's time, and the exponents of its factors."""
    counts, width = step.cost.counts, layout.width
    routines = ("shared_matrix", "convolved", "other_calls", "indices", *["own_matrix"] * (layout.axis == 0))
    dispatch = "dispatched" if layout.libraries or any(counts[name] for name in routines) else "fused"
    by_run = {name: counts[name] for name in BY_RUN} | {"runs": 1, "state": step.state_bytes, "data": step.own_bytes}
    by_run |= {"searches": step.searches, "searched_state": step.searches * step.state_bytes}
    by_tile = {name: counts[name] for name in BY_TILE} | {dispatch: 1, f"{dispatch}_searches": step.searches}
    by_tile |= {f"{dispatch}_{name}": counts[name] for name in ("calls", "operations")}
    terms: dict[str, float] = {name: width * count for name, count in by_run.items()} | {
        f"tile_{k}": n for k, n in by_tile.items()
    }
    held = width * (step.state_bytes + step.own_bytes + 16 * step.cost.largest)
    vectors = width * 4 / hardware.vector_bytes
    exponents = {
        "overflow": math.log2(1 + min(held / hardware.cache_bytes, 32)),
        "part_vector": math.log2(math.ceil(vectors) / vectors) if layout.axis else 0,
        # LLVM unrolls a short loop over runs, and then often fails to vectorize it.
        "few_vectors": min(1, max(0, 2 - math.log2(vectors))) if layout.axis else 0,
        "width": math.log2(width),
    }
    return terms, exponents


def nanoseconds(step: Step, layout: Layout, hardware: Hardware) -> float:
    (terms, exponents), fitted = features(step, layout, hardware), coefficients()[layout.kind]
    total = sum(count * fitted[name] for name, count in terms.items())
    return total * math.exp(sum(exponent * fitted[name] for name, exponent in exponents.items()))


@functools.cache
def coefficients() -> Mapping[str, Mapping[str, float]]:
    """Those fitted on the latest version of JAX that is not later than this one."""
    by_version = {tuple(map(int, name.split("."))): fit for name, fit in json.loads(COEFFICIENTS.read_text()).items()}
    return by_version[max(version for version in by_version if version <= jax.__version_info__)]
