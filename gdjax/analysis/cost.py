"""The arithmetic and memory of one step, as the compiler counts them. Nothing is run."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp

from gdjax.analysis.flat_loss import FlatLoss, Options
from gdjax.compile.options import COMPILER_OPTIONS
from gdjax.core.tracing import equations, shape_of
from gdjax.core.unstable import eval_jaxpr, jaxprs_in_params
from gdjax.engine.mesh import without_mesh
from gdjax.prepare.functions import batch_like
from gdjax.pytree import PyTree, as_count, tree_bytes
from gdjax.rules import GradientDescent, Rule
from gdjax.rules.optax_bridge import as_rule
from gdjax.run.objective import Loss
from gdjax.run.packing import packed_like, unpacked


@dataclasses.dataclass(frozen=True, repr=False)
class StepCost:
    """One evaluation of the loss and gradient on a batch, and one update."""

    rows: int  # in the batch; 0 without data
    flops: float  # additions and multiplications; functions such as exp are not counted
    batch_bytes: int
    state_bytes: int  # the parameters and the rule's state
    scratch_bytes: int  # the compiled program's working memory
    open_loops: bool  # a while loop was counted as one iteration, so `flops` is a lower bound

    @property
    def memory(self) -> int:
        """The bytes that a step needs at once. The rest of the data may be anywhere."""
        return self.batch_bytes + self.state_bytes + self.scratch_bytes

    def __repr__(self) -> str:
        parts = {"batch": self.batch_bytes, "parameters and state": self.state_bytes, "scratch": self.scratch_bytes}
        step = f"A step on {self.rows:,} row{'s' * (self.rows > 1)}" if self.rows else "A step"
        flops = f"{'at least ' * self.open_loops}{_with_prefix(self.flops, 'FLOP')}"
        detail = ", ".join(f"{name} {_with_prefix(size, 'B')}" for name, size in parts.items() if size)
        return f"{step} takes {flops} and {_with_prefix(self.memory, 'B')} ({detail})"


@without_mesh()
def step_cost(
    loss: Callable[..., Any],
    params: PyTree,
    data: PyTree = None,
    *,
    rule: Any = None,
    batch_size: int | None = None,
    **options: Unpack[Options],
) -> StepCost:
    """What one step costs: by default, a step of plain gradient descent on all the rows."""
    if batch_size is not None and data is None:
        raise ValueError("batch_size needs data to draw batches from.")
    flat = FlatLoss.of(loss, params, data, options)
    rows = flat.rows if batch_size is None else min(as_count("batch_size", batch_size), flat.rows)
    return measure_cost(flat, GradientDescent(0.1) if rule is None else as_rule(rule), rows)


def measure_cost(flat: FlatLoss, rule: Rule, rows: int) -> StepCost:
    problem = (flat.solved_with(batch_size=rows) if rows < flat.rows else flat).job.problem

    def step(loss: Loss, x: PyTree, state: Any, batch: PyTree) -> tuple[PyTree, Any]:
        inputs = problem.inputs(flat.buffers)
        value, grad = loss.value_and_grad(packed_like(flat.partition, x), inputs, batch, problem.config.chunk)
        return rule.update(x, state, jax.tree.map(jnp.conj, unpacked(grad)), value)

    x, batch = jax.tree.map(shape_of, unpacked(flat.trainable)), batch_like(flat.data, rows)
    state = jax.eval_shape(rule.init, x)
    traced = jax.jit(step, donate_argnums=(1, 2), compiler_options=COMPILER_OPTIONS).trace(
        problem.loss, x, state, batch
    )
    jaxpr, compiled = traced.jaxpr.jaxpr, traced.lower().compile()
    memory: Any = compiled.memory_analysis()
    open_loops = any(eqn.primitive.name == "while" for eqn in equations(jaxpr))
    flops = _flops(jaxpr) + _repeated_flops(jaxpr)
    return StepCost(rows, flops, tree_bytes(batch), tree_bytes((x, state)), memory.temp_size_in_bytes, open_loops)


def _flops(jaxpr: Any) -> float:
    """XLA's count, taken before it hands products to libraries whose work it does not count."""
    consts, inputs = ([shape_of(var.aval) for var in group] for group in (jaxpr.constvars, jaxpr.invars))
    lowered = jax.jit(lambda consts, *arrays: eval_jaxpr(jaxpr, *arrays, consts=consts)).trace(consts, *inputs).lower()
    counts: Any = (
        lowered.cost_analysis() or lowered.compile(COMPILER_OPTIONS).cost_analysis()
    )  # some backends count only once compiled
    return max(float(counts.get("flops", 0)), 0)


def _repeated_flops(jaxpr: Any) -> float:
    """What XLA leaves out by counting the body of each scan once."""
    total = 0.0
    for eqn in jaxpr.eqns:
        length = eqn.params["length"] if eqn.primitive.name == "scan" else 1
        unroll = max(1, min(eqn.params.get("unroll", 1) or length, length))
        uncounted = max(0, length - unroll - length % unroll)
        bodies = jaxprs_in_params(eqn.params)
        total += max((length * _repeated_flops(b) + (uncounted and uncounted * _flops(b)) for b in bodies), default=0)
    return total


def _with_prefix(amount: float, unit: str) -> str:
    power = sum(amount >= 999.5 * 1000**i for i in range(5))
    return f"{amount / 1000**power:.3g} {' kMGTP'[power].strip()}{unit}"
