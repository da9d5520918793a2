"""Functions built to hold a method to its worst case. The first three have L or G of 1, and R of 1."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gdjax.problems.base import Problem, of_array
from gdjax.pytree import as_count


def huber_worst_case(steps: int) -> Problem:
    """Drori and Teboulle 2014: `steps` steps of gradient descent at rate 1 leave a gap of exactly 1 / (4 steps + 2)."""
    width = 1 / (2 * as_count("steps", steps) + 1)

    def loss(x: Array) -> Array:
        return optax.losses.huber_loss(x, delta=width)

    facts = {"smoothness": 1.0, "strong_convexity": 0.0, "lipschitz": width}
    return of_array("huber_worst_case", loss, 1, 0.0, minimizers=[0], **facts)


def nesterov_worst_case(steps: int) -> Problem:
    """Nesterov's chain of 2 steps + 1 coordinates, where each gradient reaches only one more of them.

    No method that stays in the span of its gradients has a gap below 3 / (32 (steps + 1)^2) after `steps` steps.
    """
    dim = 2 * as_count("steps", steps) + 1
    line = 1 - np.arange(1, dim + 1) / (dim + 1)
    best = line / np.linalg.norm(line)

    def loss(x: Array) -> Array:
        # Written from a fixed left end, and not as a distance from `best`, so unreached gradients are exactly 0.
        end = float(best[0] / line[0])
        links = jnp.diff(x, prepend=end, append=0)
        return jnp.sum(links * links) / 8

    minimum = float(1 / (8 * (dim + 1) * line @ line))
    facts = {"smoothness": 1.0, "strong_convexity": float(np.sin(np.pi / (2 * dim + 2)) ** 2)}
    return of_array("nesterov_worst_case", loss, np.zeros(dim), minimum, minimizers=[best], **facts)


def nonsmooth_worst_case(steps: int) -> Problem:
    """The largest |x[i]| among steps + 1 coordinates that start equal. Each gradient reveals only one of them.

    No method that stays in the span of its gradients has a gap below 1 / sqrt(steps + 1) after `steps` steps.
    """
    dim = as_count("steps", steps) + 1

    def loss(x: Array) -> Array:
        return jnp.abs(x[jnp.argmax(jnp.abs(x))])  # max would share the gradient among ties

    facts = {"minimizers": [np.zeros(dim)], "strong_convexity": 0.0, "lipschitz": 1.0}
    return of_array("nonsmooth_worst_case", loss, np.full(dim, dim**-0.5), 0.0, **facts)


def adam_counterexample() -> Problem:
    """Reddi, Kale and Kumar 2018: a linear loss on [-1, 1], with one row of slope 1010 and a hundred of slope -10.

    The optimum is -1. Taking one row a step in order, inside `gd.Box(*problem.box)`, Adam goes to +1.
    """
    slopes = np.append(1010.0, np.full(100, -10.0))

    def loss(x: Array, rows: Array) -> Array:
        return x * jnp.mean(jax.lax.convert_element_type(rows, x.dtype))

    facts = {"minimizers": [-1], "box": (-1, 1), "smoothness": 0.0, "strong_convexity": 0.0}
    return of_array("adam_counterexample", loss, 0, float(-slopes.mean()), data=slopes, **facts)
