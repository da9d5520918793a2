"""`constraints=` finds the points and multipliers of closed forms and of SciPy, and says truly how it ended."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import gdjax as gd

RNG = np.random.default_rng(0)
FACTORS = RNG.normal(size=(40, 20)) * np.geomspace(0.01, 0.1, 20)
COVARIANCE, RETURNS = FACTORS.T @ FACTORS, np.linspace(0.02, 0.15, 20)


def risk(weights):
    return weights @ jnp.asarray(COVARIANCE, weights.dtype) @ weights


def best_portfolio(limit):
    conditions = [
        {"type": "eq", "fun": lambda w: w.sum() - 1, "jac": np.ones_like},
        {"type": "ineq", "fun": lambda w: limit - w @ COVARIANCE @ w, "jac": lambda w: -2 * COVARIANCE @ w},
    ]
    options = {"bounds": [(0, 0.3)] * 20, "constraints": conditions, "options": {"ftol": 1e-15, "maxiter": 1000}}
    return scipy.optimize.minimize(lambda w: -RETURNS @ w, np.full(20, 0.05), jac=lambda w: -RETURNS, **options)


def test_a_frontier_in_float32_with_its_prices_and_its_impossible_end(tmp_path):
    limits = [1e-5, 0.003, 0.02, 10]
    constraints = [gd.Box(0, 0.3), gd.Equal(jnp.sum, 1), gd.AtMost(risk, gd.Axis("risk", limits))]

    def frontier(steps):
        options = {"constraints": constraints, "steps": steps, "checkpoint": tmp_path / "job"}
        return gd.sweep(lambda w: -np.float32(RETURNS) @ w, np.zeros(20, np.float32), **options)

    assert not frontier(12).success[:3].any()
    runs = frontier(10_000)
    assert runs.status.tolist() == [gd.Status.INFEASIBLE] + [gd.Status.CONVERGED] * 3
    assert runs.multipliers[0] is None and runs.violation[0] > 1e-4 and (runs.violation[1:] < 1e-5).all()
    for run, limit in list(zip(runs, limits))[1:]:
        wanted = best_portfolio(limit)
        price = (best_portfolio(limit * 0.999).fun - best_portfolio(limit * 1.001).fun) / (0.002 * limit)
        np.testing.assert_allclose(run.params, wanted.x, atol=2e-4)
        assert run.multipliers[2] == pytest.approx(price, rel=2e-3, abs=1e-9)
    assert runs.best().coords == {"risk": 10} and "violation" in repr(runs[0])
    runs.save(tmp_path / "runs")
    np.testing.assert_array_equal(gd.load(tmp_path / "runs").multipliers[2], runs.multipliers[2])
    np.testing.assert_allclose(runs.rerun(1).params, runs[1].params, atol=2e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_any_units_and_starts(dtype):
    """The nearest point of a circle to (3, 4), which a line cuts off at (0.8, 0.6); or misses, or leaves alone."""

    def solve(start, worth, units, measure, edge):
        def circle(x):
            return measure * jnp.sum((x / units) ** 2)

        constraints = [gd.Equal(circle, measure), gd.AtLeast(lambda x: x[0] / units[0] / measure, edge / measure)]
        target = jnp.array([3, 4], dtype)
        result = gd.minimize(
            lambda x: worth * jnp.sum((x / units - target) ** 2), start * units, constraints=constraints, record_every=0
        )
        prices = jnp.stack(result.multipliers) * jnp.stack([measure, 1 / measure]) / worth
        return result.status, result.params / units, prices

    rng, count = np.random.default_rng(1), 48
    starts = np.array([[3, 4], [0, 0], [1, 0], [30, 200]])[np.arange(count) % 4]  # the first is the loss's minimum
    edges = np.array([0.8, 2, -5])[np.arange(count) % 3]
    scales = [10 ** rng.uniform(-size, size, shape) for size, shape in [(8, count), (3, (count, 2)), (6, count)]]
    with jax.enable_x64(dtype is np.float64):
        status, x, prices = map(np.asarray, jax.jit(jax.vmap(solve))(*map(dtype, (starts, *scales, edges))))
    np.testing.assert_array_equal(status, np.where(edges == 2, gd.Status.INFEASIBLE, gd.Status.CONVERGED))
    digits = np.finfo(dtype).eps ** 0.5
    for edge, point, price in [(0.8, [0.8, 0.6], [17 / 3, 14 / 3]), (-5, [0.6, 0.8], [4, 0])]:
        assert abs(x[edges == edge] - point).max() < digits and abs(prices[edges == edge] - price).max() < 100 * digits


@pytest.mark.usefixtures("x64")
def test_least_squares_with_data_a_frozen_leaf_and_its_derivative():
    inputs, targets, rows = RNG.normal(size=(30, 4)), RNG.normal(size=30), RNG.normal(size=(2, 4))

    def solve(limits):
        loss = gd.SumOfSquares(lambda p, batch: batch[0] @ p["w"] + p["b"] - batch[1])
        start, rule = {"w": np.zeros(4), "b": 0.5, "ids": np.arange(3)}, gd.Frozen(gd.LevenbergMarquardt(), {"b": True})
        constraints = [gd.Equal(lambda p: rows @ p["w"], limits), gd.AtMost(lambda p: jnp.linalg.norm(p["w"]), 100)]
        options = {"data": (inputs, targets), "reduction": "sum", "record_every": 0, "diff": "implicit"}
        result = gd.minimize(loss, start, rule, constraints=constraints, **options)
        return jnp.concatenate([result.params["w"], result.multipliers[0]]), result.status

    system = np.block([[2 * inputs.T @ inputs, rows.T], [rows, np.zeros((2, 2))]])
    limits, change = np.array([1.0, -2.0]), np.array([0.3, 0.7])
    found, derivative, status = jax.jit(lambda: jax.jvp(solve, (limits,), (change,), has_aux=True))()
    assert status == gd.Status.CONVERGED
    np.testing.assert_allclose(found, np.linalg.solve(system, np.r_[2 * inputs.T @ (targets - 0.5), limits]), rtol=1e-7)
    np.testing.assert_allclose(derivative, np.linalg.solve(system, np.r_[np.zeros(4), change]), rtol=1e-7)


@pytest.mark.usefixtures("x64")
def test_sets_join_the_conditions_under_the_default_rule():
    def loss(w):
        return -RETURNS @ w

    options = {"constraints": [gd.Simplex(cap=0.3), gd.Ball(5), gd.AtMost(risk, 0.02)], "record_every": 0}
    first = gd.minimize(loss, np.zeros(20), steps=20, **options)
    result = gd.minimize(loss, first.params, state=first.state, **options)
    assert (first.status, result.status) == (gd.Status.MAX_STEPS, gd.Status.CONVERGED)
    np.testing.assert_allclose(result.params, best_portfolio(0.02).x, atol=1e-6)


def test_restarts_on_a_circle_find_its_two_minima():
    starts = gd.Axis("start", np.float32([[0, 0], [2, 0.1], [-1, 3], [0, 1]]))  # the first and last are stationary
    runs = gd.sweep(lambda x: x[1] ** 2 - x[0] ** 2, starts, constraints=[gd.Equal(lambda x: x @ x, 1)])
    assert runs.success.all() and sorted(round(float(m.params[0]), 4) for m in runs.minima()) == [-1, 1]
    with pytest.raises(ValueError, match="constraints that have multipliers"):
        runs.uncertainty(reduction="sum")


def test_no_criterion_ends_a_run_that_breaks_its_constraints():
    limit, stop = gd.Axis("limit", [3, -1]), (gd.LossBelow(100), gd.GradNorm(1e9), gd.Plateau(1))
    runs = gd.sweep(lambda x: x**2, 0.1, constraints=gd.Equal(jnp.exp, limit), stop=stop, check_every=3)
    assert runs.success.tolist() == [True, False] and runs.params[0] == pytest.approx(np.log(3), rel=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"constraints": [{"type": "eq", "fun": jnp.sum}]}, r"constraints\[0\] must be an Equal"),
        ({"constraints": [gd.L1(1)]}, "must be an Equal"),
        ({"constraints": [gd.Equal(lambda p: p["x"].sum() > 1)]}, "must return real numbers"),
        ({"constraints": [gd.AtMost(lambda p: p["x"], np.ones(3))]}, r"limit has shape \(3,\)"),
        ({"constraints": [gd.Equal(lambda p: p["x"][p["ids"]])]}, "does not train"),
        ({"constraints": [gd.Simplex(cap=0.1)], "rule": gd.Armijo()}, "cannot add up"),
        ({"constraints": [gd.Equal(jnp.sum)], "rule": gd.Adam(0.1)}, "Adam cannot be combined with Equal"),
        ({"constraints": [gd.Equal(jnp.sum)], "keep": "best"}, "break the constraints"),
    ],
)
def test_bad_constraints_are_refused_with_the_reason(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gd.minimize(lambda p: p["x"] @ p["x"], {"x": np.ones(2), "ids": np.arange(1)}, **options)


def test_a_run_that_is_cut_short_cannot_win_by_breaking_a_constraint():
    limit = [gd.AtLeast(jnp.sum, 2.0)]
    runs = gd.sweep(lambda x: x @ x, np.zeros(2), constraints=limit, steps=gd.Axis("steps", [1, 1000]))
    assert runs.loss[0] < runs.loss[1] and runs.best_setting() == {"steps": 1000}
