"""Whether a run has diverged. Each test compares a loss with a loss, so none depends on units.

A run is never cut short for being high, since Adam can come back from any height. It ends when it overflows.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree
from gdjax.run.status import RUNNING, Status

BLOWN_UP = 100  # times the first loss


def blown_up(loss: Any, first_loss: Any) -> Any:
    return loss - first_loss > BLOWN_UP * abs(first_loss)


def failure_status(loss: Array, last_loss: Array, first_loss: Array, first: Array, noisy: bool) -> Array:
    """The status of a run whose loss or gradient is not finite. One batch's infinite loss may come from the data."""
    overflowed = blown_up(last_loss, first_loss) | (loss == -jnp.inf) | (blown_up(loss, first_loss) & (not noisy))
    return jnp.where(overflowed & ~first, Status.DIVERGED, Status.NONFINITE)


def looks_diverged(status: Any, loss: Any, first_loss: Any, x: PyTree, grad: PyTree) -> Any:
    """Whether a run that did not fail on the way ended far above its start. Takes NumPy or JAX arrays of any runs.

    A run that starts at a minimum of about 0 and jitters there also rises many times over. But its rise is small
    beside gradient times parameters, since it has moved by only a small share of them.
    """
    pairs = zip(jax.tree.leaves(x), jax.tree.leaves(grad))
    span = sum(abs(a * g).sum(tuple(range(loss.ndim, a.ndim))).astype(loss.dtype) for a, g in pairs)
    jitters = (BLOWN_UP * (loss - first_loss) < span) & (span < float("inf"))
    return ((status == RUNNING) | (status == Status.STALLED)) & blown_up(loss, first_loss) & ~jitters
