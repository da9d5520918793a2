"""A user's own loop round a searching rule, which keeps every trial."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from tests.rules.helpers import quick_jit


class Path(NamedTuple):
    answer: Any
    state: Any
    trials: Any  # the points evaluated
    losses: Any  # at the answer after each step
    steps: Any  # until the search was exhausted, or all of them


@functools.partial(quick_jit, static_argnames="steps")
def _follow(rule, loss, start, state, steps):
    def step(carry, _):
        value, grad = jax.value_and_grad(loss)(carry[0])
        x, state = rule.update(*carry, grad, value)
        return (x, state), (carry[0], loss(rule.solution(x, state)), rule.exhausted(state.memory))

    (x, state), (trials, losses, exhausted) = jax.lax.scan(step, (start, state), length=steps)
    return Path(rule.solution(x, state), state, trials, losses, jnp.count_nonzero(~exhausted))


def follow(rule, loss, start, steps, state=None):
    """Compiled once for all rules and `Partial` losses of one structure."""
    loss = loss if isinstance(loss, Partial) else Partial(loss)
    return jax.device_get(_follow(rule, loss, start, state or rule.init(start), steps))


def _bowl(weights, center, offset, x):
    return offset + 0.5 * jnp.sum(weights * (x - center) ** 2)


def bowl(weights=(1, 2, 5), center=0, offset=0, scale=1):
    """A float32 quadratic of three parameters."""
    return Partial(_bowl, np.float32(weights) * np.float32(scale), np.full(3, center, np.float32), np.float32(offset))


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def squares(a, b, x):
    return 0.5 * jnp.sum((a @ x - b) ** 2)
