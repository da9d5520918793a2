"""Rules that choose their step from the loss's values: L-BFGS, Armijo's backtracking and Polyak's step."""

from gdjax.rules.line_search.armijo import Armijo
from gdjax.rules.line_search.lbfgs import LBFGS
from gdjax.rules.line_search.polyak import Polyak

__all__ = ["LBFGS", "Armijo", "Polyak"]
