"""What LBFGS and Armijo both promise."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import gdjax as gd
from tests.rules.helpers import loop, quick_jit
from tests.rules.line_search.driver import bowl, follow, rosenbrock

pytestmark = pytest.mark.parametrize("rule", [gd.LBFGS(), gd.Armijo()], ids=["LBFGS", "Armijo"])
ONES, STEPS = np.ones(3, np.float32), 300


@pytest.mark.parametrize("scale", [1e-30, 1e-8, 1, 1e8, 1e30])
def test_the_scale_of_the_loss_does_not_matter(rule, scale):
    np.testing.assert_allclose(follow(rule, bowl(center=3, scale=scale), ONES, STEPS).answer, 3, rtol=1e-4)


def test_a_power_of_two_on_the_loss_changes_no_trial(rule):
    plain, scaled = (follow(rule, bowl(center=3, scale=scale), ONES, STEPS) for scale in (1, 4.0**13))
    np.testing.assert_array_equal(plain.trials, scaled.trials)


@pytest.mark.parametrize(("start", "center"), [(0, 1e10), (0, 1e-10), (1, 1e-10), (1e15, 1)])
def test_the_distance_to_the_minimum_does_not_matter(rule, start, center):
    np.testing.assert_allclose(follow(rule, bowl(center=center), start * ONES, STEPS).answer, center, rtol=1e-5)


def test_slopes_guide_it_where_rounding_hides_the_loss(rule):
    path = follow(rule, bowl(center=0.5, offset=1e8), ONES, STEPS)
    assert np.all(path.losses == 1e8)
    np.testing.assert_allclose(path.answer, 0.5, rtol=1e-5)


def test_it_gives_up_at_the_minimum_and_stays(rule):
    path = follow(rule, bowl(center=3, offset=1), ONES, STEPS)
    assert path.steps < 150
    assert np.all(path.trials[path.steps + 1 :] == path.answer)
    np.testing.assert_allclose(path.answer, 3, rtol=1e-6)


def test_a_start_at_the_minimum_never_moves(rule):
    assert np.all(follow(rule, bowl(center=1), ONES, STEPS).trials == 1)


@pytest.mark.parametrize("steps", [3, STEPS], ids=["midway", "exhausted"])
def test_a_state_recovers_from_a_change_of_loss(rule, steps):
    before = follow(rule, bowl(center=3), ONES, steps)
    after = follow(rule, bowl(center=-2, offset=1000), before.answer, STEPS, before.state)
    np.testing.assert_allclose(after.answer, -2, rtol=1e-4)


def test_the_answer_never_rises_though_trials_do(rule):
    path = follow(rule, rosenbrock, np.float32([-1.2, 1]), 30)
    assert np.any(jax.vmap(rosenbrock)(path.trials) > 1.01 * path.losses)
    assert np.all(np.diff(path.losses) <= 0)


def cliff(value, slope):
    """Has its minimum at 0.01, and this value and slope below 0."""
    return Partial(_cliff, np.float32(value), np.float32(slope))


@jax.custom_jvp
def _cliff(value, slope, x):
    return jnp.where(x > 0, x - 0.01 * jnp.log(x), value)


@_cliff.defjvp
def _(primals, tangents):
    _, slope, x = primals
    return _cliff(*primals), jnp.where(x > 0, 1 - 0.01 / x, slope) * tangents[2]


@pytest.mark.parametrize(("value", "slope"), [(np.nan, np.nan), (np.inf, 1), (-np.inf, 1), (-1, np.nan), (-1, np.inf)])
def test_it_backs_off_from_what_is_not_finite(rule, value, slope):
    path = follow(rule, cliff(value, slope), np.float32(5), STEPS)
    assert np.any(path.trials < 0) and np.isfinite(path.trials).all() and np.isfinite(path.losses).all()
    np.testing.assert_allclose(path.answer, 0.01, rtol=1e-4)


def test_a_loss_unbounded_below_leaves_finite_parameters(rule):
    path = follow(rule, lambda x: -jnp.sum(x), ONES, STEPS)
    assert np.isfinite(path.trials).all() and path.losses[-1] < -1e30


def test_a_bound_is_never_crossed(rule):
    path = follow(gd.Constrained(rule, gd.Box(2, None)), lambda x: x - jnp.log(x), np.float32(5), 20)
    assert path.trials.min() == path.answer == 2


def test_a_tree_of_real_and_complex_leaves(rule):
    def loss(p):
        return jnp.sum(abs(p["z"] - (1 + 2j)) ** 2) + 3 * (p["w"] - 4) ** 2

    answer = follow(rule, loss, {"z": np.zeros(2, np.complex64), "w": np.float32(0)}, 60).answer
    np.testing.assert_allclose(answer["z"], 1 + 2j, rtol=1e-5)
    np.testing.assert_allclose(answer["w"], 4, rtol=1e-5)


def test_steps_taken_after_it_has_arrived_do_not_spoil_the_derivative(rule):
    def solve(a):
        return loop(rule, lambda x: jnp.sum(jnp.exp(x) - a * x), jnp.zeros(2), 100)[0].sum()

    np.testing.assert_allclose(quick_jit(jax.grad(solve))(jnp.array([2.0, 5.0])), [1 / 2, 1 / 5], rtol=1e-3)
