"""Newton and Levenberg-Marquardt, against SciPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special

import gdjax as gd

LM, NEWTON, CONVERGED = gd.LevenbergMarquardt(), gd.Newton(), gd.Status.CONVERGED
both = pytest.mark.parametrize("rule", [LM, NEWTON], ids=["LM", "Newton"])
T = np.linspace(0, 4, 12)
Y = 3 * np.exp(-0.7 * T) + 0.4 + 0.03 * np.sin(9 * T)


def decay(p, y=Y):
    return p[0] * jnp.exp(-p[1] * T.astype(p.dtype)) + p[2] - y


def scipy_fit(y=Y, **options):
    tight = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15, "jac": "cs"}
    return optimize.least_squares(lambda p: p[0] * np.exp(-p[1] * T) + p[2] - y, np.ones(3), **tight, **options).x


@both
def test_bounded_fits_in_float32_are_the_same_in_any_units(rule):
    rng = np.random.default_rng(0)
    units = np.float32(10.0 ** rng.uniform(-5, 5, (40, 4)))
    highest = np.where(np.arange(40)[:, None] % 2, [9, 1.0, 9], 9)  # holds the rate in every other fit

    def residuals(p, unit):
        return unit[3] * decay(p / unit[:3], np.float32(3 * np.exp(-1.3 * T) + Y / 8))

    given = {"unit": units, "start": units[:, :3] / 2, "hi": np.float32(highest * units[:, :3])}
    unit, start, hi = (gd.Axis.stacked(name, values, dim="fit") for name, values in given.items())
    runs = gd.sweep(gd.SumOfSquares(residuals), start, gd.Constrained(rule, gd.Box(0, hi)), args={"unit": unit})
    assert (runs.status == CONVERGED).all() and runs.steps.max() <= 25
    for first in range(2):
        expected = scipy_fit(3 * np.exp(-1.3 * T) + Y / 8, bounds=(-1e-9, highest[first] + 1e-12))
        found = (runs.params / units[:, :3])[first::2]
        np.testing.assert_allclose(found, np.broadcast_to(expected, found.shape), atol=2e-4)


def test_newton_fits_an_unscaled_logit_in_a_few_steps_and_resumes(x64, tmp_path):
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(200), rng.normal([50, 4e4, 0], [10, 1e4, 1e-3], (200, 3))]
    y = 1.0 * (rng.random(200) < special.expit(x @ [-3, 0.02, 5e-5, 800]))
    best = np.zeros(4)
    for _ in range(12):
        p = special.expit(x @ best)
        best += np.linalg.solve(x.T * (p * (1 - p)) @ x, x.T @ (y - p))

    def loss(w):
        return jnp.sum(jnp.logaddexp(0, x @ w) - y * (x @ w))

    result = gd.minimize(loss, np.zeros(4), NEWTON)
    assert result.status == CONVERGED and result.steps <= 7
    np.testing.assert_allclose(result.params, best, rtol=1e-9)
    gd.sweep(loss, np.zeros(4), NEWTON, steps=2).save(tmp_path / "half.gdjax")
    half = gd.load(tmp_path / "half.gdjax").best()
    resumed = gd.minimize(loss, half.params, NEWTON, state=half.state)
    assert resumed.status == CONVERGED and resumed.steps < result.steps


def test_no_saddle_or_inflection_is_taken_for_a_minimum(x64):
    def loss(p):  # x^3 + x^4 has an inflection at 0, and the saddles at y = 0 have no slope to leave by
        return 1 + p[0] ** 3 + p[0] ** 4 + (p[1] ** 2 - 1) ** 2

    runs = gd.sweep(loss, gd.Axis.stacked("start", np.array([[1.0, 0], [1, 2], [0, 0], [-3, 0.1]])), NEWTON)
    assert (runs.status == CONVERGED).all()
    np.testing.assert_allclose(abs(runs.params), [[0.75, 1]] * 4, atol=1e-6)
    # The Jacobian has full rank at 0, and Gauss-Newton's model does not show that the loss curves down there.
    ridge = gd.SumOfSquares(lambda p: jnp.array([p[0], 1 - 2 * p[0] ** 2, jnp.exp(p[1]) - 2]))
    np.testing.assert_allclose(abs(gd.minimize(ridge, np.zeros(2), LM).params), [0.375**0.5, np.log(2)], atol=1e-6)


@both
@pytest.mark.parametrize("size", [5, 150])
def test_a_ridge_with_frozen_and_bounded_entries(rule, size, x64):
    rng = np.random.default_rng(0)
    units, b = 10.0 ** rng.uniform(-3, 3, size), rng.normal(size=200)
    a, frozen = rng.normal(size=(200, size)) * units, np.arange(size) == 1
    rule = gd.Frozen(gd.Penalized(gd.Constrained(rule, gd.Box(0)), gd.L2(2 * units**2)), {"w": frozen, "c": True})
    start = {"w": 1.0 * frozen / units, "c": 2.0}
    result = gd.minimize(gd.SumOfSquares(lambda p: a @ p["w"] - p["c"] * b), start, rule)
    stacked = np.vstack([(a / units)[:, ~frozen], np.eye(size - 1)])
    expected = optimize.nnls(stacked, np.r_[2 * b - a @ start["w"], np.zeros(size - 1)])[0]
    assert result.status == CONVERGED and result.steps <= 30 and result.params["w"][1] == start["w"][1]
    np.testing.assert_allclose((result.params["w"] * units)[~frozen], expected, atol=1e-6)


def test_float32_keeps_a_condition_that_the_normal_equations_would_lose():
    powers = np.float32(np.vander(np.linspace(0, 1, 40), 8))
    powers = np.c_[powers, powers[:, :1]]  # and a column twice
    y = np.float32(np.sin(5 * np.linspace(0, 1, 40)) + 0.01 * np.cos(np.arange(40.0) ** 2))
    result = gd.minimize(gd.SumOfSquares(lambda w: powers @ w - y), np.zeros(9, np.float32), LM, steps=5, stop=())
    assert result.loss < 1.01 * np.linalg.lstsq(np.float64(powers[:, :8]), y)[1][0]


def test_implicit_derivatives_under_jit_and_vmap(x64):
    def rate(y):
        return gd.minimize(gd.SumOfSquares(lambda p: decay(p, y)), jnp.ones(3), LM, diff="implicit").params[1]

    sets, change = np.stack([Y, 2 * Y]), np.cos(T)
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(rate)))(sets)
    np.testing.assert_allclose(values, scipy_fit()[1], rtol=1e-7)
    expected = (scipy_fit(Y + 1e-3 * change)[1] - scipy_fit(Y - 1e-3 * change)[1]) / 2e-3
    np.testing.assert_allclose(slopes @ change, [expected, expected / 2], rtol=1e-3)


def test_residuals_without_a_forward_mode(x64):
    opaque = jax.custom_vjp(lambda p: decay(p))
    opaque.defvjp(lambda p: (decay(p), p), lambda p, bar: jax.vjp(decay, p)[1](bar))
    result = gd.minimize(gd.SumOfSquares(lambda p: opaque(p)), np.ones(3), LM)
    assert result.status == CONVERGED
    np.testing.assert_allclose(result.params, scipy_fit(), rtol=1e-7)


def test_refusals():
    with pytest.raises(TypeError, match="SumOfSquares"):
        gd.minimize(jnp.square, 1.0, LM)
    with pytest.raises(TypeError, match=r"Use gd\.minimize"):
        NEWTON.update(1.0, NEWTON.init(1.0), 1.0, value=1.0)
    with pytest.raises(ValueError, match="Newton cannot be combined with Ball"):
        gd.Constrained(NEWTON, gd.Ball(1))
