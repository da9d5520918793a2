"""The cheap sign, read at every step, that a run is worth the second-order test.

It chooses only when the test is made. Every quantity in it is a loss or a ratio, so it has no units.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree, tree_sum

QUIET_STEPS, QUIET_TRIALS = 8, 2  # in a row. A search needs fewer, since it has no momentum that could be turning
QUIET_GAIN = 2.0**-12  # machine epsilons of the loss. Slopes resolve much finer gains than values do
QUIET_MOVE = 4  # machine epsilons of a parameter
SLOW_GAIN, SLOW_STEPS = 1e-3, 128  # a search that crawls for so long may gain from the test's Newton step


class Trigger(NamedTuple):
    first_sizes: PyTree  # of the parameters, from the start or from their first move
    quiet: Array  # steps, or checks of a noisy run, in a row
    due: Array  # the first step at which the test may be made again
    last_loss: Array  # at the last test, or at the last check of a noisy run
    redirected: Array  # the test has chosen the next point, in place of the rule


def first_trigger(x: PyTree, zero: Array) -> Trigger:
    count = jnp.zeros((), jnp.int32)
    return Trigger(jax.tree.map(abs, x), count, count, zero + jnp.inf, count > 0)


def after_step(
    trigger: Trigger, x: PyTree, change: PyTree, slope: PyTree, loss: Array, step: Array, eps: float, searches: bool
) -> Trigger:
    """Takes in a step that led to `x`, where the loss has this slope."""

    def excess(x: Array, change: Array, slope: Array, first: Array) -> Array:
        """The step's gain to first order, less what rounding the parameter could give."""
        return abs(slope) * (jnp.where(abs(x) > eps * first, abs(change), 0) - QUIET_MOVE * eps * abs(x))

    gain = tree_sum(jax.tree.map(excess, x, change, slope, trigger.first_sizes)).astype(loss.dtype)
    quiet = gain <= QUIET_GAIN * eps * abs(loss)
    if searches:
        wait = SLOW_STEPS + 8 * sum(leaf.size for leaf in jax.tree.leaves(x))  # which repays the test's products
        quiet |= (step - trigger.due >= min(wait, 2**30)) & (gain <= SLOW_GAIN * abs(loss))
    return trigger._replace(first_sizes=_sized(trigger, x), quiet=jnp.where(quiet & (step > 0), trigger.quiet + 1, 0))


def after_noisy_check(trigger: Trigger, x: PyTree, loss: Array, first_loss: Array, eps: float) -> Trigger:
    """No batch's gradient can be trusted, so this goes by the loss over all the data."""
    quiet = abs(loss - trigger.last_loss) <= eps * jnp.maximum(16 * abs(loss), eps**0.5 * abs(first_loss))
    count = jnp.where(quiet, trigger.quiet + QUIET_STEPS // 2, 0)
    return trigger._replace(first_sizes=_sized(trigger, x), quiet=count, last_loss=loss)


def fires(trigger: Trigger, step: Array, grad_norm: Array, searches: bool) -> Array:
    return ((trigger.quiet >= (QUIET_TRIALS if searches else QUIET_STEPS)) | (grad_norm == 0)) & (step >= trigger.due)


def postponed(trigger: Trigger, step: Array, redirected: Array) -> Trigger:
    """After a test that failed. The waits grow, so that all of a run's tests take a bounded share of its time."""
    wait = jnp.where(redirected, 1, jnp.minimum(8 + step // 4, jnp.iinfo(jnp.int32).max - step))
    return trigger._replace(quiet=jnp.zeros_like(step), due=step + wait, redirected=redirected)


def _sized(trigger: Trigger, x: PyTree) -> PyTree:
    return jax.tree.map(lambda first, leaf: jnp.where(first > 0, first, abs(leaf)), trigger.first_sizes, x)
