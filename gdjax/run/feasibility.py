"""How `Equal`, `AtMost` and `AtLeast` bear on the end of a run."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree, flatten
from gdjax.rules.lagrangian.augmented import Augmented, AugmentedLagrangian
from gdjax.run.status import RUNNING, Status


def permitted(rule: AugmentedLagrangian, run: Any, status: Array, stuck: Array) -> Array:
    """The `status` that a check has chosen, or RUNNING if it ends only a subproblem."""
    holds, infeasible = rule.verdict(run.memory, run.extras[0].values)
    accepted = jnp.all(flatten(run.x) == flatten(run.point))  # the values are of `x`
    awaits_test = status < RUNNING
    allowed = accepted & (holds | (infeasible & (awaits_test | (stuck & (status == Status.STALLED)))))
    return jnp.where(allowed, status, run.status)


def concluded(rule: AugmentedLagrangian, x: PyTree, memory: Augmented, status: Array) -> tuple[Array, Array, Array]:
    """The status to report at `x`, the multipliers, and the violation."""
    holds, infeasible = rule.verdict(memory, rule.conditions.read(x, flatten(x)))
    ended = (status == Status.CONVERGED) | (status == Status.STALLED)
    status = jnp.where(ended & infeasible, Status.INFEASIBLE, jnp.where(ended & ~holds, Status.STALLED, status))
    return status.astype(jnp.int32), rule.multipliers(x, memory), rule.violation(x, memory)
