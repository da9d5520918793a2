"""Derivatives through minimize, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from tests.common import key, quadratic, regression, squares

pytestmark = pytest.mark.usefixtures("x64")


@pytest.mark.parametrize("diff", [None, "unroll"])
def test_by_a_captured_value_the_rate_and_the_start(diff):
    def end(a, lr, start):
        return gd.minimize(lambda x: quadratic(x - a), start, gd.GradientDescent(lr), steps=3, diff=diff).params

    np.testing.assert_allclose(jax.grad(end, (0, 1, 2))(1.0, 0.5, 0.0), [0.875, 0.75, 0.125])
    np.testing.assert_allclose(jax.jacfwd(end)(1.0, 0.5, 0.0), 0.875)


def test_by_data_through_minibatches():
    x, y = map(np.float64, regression(23))

    def loss_after(y):
        options = {"data": (x, y), "batch_size": 5, "steps": 12, "key": key()}
        return gd.minimize(squares, np.zeros(3), gd.Adam(0.1), diff="unroll", **options).loss

    direction = np.random.default_rng(0).normal(size=23)
    difference = (loss_after(y + 1e-6 * direction) - loss_after(y - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(jax.jit(jax.grad(loss_after))(y) @ direction, difference, rtol=1e-6)


def test_one_adam_step_from_a_zero_gradient():
    slope = jax.grad(lambda x: gd.minimize(quadratic, x, gd.Adam(0.1), steps=1).params.sum())(jnp.array([0.0, 1.0]))
    assert np.isfinite(slope).all()


def test_unrolled_memory_grows_with_the_root_of_the_budget():
    def scratch(steps):
        def end(lr):
            return gd.minimize(quadratic, jnp.ones(1000), gd.Momentum(lr), steps=steps, stop=(), record_every=0).loss

        return jax.jit(jax.grad(end)).lower(1e-3).compile().memory_analysis().temp_size_in_bytes

    assert scratch(10_000) < 15 * scratch(100)


def test_a_line_search_is_not_unrolled():
    with pytest.raises(ValueError, match="diff='implicit'"):
        jax.grad(lambda a: gd.minimize(lambda x: quadratic(x - a), 0.0).params)(1.0)


@pytest.mark.parametrize("columns", [3, 1100])
def test_implicit_ridge_by_args_and_data(columns):
    x, y = map(np.float64, regression(40, columns))
    y /= np.linalg.norm(y)

    def ridge(w, batch, weight):
        return squares(w, batch) + weight * quadratic(w)

    def solved(weight, y):
        options = {"data": (x, y), "args": {"weight": weight}, "stop": gd.GradNorm(1e-10)}
        result = gd.minimize(ridge, np.zeros(columns), diff="implicit", **options)
        return result.params.sum() + result.loss

    def exact(weight, y):
        w = jnp.linalg.solve(x.T @ x / 40 + weight * jnp.eye(columns), x.T @ y / 40)
        return w.sum() + ridge(w, (x, y), weight)

    for found, wanted in zip(jax.grad(solved, (0, 1))(0.5, y), jax.grad(exact, (0, 1))(0.5, y)):
        np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize(
    ("rule", "exact"),
    [
        (gd.Constrained(gd.LBFGS(), gd.Box(-1, 1)), lambda a: jnp.clip(a, -1, 1)),
        (gd.Constrained(gd.GradientDescent(0.5), gd.Ball(1)), lambda a: a / jnp.linalg.norm(a)),
        (gd.Penalized(gd.Clipped(gd.Momentum(0.1), 9), gd.L1(1)), lambda a: jnp.sign(a) * jnp.maximum(abs(a) - 1, 0)),
    ],
)
def test_implicit_under_constraints_and_penalties(rule, exact):
    def solved(a):
        return gd.minimize(
            lambda x: quadratic(x - a), jnp.zeros(3), rule, stop=gd.GradNorm(1e-10), diff="implicit"
        ).params

    a = jnp.array([0.5, 2.0, -3.0])
    np.testing.assert_allclose(jax.jacrev(solved)(a), jax.jacrev(exact)(a), atol=1e-7)


def test_implicit_with_a_frozen_leaf_and_a_failed_run():
    def solved(b, rule):
        start = {"a": 0.0, "b": b}
        return gd.minimize(
            lambda p: quadratic(p["a"] - 3 * p["b"]), start, gd.Frozen(rule, {"b": True}), diff="implicit"
        )

    assert jax.grad(lambda b: solved(b, gd.LBFGS()).params["a"])(1.0) == pytest.approx(3)
    assert np.isnan(jax.grad(lambda b: solved(b, gd.GradientDescent(5)).params["a"])(1.0))


def test_by_a_value_that_a_schedule_captures():
    def end(lr):
        return gd.minimize(quadratic, 1.0, gd.GradientDescent(lambda step: lr), steps=2).params

    assert jax.grad(end)(0.25) == -1.5
