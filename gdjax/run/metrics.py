"""What is measured of a run: the loss over all the data, the gradient and the metrics, and which way each ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import PyTree, tree_norm
from gdjax.run.objective import Loss
from gdjax.run.problem import Problem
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


def with_penalty(problem: Problem, x: PyTree, value: Array) -> Array:
    penalty = problem.rule.penalty(x)
    return value if penalty is None else value + jnp.asarray(penalty).astype(value.dtype)


def as_floats(tree: PyTree, dtype: np.dtype) -> PyTree:
    """A metric or aux as it is kept: in floats, so that NaN can stand for a point that was not reached."""
    return jax.tree.map(lambda leaf: leaf if jnp.iscomplexobj(leaf) else jnp.asarray(leaf, dtype), tree)


def gradient_sizes(problem: Problem, x: PyTree, grad: PyTree) -> dict[str, Array]:
    return {"grad_norm": tree_norm(problem.rule.slope(x, grad)).astype(problem.config.dtype)}


def tested_loss(problem: Problem) -> Loss:
    """The loss whose gradient is tested.

    `eval_args` apply to it if they may switch off noise or updates of the model's state. Otherwise they would make
    it another problem.
    """
    trains_otherwise = problem.config.has_key or problem.config.stateful
    return (trains_otherwise and problem.reported_loss) or problem.loss


def measure(problem: Problem, x: PyTree, buffers: list[Array], names: Collection[str]) -> dict[str, Any]:
    """The named values at `x`, by passes over the data. Those that come free with them are included."""
    config, inputs = problem.config, problem.inputs(buffers)
    reported = problem.reported_loss or problem.loss
    values: dict[str, Any] = {}
    if "grad_norm" in names:
        tested = tested_loss(problem)
        value, grad = tested.value_and_grad(x, inputs, problem.data, config.pass_chunk)
        values |= gradient_sizes(problem, x, grad)
        if tested is reported:
            values["loss"] = with_penalty(problem, x, value)
    if "aux" in names or ("loss" in names and "loss" not in values):
        value, values["aux"] = reported.value(x, inputs, problem.data, config.pass_chunk)
        values["loss"] = with_penalty(problem, x, value)
    if "val_loss" in names:
        values["val_loss"] = reported.value(x, inputs, problem.val_data, config.val_chunk)[0]
    held_out = problem.data if problem.val_data is None else problem.val_data
    for name in filter(names.__contains__, problem.metrics):
        metric = problem.metrics[name].replace(args=reported.args)
        found = metric.value(x, inputs, held_out, metric.splits[0].chunk if metric.splits else None)[1]
        values[name] = as_floats(found, config.dtype)
    return values
