"""Rules that choose their own step from the values of the loss."""

from gdjax.rules.search.armijo import Armijo
from gdjax.rules.search.lbfgs import LBFGS
from gdjax.rules.search.polyak import Polyak

__all__ = ["LBFGS", "Armijo", "Polyak"]
