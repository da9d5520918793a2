"""Muon, which steps along the orthogonal factor of each matrix's momentum."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree, Scalar, as_count, fraction, positive, real_dtype, static
from gdjax.rules.adaptive import NAdam, ahead
from gdjax.rules.base import PlainRule, Tick, counted
from gdjax.rules.prox.blocks import length, times
from gdjax.rules.schedule import Rate, rate
from gdjax.rules.selection import filled


class Muon(PlainRule):
    """Jordan et al. 2024: X <- X - lr * (c * U V^T + weight_decay * X), where U S V^T is Nesterov's momentum.

    As in optax, a matrix has the shape (inputs, outputs), c is sqrt(max(1, outputs / inputs)), and leaves that are not
    matrices follow NAdam, at `lr` unless they are given `adam_learning_rate`.

    >>> rule, x = Muon(0.1), jnp.zeros((2, 2))
    >>> x, state = rule.update(x, rule.init(x), grad=jnp.diag(jnp.array([100.0, 1.0])))
    >>> print(f"{x[0, 0]:.2f} {x[1, 1]:.2f}")  # a weak direction moves as far as a strong one
    -0.07 -0.07
    """

    lr: Rate = rate()
    beta: Scalar = fraction(0.95)
    weight_decay: Rate = rate(0.0)
    ns_steps: int = static(5, convert=as_count)
    eps: Scalar = positive(1e-8)
    adam_b1: Scalar = fraction(0.9)
    adam_b2: Scalar = fraction(0.999)
    adam_learning_rate: Rate | None = rate(None)

    def start(self, x: PyTree) -> PyTree:
        matrices, rest = _split(x)
        return jax.tree.map(jnp.zeros_like, matrices), self._adam().start(rest)

    def advance(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, PyTree]:
        def move(x: Array, m: Array, g: Array) -> tuple[Array, Array]:
            rule, t = self.at(tick.count, real_dtype(x)), counted(tick.count).astype(real_dtype(x))
            with jax.numpy_dtype_promotion("standard"):  # real numbers meet a matrix that may be complex
                m = rule.beta * m + (1 - rule.beta) * g
                direction = _orthogonal(ahead(rule.beta, m, g, t), rule.ns_steps, rule.eps)
                return x - rule.lr * (max(1, x.shape[1] / x.shape[0]) ** 0.5 * direction + rule.weight_decay * x), m

        (matrices, rest), slopes = _split(x), _split(g)
        pairs = jax.tree.map(move, matrices, memory[0], slopes[0])
        means = jax.tree.map(lambda _, pair: pair[1], matrices, pairs)
        matrices = jax.tree.map(lambda _, pair: pair[0], matrices, pairs)
        rest, moments = self._adam().advance(rest, memory[1], slopes[1], tick)
        return filled(matrices, rest), (means, moments)

    def _adam(self) -> NAdam:
        lr = self.lr if self.adam_learning_rate is None else self.adam_learning_rate
        return NAdam(0).replace(lr=lr, b1=self.adam_b1, b2=self.adam_b2, eps=self.eps)


def _split(tree: PyTree) -> tuple[PyTree, PyTree]:
    """The matrices, and the other leaves."""

    def is_matrix(leaf: Array) -> bool:
        return leaf.ndim == 2 and leaf.size > 0

    matrices = jax.tree.map(lambda leaf: leaf if is_matrix(leaf) else None, tree)
    return matrices, jax.tree.map(lambda leaf: None if is_matrix(leaf) else leaf, tree)


def _orthogonal(m: Array, steps: int, eps: Array) -> Array:
    """Roughly U V^T, by a Newton-Schulz iteration that drives every singular value to about 1."""
    if m.shape[0] > m.shape[1]:
        return _orthogonal(m.T, steps, eps).T

    def iterate(_: Array, m: Array) -> Array:
        gram = m @ m.T.conj()
        return 3.4445 * m + (2.0315 * gram @ gram - 4.775 * gram) @ m

    return jax.lax.fori_loop(0, steps, iterate, times(1 / (length(m, jnp.sum) + eps), m))
