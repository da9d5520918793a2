"""Counts the work in a step, from its jaxpr alone."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from gdjax.compile.cpu.factorizations import FACTORIZATIONS
from gdjax.core.jaxpr import (
    ALONG_AXES,
    ELEMENTWISE,
    REARRANGING,
    TRANSCENDENTAL,
    flags_of,
    is_pick,
    is_tiny_product,
    multiplications,
    varying,
)
from gdjax.core.unstable import jaxprs_in_params

# Rough nanoseconds on one core for each thing counted. They size chunks and histories, where a factor of two is
# harmless. Plans use the fitted model of compile/cpu/timing.py.
NANOSECONDS = dict.fromkeys(("arithmetic", "reduced", "indexed"), 0.05) | {"functions": 0.5, "other": 2.0}
MULTIPLICATIONS = ("tiny", "shared_vector", "shared_matrix", "own_vector", "own_matrix", "convolved")
NANOSECONDS |= dict.fromkeys(MULTIPLICATIONS, 0.03) | {"bytes_read": 0.04}
VIEWS = frozenset({"broadcast_in_dim", "reshape", "squeeze", "stop_gradient", "convert_element_type"})  # cost nothing
SHORT = 8  # a last axis of fewer entries leaves most of a vector empty
ASSUMED_ITERATIONS = 16  # of a while loop


@dataclasses.dataclass
class Cost:
    """The work on arrays that differ between runs, for one run."""

    counts: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    largest: int = 1  # entries of the largest array
    scratch: int = 0  # bytes of all the arrays
    has_effects: bool = False  # such as printing, callbacks or mutable arrays, which may not batch
    factorizes: bool = False

    @property
    def nanoseconds(self) -> float:
        return sum(self.counts[name] * each for name, each in NANOSECONDS.items())

    def add(self, jaxpr: Any, flags: Sequence[bool], times: int = 1) -> Cost:
        """Adds the cost of `jaxpr`, whose flagged inputs differ between runs."""
        reached = varying(jaxpr, flags)
        for eqn in jaxpr.eqns:
            name, varies = eqn.primitive.name, flags_of(eqn.invars, reached)
            self.has_effects |= bool(eqn.effects) or "callback" in name
            self.factorizes |= name in FACTORIZATIONS
            if not any(varies):
                continue
            size = max(getattr(var.aval, "size", 1) for var in eqn.outvars or eqn.invars)
            self.largest, self.scratch = max(self.largest, size), self.scratch + 4 * size
            bodies = [] if name.startswith("scatter") else list(jaxprs_in_params(eqn.params))
            repeats = eqn.params.get("length", ASSUMED_ITERATIONS if name == "while" else 1)
            for body in bodies:
                inner = varies if name != "while" and len(body.invars) == len(varies) else [True] * len(body.invars)
                self.add(body, inner, times * repeats)
            counts = {"iterations": repeats - 1} if bodies else _counts(eqn, varies, size)
            self.counts.update({kind: times * count for kind, count in counts.items()})
        return self


def _counts(eqn: Any, varies: list[bool], size: int) -> dict[str, int]:
    """Entries or multiplications by kind, and "calls" for an operation that XLA cannot fuse with those after it."""
    name, operand = eqn.primitive.name, eqn.invars[0].aval
    if name in VIEWS:
        return {}
    if name == "dot_general":
        return _product_counts(eqn, varies) | {"calls": 1}
    if name == "conv_general_dilated":
        return {"convolved": multiplications(eqn), "calls": 1}
    if name in ("gather", "scatter-add", "scatter") and not is_pick(eqn):
        indices = math.prod(eqn.invars[1].aval.shape[:-1])
        return {"other" if varies[1] else "indexed": size, "indices": indices, "calls": 1}
    if name in ALONG_AXES and name.startswith(("reduce_", "arg")):
        return {"reduced": operand.size, "short_reduced": operand.size * _is_short(operand), "calls": 1}
    if name in ELEMENTWISE | ALONG_AXES | REARRANGING:
        kind = "functions" if name in TRANSCENDENTAL else "arithmetic"
        return {kind: size, f"short_{kind}": size * _is_short(eqn.outvars[0].aval), "operations": 1}
    return {"other": size, "other_calls": 1}


def _product_counts(eqn: Any, varies: list[bool]) -> dict[str, int]:
    """A product is "shared" if one factor is the same for all runs. A tile then reads that factor once."""
    out, (_, (batch, _)) = eqn.outvars[0].aval, eqn.params["dimension_numbers"]
    owner, form = "own" if all(varies) else "shared", "matrix" if out.ndim > 1 else "vector"
    counts = {"tiny" if is_tiny_product(eqn) else f"{owner}_{form}": multiplications(eqn)}
    for var, differs in zip(eqn.invars, varies):
        kind = "own_factors" if differs else "shared_factors"
        counts[kind] = counts.get(kind, 0) + var.aval.size
    return counts | {"own_products": math.prod(out.shape[: len(batch)]) * all(varies), "product_entries": out.size}


def _is_short(aval: Any) -> bool:
    return math.prod(aval.shape[-1:]) < SHORT
