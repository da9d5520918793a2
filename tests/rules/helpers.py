"""A plain loop over `update`, and the problems that the tests of rules share."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import gdjax as gd
from gdjax.pytree import Deferred

# These tests spend their time compiling, not running. JAX 0.10 still has older emitters, which take a third as long.
QUICK = {"xla_backend_optimization_level": 0}
if jax.__version_info__ < (0, 11):
    QUICK["xla_cpu_use_fusion_emitters"] = False
quick_jit = functools.partial(jax.jit, compiler_options=QUICK)


def import_nnx():
    """Flax's NNX reaches into JAX's private modules, so a new JAX can break it for a while."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


class AdaBelief(gd.ElementwiseRule):
    """A user's own rule, with no more than it must have."""

    lr: float = gd.rate()
    b1: float = gd.fraction(0.9)
    b2: float = gd.fraction(0.999)

    def zero(self, x):
        return jnp.zeros_like(x), jnp.zeros_like(x)

    def move(self, x, memory, g, t):
        m = self.b1 * memory[0] + (1 - self.b1) * g
        s = self.b2 * memory[1] + (1 - self.b2) * (g - m) ** 2 + 1e-16
        return x - self.lr * m / (1 - self.b1**t) / (jnp.sqrt(s / (1 - self.b2**t)) + 1e-16), (m, s)


class Column(Deferred):
    """Stands in for a sweep's Axis."""

    def __init__(self, values=None):
        self.values = values

    def converted(self, convert):
        return self if self.values is None else Column(convert(np.asarray(self.values)))


def loop(rule, loss, start, steps, record=lambda params, state: None):
    """The solution after `steps` updates, and what `record` made of each."""

    def step(carry, _):
        value, grad = jax.value_and_grad(loss)(carry[0])
        carry = rule.update(*carry, grad, value)
        return carry, record(*carry)

    (params, state), recorded = jax.lax.scan(step, (start, rule.init(start)), length=steps)
    return rule.solution(params, state), recorded


@functools.partial(quick_jit, static_argnames="steps")
def _descend(rule, loss, start, steps):
    return loop(rule, loss, rule.feasible(start), steps)[0]


def descend(rule, loss, start, steps):
    """The solution, compiled once for all rules and `Partial` losses of one structure."""
    return _descend(rule, loss if isinstance(loss, Partial) else Partial(loss), start, steps)


def quadratic(hessian, center, x):
    return 0.5 * (x - center) @ hessian @ (x - center)


def coupled():
    """A Hessian with L = 1 whose diagonal spans a factor of 100, and a minimum that every test's term excludes."""
    rng = np.random.default_rng(0)
    a = (rng.normal(size=(20, 6)) + 0.7 * rng.normal(size=(20, 1))) * np.geomspace(1, 10, 6)
    return a.T @ a / np.linalg.norm(a, 2) ** 2, np.array([3.0, -0.1, 2.0, -1.5, 0.6, 0.9])
