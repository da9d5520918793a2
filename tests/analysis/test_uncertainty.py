"""Standard errors against closed forms, SciPy and statsmodels."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import gdjax as gd
from gdjax.analysis import uncertainty
from tests.common import TABLES

pytestmark = pytest.mark.usefixtures("lenient")
RNG = np.random.default_rng(0)
X = np.c_[np.ones(40), RNG.normal(size=(40, 2))]
Y = X @ [1, 2, -1] + RNG.normal(size=40) * (1 + abs(X[:, 1]))
LINE = gd.SumOfSquares(lambda w, rows: rows[0] @ w - rows[1])


def ordinary(x, y):
    """The fit, its covariance and its sandwich covariance."""
    w, bread = np.linalg.lstsq(x, y)[0], np.linalg.inv(x.T @ x)
    r = x @ w - y
    return w, bread * (r @ r) / (len(y) - len(w)), bread @ (x.T * r**2) @ x @ bread


def test_least_squares_in_any_units_in_float32():
    w, plain, robust = ordinary(X, Y)
    for units, worth in [(np.ones(3), 1), (np.array([1e-9, 1, 1e7]), 1e-6)]:
        given, to_plain = (LINE, w * worth / units, (X * units, Y * worth)), np.outer(units, units) / worth**2
        found = uncertainty(*given)
        assert_allclose(found.covariance * to_plain, plain, rtol=1e-3)
        assert_allclose(uncertainty(*given, sandwich=True).covariance * to_plain, robust, rtol=1e-3)
        half = stats.t.ppf(0.95, 37) * np.sqrt(np.diag(plain))
        for ends in (found.interval(0.9), found.profile(0.9)):  # which agree for a linear model
            assert_allclose(np.array(ends) * units / worth, [w - half, w + half], atol=2e-3)


def test_what_the_data_cannot_determine_gets_no_number():
    def residuals(p, rows):
        return rows[0] @ jnp.stack([p["a"], p["b"][0] * p["b"][1], p["c"]]) - rows[1]

    def likelihood(p, rows):
        return jnp.sum(residuals(p, rows) ** 2) / 2

    w, plain, _ = ordinary(X, Y)
    params = {"a": w[0], "b": np.array([w[1] / 3, 3]), "c": w[2], "name": "model", "unused": 0.0}
    expected = {gd.SumOfSquares(residuals): np.diag(plain), likelihood: np.diag(np.linalg.inv(X.T @ X))}
    for loss, variances in expected.items():
        found = uncertainty(loss, params, (X, Y), reduction="sum")
        stderr = found.stderr
        assert_allclose([stderr["a"], stderr["c"]], np.sqrt(variances[[0, 2]]), rtol=1e-3)
        assert np.isnan([*stderr["b"], stderr["unused"]]).all() and stderr["name"] is None
        assert found.undetermined["b"].all() and not found.undetermined["a"]
        assert re.search(r"b\[1\] +not determined", repr(found))


def test_a_point_that_is_no_minimum_is_said_to_be_none():
    def loss(p, sign):
        return p[0] ** 2 / 2 + sign * p[1] ** 2 / 2

    saddle = uncertainty(loss, np.zeros(2), reduction="sum", args={"sign": -1.0})
    assert np.isnan(saddle.stderr).all() and "no minimum" in repr(saddle)
    with pytest.warns(UserWarning, match="about 5 standard errors"):
        assert_allclose(uncertainty(loss, np.array([3.0, 4]), reduction="sum", args={"sign": 1.0}).stderr, 1, rtol=1e-5)
    separated = uncertainty(lambda w: jnp.sum(jax.nn.softplus(-w * abs(Y))), 400.0, reduction="sum")
    assert separated.undetermined


def test_many_small_leaves_keep_their_names():
    widths = {f"p{i:02}": i + 1.0 for i in range(13)}

    def loss(p):
        return sum((p[name] / width) ** 2 for name, width in widths.items()) / 2

    params = dict.fromkeys(widths, 0.0)
    assert uncertainty(loss, params, reduction="sum").stderr == pytest.approx(widths, rel=1e-5)
    assert gd.analysis.step_cost(loss, params).state_bytes >= 4 * 13
    assert gd.analysis.convexity(lambda p: -loss(p), params, key=jax.random.key(0)).witness.a.keys() == widths.keys()


def exponential(rate, waits):
    return jnp.mean(rate * waits - jnp.log(rate))


def test_a_likelihood_has_a_lopsided_profile_and_its_reduction_is_never_assumed():
    waits = np.array([0.3, 1.1, 2.0, 0.6, 4.0])
    rate = 1 / waits.mean()
    found = uncertainty(exponential, rate, waits, reduction="mean")
    assert_allclose(found.stderr, rate / np.sqrt(5), rtol=1e-4)

    def excess(k):
        return 10 * (k - 1 - np.log(k)) - stats.chi2.ppf(0.95, 1)

    assert_allclose(found.profile(), [rate * optimize.brentq(excess, *ends) for ends in [(0.01, 1), (1, 9)]], rtol=1e-3)
    with pytest.raises(ValueError, match="Pass reduction="):
        uncertainty(exponential, rate, waits)
    with pytest.raises(ValueError, match="is a mean over rows"):
        uncertainty(exponential, rate, waits, reduction="sum")
    with pytest.raises(ValueError, match="unknown without data"):
        uncertainty(lambda rate: exponential(rate, waits), rate, reduction="mean")
    with pytest.raises(ValueError, match="each observation's gradient"):
        uncertainty(lambda rate: 5 * exponential(rate, waits), rate, reduction="sum", sandwich=True)
    with pytest.raises(ValueError, match="data has a NaN"):
        uncertainty(exponential, rate, waits * [1, 1, np.nan, 1, 1], reduction="mean")


def logit(w, rows):
    z = rows[0] @ w
    return jnp.mean(jax.nn.softplus(z) - rows[1] * z)


def poisson(w, rows):
    z = rows[0] @ w
    return jnp.mean(jnp.exp(z) - rows[1] * z)


def negative_binomial(w, rows):
    mean, size = jnp.exp(rows[0] @ w[:-1]), 1 / w[-1]
    return -jnp.mean(jax.scipy.stats.nbinom.logpmf(rows[1], size, size / (size + mean)))


@pytest.mark.parametrize("name", ["Logit", "Poisson", "NegativeBinomial"])
def test_likelihoods_on_unscaled_tables_match_statsmodels(x64, name):
    sm = pytest.importorskip("statsmodels.api")
    table = (sm.datasets.fair if name == "Logit" else sm.datasets.randhie).load()
    x, y = sm.add_constant(np.asarray(table.exog, float)), np.asarray(table.endog, float)
    y = 1.0 * (y > 0) if name == "Logit" else y
    loss = {"Logit": logit, "Poisson": poisson, "NegativeBinomial": negative_binomial}[name]
    start = np.append(np.zeros(x.shape[1]), [1.0] * (name == "NegativeBinomial"))
    result = gd.minimize(loss, start, gd.Newton(), data=(x, y), record_every=0)
    assert result.status == gd.Status.CONVERGED
    for kind in ("nonrobust", "HC0"):
        known = getattr(sm, name)(y, x).fit(np.asarray(result.params), method="newton", disp=0, cov_type=kind)
        found = uncertainty(loss, result.params, (x, y), reduction="mean", sandwich=kind == "HC0")
        assert_allclose(result.params, known.params, rtol=1e-5)
        assert_allclose(found.stderr, known.bse, rtol=1e-4)


@pytest.mark.skipif(not (TABLES / "Longley.dat").exists(), reason="needs the Longley table")
def test_longley_has_its_certified_standard_deviations(x64):
    y, *columns = np.loadtxt(TABLES / "Longley.dat", skiprows=60).T
    certified = np.loadtxt(re.findall(r"^ *B\d +(\S+ +\S+)\s*$", (TABLES / "Longley.dat").read_text(), re.MULTILINE))
    found = uncertainty(LINE, certified[:, 0], (np.stack([np.ones(16), *columns], 1), y))
    assert_allclose(found.stderr, certified[:, 1], rtol=1e-6)


def test_intervals_of_ten_thousand_fits_cover_the_truth():
    t, truth = np.linspace(0, 4, 20), np.array([2, 1.5, 0.3])
    loss = gd.SumOfSquares(lambda p, y: p[0] * jnp.exp(-p[1] * t) + p[2] - y)
    ys = 2 * np.exp(-1.5 * t) + 0.3 + 0.03 * RNG.normal(size=(10_000, 20))
    ys[7] = np.nan
    found = gd.sweep(loss, np.ones(3), data=gd.Axis.stacked("y", ys), record_every=0).uncertainty()
    lower, upper = found.interval()
    assert_allclose(((lower < truth) & (truth < upper)).mean(axis=0), 0.95, atol=0.01)
    assert np.flatnonzero(np.isnan(found.stderr).any(axis=1)).tolist() == [7] and "in 1 run: the fit failed" in repr(
        found
    )


def test_data_sets_of_many_lengths_each_count_their_own_rows(tmp_path):
    def mean_likelihood(w, rows):
        return jnp.mean((rows[0] @ w - rows[1]) ** 2) / 2

    sets = [(X[:n], Y[:n]) for n in (40, 9, 22)]
    data, known = gd.Axis("set", dict(zip("abc", sets))), [ordinary(*rows) for rows in sets]
    found = gd.sweep(LINE, np.zeros(3), data=data).uncertainty()
    assert_allclose(found.covariance, [each[1] for each in known], rtol=2e-3)
    gd.sweep(mean_likelihood, np.zeros(3), gd.Newton(), data=data).save(tmp_path / "fits")
    loaded, again = gd.load(tmp_path / "fits")[::-1], {"loss": mean_likelihood, "data": data}
    assert_allclose(loaded.uncertainty(**again).covariance[::-1], [np.linalg.inv(x.T @ x) for x, _ in sets], rtol=2e-3)
    assert_allclose(loaded.uncertainty(sandwich=True, **again).covariance[::-1], [k[2] for k in known], rtol=5e-3)


def test_a_frozen_parameter_has_no_error_and_one_at_a_bound_has_none_to_give():
    loss = gd.SumOfSquares(lambda p: X @ p["w"] + p["offset"] - Y)
    rule = gd.Constrained(gd.Frozen(gd.LevenbergMarquardt(), {"offset": True}), gd.Box(lo=0))
    found = gd.sweep(loss, {"offset": 0.0, "w": gd.Axis("start", [np.ones(3)])}, rule).uncertainty()
    assert_allclose(found.stderr["w"][0], [*np.sqrt(np.diag(ordinary(X[:, :2], Y)[1])), np.nan], rtol=1e-3)
    assert found.stderr["offset"] == 0 and "held at a constraint" in repr(found)
    lower = found.profile(0.999999)[0]["w"][0]
    assert np.isnan(lower[0]) and np.isnan(lower[2])  # the first would cross its bound
    penalized = gd.sweep(jnp.square, gd.Axis("start", [1.0]), gd.Penalized(gd.GradientDescent(0.1), gd.L2(1)), stop=())
    with pytest.raises(ValueError, match="penalty biases"):
        penalized.uncertainty(reduction="sum")


def test_an_ode_with_the_default_adjoint(x64):
    diffrax = pytest.importorskip("diffrax")
    t = np.linspace(0, 3, 12)
    y = 2 * np.exp(-0.8 * t) + 0.02 * RNG.normal(size=12)

    def residuals(p):
        term, steps = diffrax.ODETerm(lambda t, y, rate: -rate * y), diffrax.PIDController(1e-8, 1e-8)
        options = {"saveat": diffrax.SaveAt(ts=t), "stepsize_controller": steps}
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 3, 0.1, p[0], p[1], **options).ys - y

    best, covariance = optimize.curve_fit(lambda t, a, rate: a * np.exp(-rate * t), t, y, [2, 1])
    runs = gd.sweep(gd.SumOfSquares(residuals), gd.Axis("start", [best]), gd.GradientDescent(0), stop=gd.GradNorm(1e-3))
    assert_allclose(runs.uncertainty().covariance[0], covariance, rtol=1e-3)
    assert len(runs.minima()) == 1
