"""Advice is judged by following it."""

import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax import analysis, problems

KEY = np.array([0, 1], np.uint32)


def follow(problem, advice, **options):
    return gd.minimize(
        problem.loss, problem.start, advice.rule, data=problem.data, batch_size=advice.batch_size, key=KEY, **options
    )


def test_momentum_saves_about_the_factor_promised():
    problem, stop = problems.quadratic(900, 6, smoothness=70), gd.LossBelow(1e-12)
    plain = gd.minimize(problem.loss, problem.start, gd.GradientDescent(1 / 70), stop=stop, steps=20_000)
    advice = analysis.report(problem.loss, problem.start, key=KEY, history=plain)
    assert advice.rate.factor == pytest.approx((1 - 1 / 900) ** 2, rel=1e-4)
    assert "about 30 in steps" in repr(advice)
    assert 20 < plain.steps / follow(problem, advice, stop=stop).steps < 40


def test_large_data_gets_a_batch_and_a_rate_that_batches_survive():
    # With many features, a batch curves far more than the whole: 1 / L of the whole would diverge.
    problem = problems.least_squares(*problems.regression_data(KEY, 6000, 200))
    advice = analysis.report(problem.loss, problem.start, problem.data, key=KEY)
    assert advice.batch_size == advice.cost.rows == 256
    assert advice.rule.lr < advice.curvature.safe_rate / 2
    assert follow(problem, advice, epochs=10).loss < 2 * problem.minimum
    settled = analysis.report(problem.loss, problem.minimizers[0], problem.data, key=KEY)
    assert settled.batch_size is None and "mostly noise" in repr(settled)


@pytest.mark.parametrize(
    ("make", "rule", "remark"),
    [
        (problems.rosenbrock, gd.Momentum, "sweep rates and seeds"),
        (lambda: problems.least_squares([[1, 2], [2, 4]], [1, 0]), gd.FastGradient, "exact gradients are cheap"),
        (lambda: problems.quadratic(1), gd.GradientDescent, "no momentum"),
    ],
)
def test_each_kind_of_advice_reaches_the_minimum(make, rule, remark):
    problem = make()
    advice = analysis.report(problem.loss, problem.start, problem.data, key=KEY)
    assert type(advice.rule) is rule and remark in repr(advice)
    assert float(follow(problem, advice).loss) == pytest.approx(problem.minimum, abs=1e-6)


def test_a_summit_gets_no_rate():
    advice = analysis.report(jnp.cos, 0.0, key=KEY)
    assert advice.rule is None and "No rate can be advised" in repr(advice)
