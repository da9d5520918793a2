"""A status can be trusted, and the values reported with it belong together."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax import Status
from tests.common import key, quadratic, regression, squares


def alone(*args, **options):
    return gd.minimize(*args, **options)


def in_a_sweep(loss, start, *args, **options):
    return gd.sweep(loss, gd.Axis("start", [start] * 39 + [start + 1]), *args, **options)[3]


def under_jit(loss, start, *args, **options):
    return jax.jit(lambda start: gd.minimize(loss, start, *args, **options))(start)


@pytest.fixture(params=[alone, in_a_sweep, under_jit])
def solve(request):
    return request.param


def test_three_steps(solve):
    found = [solve(quadratic, 1.0, gd.GradientDescent(lr), steps=3, stop=()) for lr in (0.1, 0.5, 1)]
    np.testing.assert_allclose([result.params for result in found], [0.729, 0.125, 0], rtol=1e-6)
    assert all(result.status == Status.MAX_STEPS and result.steps == 3 for result in found)


def test_a_diverged_run_keeps_finite_params_and_never_wins():
    runs = gd.sweep(quadratic, 1.0, gd.GradientDescent(gd.Axis("lr", [3, 0.5])), steps=200)
    assert runs.status.tolist() == [Status.DIVERGED, Status.CONVERGED]
    assert np.isfinite(runs.params).all()
    assert runs.best().coords == {"lr": 0.5}
    with pytest.raises(ValueError, match="1 diverged"):
        runs.sel(lr=3).best()


@pytest.mark.parametrize(
    ("lr", "stop", "status"),
    [(2.1, gd.Plateau(5), Status.STALLED), (2, None, Status.MAX_STEPS), (1e-9, gd.StepSize(1e-6), Status.STALLED)],
)
def test_small_steps_and_plateaus_are_not_convergence(lr, stop, status):
    assert gd.minimize(quadratic, 1.0, gd.GradientDescent(lr), stop=stop, steps=300).status == status


def test_a_loss_that_ends_far_above_its_start_has_diverged(solve):
    result = solve(quadratic, 1.0, gd.GradientDescent(2.1), steps=60)
    assert result.status == Status.DIVERGED and np.isfinite(result.loss)


@pytest.mark.parametrize(("scale", "offset"), [(1e-8, 0), (1e8, 0), (1, 1e8)])
def test_the_default_stop_follows_the_scale_of_the_loss(scale, offset):
    def loss(x):
        return scale * quadratic(x) + offset

    slow = gd.minimize(loss, 1.0, gd.GradientDescent(1e-6 / scale), steps=100)
    assert slow.status != Status.CONVERGED
    solved = gd.minimize(loss, 1.0)
    assert abs(solved.params) < 1e-3 or (offset and solved.status != Status.CONVERGED)


def test_a_nan_gradient_ends_one_run_only():
    runs = gd.sweep(lambda x: jnp.sqrt(x * x), gd.Axis("x", [0, 1]), gd.GradientDescent(0.1), steps=3)
    assert runs.status.tolist() == [Status.NONFINITE, Status.MAX_STEPS] and runs.steps.tolist() == [0, 3]
    np.testing.assert_allclose(runs.params, [0, 0.7], rtol=1e-6)


@pytest.mark.parametrize("rule", [gd.GradientDescent(0.1), None])
def test_hopeless_problems(rule):
    for loss, start in ((quadratic, np.inf), (lambda x: x * jnp.nan, 1.0)):
        result = gd.minimize(loss, start, rule)
        assert (result.status, result.steps) == (Status.NONFINITE, 0)
    for unbounded in (lambda x: x, lambda x: -(x**2), lambda x: -jnp.log(x)):
        assert gd.minimize(unbounded, 1.0, rule).status != Status.CONVERGED


def test_running_out_of_precision_is_a_stall(solve):
    result = solve(lambda x: (x * x - 2) ** 2, 1.0, gd.GradientDescent(0.05), stop=gd.GradNorm(1e-12))
    assert result.status == Status.STALLED and result.steps < 300
    np.testing.assert_allclose(result.params, 1.4142135, rtol=3e-7)


def test_loss_and_aux_belong_to_the_params(solve):
    result = solve(lambda x: (quadratic(x), {"x": x}), 1.0, gd.GradientDescent(0.5), steps=1, has_aux=True)
    assert (result.params, result.loss, result.aux["x"], result.grad_norm) == (0.5, 0.125, 0.5, 0.5)


def test_keep_best(solve):
    result = solve(quadratic, 1.0, gd.GradientDescent(3), steps=1, keep="best")
    assert (result.params, result.loss) == (1, 0.5)


def test_history(solve):
    rule = gd.GradientDescent(0.5)
    history = solve(quadratic, 1.0, rule, steps=4, record_every=1, record_params=True, stop=gd.LossBelow(0.04)).history
    np.testing.assert_array_equal(history["loss"], [0.5, 0.125, 0.03125, np.nan, np.nan])
    np.testing.assert_array_equal(history["step"], [0, 1, 2, np.nan, np.nan])
    np.testing.assert_array_equal(history["params"][:3], [1, 0.5, 0.25])


def test_default_history_is_bounded_and_ends_at_the_last_step():
    result = gd.minimize(quadratic, 1.0, gd.GradientDescent(1e-6), steps=3_000_001, stop=())
    assert 20 < len(result.history["step"]) < 400
    assert (result.history["step"][-1], result.history["loss"][-1]) == (3_000_001, result.loss)
    assert gd.minimize(quadratic, 1.0, gd.GradientDescent(0.1), record_every=0).history == {}


def test_a_target_is_not_convergence():
    result = gd.minimize(quadratic, 1.0, gd.GradientDescent(0.5), stop=(gd.LossBelow(0.01), gd.GradNorm(1e-3)))
    assert (result.status, result.steps) == (Status.TARGET_REACHED, 3)
    assert "target 0.01" in str(result) and "tolerance 0.001" in str(result)


def test_a_bound_is_never_crossed(solve):
    def loss(x):
        return jnp.where(x < 2, jnp.nan, x - jnp.log(x))

    result = solve(loss, 5.0, gd.Constrained(gd.GradientDescent(10), gd.Box(2, np.inf)))
    assert (result.status, result.params) == (Status.CONVERGED, 2)


def test_loss_has_the_penalty_and_val_loss_does_not():
    data = regression()
    result = gd.minimize(squares, np.zeros(3), gd.Penalized(gd.Momentum(0.1), gd.L1(0.5)), data=data, val_data=data)
    assert result.status == Status.CONVERGED
    np.testing.assert_allclose(result.val_loss, squares(result.params, data), rtol=1e-5)
    np.testing.assert_allclose(result.loss, result.val_loss + 0.5 * abs(result.params).sum(), rtol=1e-5)


def test_a_look_ahead_is_not_the_answer():
    data = regression()
    result = gd.minimize(squares, np.zeros(3), gd.FastGradient(0.05), data=data, steps=7)
    loss, grad = jax.value_and_grad(squares)(result.params, data)
    np.testing.assert_allclose([result.loss, result.history["loss"][-1]], loss, rtol=1e-5)
    np.testing.assert_allclose(result.grad_norm, np.linalg.norm(grad), rtol=1e-4)


def test_early_stopping_keeps_the_best_validation_point():
    x, y = regression(40, 30)
    options = {"data": (x[:25], y[:25]), "val_data": (x[25:], y[25:] / 2), "batch_size": 5, "key": key()}
    result = gd.minimize(squares, np.zeros(30), gd.Adam(0.1), epochs=500, stop=gd.Plateau(3), keep="best", **options)
    assert result.status == Status.STALLED and np.isnan(result.grad_norm)
    assert (
        result.steps - 15 == int(result.kept_step) == result.history["step"][np.nanargmin(result.history["val_loss"])]
    )
    assert "val_loss had stopped improving" in str(result) and f"kept step {result.kept_step}" in str(result)
    np.testing.assert_allclose(result.val_loss, np.nanmin(result.history["val_loss"]), rtol=1e-5)


def test_a_noisy_run_converges_only_by_the_full_gradient():
    x, _ = regression()
    data = x, x @ np.ones(3, np.float32)
    options = {"data": data, "batch_size": 10, "key": key(), "stop": gd.GradNorm(1e-3)}
    result = gd.minimize(squares, np.zeros(3), gd.GradientDescent(0.1), **options)
    assert result.status == Status.CONVERGED
    assert np.linalg.norm(jax.grad(squares)(result.params, data)) <= 1e-3


def test_an_easy_first_batch_is_not_divergence(solve):
    targets = np.float32([0] * 99 + [1e3])
    options = {"data": targets, "batch_size": 1, "sampling": "ordered", "steps": 10}
    result = solve(lambda x, y: jnp.mean((x - y) ** 2), 0.0, gd.GradientDescent(0.01), **options)
    assert result.status == Status.MAX_STEPS


def test_a_criterion_of_the_users_own():
    class Below(gd.Criterion):
        status = Status.TARGET_REACHED
        bound: float

        def fires(self, reading):
            return reading.params < self.bound

    assert gd.minimize(quadratic, 1.0, gd.GradientDescent(0.5), stop=Below(0.2)).params == 0.125


@pytest.mark.parametrize(("scale", "stop"), [(1e20, None), (1e-25, gd.GradNorm(1e-30))])
def test_a_gradients_norm_neither_overflows_nor_underflows(scale, stop):
    result = gd.minimize(lambda x: scale * quadratic(x - 3), np.ones(2), stop=stop)
    np.testing.assert_allclose(result.params, 3, rtol=1e-4)


def test_a_search_continues_from_its_answer():
    def rosenbrock(p, end=1.0):
        return 100 * (p[1] - p[0] ** 2) ** 2 + (end - p[0]) ** 2

    for steps in range(5, 12):
        first = gd.minimize(rosenbrock, np.array([-1.2, 1]), steps=steps)
        assert gd.minimize(rosenbrock, first.params, state=first.state, steps=0).loss == first.loss
    spent = gd.minimize(lambda p: rosenbrock(p, 1.1), first.params, state=first.state, stop=gd.GradNorm(0))
    moved = gd.minimize(lambda p: rosenbrock(p, 2.0), spent.params, state=spent.state)
    np.testing.assert_allclose(moved.params, [2, 4], rtol=1e-3)
