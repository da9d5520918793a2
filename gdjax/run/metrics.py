"""Metrics, and which way each one ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from gdjax.run.stopping import DEFAULT_METRIC

MEASURED = ("loss", "val_loss", "grad_norm", "step_size")
RESERVED = (*MEASURED, "aux", "step", "steps", "params", "status", DEFAULT_METRIC)


@dataclasses.dataclass(frozen=True)
class Minimize:
    """A metric for which lower is better."""

    function: Callable[..., Any]
    sign: ClassVar[int] = 1


@dataclasses.dataclass(frozen=True)
class Maximize(Minimize):
    """A metric for which higher is better."""

    sign: ClassVar[int] = -1


def ranking_metric(name: str | None, signs: Mapping[str, int]) -> str:
    """The metric that `name` asks for. `signs` has 1 or -1 for each one that can rank, and 0 for the rest."""
    if name is None or name == DEFAULT_METRIC:
        return "val_loss" if "val_loss" in signs else "loss"
    if name not in signs:
        hint = " Pass val_data to have one." if name == "val_loss" else ""
        raise ValueError(f"There is no metric {name!r}, only {', '.join(map(repr, signs))}.{hint}")
    if not signs[name]:
        raise ValueError(f"The metric {name!r} has no direction, so it cannot rank. Wrap it in Maximize or Minimize.")
    return name
