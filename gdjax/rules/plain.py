"""Gives bounds and L1 penalties to rules whose step size and metric are not known."""

from __future__ import annotations

from gdjax.pytree import PyTree
from gdjax.rules.base import Rule, Tick
from gdjax.rules.prox.term import Term


class PlainRule(Rule):
    """A descent method for smooth losses. Subclasses write `start` and `advance`.

    Under a term, `advance` is given the smallest subgradient of the whole objective, and its step is cut at the first
    kink or bound, as in the orthant-wise method (Andrew and Gao 2007). That can rest only at the true optimum,
    however the rule scales its steps.
    """

    def advance(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, PyTree]:
        """`step`, without regard to `tick.term`."""
        raise NotImplementedError

    def step(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, PyTree]:
        if tick.term is None:
            return self.advance(x, memory, g, tick)
        slope = tick.term.slope(x, g)
        moved, memory = self.advance(x, memory, slope, tick)
        return tick.term.confine(x, slope, moved), memory

    def check_term(self, term: Term) -> None:
        if not term.form.piecewise:
            other = "Adam, Momentum" if term.form.weighted else "Momentum"
            raise ValueError(
                f"{type(self).__name__} cannot be combined with {term.name}: its step is no known multiple of the "
                f"gradient, so the pair would settle away from the optimum. Use {other} or FastGradient."
            )
