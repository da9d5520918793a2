import jax
import numpy as np
import pytest
from scipy import special

from gdjax import problems as p

RNG = np.random.default_rng(0)
X, W, Y = RNG.normal(size=(6, 3)), RNG.normal(size=(3, 4)), RNG.normal(size=6)
BITS, CLASSES = np.array([0, 1, 1, 0, 1, 0]), np.array([0, 3, 1, 2, 3, 0])
SCORES = X @ W[:, 0] + 0.5


@pytest.mark.parametrize("column", [False, True])
@pytest.mark.parametrize(
    ("loss", "w", "y", "expected"),
    [
        (p.squared_error, W[:, 0], Y, np.mean((SCORES - Y) ** 2) / 2),
        (p.squared_error, W[:, :1], Y, np.mean((SCORES - Y) ** 2) / 2),
        (p.logistic_loss, W[:, 0], BITS, -np.mean(special.log_expit((2 * BITS - 1) * SCORES))),
        (p.softmax_loss, W, CLASSES, -np.mean(special.log_softmax(X @ W, axis=1)[range(6), CLASSES])),
    ],
)
def test_targets_may_be_a_vector_or_a_column(loss, w, y, expected, column):
    assert float(jax.jit(loss)((w, 0.5), (X, y[:, None] if column else y))) == pytest.approx(expected, rel=1e-5)


def test_the_pair_may_be_a_list():
    assert p.squared_error([W[:, 0], 0.5], (X, Y)) == p.squared_error((W[:, 0], 0.5), (X, Y))


def test_one_feature_may_be_a_vector_with_an_integer_weight():
    assert float(p.squared_error(2, (np.array([0.5, 1.5]), np.array([1, 5])))) == 1


@pytest.mark.parametrize(
    ("loss", "params", "y", "message"),
    [
        (p.squared_error, W[:, 0], Y[None], r"y has shape \(1, 6\)"),
        (p.squared_error, W, Y[:, None], r"targets of shape \(6, 4\)"),
        (p.squared_error, W[:2, 0], Y, "one column for each row of w"),
        (p.squared_error, (W[:, 0], Y), Y, r"b has shape \(6,\)"),
        (p.squared_error, {"w": W}, Y, r"a pair \(w, b\)"),
        (p.softmax_loss, W[:, 0], BITS, "logistic_loss"),
        (p.softmax_loss, W, Y, "integer labels"),
    ],
)
def test_shapes_that_would_broadcast_are_refused(loss, params, y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jax.eval_shape(loss, params, (X, y))


def test_labels_out_of_range_give_nan_and_not_a_wrong_loss():
    assert np.isnan(jax.jit(p.logistic_loss)(W[:, 0], (X, 2 * BITS - 1)))
    assert np.isnan(jax.jit(p.softmax_loss)(W, (X, CLASSES - 1)))
    assert np.isnan(jax.jit(p.softmax_loss)(W, (X, CLASSES + 1)))


def test_a_column_of_targets_makes_the_same_problem():
    assert p.least_squares(X, Y[:, None]).minimum == p.least_squares(X, Y).minimum
    assert p.logistic_regression(X, BITS[:, None]).minimum == p.logistic_regression(X, BITS).minimum


def test_a_repeated_column_leaves_no_single_minimizer():
    problem = p.least_squares(X[:, [0, 0, 1]], Y)
    assert (problem.minimizers, problem.strong_convexity) == ((), 0)
    assert problem.minimum == pytest.approx(p.least_squares(X[:, :2], Y).minimum)


def test_generated_data_has_the_condition_and_noise_asked_for():
    problem = p.least_squares(*p.regression_data(jax.random.key(0), 20_000, 3, noise=0.5, condition=30))
    assert problem.smoothness / problem.strong_convexity == pytest.approx(30, rel=0.1)
    assert problem.minimum == pytest.approx(0.125, rel=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: p.least_squares(X, Y[:5]), "6 rows"),
        (lambda: p.least_squares(X, np.where(BITS, np.nan, Y)), "y has a NaN or an infinity, first in row 1"),
        (lambda: p.logistic_regression(X, 2 * BITS - 1), "runs from -1 to 1"),
        (lambda: p.logistic_regression(X, BITS, l2=0), "l2 must be"),
    ],
)
def test_bad_data_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
