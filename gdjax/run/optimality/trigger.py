"""The cheap sign, read from the steps, that a run is worth the second-order test.

It chooses only when the test is made. Every quantity in it is a loss or a ratio, so it has no units.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gdjax.pytree import PyTree, tree_sum, tree_where

STRIDE = 8  # a power of 2. Only every such step is read of a rule that does not search, whose steps cost as little
QUIET_GAIN = 2.0**-12  # machine epsilons of the loss. Slopes resolve much finer gains than values do
QUIET_MOVE = 4  # machine epsilons of a parameter
JITTER_STEPS, JITTER_MOVE = 128, 256  # a rate near its limit magnifies rounding, so its steps never become quiet
QUIET_CREDIT = JITTER_STEPS // 2  # two quiet readings in a row, since momentum may be turning at one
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


class Move(NamedTuple):
    """A step of a run, and what was found at its end."""

    step: Array
    before: PyTree
    x: PyTree
    slope: PyTree
    loss: Array
    counts: Array  # the run is live, and the loss finite
    taken: Array
    stationary: Array | None  # the rule's own model predicts no gain


def after_step(trigger: Trigger, move: Move, eps: float, searches: bool) -> Trigger:
    def read() -> tuple[PyTree, Array]:
        quiet = jnp.where(move.counts, _counted(trigger, _credit(trigger, move, eps, searches)), trigger.quiet)
        return _first_sizes(trigger, move.x, move.taken), quiet

    looks, unread = move.step & (STRIDE - 1) == 1, (trigger.first_sizes, trigger.quiet)
    if searches:
        first_sizes, quiet = read()
    elif jax.default_backend() == "cpu":
        first_sizes, quiet = lax.cond(looks, read, lambda: unread)
    else:  # an accelerator would go to the host for the condition
        first_sizes, quiet = tree_where(looks, read(), unread)
    if move.stationary is not None:
        quiet = jnp.where(move.taken & move.stationary, JITTER_STEPS, quiet)
    return trigger._replace(first_sizes=first_sizes, quiet=quiet)


def after_noisy_check(trigger: Trigger, x: PyTree, loss: Array, first_loss: Array, eps: float) -> Trigger:
    """No batch's gradient can be trusted, so this goes by the loss over all the data."""
    quiet = abs(loss - trigger.last_loss) <= eps * jnp.maximum(16 * abs(loss), eps**0.5 * abs(first_loss))
    count = _counted(trigger, jnp.where(quiet, QUIET_CREDIT, 0))
    return trigger._replace(first_sizes=_first_sizes(trigger, x, True), quiet=count, last_loss=loss)


def fires(trigger: Trigger, step: Any, grad_norm: Any) -> Any:
    """Takes NumPy or JAX arrays."""
    return ((trigger.quiet >= JITTER_STEPS) | (grad_norm == 0)) & (step >= trigger.due)


def postponed(trigger: Trigger, step: Array, redirected: Array) -> Trigger:
    """After a test that failed. The waits grow, so that all of a run's tests take a bounded share of its time."""
    wait = jnp.where(redirected, 1, jnp.minimum(8 + step // 4, jnp.iinfo(jnp.int32).max - step))
    return trigger._replace(quiet=jnp.zeros_like(step), due=step + wait, redirected=redirected)


def _credit(trigger: Trigger, move: Move, eps: float, searches: bool) -> Array:
    """What the step adds to the count of small ones."""
    step, before, x, slope, loss = move[:5]

    def gain_of(x: Array, before: Array, slope: Array, first: Array) -> Array:
        """To first order. A parameter that has all but vanished no longer counts."""
        return abs(slope) * jnp.where(abs(x) > eps * first, abs(x - before), 0)

    gain = tree_sum(jax.tree.map(gain_of, x, before, slope, trigger.first_sizes)).astype(loss.dtype)
    rounding = eps * tree_sum(jax.tree.map(lambda x, slope: abs(slope) * abs(x), x, slope)).astype(loss.dtype)
    quiet = gain <= QUIET_GAIN * eps * abs(loss) + QUIET_MOVE * rounding
    if searches:
        wait = SLOW_STEPS + 8 * sum(leaf.size for leaf in jax.tree.leaves(x))  # which repays the test's products
        slow = (step - trigger.due >= min(wait, 2**30)) & (gain <= SLOW_GAIN * abs(loss))
        return jnp.where((quiet | slow) & (step > 0), QUIET_CREDIT, 0)
    jitters = gain <= eps * abs(loss) + JITTER_MOVE * rounding
    return jnp.where(quiet, QUIET_CREDIT, jnp.where(jitters, STRIDE, 0))


def _counted(trigger: Trigger, credit: Array) -> Array:
    return jnp.where(credit > 0, jnp.minimum(trigger.quiet + credit, JITTER_STEPS), 0).astype(jnp.int32)


def _first_sizes(trigger: Trigger, x: PyTree, taken: Array | bool) -> PyTree:
    return jax.tree.map(lambda first, leaf: jnp.where(taken & (first == 0), abs(leaf), first), trigger.first_sizes, x)
