"""The default stop must pass at a minimum and nowhere else, whatever the dtype and the scale of the loss."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax import Status, problems

TABLES = Path(__file__).parents[3] / "shared" / "data" / "tables"
SCALES = [1e-8, 1.0, 1e8]


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    with jax.enable_x64(request.param == np.float64):
        yield request.param


def q(x, scale, offset):
    return offset + scale * 0.5 * jnp.sum(x**2)


def solve_q(rule, dtype, scale=1, offset=0):
    return gd.minimize(q, np.ones(1, dtype), rule, args={"scale": dtype(scale), "offset": dtype(offset)})


def rosenbrock(x, scale):
    return scale * (100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2)


def squares(w, rows, scale=1.0):
    return scale * jnp.mean((rows[0] @ w - rows[1]) ** 2)


def regression(noise):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 5))
    y = x @ np.array([3, -2, 1, 0.5, 0]) + noise * rng.normal(size=100)
    return (x, y), np.linalg.lstsq(x, y)[0]


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-8, 0), (1e8, 0), (1, 1e8), (1e-8, 1)])
def test_the_default_rule_converges_on_q(dtype, scale, offset):
    result = solve_q(gd.LBFGS(), dtype, scale, offset)
    assert result.status == Status.CONVERGED and abs(result.params) < np.finfo(dtype).eps ** 0.5


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-8, 0), (1e8, 0), (1, 1e8), (1e-4, 1)])
def test_gradient_descent_on_q_converges_only_if_it_arrives(dtype, scale, offset):
    for pace, arrives in [(0.5, True), (0.01, True), (1e-5, False), (1e-9, False), (0, False), (2, False)]:
        result = solve_q(gd.GradientDescent(pace / scale), dtype, scale, offset)
        assert (result.status == Status.CONVERGED) == arrives == (abs(result.params) < 2e-5), pace


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("start", [(-1.2, 1), (1, 1), (100, 100), (-30, 40)])
def test_a_steep_start_does_not_make_a_valley_look_flat(dtype, scale, start):
    result = gd.minimize(rosenbrock, np.array(start, dtype), args={"scale": dtype(scale)})
    assert result.status == Status.CONVERGED
    np.testing.assert_allclose(result.params, 1, atol=10 * np.finfo(dtype).eps ** 0.5)


@pytest.mark.parametrize("scale", SCALES)
def test_lennard_jones_from_normal_starts(dtype, scale):
    energy = problems.lennard_jones(13).loss
    starts = np.random.default_rng(0).normal(size=(16, 13, 3)).astype(dtype)
    runs = gd.sweep(lambda x, s: s * energy(x), gd.Axis("start", starts), args={"s": dtype(scale)}, record_every=0)
    assert np.all(runs.status == Status.CONVERGED) and np.median(runs.steps) < 250
    assert np.max(runs.grad_norm) / scale < 30 * np.finfo(dtype).eps ** 0.5


@pytest.mark.parametrize("rule", [gd.LBFGS(), gd.GradientDescent(0.1), gd.Momentum(0.1), gd.Adam(0.01)], ids=repr)
def test_least_squares_converges_whatever_the_residual(dtype, rule):
    for noise in (0, 1e-3, 1, 30):
        data, best = regression(noise)
        result = gd.minimize(squares, np.zeros(5, dtype), rule, data=data)
        assert result.status == Status.CONVERGED, noise
        np.testing.assert_allclose(result.params, best, atol=2 * np.finfo(dtype).eps ** 0.5)


def test_momentum_converges_on_a_large_loss_though_it_jitters():
    data, best = regression(0)
    result = gd.minimize(squares, np.zeros(5), gd.Momentum(1e-7), data=data, args={"scale": 1e6})
    assert result.status == Status.CONVERGED and result.steps < 2000
    np.testing.assert_allclose(result.params, best, atol=1e-5)


@pytest.mark.parametrize("noise", [0, 1])
def test_a_solution_is_recognized_when_it_is_the_start(dtype, noise):
    (data, _), params = regression(noise), np.zeros(5, dtype)
    for _ in range(3):
        result = gd.minimize(squares, params, gd.LBFGS(), data=data)
        assert result.status == Status.CONVERGED
        params = result.params


@pytest.mark.parametrize("rule", [gd.LBFGS(), gd.Momentum(1)], ids=repr)
def test_logistic_regression(dtype, rule):
    (x, y), _ = regression(3)
    margins = (x * np.sign(y)[:, None]).astype(dtype)
    result = gd.minimize(lambda w: jnp.mean(jax.nn.softplus(-margins @ w)), np.zeros(5, dtype), rule)
    assert result.status == Status.CONVERGED and result.grad_norm < np.finfo(dtype).eps ** 0.6


@pytest.mark.parametrize("rule", [gd.LBFGS(), gd.GradientDescent(0.1)], ids=repr)
@pytest.mark.parametrize(
    "loss", [lambda x: -x, lambda x: -jnp.log(x), lambda x: 1e-8 * (x - 1), lambda x: abs(x - 0.3) + x / 7], ids="abcd"
)
def test_a_loss_without_a_stationary_point_never_converges(rule, loss):
    assert gd.minimize(loss, 1.0, rule).status != Status.CONVERGED


@pytest.mark.skipif(not TABLES.is_dir(), reason="needs the wine and Longley tables")
@pytest.mark.parametrize("name", ["winequality-red.csv", "winequality-white.csv", "Longley.dat"])
def test_unscaled_tables_converge_in_float64_and_claim_no_more_than_they_reach(dtype, name):
    if name.endswith(".csv"):
        *columns, y = np.loadtxt(TABLES / name, delimiter=";", skiprows=1).T
    else:
        y, *columns = np.loadtxt(TABLES / name, skiprows=60).T
    x = np.stack([np.ones_like(y), *columns], axis=1)
    best = np.linalg.lstsq(x, y)[0]
    result = gd.minimize(squares, np.zeros(len(best), dtype), data=(x, y))
    found, least = (np.mean((x @ np.asarray(w, np.float64) - y) ** 2) for w in (result.params, best))
    rounding = np.mean((abs(x) @ np.spacing(abs(best).astype(dtype))) ** 2)  # what an ulp of each parameter can cost
    assert result.status in (Status.STALLED, Status.CONVERGED)
    assert result.status == Status.STALLED or found < least * (1 + 1e-6) + 4 * rounding
    if dtype == np.float64:
        assert result.status == Status.CONVERGED
        np.testing.assert_allclose(result.params, best, rtol=1e-6)


@pytest.mark.parametrize("rule", [gd.LevenbergMarquardt(), gd.LBFGS()])
def test_a_loss_that_underflows_proves_nothing(rule):
    times, units = np.linspace(0, 5, 30, dtype=np.float32), np.float32([1, 1e-12, 1e-18, 1e-19, 1e-20])
    data = gd.Axis.stacked("unit", np.outer(units, 2 * np.exp(-times / 1.5) + 0.01 * np.cos(9 * times)))
    starts = gd.Axis("start", np.column_stack([units, np.ones(5)]), dim="unit")
    runs = gd.sweep(gd.SumOfSquares(lambda p, y: p[0] * jnp.exp(-times / p[1]) - y), starts, rule, data=data)
    assert runs.success[:2].all()
    np.testing.assert_allclose(runs.params[runs.success, 1], runs.params[0, 1], rtol=1e-3)
