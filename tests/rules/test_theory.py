"""Published bounds, with equality where they are tight. L = R = 1 unless a test says otherwise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import gdjax as gd
from tests.rules.helpers import coupled, descend, loop, quadratic, quick_jit

pytestmark = pytest.mark.usefixtures("x64")
KNEES = np.geomspace(1e-4, 1, 200)


def huber(knee, x):
    return jnp.where(abs(x) <= knee, x * x / 2, knee * (abs(x) - knee / 2))


def gaps(rule, knees, steps):
    """The gap after each step, on each of the Huber functions, among which the known worst cases lie."""

    def run(knee):
        loss = Partial(huber, knee)
        return loop(rule, loss, jnp.float64(1), steps, lambda *carry: loss(rule.solution(*carry)))[1]

    return np.asarray(quick_jit(jax.vmap(run))(knees))


def test_gradient_descent_meets_drori_and_teboulles_bound():
    n = np.arange(1, 31)
    found = gaps(gd.GradientDescent(1), np.concatenate([1 / (2 * n + 1), KNEES]), 30)
    np.testing.assert_allclose(np.diag(found), 1 / (4 * n + 2), rtol=1e-12)
    np.testing.assert_allclose(found.max(0), 1 / (4 * n + 2), rtol=1e-12)


def test_fast_gradient_keeps_nesterovs_bound():
    assert np.all(gaps(gd.FastGradient(1), KNEES, 100) <= 2 / (np.arange(1, 101) + 1) ** 2)


def test_restarts_make_the_fast_gradient_geometric():
    hessian, center = coupled()
    loss = Partial(quadratic, hessian, center)
    plain, restarted = (descend(gd.FastGradient(1, restart), loss, np.zeros(6), 1000) for restart in (False, True))
    assert np.abs(restarted - center).max() < 1e-12 < 1e-6 < np.abs(plain - center).max()


@pytest.mark.parametrize(("steps", "bound"), [(1, 0.125), (4, 0.0255839420), (10, 0.0062864787)])
def test_optimized_gradient_meets_kim_and_fesslers_bound(steps, bound):
    found = gaps(gd.OptimizedGradient(1, steps), np.append(KNEES, 1e9), 2 * steps)
    assert found[-1, steps - 1] == pytest.approx(bound, abs=1e-10)
    assert found[:, steps - 1].max() <= bound + 1e-10
    assert found[-1, -1] == pytest.approx(2 * bound**2, rel=1e-7)  # a second round repeats the first
    assert gd.OptimizedGradient(1, steps).traits.budget == steps


def test_silver_steps_keep_their_bound():
    rho, k = 1 + np.sqrt(2), np.arange(1, 8)
    np.testing.assert_allclose(gd.Silver(1)(np.arange(4)), [np.sqrt(2), 2, np.sqrt(2), 1 + rho], rtol=1e-14)
    assert gd.Silver(1)(2**30 - 1) == pytest.approx(1 + rho**29)
    found = gaps(gd.GradientDescent(gd.Silver(1)), KNEES, 127).max(0)[2**k - 2]
    assert np.all(found <= 1 / (1 + np.sqrt(4 * rho ** (2 * k) - 3)))


def test_rates_on_a_quadratic():
    def distances(rule):
        return loop(rule, lambda x: (x[0] ** 2 + 100 * x[1] ** 2) / 2, jnp.ones(2), 1000, lambda x, _: abs(x).max())[1]

    plain = distances(gd.GradientDescent(2 / 101))
    np.testing.assert_allclose(plain[1:] / plain[:-1], 99 / 101, rtol=1e-12)
    heavy = distances(gd.Momentum(4 / 11**2, (9 / 11) ** 2))
    assert (heavy[999] / heavy[499] / 2) ** (1 / 500) == pytest.approx(9 / 11, rel=1e-4)  # a double root: k * q^k


def test_adam_walks_to_the_worst_point_of_reddis_problem_and_amsgrad_does_not():
    def end(kind):
        rule = gd.Constrained(kind(gd.InverseSqrt(0.5), b1=0.9, b2=0.99), gd.Box(-1, 1))

        def step(carry, t):
            return rule.update(*carry, jnp.where(t % 101 == 0, 1010.0, -10.0)), None

        return jax.lax.scan(step, (jnp.float64(0), rule.init(0.0)), jnp.arange(101 * 10_000))[0][0]

    assert end(gd.Adam) > 0.99
    assert end(gd.AMSGrad) < -0.5


def test_sgd_settles_at_its_floor_and_averaging_gets_beneath_it():
    lr, h, s, rule = 0.2, 3.0, 0.5, gd.Averaged(gd.GradientDescent(0.2), after=20)

    def step(carry, noise):
        return rule.update(*carry, h * carry[0] + noise), None

    noise, start = np.random.default_rng(0).normal(0, s, (120, 20_000)), jnp.zeros(20_000)
    last, state = jax.lax.scan(step, (start, rule.init(start)), noise)[0]
    assert np.mean(h * last**2 / 2) == pytest.approx(lr * s**2 / (2 * (2 - lr * h)), rel=0.03)
    assert np.mean(h * rule.solution(last, state) ** 2 / 2) == pytest.approx(s**2 / (2 * h * 100), rel=0.03)
