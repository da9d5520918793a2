"""Armijo and Polyak, which both step along the gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from tests.rules.line_search.driver import bowl, follow, rosenbrock

ONES = np.ones(3, np.float32)


def test_armijo_accepts_exactly_the_gradient_steps_that_gain_enough(x64):
    path = follow(gd.Armijo(), rosenbrock, np.array([-1.2, 1]), 40)
    measure, point, verdicts = jax.jit(jax.value_and_grad(rosenbrock)), path.trials[0], []
    for trial, before, after in zip(path.trials[1:], path.losses, path.losses[1:]):
        grad = np.asarray(measure(point)[1])
        lr = (point - trial) @ grad / (grad @ grad)
        np.testing.assert_allclose(trial, point - lr * grad, rtol=1e-12)
        verdicts.append(bool(measure(trial)[0] <= before - lr * (grad @ grad) / 2))
        assert verdicts[-1] == (after < before)
        point = trial if verdicts[-1] else point
    assert 20 < sum(verdicts) < len(verdicts)


def test_armijo_finds_the_exact_zeros_of_an_l1_penalty():
    answer = follow(gd.Penalized(gd.Armijo(), gd.L1(3)), bowl(center=2), ONES, 100).answer
    np.testing.assert_allclose(answer, [0, 2 - 3 / 2, 2 - 3 / 5], rtol=1e-5)


@pytest.mark.parametrize(
    ("rule", "value", "lr"),
    [(gd.Polyak(1), 51, 2), (gd.Polyak(1, max_lr=0.5), 51, 0.5), (gd.Polyak(1), 0, 0)],
    ids=["plain", "capped", "below f_min"],
)
def test_polyak_step(rule, value, lr):
    x, grad = (1.0, 2.0), (3.0, 4.0)
    np.testing.assert_allclose(rule.update(x, rule.init(x), grad, value)[0], [1 - 3 * lr, 2 - 4 * lr], rtol=1e-6)


def test_polyak_stays_where_the_gradient_is_zero():
    assert gd.Polyak(0).update(1.0, gd.Polyak(0).init(1.0), 0.0, 5.0)[0] == 1


@pytest.mark.parametrize("scale", [1e-25, 1, 1e30])
def test_polyak_needs_no_square_of_the_gradient(scale):
    np.testing.assert_allclose(follow(gd.Polyak(0), bowl(center=3, scale=scale), ONES, 60).answer, 3, rtol=1e-4)


def test_polyak_nears_a_kink_at_every_step():
    path = follow(gd.Polyak(0), lambda x: jnp.sum(np.float32([1, 2, 3]) * abs(x)), np.float32([3, -2, 1]), 100)
    distances = np.linalg.norm(path.trials, axis=1)
    assert np.all(np.diff(distances) <= 0) and distances[-1] < 1e-4


def test_polyak_in_a_box():
    rule = gd.Constrained(gd.Polyak(f_min=2), gd.Box(None, np.array([1, 9, 9])))
    np.testing.assert_allclose(follow(rule, bowl(center=3), 0 * ONES, 60).answer, [1, 3, 3], rtol=1e-3)
