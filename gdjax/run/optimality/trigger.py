"""The cheap sign, read at every step, that a run is worth the second-order test.

It chooses only when the test is made. Every quantity in it is a loss or a ratio, so it has no units.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree, tree_sum

QUIET_STEPS, QUIET_TRIALS = 8, 2  # in a row. A search needs fewer, since it has no momentum that could be turning
QUIET_GAIN = 2.0**-12  # machine epsilons of the loss. Slopes resolve much finer gains than values do
QUIET_MOVE = 4  # machine epsilons of a parameter
JITTER_STEPS, JITTER_MOVE = 128, 256  # a rate near its limit magnifies rounding, so its steps never become quiet
SLOW_GAIN, SLOW_STEPS = 1e-3, 128  # a search that crawls for so long may gain from the test's Newton step


class Trigger(NamedTuple):
    first_sizes: PyTree  # of the parameters, from the start or from their first move
    quiet: Array  # the unbroken run of small steps, in which a quiet one counts for many that jitter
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

    def gain_of(x: Array, change: Array, slope: Array, first: Array) -> Array:
        """To first order. A parameter that has all but vanished no longer counts."""
        return abs(slope) * jnp.where(abs(x) > eps * first, abs(change), 0)

    gain = tree_sum(jax.tree.map(gain_of, x, change, slope, trigger.first_sizes)).astype(loss.dtype)
    rounding = eps * tree_sum(jax.tree.map(lambda x, slope: abs(slope) * abs(x), x, slope)).astype(loss.dtype)
    quiet = gain <= QUIET_GAIN * eps * abs(loss) + QUIET_MOVE * rounding
    if searches:
        wait = SLOW_STEPS + 8 * sum(leaf.size for leaf in jax.tree.leaves(x))  # which repays the test's products
        slow = (step - trigger.due >= min(wait, 2**30)) & (gain <= SLOW_GAIN * abs(loss))
        credit = jnp.where(quiet | slow, JITTER_STEPS // QUIET_TRIALS, 0)
    else:
        jitters = gain <= eps * abs(loss) + JITTER_MOVE * rounding
        credit = jnp.where(quiet, JITTER_STEPS // QUIET_STEPS, jitters.astype(jnp.int32))
    return _credited(trigger, x, jnp.where(step > 0, credit, 0))


def after_noisy_check(trigger: Trigger, x: PyTree, loss: Array, first_loss: Array, eps: float) -> Trigger:
    """No batch's gradient can be trusted, so this goes by the loss over all the data."""
    quiet = abs(loss - trigger.last_loss) <= eps * jnp.maximum(16 * abs(loss), eps**0.5 * abs(first_loss))
    return _credited(trigger, x, jnp.where(quiet, JITTER_STEPS // 2, 0))._replace(last_loss=loss)


def fires(trigger: Trigger, step: Any, grad_norm: Any) -> Any:
    """Takes NumPy or JAX arrays."""
    return ((trigger.quiet >= JITTER_STEPS) | (grad_norm == 0)) & (step >= trigger.due)


def postponed(trigger: Trigger, step: Array, redirected: Array) -> Trigger:
    """After a test that failed. The waits grow, so that all of a run's tests take a bounded share of its time."""
    wait = jnp.where(redirected, 1, jnp.minimum(8 + step // 4, jnp.iinfo(jnp.int32).max - step))
    return trigger._replace(quiet=jnp.zeros_like(step), due=step + wait, redirected=redirected)


def _credited(trigger: Trigger, x: PyTree, credit: Array) -> Trigger:
    first_sizes = jax.tree.map(lambda first, leaf: jnp.where(first > 0, first, abs(leaf)), trigger.first_sizes, x)
    quiet = jnp.where(credit > 0, jnp.minimum(trigger.quiet + credit, JITTER_STEPS), 0)
    return trigger._replace(first_sizes=first_sizes, quiet=quiet.astype(jnp.int32))
