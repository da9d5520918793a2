import numpy as np
import pytest

import gdjax as gd
from gdjax import analysis, problems
from gdjax.analysis import bounds

K = np.arange(1000.0)


def test_each_law_is_recognized_and_extrapolated():
    power, geometric = analysis.fit_rate(7 + 3 * K[1:] ** -0.5, 7, steps=K[1:]), analysis.fit_rate(3 * 0.99**K)
    assert (power.model, geometric.model) == ("power", "geometric")
    assert [power.slope, power(9e6), power.steps_to(1e-3)] == pytest.approx([-0.5, 1e-3, 9e6])
    assert [geometric.factor, geometric.steps_to(3 * 0.99**5000)] == pytest.approx([0.99, 5000])
    with pytest.raises(ValueError, match="no fixed factor"):
        _ = power.factor


@pytest.mark.parametrize(("minimum", "floor"), [(5, 0), (0, 0), (0, 1e-14)])
def test_points_lost_in_rounding_are_dropped(minimum, floor):
    losses = (minimum + floor + 0.8**K).astype("float32")
    assert analysis.fit_rate(losses, minimum).factor == pytest.approx(0.8, rel=2e-3)


def test_runs_are_averaged_over_the_steps_that_all_reached():
    wobble = 0.9 * np.sin(K)
    history = {"step": np.tile(K + 1, (2, 1)), "loss": np.array([1 + wobble, 1 - wobble]) / (K + 1)}
    history["step"][1, 800], history["loss"][1, 800:] = 800.5, [9] + 199 * [np.nan]
    fit = analysis.fit_rate(history, window=(5, 2000))
    assert fit.window == (5, 800) and fit.slope == pytest.approx(-1) and fit.misfit < 1e-9


def test_a_sweep_is_fitted_one_setting_at_a_time():
    runs = gd.sweep(lambda x: x * x / 2, 1.0, gd.GradientDescent(gd.Axis("lr", [0.1, 0.2])))
    assert analysis.fit_rate(runs.sel(lr=0.2)).factor == pytest.approx(0.64, rel=1e-4)
    with pytest.raises(ValueError, match="differ in lr"):
        analysis.fit_rate(runs)


def test_a_wrong_minimum_is_noticed():
    assert "stopped falling" in repr(analysis.fit_rate(1 + 0.9**K))
    with pytest.raises(ValueError, match="the loss reached"):
        analysis.fit_rate(0.9**K, 0.5)


@pytest.mark.parametrize(
    ("history", "options", "message"),
    [
        ([3, 2], {}, "needs 3 points"),
        ([], {}, "needs 3 points"),
        ({}, {}, "record_every"),
        (K, {"model": "x"}, "model"),
    ],
)
def test_bad_histories_are_named(history, options, message):
    with pytest.raises(ValueError, match=message):
        analysis.fit_rate(history, **options)


def gap(problem, rule, steps):
    return float(gd.minimize(problem.loss, problem.start, rule, steps=steps, stop=()).loss) - problem.minimum


def test_tight_bounds_are_reached():
    bowl, narrow = problems.quadratic(1), problems.quadratic(9)
    assert gap(problems.huber_worst_case(7), gd.GradientDescent(1), 7) == pytest.approx(
        bounds.gradient_descent(7, 1, 1), rel=1e-5
    )
    assert gap(bowl, gd.OptimizedGradient(1, 7), 7) == pytest.approx(bounds.optimized_gradient(7, 1, 1), rel=1e-5)
    reached = (1 + 1 / 9) / 2  # only half the start lies along the steepest direction
    assert gap(narrow, gd.GradientDescent(1.8), 7) == pytest.approx(
        reached * bounds.strongly_convex(7, 1, 1, 1 / 9), rel=1e-4
    )


def test_the_fast_gradient_method_lies_between_its_bound_and_the_limit():
    found = gap(problems.nesterov_worst_case(20), gd.FastGradient(1), 20)
    assert bounds.first_order_limit(20, 1, 1) < found < bounds.fast_gradient(20, 1, 1)


def test_sgd_keeps_within_its_bound():
    key, steps, variance = np.array([0, 1], np.uint32), 400, 4
    problem = problems.noisy(problems.quadratic(1e4, 10), variance**0.5, key=key, rows=32)
    rule = gd.Averaged(gd.GradientDescent(1 / (1 + (variance * steps) ** 0.5)))
    batches = {"data": problem.data, "batch_size": 1, "sampling": "replacement", "key": key, "seeds": 20}
    found = gd.sweep(problem.loss, problem.start, rule, steps=steps, record_every=0, **batches).loss.mean()
    assert 0.02 < found / bounds.sgd(steps, 1, 1, variance) < 1


def test_published_values():
    published = [0.125, 0.0255839420, 0.0062864787, np.nan]
    np.testing.assert_allclose(bounds.optimized_gradient([1, 4, 10, np.nan], 2, 3) / 18, published, rtol=1e-8)
    np.testing.assert_allclose(bounds.silver([0, 1, 2], 1, 1), [0.5, 0.1815846, np.nan], rtol=1e-4)
    assert bounds.sgd_floor([0.5, 3], 2, 4).tolist() == [1, np.inf]
    assert bounds.sgd([0, 4], 2, 3, 25).tolist() == [np.inf, 9.75]
    assert bounds.sgd_strongly_convex(4, 2, 0.5, 3) == 36


def test_a_bad_constant_is_named():
    with pytest.raises(ValueError, match="strong_convexity must be from 0 to smoothness"):
        bounds.strongly_convex(K, 1, 1, 2)
