"""Penalized and bounded fits of real tables agree with scikit-learn and SciPy."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.optimize
from jax.tree_util import Partial
from sklearn import datasets, linear_model

import gdjax as gd
from tests.rules.helpers import descend

pytestmark = pytest.mark.usefixtures("x64")
renamed_c = pytest.mark.filterwarnings("ignore:'C' was deprecated")  # scikit-learn 1.9 has nothing else
TABLES = Path(__file__).parents[3] / "shared" / "data" / "tables"


def table(name, **settings):
    if not (TABLES / name).exists():
        pytest.skip(f"{name} is not here")
    return pd.read_csv(TABLES / name, **settings).dropna()


def standardized(columns):
    columns = np.asarray(columns, float)
    return (columns - columns.mean(0)) / columns.std(0)


def squares(inputs, targets, p):
    return jnp.mean((inputs @ p["w"] + p["b"] - targets) ** 2) / 2


def logistic(inputs, labels, p):
    return optax.sigmoid_binary_cross_entropy(inputs @ p["w"] + p["b"], labels).mean()


def fit(rule, loss, inputs, targets, steps=3000):
    p = descend(rule, Partial(loss, inputs, targets), {"w": np.zeros(inputs.shape[1]), "b": np.zeros(())}, steps)
    return np.r_[p["w"], p["b"]]


@pytest.mark.parametrize(
    ("rule", "term", "reference"),
    [
        (gd.FastGradient(1, restart=True), gd.L1(0.2), linear_model.Lasso(0.2, tol=1e-14)),
        (gd.Adam(gd.WarmupCosine(5, 3000)), gd.L1(0.2), linear_model.Lasso(0.2, tol=1e-14)),
        (gd.Momentum(1), gd.ElasticNet(0.01, 0.7), linear_model.ElasticNet(0.01, l1_ratio=0.7, tol=1e-14)),
        (gd.LBFGS(), gd.L2(0.001), linear_model.Ridge(0.001 * 442)),
    ],
    ids=["lasso", "lasso by Adam", "elastic net", "ridge"],
)
def test_diabetes_fits_agree_with_scikit_learn(rule, term, reference):
    inputs, targets = datasets.load_diabetes(return_X_y=True)
    reference.fit(inputs, targets)
    found = fit(gd.Penalized(rule, term, only={"w": True}), squares, inputs, targets)
    np.testing.assert_allclose(found, np.r_[reference.coef_, reference.intercept_], rtol=1e-6)  # and its exact zeros


@renamed_c
@pytest.mark.parametrize(("term", "l1_ratio"), [(gd.L1({"w": 0.05}), 1), (gd.L2({"w": 0.05}), 0)], ids=["L1", "L2"])
def test_logistic_fits_of_the_wine_table_agree_with_scikit_learn(term, l1_ratio):
    inputs, labels = datasets.load_wine(return_X_y=True)
    inputs, labels = standardized(inputs), (labels == 1).astype(float)
    reference = linear_model.LogisticRegression(
        C=1 / (0.05 * len(labels)), l1_ratio=l1_ratio, solver="saga", tol=1e-12, max_iter=10_000, random_state=0
    ).fit(inputs, labels)
    found = fit(gd.Penalized(gd.FastGradient(0.5, restart=True), term), logistic, inputs, labels)
    np.testing.assert_allclose(found, np.r_[reference.coef_[0], reference.intercept_], rtol=1e-6)


@pytest.mark.parametrize("rule", [gd.Nesterov(1), gd.LBFGS()], ids=["Nesterov", "LBFGS"])
def test_a_bounded_fit_agrees_with_scipy(rule):
    inputs, targets = datasets.load_diabetes(return_X_y=True)
    bounds = np.r_[np.zeros(10), -np.inf], np.r_[np.full(10, 400), np.inf]
    reference = scipy.optimize.lsq_linear(np.c_[inputs, np.ones(442)], targets, bounds, method="bvls")
    assert {-1, 0, 1} == set(reference.active_mask)
    found = fit(gd.Constrained(rule, gd.Box({"w": 0}, {"w": 400})), squares, inputs, targets)
    np.testing.assert_allclose(found, reference.x, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("colour", ["red", "white"])
def test_fits_of_wine_quality(colour):
    wines = table(f"winequality-{colour}.csv", sep=";")
    inputs, targets = standardized(wines.drop(columns="quality")), wines["quality"].to_numpy(float)
    lasso = linear_model.Lasso(0.02, tol=1e-14, max_iter=10_000).fit(inputs, targets)
    found = fit(gd.Penalized(gd.Armijo(), gd.L1({"w": 0.02})), squares, inputs, targets, 500)
    assert 0 in lasso.coef_
    np.testing.assert_allclose(found, np.r_[lasso.coef_, lasso.intercept_], rtol=1e-6)

    bound = np.r_[np.full(11, 0.1), np.inf]
    bounded = scipy.optimize.lsq_linear(np.c_[inputs, np.ones(len(inputs))], targets, (-bound, bound), method="bvls")
    found = fit(gd.Constrained(gd.LBFGS(), gd.Box(-0.1, 0.1), only={"w": True}), squares, inputs, targets, 100)
    assert bounded.active_mask.any()
    np.testing.assert_allclose(found, bounded.x, rtol=1e-6)


def test_a_logistic_fit_of_the_penguins_unscaled_columns():
    penguins = table("penguins.csv")
    inputs, labels = penguins.filter(regex="_mm|_g").to_numpy(float), (penguins["sex"] == "male").to_numpy(float)
    reference = linear_model.LogisticRegression(solver="newton-cholesky", tol=1e-14).fit(inputs, labels)
    found = fit(gd.Penalized(gd.LBFGS(), gd.L2({"w": 1 / len(labels)})), logistic, inputs, labels)
    np.testing.assert_allclose(found, np.r_[reference.coef_[0], reference.intercept_], rtol=1e-6)


@pytest.mark.parametrize("l1_ratio", [1, 0.5])
def test_a_lasso_path_on_unscaled_columns_needs_no_rate(l1_ratio):
    columns, _ = datasets.load_breast_cancer(return_X_y=True)  # their sizes run from 0.004 to 900
    inputs, targets, weights = columns[:, 1:], columns[:, 0], [1e-5, 1e-3, 0.1, 10]
    rule = gd.Penalized(gd.LBFGS(), gd.ElasticNet(gd.Axis("weight", weights), l1_ratio), only={"w": True})
    runs = gd.sweep(lambda p: squares(inputs, targets, p), {"w": np.zeros(29), "b": 0.0}, rule)
    for run, weight in zip(runs, weights):
        reference = linear_model.ElasticNet(weight, l1_ratio=l1_ratio, tol=1e-10, max_iter=10**6, precompute=True)
        reference.fit(inputs, targets)
        assert run.status == gd.Status.CONVERGED
        np.testing.assert_allclose(run.params["w"], reference.coef_, rtol=1e-4)  # and its exact zeros
