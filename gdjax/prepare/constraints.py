"""Turns `constraints=` into wrappers round the rule."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.core.jaxpr import spread
from gdjax.core.partition import Partition
from gdjax.core.tracing import trace
from gdjax.pytree import PyTree, one_run, real_dtype
from gdjax.rules.base import Rule
from gdjax.rules.lagrangian.augmented import AugmentedLagrangian
from gdjax.rules.lagrangian.conditions import Condition, Conditions, TracedCondition
from gdjax.rules.prox.term import Constraint
from gdjax.rules.prox.wrappers import Constrained, takes
from gdjax.rules.wrapper import innermost_name


class Listed(NamedTuple):
    """One of the user's constraints that needs a multiplier."""

    place: int
    constraint: Condition | Constraint


class Constraints(NamedTuple):
    """The constraints that the rule cannot keep by projection."""

    left: list[Listed]
    listed: int  # the length of the user's list

    def around(self, rule: Rule, partition: Partition, x: PyTree, buffers: list[Any]) -> Rule:
        """`rule` under them. `x` and `buffers` are the shapes of the parameters."""
        jax.eval_shape(one_run(rule).start, x)  # a set can tell that it is empty only while its numbers are known
        each = tuple(_traced(entry, partition, x, buffers) for entry in self.left)
        return AugmentedLagrangian(rule, Conditions(each, self.listed), partition.eps) if each else rule


def with_sets(rule: Rule, given: Any, keep: Any) -> tuple[Rule, Constraints]:
    """`rule` within each set that it can project onto, and the constraints that are left."""
    given, left = given if isinstance(given, list | tuple) else [given], []
    for place, constraint in enumerate(given):
        if isinstance(constraint, Condition):
            left.append(Listed(place, constraint))
        elif not isinstance(constraint, Constraint):
            raise TypeError(
                f"constraints[{place}] must be an Equal(h, 0), AtMost(g, c) or AtLeast(g, c), or a set such as "
                f"Box(lo, hi), but is {constraint!r:.80}."
            )
        elif takes(rule, constraint) or not rule.traits.searches or constraint.equality is None:
            rule = Constrained(rule, constraint)
        else:
            rule = rule if constraint.enclosure is None else Constrained(rule, constraint.enclosure)
            left.append(Listed(place, constraint))
    if left and not rule.traits.searches:
        raise ValueError(
            f"{innermost_name(rule)} cannot be combined with {type(left[0].constraint).__name__}: the weights of the "
            "constraints change during the run, so no one rate suits it. Use LBFGS, Newton or LevenbergMarquardt on "
            "the full batch, or a set such as Box, Ball or Simplex."
        )
    if left and keep != "last":
        raise ValueError(f"keep={keep!r} would choose among points that break the constraints. Leave it out.")
    return rule, Constraints(left, len(given))


def _traced(entry: Listed, partition: Partition, x: PyTree, buffers: list[Any]) -> TracedCondition:
    place, constraint = entry
    numbers, treedef = jax.tree.flatten(constraint)
    shapes = [jax.ShapeDtypeStruct(jnp.shape(number), real_dtype(x)) for number in one_run(numbers)]

    def sides(x: PyTree, numbers: list[Array], buffers: list[Array]) -> tuple[Array, Array]:
        own = treedef.unflatten(numbers)
        return own.sides(partition.join(x, buffers) if isinstance(own, Condition) else x)

    traced = trace(sides, x, shapes, buffers)
    if buffers:
        if any(spread(traced.code.jaxpr, traced.code.flags(traced.code.arguments[-len(buffers) :]))):
            raise ValueError(
                f"constraints[{place}] reads a part of the parameters that does not train, such as an array of "
                "integers. Let its function close over that array."
            )
        traced = trace(lambda x, numbers: sides(x, numbers, jax.tree.map(jnp.zeros_like, buffers)), x, shapes)
    return TracedCondition(
        traced, numbers, bool(constraint.equality), place if isinstance(constraint, Condition) else None
    )
