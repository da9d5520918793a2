"""Gradient descent in JAX: pure update rules, a solver, and fast, repeatable sweeps."""

from gdjax.pytree import fraction, nonnegative, number, positive, static  # noqa: F401
from gdjax.rules import *  # noqa: F403
