"""Rules that choose their own step from the values of the loss."""

from gdjax.rules.line_search.armijo import Armijo
from gdjax.rules.line_search.lbfgs import LBFGS
from gdjax.rules.line_search.polyak import Polyak

__all__ = ["LBFGS", "Armijo", "Polyak"]
