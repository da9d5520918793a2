"""Estimates what a step costs, from its jaxpr alone."""

from __future__ import annotations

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
    is_tiny_product,
    multiplications,
    varying,
)
from gdjax.core.unstable import jaxprs_in_params

# Nanoseconds on one core. Only their ratios decide a plan.
ARITHMETIC, FUNCTION, MULTIPLICATION, OTHER = 0.05, 0.5, 0.03, 2.0
DISPATCH = 15  # to dispatch an operation outside a kernel, given that XLA fuses some
READING = 0.04  # to read a byte from memory
ASSUMED_ITERATIONS = 16  # of a while loop


@dataclasses.dataclass
class Cost:
    """The estimated cost of one run's loss and gradient."""

    elementwise: float = 0  # nanoseconds
    shared_products: float = 0  # multiplications by a matrix that all runs share
    own_products: float = 0  # multiplications of two arrays that both differ between runs
    awkward: float = 0  # nanoseconds in operations that need the run axis first
    operations: int = 0  # the number of operations on arrays that differ between runs
    needs_routines: bool = False  # whether any product of matrices is too large to write out
    multiplies_vectors: bool = False  # a matrix by a vector, which fits a kernel for one run but not for a tile
    largest: int = 1  # entries of the largest array that differs between runs
    scratch: int = 0  # bytes of all such arrays
    has_effects: bool = False  # such as printing, callbacks or mutable arrays, which may not batch
    factorizations: int = 0  # the most matrices that one call to LAPACK is given
    sums_short_rows: bool = False  # as over the three coordinates of many points, which libraries do slowly

    @property
    def nanoseconds(self) -> float:
        return self.elementwise + self.awkward + MULTIPLICATION * (self.shared_products + self.own_products)

    def add(self, jaxpr: Any, flags: Sequence[bool], times: int = 1) -> Cost:
        """Adds the cost of `jaxpr`, whose flagged inputs differ between runs."""
        reached = varying(jaxpr, flags)
        for eqn in jaxpr.eqns:
            name, varies = eqn.primitive.name, flags_of(eqn.invars, reached)
            self.has_effects |= bool(eqn.effects) or "callback" in name
            if name in FACTORIZATIONS:
                self.factorizations = max(self.factorizations, math.prod(eqn.invars[0].aval.shape[:-2]))
            if not any(varies):
                continue
            if name.startswith("reduce_") and (summed := eqn.invars[0].aval).ndim > 1:
                self.sums_short_rows |= summed.size >= 256 and summed.shape[-1] < 8
            self.operations += times
            if name == "conv_general_dilated" or (name == "dot_general" and eqn.outvars[0].aval.ndim > 1):
                self.needs_routines |= not is_tiny_product(eqn)
            elif name == "dot_general":
                self.multiplies_vectors |= eqn.outvars[0].aval.ndim == 1
            size = max(getattr(var.aval, "size", 1) for var in eqn.outvars or eqn.invars)
            self.largest, self.scratch = max(self.largest, size), self.scratch + 4 * size
            if inner := list(jaxprs_in_params(eqn.params)) if not name.startswith("scatter") else []:
                repeats = eqn.params.get("length", ASSUMED_ITERATIONS if name == "while" else 1)
                for body in inner:
                    self.add(body, _inner_flags(name, varies, len(body.invars)), times * repeats)
            elif name == "dot_general" and all(varies):
                self.own_products += times * multiplications(eqn)
            elif name == "dot_general":
                self.shared_products += times * multiplications(eqn)
            elif name == "conv_general_dilated":
                self.awkward += times * multiplications(eqn) * MULTIPLICATION
            elif name in ELEMENTWISE | ALONG_AXES | REARRANGING or name == "scatter-add":
                self.elementwise += times * size * (FUNCTION if name in TRANSCENDENTAL else ARITHMETIC)
            else:
                self.awkward += times * size * OTHER
        return self


def _inner_flags(name: str, varies: list[bool], count: int) -> list[bool]:
    return varies if name != "while" and count == len(varies) else [True] * count
