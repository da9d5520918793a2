"""A conditional update, in the form that XLA can make in place."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from gdjax.core.jaxpr import walk
from gdjax.core.unstable import Literal, bound, opened
from gdjax.pytree import PyTree


def updated_if(condition: Array, update: Callable[[], PyTree], old: PyTree) -> PyTree:
    """`update()` if the scalar `condition` holds, else `old`.

    Each leaf is chosen as soon as it is made, and the rest of the update reads the choice. Otherwise XLA would work
    out Adam's moments twice, once for the step, and copy them so that the old ones stay readable.
    """
    (closed, shapes), (leaves, treedef) = jax.make_jaxpr(update, return_shape=True)(), jax.tree.flatten(old)
    jax.tree.map(lambda *_: None, shapes, old)  # raises if their structures differ
    owner = {var: index for index, var in enumerate(opened(closed).outvars) if not isinstance(var, Literal)}
    chosen = list(leaves)

    def choose(index: int, new: Any) -> Any:
        chosen[index] = new if new is chosen[index] else lax.select(condition, new, leaves[index])
        return chosen[index]

    def apply(eqn: Any, arrays: list[Any]) -> list[Any]:
        return [choose(owner[var], new) if var in owner else new for var, new in zip(eqn.outvars, bound(eqn, *arrays))]

    found = walk(closed, [], apply)
    return treedef.unflatten(choose(index, new) for index, new in enumerate(found))
