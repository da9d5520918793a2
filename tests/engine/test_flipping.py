"""Storing matrices transposed changes nothing but rounding."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax as gd
from gdjax.compile.cpu.flipping import flip, flipping, is_flipped, unflip
from gdjax.core.tracing import equations
from tests.common import assert_same_bits, key

RNG = np.random.default_rng(0)
# Square, so that a missing transposition is a wrong number and not only a wrong shape.
A, B, X = (RNG.standard_normal((20, 20), np.float32) / 4 for _ in range(3))
DATA = RNG.standard_normal((70, 20), np.float32), RNG.integers(0, 3, 70)
START = {"hidden": A, "shift": np.zeros(20), "out": B[:, :3]}
MASK = {"hidden": False, "shift": True, "out": False}


def classifier(params, batch):
    logits = jnp.tanh(batch[0] @ params["hidden"] + params["shift"][None]) @ params["out"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (X @ a, a @ X, a.T @ b, a @ b.T, a @ X[0], X[0] @ a, jnp.einsum("ij,ij->i", a, b)),
        lambda a, b: (a * X + X[:1], a - X[:, :1], jnp.where(a > 0, b, 1.0), jax.nn.relu(a), a.astype(int)),
        lambda a, b: (a.sum(0), a.max(1), a.sum(), a.argmax(0), jnp.any(a > 0.5, 1), a.mean(1, keepdims=True)),
        lambda a, b: (a.ravel(), a[2:5], jnp.cumsum(a, 0), jnp.vstack([a, b]), jnp.flip(a, 0), a[..., None] * b[None]),
        lambda a, b: (jax.lax.scan(lambda c, row: (c @ b + row[None], row), a, b), X, jnp.eye(20), jnp.linalg.qr(a)),
    ],
)
def test_each_operation(function):
    found = jax.jit(flipping(function))(flip(A), flip(B))
    for a, b in zip(jax.tree.leaves(found, is_leaf=is_flipped), jax.tree.leaves(function(A, B)), strict=True):
        assert is_flipped(a) == (b.ndim == 2)
        np.testing.assert_allclose(unflip(a), b, rtol=1e-4, atol=1e-4)


def test_a_product_and_its_activation_transpose_nothing():
    jaxpr = jax.make_jaxpr(flipping(lambda a, b: jnp.tanh(X @ a) @ b))(flip(A), flip(B)).jaxpr
    assert [eqn.primitive.name for eqn in equations(jaxpr)] == ["dot_general", "tanh", "dot_general"]


def train(rule, width, flipped):
    options = {"data": DATA, "val_data": DATA, "batch_size": 20, "epochs": 2, "key": key(), "width": width}
    options["plan"] = {"flipped": flipped}
    return gd.sweep(classifier, START, rule(gd.Axis("lr", [0.01, 0.02])), keep="best", record_params=True, **options)


@pytest.mark.parametrize(("rule", "width"), [(gd.Adam, 2), (lambda lr: gd.Frozen(gd.Muon(lr), MASK), 1)])
def test_a_sweep_gives_what_it_would_unflipped(rule, width):
    found = train(rule, width, True)
    assert "transposed" in found.plan
    assert_same_bits(found.rerun(1).params, found[1].params)
    wanted = train(rule, width, False)
    assert "transposed" not in wanted.plan
    for a, b in zip(*(jax.tree.leaves((r.params, r[1].state, r.val_loss, r[1].history)) for r in (found, wanted))):
        np.testing.assert_allclose(a, b, rtol=2e-3, atol=2e-5)


@pytest.mark.parametrize(
    ("loss", "rule", "flips"),
    [
        (lambda a: jnp.sum(jnp.tanh(X @ a)), gd.Adam(0.1), True),
        (lambda a: jnp.sum(jnp.tanh(X @ a)), gd.LBFGS(), False),
        (lambda a: jnp.sum((X @ a - B) ** 2), gd.Adam(0.1), False),
        (lambda a: jnp.sum(a[DATA[1]] @ a), gd.Adam(0.1), False),
        (lambda a: jnp.sum(a**2), gd.Adam(0.1), False),
    ],
)
def test_only_what_could_gain_may_be_flipped(loss, rule, flips):
    with contextlib.nullcontext() if flips else pytest.raises(ValueError, match="no layout"):
        assert gd.sweep(loss, A, rule, steps=1, plan={"flipped": True}).plans[0].flipped
