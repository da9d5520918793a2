"""A learning rate that ends long before the budget is pointed out."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax as gd
from gdjax.rules.schedule import rate_schedules
from tests.common import quadratic

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
COSINE = gd.WarmupCosine(0.01, 20)


class Ramp(gd.Curve):
    steps: float = gd.positive()

    def formula(self, k):
        return jnp.maximum(1 - k / self.steps, 0)


@pytest.mark.parametrize(
    "rule",
    [
        gd.Adam(COSINE),
        gd.Adam(gd.Warmup(COSINE, 5)),
        gd.Adam(Ramp(20)),
        gd.Adam(lambda k: jnp.where(k < 20, 0.1, 0.0)),
        gd.Adam(optax.linear_schedule(0.1, 0, 20)),
        gd.Adam(optax.warmup_cosine_decay_schedule(0, 0.1, 5, 20)),
        gd.Clipped(gd.Averaged(gd.Momentum(COSINE)), 1),
        gd.Grouped({"a": gd.Adam(0.1), "b": gd.Adam(COSINE)}, {"a": "a", "b": "b"}),
        gd.from_optax(optax.yogi, learning_rate=COSINE),
        gd.from_optax(optax.yogi, learning_rate=optax.cosine_decay_schedule(0.1, 20)),
        gd.from_optax(optax.chain(optax.clip(1), optax.adamw(optax.cosine_decay_schedule(0.1, 20)))),
        gd.from_optax(optax.inject_hyperparams(optax.sgd)(optax.polynomial_schedule(0.1, 0, 2, 20))),
    ],
)
def test_the_end_is_found(rule):
    assert {schedule.ending(9999) for schedule in rate_schedules(rule)} == {(20, 0)}
    assert not any(schedule.ending(15) for schedule in rate_schedules(rule))


@pytest.mark.parametrize(
    "rule",
    [
        gd.Adam(gd.WarmupCosine(0.1, 1000, warmup=100)),
        gd.Adam(gd.WarmupCosine(0.1, 950)),
        gd.Adam(gd.WarmupCosine(0.1, 20, end=0.01)),
        gd.Adam(gd.WarmupCosine(0, 20)),
        gd.Adam(gd.ExponentialDecay(0.1, 0.5, 50)),
        gd.GradientDescent(gd.Silver(0.001)),
        gd.AdamW(0.1, weight_decay=COSINE),
        gd.Adam(lambda k: 0.1 * (1 - k % 2).astype(float)),
        gd.Adam(optax.piecewise_constant_schedule(0.1, {300: 0.1, 600: 0.1, 800: 0.1})),
        optax.MultiSteps(optax.adam(optax.cosine_decay_schedule(0.1, 100)), 10),
    ],
)
def test_a_rate_that_lasts_is_not_remarked_on(rule):
    jax.eval_shape(lambda: gd.minimize(quadratic, 1.0, rule, steps=1000).loss)


def test_a_budget_in_epochs():
    options = {"data": np.ones(100), "batch_size": 2, "sampling": "ordered", "epochs": 20}
    with pytest.warns(UserWarning, match="ends at step 20 and stays at 0, but the budget is 1,000 steps"):
        gd.minimize(lambda m, y: jnp.mean((m - y) ** 2), 0.0, gd.Adam(COSINE), **options)


def test_a_tiny_floor_is_an_end_too():
    with pytest.warns(UserWarning, match="stays at 1e-06"):
        gd.minimize(quadratic, 1.0, gd.GradientDescent(gd.WarmupCosine(0.01, 20, end=1e-6)), steps=100)


def test_a_run_that_converged_in_time_is_not_remarked_on():
    assert gd.minimize(quadratic, 1.0, gd.GradientDescent(gd.WarmupCosine(1, 200))).status == gd.Status.CONVERGED


def test_swept_lengths():
    length = gd.Axis("length", [100, 30])
    rule = gd.GradientDescent(gd.WarmupCosine(gd.Axis("lr", [0.01, 0.02]), length))
    gd.sweep(quadratic, 1.0, rule, steps=length)
    with pytest.warns(UserWarning, match="ends at step 30"):
        gd.sweep(quadratic, 1.0, rule, steps=100)


def test_continuing_past_the_end():
    rule = gd.GradientDescent(COSINE)
    half = gd.minimize(quadratic, 1.0, rule, steps=10)
    whole = gd.minimize(quadratic, half.params, rule, steps=10, state=half.state)
    with pytest.warns(UserWarning, match="after the 20 that state has made"):
        gd.minimize(quadratic, whole.params, rule, steps=10, state=whole.state)
