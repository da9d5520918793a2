"""Rules that choose their own step from the values of the loss."""

from gdjax.rules.search.lbfgs import LBFGS

__all__ = ["LBFGS"]
