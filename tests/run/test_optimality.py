"""CONVERGED is a local minimum, in any units and through every way of running."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.optimize import least_squares

import gdjax as gd
from gdjax import Status

pytestmark = pytest.mark.usefixtures("lenient")


def squares(w, rows):
    return jnp.mean((rows[0] @ w - rows[1]) ** 2)


def excess(x, y, w):
    """Each fit's loss over the least, in float64."""
    x, y = np.float64(x), np.float64(y)
    even = x / abs(x).max(axis=1, keepdims=True)
    least = [np.mean((a @ np.linalg.lstsq(a, b)[0] - b) ** 2) for a, b in zip(even, y)]
    return np.mean((np.einsum("frc,fc->fr", x, np.float64(w)) - y) ** 2, axis=1) / least


def regressions(count, rows, columns, seed=0):
    """Columns in units from 1e-8 to 1e6, some nearly collinear."""
    rng = np.random.default_rng(seed)
    z = rng.normal(size=(count, rows, columns))
    z += 10 ** rng.uniform(-2, 1.5, (count, 1, 1)) * rng.normal(size=(count, rows, 1))
    y = np.einsum("frc,fc->fr", z, rng.normal(size=(count, columns)))
    y += 10 ** rng.uniform(-2, 0, (count, 1)) * rng.normal(size=y.shape)
    return np.float32(z * 10 ** rng.uniform(-8, 6, (count, 1, columns))), np.float32(y)


@pytest.mark.parametrize(("count", "rows", "columns"), [(2000, 40, 4), (6, 200, 70)])
def test_float32_least_squares_in_any_units(count, rows, columns):
    x, y = regressions(count, rows, columns)
    runs = gd.sweep(squares, np.zeros(columns), data=gd.Axis.stacked("fit", (x, y)), record_every=0)
    found = excess(x, y, runs.params)
    assert found.max() < 1.01
    assert np.mean(runs.status[found < 1 + 1e-5] == Status.CONVERGED) > 0.98


@pytest.mark.parametrize("rule", [gd.Adam(0.05), gd.GradientDescent(1e-3), gd.Armijo()], ids=repr)
def test_other_rules_claim_only_what_they_reach(rule):
    x, y = regressions(200, 40, 3)
    x[:50] /= x[:50].std(axis=1, keepdims=True)
    runs = gd.sweep(squares, np.zeros(3), rule, data=gd.Axis.stacked("fit", (x, y)), steps=5000, record_every=0)
    converged = runs.status == Status.CONVERGED
    assert converged.any() and excess(x, y, runs.params)[converged].max() < 1.001


def decay(p, t, xp=jnp):
    return p[0] * xp.exp(-p[1] * t) + p[2]


def test_a_change_of_units_changes_no_status_wrongly():
    """One fit from one start, in 500 systems of units for its loss and its parameters."""
    rng, t = np.random.default_rng(1), np.linspace(0, 4, 30)
    y = decay([2, 1.5, 0.3], t, np) + 0.02 * rng.normal(size=30)
    best = least_squares(lambda p: decay(p, t, np) - y, [2, 1.5, 0.3]).x
    units = np.float32(10 ** rng.uniform(-7, 7, (500, 4)))

    def solve(units):
        def loss(p):
            return units[3] * jnp.sum((decay(p / units[:3], t) - y) ** 2)

        result = gd.minimize(loss, np.float32([1, 1, 0.1]) * units[:3], steps=1000, record_every=0)
        return result.params / units[:3], result.status

    params, status = jax.jit(jax.vmap(solve))(units)
    right = np.isclose(params, best, rtol=2e-3).all(axis=1)
    assert np.mean(right) > 0.98
    np.testing.assert_array_equal(status == Status.CONVERGED, right)


NO_MINIMA = {
    "maximum": (lambda p: jnp.cos(p[0]) + p[1] ** 2, [0, 0]),
    "maximum under a constant": (lambda p: 1e9 + jnp.cos(p[0]) + p[1] ** 2, [0, 0]),
    "saddle off the axes": (lambda p: (p[0] * p[1] - 3) ** 2, [0, 0]),
    "saddle in small units": (lambda p: (p[0] * 1e9 - 1) ** 2 + jnp.cos(p[1] * 1e-9), [1e-9, 0]),
    "flat maximum": (lambda p: 1 - p[0] ** 4 + p[0] ** 6 + p[1] ** 2, [0, 0]),
    "inflection": (lambda p: 1 + (p[0] - 1) ** 3 + (p[0] - 1) ** 4 + p[1] ** 2, [1, 0]),
    "beside an inflection": (lambda p: 1 + (p[0] - 1) ** 3 + (p[0] - 1) ** 4 + p[1] ** 2, [1.0001, 0]),
    "saddle of the third order": (lambda p: (p[0] * p[1] * p[2] - 1) ** 2, [0, 0, 0]),
    "inflection off the axes": (lambda p: (p[0] - p[1]) ** 2 + p[0] ** 3 + p[0] ** 4, [0, 0]),
    "narrow dip along a flat line": (lambda p: (p.prod() - 1) ** 2 + 0.1 * jnp.sum(jnp.diff(p) ** 2), [0, 0, 0]),
    "saddle among many": (lambda p: jnp.sum(np.arange(1, 200) * p[1:] ** 2) + jnp.cos(p[0]), [0] * 200),
    "plateau of a rate": (lambda p: (jnp.exp(-p[0]) - 0.5) ** 2 + p[1] ** 2, [1e4, 0]),
}


@pytest.mark.parametrize("name", NO_MINIMA)
def test_a_stationary_point_that_is_no_minimum(name):
    loss, start = NO_MINIMA[name]
    assert gd.minimize(loss, np.float32(start), gd.GradientDescent(0.0), steps=100).status == Status.STALLED


@pytest.mark.parametrize(
    ("name", "least"),
    [("maximum", -1), ("saddle off the axes", 0), ("saddle among many", -1), ("plateau of a rate", 0)],
)
def test_the_default_rule_leaves_it(name, least):
    result = gd.minimize(NO_MINIMA[name][0], np.float32(NO_MINIMA[name][1]))
    assert result.status == Status.CONVERGED and abs(result.loss - least) < 1e-5


def test_two_components_that_start_alike_are_told_apart():
    """While they are alike, moving weight between them is exactly flat, beside a direction that curves down."""
    t, rng = np.linspace(0, 5, 60), np.random.default_rng(0)
    fast, slow = rng.uniform(1.5, 4, (100, 1)), rng.uniform(0.05, 0.3, (100, 1))

    def loss(p, y):
        return jnp.mean((p[0] * jnp.exp(-p[1] * t) + p[2] * jnp.exp(-p[3] * t) - y) ** 2)

    runs = gd.sweep(loss, np.ones(4), data=gd.Axis.stacked("y", 2 * np.exp(-fast * t) + np.exp(-slow * t)))
    converged = runs.status == Status.CONVERGED
    assert converged.mean() > 0.95 and runs.loss[converged].max() < 1e-10


def test_a_factorization_from_ones_reaches_its_rank():
    rng = np.random.default_rng(0)
    targets = gd.Axis.stacked("target", rng.normal(size=(32, 6, 3)) @ rng.normal(size=(32, 3, 5)))
    runs = gd.sweep(lambda p, a: jnp.mean((p[:6] @ p[6:].T - a) ** 2), np.ones((11, 3)), data=targets)
    converged = runs.status == Status.CONVERGED
    assert converged.mean() > 0.9 and runs.loss[converged].max() < 1e-8


def test_the_far_tail_of_a_well_is_no_minimum():
    assert gd.minimize(lambda x: 1 - jnp.exp(-((x - 1234) ** 2)), 1.0).status == Status.STALLED


@jax.custom_vjp
def cube(x):
    return x**3


cube.defvjp(lambda x: (cube(x), x), lambda x, g: (3 * x * x * g,))

MINIMA = {
    "quartic": (lambda p: jnp.sum(p**4), [1, -2], 0),
    "squared norm": (lambda p: jnp.linalg.norm(p) ** 2 + p[0] ** 2, [1, -2], 0),
    "ring": (lambda p: (p @ p - 4) ** 2 + 1, [1, 0.3], 1),
    "unused parameter": (lambda p: (p[0] - 3) ** 2 + 1, [1, 0], 1),
    "repeated column": (lambda p: (p[0] + p[1] - 3) ** 2 + (p[0] + p[1] - 1) ** 2, [0.2, 0.1], 2),
    "custom derivative": (lambda p: jnp.sum((cube(p) - 8) ** 2) + 1, [1, 3], 1),
    "complex": (lambda p: jnp.sum(abs(p - (1 + 2j)) ** 2) + 1, [0j, 1j], 1),
    "many, half unused": (lambda p: jnp.sum(np.arange(100) * (p[:100] - 1) ** 2) + 1, [0.5] * 200, 1),
}


@pytest.mark.parametrize("name", MINIMA)
def test_an_awkward_minimum_is_recognized(name):
    loss, start, least = MINIMA[name]
    result = gd.minimize(loss, np.array(start) * 1.0)
    assert result.status == Status.CONVERGED and abs(result.loss - least) < 1e-5


def test_descent_converges_on_a_minimum_where_the_gradient_is_nan():
    result = gd.minimize(lambda p: jnp.linalg.norm(p) ** 2, np.array([1.0, -2.0]), gd.GradientDescent(0.1))
    assert result.status == Status.CONVERGED and result.loss < 1e-10


def test_a_maximum_along_a_constraint_is_left():
    """The slope at (1, 0) points straight out of the ball, but the loss falls along its rim."""
    rule = gd.Constrained(gd.Armijo(), gd.Ball(1.0))
    result = gd.minimize(lambda p: -(p[0] ** 2) - 2 * p[1] ** 2, np.array([1.0, 0.0]), rule)
    assert result.status == Status.CONVERGED and abs(result.loss + 2) < 1e-5


def double_wells(p):
    return jnp.sum((p**2 - 1) ** 2) + 1


def test_runs_that_are_sent_on_keep_their_own_steps_and_history():
    """Starts on an axis come to a saddle first, each at its own step."""
    starts = np.random.default_rng(0).normal(size=(150, 2)) * (np.arange(150)[:, None] % 3 != np.arange(2))
    runs = gd.sweep(double_wells, gd.Axis("start", starts), record_every=1, steps=200)
    assert np.all(runs.status == Status.CONVERGED)
    np.testing.assert_allclose(abs(runs.params), 1, rtol=1e-3)
    curves = runs.history["loss"]
    np.testing.assert_array_equal(np.isfinite(curves).sum(axis=1), runs.steps + 1)
    assert np.nanmax(np.diff(curves)) < 1e-3
    for index in (0, 1, 2, 77):
        again = runs.rerun(index)
        np.testing.assert_array_equal(again.history["loss"], curves[index])
        np.testing.assert_array_equal(again.params, runs.params[index])


def test_a_traced_run_that_is_sent_on_has_a_whole_history():
    result = jax.jit(lambda p: gd.minimize(double_wells, p, record_every=1, steps=100))(jnp.array([0.3, 0.0]))
    curve = np.asarray(result.history["loss"])[: result.steps + 1]
    assert result.status == Status.CONVERGED
    np.testing.assert_allclose(curve[[0, -1]], [0.91**2 + 2, 1], rtol=1e-5)
    assert np.diff(curve).max() < 1e-3 and np.isclose(curve, 2).any()


def test_streamed_data_is_tested_by_passes():
    y = np.random.default_rng(0).normal(3, 1, 600)
    weights = np.arange(600) % 3

    def loss(p, rows):
        return jnp.sum(rows[1] * (p[0] * p[1] - rows[0]) ** 2) / jnp.sum(rows[1])

    starts = gd.Axis("start", np.array([[0.0, 0.0], [1.0, 2.0]]))
    runs = gd.sweep(loss, starts, data=gd.Stream((y, weights)), chunk_size=128)
    assert np.all(runs.status == Status.CONVERGED)
    np.testing.assert_allclose(runs.params.prod(axis=1), np.average(y, weights=weights), rtol=1e-4)


def test_a_minibatch_run_is_tested_on_all_the_rows():
    x = np.random.default_rng(0).normal(size=(60, 2))
    options = {"batch_size": 10, "key": jax.random.key(0), "stop": gd.Stationary(), "epochs": 200}
    exact, noisy = (
        gd.minimize(squares, np.zeros(2), gd.GradientDescent(0.1), data=(x, x @ [1, 2] + noise * x[::-1, 0]), **options)
        for noise in (0, 1)
    )
    assert (exact.status, noisy.status) == (Status.CONVERGED, Status.MAX_STEPS)
    np.testing.assert_allclose(exact.params, [1, 2], rtol=1e-4)


def test_divergence_has_no_units():
    """Rates over 2 / curvature diverge, and a lower one never does."""
    scales = gd.Axis("scale", 10.0 ** np.arange(-20, 21, 5))
    for pace, status in [(2.2, Status.DIVERGED), (1.99, Status.MAX_STEPS)]:
        for scale in scales.labels:
            rule = gd.GradientDescent(pace / scale)
            result = gd.minimize(lambda x, s: s * x**2 / 2, 1.0, rule, args={"s": np.float32(scale)}, steps=50)
            assert result.status == status, scale


def test_a_run_that_keeps_its_best_point_can_still_diverge():
    result = gd.minimize(lambda x: x**2 / 2, 1.0, gd.GradientDescent(3), steps=10, keep="best")
    assert (result.status, result.params) == (Status.DIVERGED, 1)


def test_jitter_about_a_minimum_of_0_is_not_divergence():
    result = gd.minimize(lambda x: (x - 3) ** 2, 3.000001, optax.sign_sgd(1e-3), steps=101)
    assert result.loss > 1e-8 and result.status == Status.MAX_STEPS


def test_step_size_waits_for_a_warm_up():
    rule = gd.GradientDescent(gd.Warmup(0.5, 1000))
    result = gd.minimize(lambda x: (x - 4) ** 2 / 2, 0.0, rule, stop=gd.StepSize(1e-2))
    assert result.status == Status.STALLED and abs(result.params - 4) < 0.3


def test_a_printed_status_says_what_to_try():
    result = gd.minimize(lambda x: x**2, 1.0, gd.GradientDescent(1e-3), steps=5)
    assert "raise steps" in str(result)
