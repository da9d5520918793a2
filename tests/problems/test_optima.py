"""Every fact that a problem states is checked against its own loss."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import optimize

from gdjax import problems as p

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(30, 3)) * [[1, 5, 0.2]], RNG.normal(size=(30, 2))
CASES = {
    "himmelblau": p.himmelblau,
    "rosenbrock": lambda: p.rosenbrock(3),
    "camel": p.six_hump_camel,
    "branin": p.branin,
    "styblinski": lambda: p.styblinski_tang(3),
    "quadratic": lambda: p.quadratic(40, 5, smoothness=3),
    "rotated": lambda: p.quadratic(40, 5, key=jax.random.key(0)),
    "valley": p.valley,
    "plateau": p.plateau,
    "double_well": p.double_well,
    "huber": lambda: p.huber_worst_case(3),
    "nesterov": lambda: p.nesterov_worst_case(3),
    "least_squares": lambda: p.least_squares(X, Y[:, 0], intercept=True),
    "two_outputs": lambda: p.least_squares(X, Y, intercept=True),
    "logistic": lambda: p.logistic_regression(X, Y[:, 0] > 0, intercept=True),
    "separable": lambda: p.logistic_regression(X, X[:, 0] > 0),
    "noisy": lambda: p.noisy(p.quadratic(), 2.0, key=jax.random.key(0), rows=8),
}


def over_all_rows(problem):
    return problem.loss if problem.data is None else lambda x: problem.loss(x, problem.data)


@pytest.mark.parametrize("name", CASES)
def test_minimizers_are_stationary_and_curvatures_lie_within_the_stated_limits(name, x64):
    problem = CASES[name]()
    loss, (start, unravel) = over_all_rows(problem), ravel_pytree(problem.start)

    @jax.jit
    def look(x):
        return *jax.value_and_grad(lambda x: loss(unravel(x)))(x), jax.hessian(lambda x: loss(unravel(x)))(x)

    assert problem.minimizers and look(start)[0] > problem.minimum
    for point in problem.minimizers:
        value, grad, hessian = look(ravel_pytree(point)[0])
        assert float(value) == pytest.approx(problem.minimum, abs=1e-13)
        assert np.abs(grad).max() < 1e-8 and np.linalg.eigvalsh(hessian)[0] > 0
    for point in 2 * np.random.default_rng(1).normal(size=(50, len(start))):
        value, _, hessian = look(point)
        low, *_, high = np.repeat(np.linalg.eigvalsh(hessian), 2)
        assert value >= problem.minimum
        assert problem.smoothness is None or high <= problem.smoothness + 1e-12
        assert problem.strong_convexity is None or low >= problem.strong_convexity - 1e-12


@pytest.mark.parametrize("name", ["quadratic", "rotated", "valley", "least_squares"])
def test_a_quadratics_limits_are_reached(name, x64):
    problem = CASES[name]()
    start, unravel = ravel_pytree(problem.start)
    found = np.linalg.eigvalsh(jax.jit(jax.hessian(lambda x: over_all_rows(problem)(unravel(x))))(start))
    assert found[[0, -1]] == pytest.approx([problem.strong_convexity, problem.smoothness])


@pytest.mark.parametrize("name", CASES)
def test_float32_stays_float32_from_a_random_start(name, x64):
    problem = CASES[name]()

    def loss(key):
        return over_all_rows(problem)(jax.tree.map(lambda a: a.astype("float32"), problem.init(key)))

    value = jax.eval_shape(loss, jax.random.key(0))
    assert (value.shape, value.dtype) == ((), np.float32)


def test_published_values():
    assert p.six_hump_camel().minimum == pytest.approx(-1.031628453, abs=1e-9)
    assert p.branin().minimum == pytest.approx(0.397887358, abs=1e-9)
    assert p.styblinski_tang(10).minimum == pytest.approx(-391.66165704, abs=1e-8)
    published = [(-3.779310, -3.283186), (-2.805118, 3.131312), (3, 2), (3.584428, -1.848126)]
    np.testing.assert_allclose(p.himmelblau().minimizers, published, atol=1e-6)


@pytest.mark.parametrize(
    ("make", "size"), [(p.lennard_jones, 4), (p.lennard_jones, 7), (p.thomson, 6), (p.thomson, 12)]
)
def test_scipy_reaches_a_clusters_minimum_and_no_lower(make, size, x64):
    problem = make(size)
    evaluate = jax.jit(jax.value_and_grad(lambda x: problem.loss(x.reshape(size, 3))))
    starts = problem.start.ravel() + 0.3 * np.random.default_rng(0).normal(size=(20, 3 * size))
    lowest = min(optimize.minimize(evaluate, x, jac=True, method="L-BFGS-B", tol=1e-13).fun for x in starts)
    assert lowest == pytest.approx(problem.minimum, abs=1e-6)
    assert make(50).minimum is None


def test_random_starts_fill_the_box():
    starts = np.asarray(jax.vmap(p.branin().init)(jax.random.split(jax.random.key(0), 500)))
    np.testing.assert_allclose([starts.min(0), starts.max(0)], p.branin().box, atol=0.5)


@pytest.mark.parametrize("make", [p.huber_worst_case, p.nesterov_worst_case, p.nonsmooth_worst_case])
def test_worst_cases_start_at_distance_one(make):
    assert make(5).distance == pytest.approx(1)


@pytest.mark.parametrize(("make", "floor"), [(p.nesterov_worst_case, 3 / 32 / 36), (p.nonsmooth_worst_case, 6**-0.5)])
def test_each_gradient_of_a_worst_case_reveals_one_coordinate(make, floor, x64):
    problem = make(5)
    x, evaluate = problem.start, jax.jit(jax.value_and_grad(problem.loss))
    for step in range(5):
        x = x - 0.7 * np.asarray(evaluate(x)[1])
        assert np.count_nonzero(x != problem.start) == step + 1
    assert float(evaluate(x)[0]) - problem.minimum >= floor


def test_kinked_and_linear_problems():
    kinked, linear = p.absolute(100, 5), p.adam_counterexample()
    assert float(kinked.loss(kinked.minimizers[0])) == kinked.minimum
    assert np.linalg.norm(jax.grad(kinked.loss)(kinked.start)) == pytest.approx(kinked.lipschitz)
    assert float(linear.loss(linear.minimizers[0], linear.data)) == pytest.approx(linear.minimum)


def test_noise_has_the_size_asked_for():
    errors = p.noisy(p.quadratic(dim=3), 2.0, key=jax.random.PRNGKey(0), rows=8).data
    assert np.mean(np.sum(errors**2, axis=1)) == pytest.approx(4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: p.himmelblau().loss(np.zeros(3)), r"shape \(2,\), but was given \(3,\)"),
        (lambda: p.quadratic(0.5), "condition must be finite and at least 1"),
        (lambda: p.quadratic(10, 1), "dim of at least 2"),
        (lambda: p.rosenbrock(1), "dim must be at least 2"),
        (lambda: p.double_well(1), "tilt must be"),
        (lambda: p.thomson().distance, "no minimizer"),
        (lambda: p.noisy(p.adam_counterexample(), 1, key=jax.random.key(0)), "without data"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_importing_starts_no_backend():
    code = "import gdjax.problems, gdjax.analysis, jax; jax.config.update('jax_num_cpu_devices', 2)"
    subprocess.run([sys.executable, "-c", code], check=True)
