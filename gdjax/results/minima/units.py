"""Diagonal scaling: a unit for each parameter that equalizes the loss's curvature, whatever units the user chose."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.core.derivatives import hessian_product, scattered
from gdjax.pytree import PyTree, ratio
from gdjax.rules import GradientDescent, Rule, Tick
from gdjax.rules.elementwise import ElementwiseRule
from gdjax.rules.prox.term import Term

SWEEPS = 8  # each halves the logarithm of the imbalance
PROBES = 4  # probe vectors that stand for the columns of a large Hessian
NEARBY = 1 / 16  # the relative move whose change in the curvature counts as curvature
Product = Callable[[Array], Array]


def units(gradient: Product, vector: Array, eps: float, dense: bool) -> tuple[Array, Array]:
    """Units that bring each row of the Hessian to size 1 (Ruiz 2001), and which rows are not zero.

    A row whose terms cancel, as along a ring, holds only rounding, which must not be blown up into a curvature.
    So its size also counts how it changes when the point moves.
    """
    nudge = eps**0.5
    points = jnp.stack([vector, vector * (1 + nudge * (1 + scattered(1, vector) / 2))])

    def sizes(probes: Array) -> Array:
        here, beside = jax.vmap(lambda x: jax.vmap(lambda v: hessian_product(gradient, x, v))(probes))(points)
        return jnp.fmax(abs(here), jnp.nan_to_num(abs(beside - here), posinf=0) * (NEARBY / nudge))

    matrix = sizes(jnp.eye(vector.size, dtype=vector.dtype)) if dense else None

    def sweep(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        unit = state[0]
        if matrix is None:
            images = sizes(jax.vmap(lambda k: unit * scattered(k, vector))(PROBES * index + jnp.arange(PROBES)))
        else:
            images = unit[:, None] * matrix
        rows = unit * images.max(axis=0)
        live = (rows > 0) & jnp.isfinite(rows)
        return unit / jnp.sqrt(jnp.where(live, rows, 1)), live

    unit, live = lax.fori_loop(0, SWEEPS, sweep, (jnp.ones_like(vector), jnp.zeros(vector.shape, bool)))
    linear = jnp.sqrt(ratio(abs(vector), abs(gradient(vector))))  # a slope against a bound has no curvature
    return jnp.where(live, unit, jnp.where((linear > 0) & jnp.isfinite(linear), linear, 1)), live


class _Rates(ElementwiseRule):
    """Gradient descent with a rate for each entry. It is started on those rates, and keeps them as its memory."""

    def zero(self, x: Array) -> Array:
        return x

    def move(self, x: Array, memory: Array, g: Array, t: Array) -> tuple[Array, Array]:
        return x - memory * g, memory

    def stride(self, memory: Array, t: Array) -> Array:
        return memory


def takes_rates(rule: Rule, x: PyTree) -> bool:
    """Whether the rule's constraints and penalties allow a rate for each entry."""
    terms = [t for t in jax.tree.leaves(rule, is_leaf=lambda node: isinstance(node, Term)) if isinstance(t, Term)]
    real = not any(map(jnp.iscomplexobj, jax.tree.leaves(x)))
    return not terms or (real and all(term.form.weighted for term in terms))


def descended(rule: Rule, x: PyTree, g: PyTree, rates: PyTree) -> PyTree:
    """One step of a wrapped `GradientDescent`, at these rates instead of its own."""

    def is_descent(node: Any) -> bool:
        return isinstance(node, GradientDescent)

    rule = jax.tree.map(lambda node: _Rates() if is_descent(node) else node, rule, is_leaf=is_descent)
    return rule.step(x, rule.start(rates), g, Tick(jnp.zeros((), jnp.int32)))[0]
