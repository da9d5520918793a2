"""Assembles a `Result`, from one run's arrays or from whole columns of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from gdjax.pytree import PyTree
from gdjax.rules.base import State
from gdjax.run.outcome import Outcome
from gdjax.run.packing import unpacked
from gdjax.run.problem import Problem
from gdjax.run.result import Result
from gdjax.run.step import RunState


def assemble(problem: Problem, run: RunState, outcome: Outcome, history: dict[str, PyTree]) -> Result:
    partition, values = problem.config.partition, dict(outcome.values)
    loss: Any = values.pop("loss")
    return Result(
        params=partition.join(outcome.x, run.buffers),
        loss=loss,
        grad_norm=values.pop("grad_norm") if "grad_norm" in values else np.full(np.shape(loss), np.nan, loss.dtype),
        steps=run.steps,
        status=outcome.status,
        aux=values.pop("aux", None),
        val_loss=values.pop("val_loss", None),
        metrics=values,
        state=State(problem.offset + run.steps, unpacked(run.memory), partition.residual(outcome.x)),
        history=unpacked(history),
        kept_step=outcome.kept_step,
    )
