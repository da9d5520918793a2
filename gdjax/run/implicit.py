"""The derivative of a solution by the implicit function theorem, which needs none of the steps that found it."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.pytree import PyTree, flatten, ratio, tree_norm, tree_sub, unflatten
from gdjax.rules import GradientDescent, Rule, Tick
from gdjax.rules.lagrangian.augmented import AugmentedLagrangian
from gdjax.rules.selection import filled
from gdjax.run.metrics import measure, tested_loss
from gdjax.run.outcome import Outcome
from gdjax.run.problem import Problem
from gdjax.run.status import Status
from gdjax.run.step import RunState

DENSE_SIZE = 1000  # parameters, up to which the linear system is solved directly
RESTART, RESTARTS = 50, 40


def with_implicit_derivative(problem: Problem, first: RunState, outcome: Outcome) -> Outcome:
    """`outcome` with the same values, whose derivatives are those of a stationary point.

    Such a point is fixed under one proximal gradient step, whatever rule found it. A failed run's derivative is NaN.
    """
    if problem.config.moves_buffers:
        raise ValueError("diff='implicit' needs one loss, and model state or a schedule changes it. Use diff='unroll'.")
    rule, inputs, config = problem.rule, problem.inputs(first.buffers), problem.config
    loss = tested_loss(problem)
    moving = rule.moving(outcome.x)

    def whole(vector: Array) -> PyTree:
        return filled(unflatten(vector, moving), first.x)  # a frozen leaf follows the start

    def gradient(x: PyTree) -> PyTree:
        return loss.value_and_grad(x, inputs, problem.data, config.pass_chunk)[1]

    found = flatten(moving)
    ones = jnp.ones_like(found)
    bend = tree_norm(jax.jvp(lambda vector: gradient(whole(vector)), (found,), (ones,))[1]) / tree_norm(ones)
    plain = as_descent(rule, lax.stop_gradient(ratio(1, bend, 1)))

    multipliers = found[:0] if outcome.multipliers is None else outcome.multipliers

    def residual(unknowns: Array) -> Array:
        x, dual = whole(unknowns[: found.size]), unknowns[found.size :]
        g = gradient(x)
        if isinstance(rule, AugmentedLagrangian):
            g, dual = rule.conditions.optimality(x, g, dual)
        moved, _ = plain.step(x, plain.start(x), g, Tick(jnp.zeros((), jnp.int32)))
        return jnp.concatenate([flatten(rule.moving(tree_sub(x, moved))), dual])

    def solve(product: Callable[[Array], Array], wanted: Array) -> Array:
        return _solved(product, wanted) * jnp.where(outcome.status >= Status.DIVERGED, jnp.nan, 1).astype(wanted.dtype)

    unknowns = lax.custom_root(residual, jnp.concatenate([found, multipliers]), lambda _, vector: vector, solve)
    x = whole(unknowns[: found.size])
    again = measure(problem, x, first.buffers, [name for name in outcome.values if name != "grad_norm"])
    outcome = outcome if outcome.multipliers is None else outcome._replace(multipliers=unknowns[found.size :])
    return outcome._replace(x=x, values={name: again.get(name, value) for name, value in outcome.values.items()})


def as_descent(rule: Rule, lr: Array) -> Rule:
    """Gradient descent under the same constraints, penalties and masks."""
    return rule.solved_by(GradientDescent(1).replace(lr=lr))


def _solved(product: Callable[[Array], Array], wanted: Array) -> Array:
    if wanted.size <= DENSE_SIZE:
        return jnp.linalg.solve(jax.jacfwd(product)(jnp.zeros(wanted.shape, wanted.dtype)), wanted)
    tolerance = float(jnp.finfo(wanted.dtype).eps) ** 0.75

    def iterate(product: Callable[[Array], Array], wanted: Array) -> Array:
        answer, _ = jax.scipy.sparse.linalg.gmres(product, wanted, tol=tolerance, restart=RESTART, maxiter=RESTARTS)
        solved = tree_norm(product(answer) - wanted) <= tolerance**0.5 * tree_norm(wanted)
        return jnp.where(solved, answer, jnp.nan)  # never a wrong derivative

    return lax.custom_linear_solve(product, wanted, iterate, iterate)
