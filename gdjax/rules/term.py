"""The interface of a penalty or a constraint, as rules see it."""

from __future__ import annotations

from jax import Array

from gdjax.pytree import PyTree, Record


class Term(Record):
    """A part of the objective that is handled by its proximal map and not by its gradient."""

    def value(self, x: PyTree) -> Array:
        """The penalty at `x`; 0 for a constraint."""
        raise NotImplementedError

    def prox(self, x: PyTree, step: PyTree) -> PyTree:
        """The z that minimizes `value(z) + |z - x|^2 / (2 step)`. `step` is a scalar, or a tree like `x`."""
        raise NotImplementedError

    def bounds(self, x: PyTree) -> tuple[PyTree, PyTree] | None:
        """Lower and upper bounds shaped like `x` if this term is a box and nothing more, else None."""
        return None
