"""Lifts the maths for one real array to trees, dtypes, complex numbers and schedules."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree, real_dtype
from gdjax.rules.base import Rule, Tick


class ElementwiseRule(Rule):
    """A rule that treats every number alike. Subclasses write `move`, and `zero` if they remember anything."""

    def zero(self, x: Array) -> Any:
        """The memory for one array before the first step: an array like `x`, or a tuple of them."""
        return ()

    def move(self, x: Array, memory: Any, g: Array, t: Array) -> tuple[Array, Any]:
        """Step number `t` (1, 2, ...) for one array. The rule's numbers and `t` have the dtype of `x`."""
        raise NotImplementedError

    def start(self, x: PyTree) -> PyTree:
        count = jnp.zeros((), jnp.int32)
        return jax.tree.map(lambda leaf: self.at(count, real_dtype(leaf)).zero(_as_real(leaf)), x)

    def step(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, PyTree]:
        leaves, treedef = jax.tree.flatten(x)
        dtypes = dict.fromkeys(map(real_dtype, leaves))
        now = {dtype: (self.at(tick.count, dtype), tick.count.astype(dtype) + 1) for dtype in dtypes}

        def move(leaf: Array, remembered: Any, slope: Array) -> tuple[Array, Any]:
            rule, t = now[real_dtype(leaf)]
            moved, remembered = rule.move(_as_real(leaf), remembered, _as_real(slope), t)
            return jax.lax.complex(*moved) if jnp.iscomplexobj(leaf) else moved, remembered

        moved, memories = zip(*map(move, leaves, treedef.flatten_up_to(memory), jax.tree.leaves(g)))
        return treedef.unflatten(moved), treedef.unflatten(memories)


def _as_real(leaf: Array) -> Array:
    return jnp.stack([leaf.real, leaf.imag]) if jnp.iscomplexobj(leaf) else leaf
