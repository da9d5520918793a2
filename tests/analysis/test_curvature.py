from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import gdjax as gd
from gdjax import analysis, problems

TABLES = Path(__file__).parents[3] / "shared/data/tables"
KEY = np.array([0, 1], np.uint32)
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(50, 3)).astype("float32"), RNG.normal(size=50).astype("float32")


def ends(found):
    return [found.smallest, found.largest]


def wine(colour):
    if not (path := TABLES / f"winequality-{colour}.csv").exists():
        pytest.skip("the wine tables are not here")
    table = np.loadtxt(path, delimiter=";", skiprows=1)
    return table[:, :-1], table[:, -1]


def diabetes(_):
    from sklearn.datasets import load_diabetes

    return load_diabetes(return_X_y=True, scaled=False)


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(("load", "name"), [(wine, "red"), (wine, "white"), (diabetes, "")])
def test_unscaled_tables_agree_with_dense_eigenvalues(load, name, wide):
    with jax.enable_x64(wide):
        problem = problems.least_squares(*load(name), intercept=True)
        for seed in range(3):
            found = analysis.curvature(problem.loss, problem.start, problem.data, key=jax.random.key(seed))
            assert ends(found) == pytest.approx([problem.strong_convexity, problem.smoothness], rel=0.01)
            assert found.positive


def test_a_network_agrees_with_its_dense_hessian():
    model = eqx.nn.MLP(3, "scalar", 5, 1, jnp.tanh, key=jax.random.key(0))
    arrays, rest = eqx.partition(model, eqx.is_array)
    flat, unravel = ravel_pytree(arrays)

    def loss(model, batch):
        return jnp.mean((jax.vmap(model)(batch[0]) - batch[1]) ** 2)

    dense = jax.jit(jax.hessian(lambda v: loss(eqx.combine(unravel(v), rest), (X, Y))))(flat)
    found = analysis.curvature(loss, model, (X, Y), key=KEY)
    assert ends(found) == pytest.approx(np.linalg.eigvalsh(dense)[[0, -1]], rel=1e-3)
    assert found.negative and found.condition == np.inf and "not convex" in repr(found)


def test_a_million_parameters_with_one_outlier_at_each_end():
    curvatures = np.linspace(1, 2, 10**6, dtype="float32")
    curvatures[[5, 77]] = 0.25, 3
    found = analysis.curvature(lambda x: jnp.sum(curvatures * x * x) / 2, np.ones(10**6), key=KEY)
    assert ends(found) == pytest.approx([0.25, 3], rel=1e-3)


def test_a_dense_spectrum_is_within_its_stated_error_even_when_cut_short():
    problem = problems.quadratic(1e4, 3000)
    for limit in (40, 200, 1000):
        found = analysis.curvature(problem.loss, problem.start, key=KEY, max_products=limit)
        assert found.products <= limit
        assert abs(found.smallest - 1e-4) <= found.smallest_error and abs(found.largest - 1) <= found.largest_error
        assert found.best_rate < 2
        assert ("max_products" in repr(found)) == (limit == 40)
    assert found.condition == pytest.approx(1e4, rel=0.01)


@pytest.mark.parametrize("scale", [1e-25, 1.0, 1e25])
@pytest.mark.parametrize("size", [1, 7, 2000])
def test_a_round_bowl_at_any_scale(scale, size):
    found = analysis.curvature(lambda x, a: a * (x @ x), np.ones(size), key=KEY, args={"a": np.float32(scale)})
    assert ends(found) == pytest.approx([2 * scale] * 2, rel=1e-5, abs=0)


def test_a_flat_direction_is_neither_positive_nor_negative():
    for seed in range(10):
        data = X[:, [0, 1, 1]], Y
        found = analysis.curvature(problems.squared_error, np.ones(3), data, key=jax.random.key(seed))
        assert not found.positive and not found.negative and found.best_rate == found.safe_rate


@pytest.mark.parametrize("loss", [jnp.sum, lambda x: -x @ x])
def test_without_upward_curvature_no_rate_is_given(loss):
    found = analysis.curvature(loss, np.ones(3), key=KEY)
    assert found.max_rate == np.inf and "no limit" in repr(found)


def test_complex_narrow_and_untrainable_leaves():
    params = {"z": np.complex64(1j), "h": jnp.ones(2, jnp.bfloat16), "n": np.int32(3), "name": "text"}

    def loss(p):
        return p["n"].astype("float32") * p["z"].imag ** 2 + p["z"].real ** 2 + jnp.sum(p["h"].astype("float32") ** 2)

    assert ends(analysis.curvature(loss, params, key=KEY)) == pytest.approx([2, 6], rel=0.02)


def test_the_suggested_rates_are_the_textbook_ones_and_the_limit_is_sharp():
    problem = problems.quadratic(25, 4, smoothness=5)
    found = analysis.curvature(problem.loss, problem.start, key=KEY)
    suggested = [found.safe_rate, found.best_rate, found.momentum_rate, found.momentum]
    assert suggested == pytest.approx([0.2, 2 / 5.2, 4 / (5**0.5 + 0.2**0.5) ** 2, 4 / 9], rel=1e-4)
    rule = gd.GradientDescent(gd.Axis("lr", [0.99 * found.max_rate, 1.01 * found.max_rate]))
    assert list(gd.sweep(problem.loss, problem.start, rule).status) == [gd.Status.CONVERGED, gd.Status.DIVERGED]


def summed(w, batch):
    return len(batch[1]) * problems.squared_error(w, batch)


def test_chunks_and_aux_change_nothing():
    problem = problems.least_squares(X, Y)
    dense = 50 * np.array([problem.strong_convexity, problem.smoothness])
    options = {"chunk_size": 16, "reduction": "sum", "has_aux": True}
    found = analysis.curvature(lambda w, b: (summed(w, b), {}), np.ones(3), (X.tolist(), Y), key=KEY, **options)
    assert ends(found) == pytest.approx(dense, rel=1e-4)


def test_chunks_of_a_weighted_mean_with_a_regularizer():
    def loss(w, batch):
        return jnp.average((batch[0] @ w) ** 2, weights=batch[1] ** 2) + w @ w

    dense = np.linalg.eigvalsh(2 * (X.T * Y**2) @ X / (Y @ Y) + 2 * np.eye(3))
    found = analysis.curvature(loss, np.ones(3), (X, Y), key=KEY, chunk_size=16)
    assert ends(found) == pytest.approx(dense[[0, -1]], rel=1e-4)


def test_a_loss_with_a_custom_vjp():
    @jax.custom_vjp
    def exponential(x):
        return jnp.exp(x)

    exponential.defvjp(lambda x: (exponential(x),) * 2, lambda y, g: (g * y,))
    found = analysis.curvature(lambda x: exponential(x).sum(), np.array([0.5, 1, 2]), key=KEY)
    assert ends(found) == pytest.approx(np.exp([0.5, 2]), rel=1e-2)


def test_a_changed_global_is_seen():
    weight = 1.0

    def loss(x):
        return weight * x * x

    assert analysis.curvature(loss, 1, key=KEY).largest == pytest.approx(2)
    weight = 3.0
    assert analysis.curvature(loss, 1, key=KEY).largest == pytest.approx(6)


@pytest.mark.parametrize(
    ("loss", "changes", "message"),
    [
        (summed, {"key": 0}, "key must be one PRNG key"),
        (summed, {"key": None}, "key must be one PRNG key"),
        (summed, {"tol": -1}, "tol must be"),
        (summed, {"batch_size": 4}, "Unknown keyword 'batch_size'"),
        (summed, {"chunk_size": 16}, "the loss is a sum over rows"),
        (lambda w, b: summed(w, b) + w @ w, {"chunk_size": 16}, "the loss is a sum over rows"),
        (problems.squared_error, {"chunk_size": 16, "reduction": "sum"}, "not a sum over rows"),
        (lambda w, b: jnp.median((b[0] @ w) ** 2), {"chunk_size": 16}, "chunk_size would change it"),
        (summed, {"data": gd.Stream((X, Y))}, "Pass a sample"),
        (summed, {"data": (X, Y[1:])}, "same first axis"),
        (summed, {"data": (X, np.where(np.arange(50) == 7, np.nan, Y))}, r"data\[1\] has a NaN .* row 7"),
        (lambda w, b: w, {}, r"a scalar, but returns shape \(3,\)"),
        (lambda w, b: (w[0], 1), {}, "has_aux=True"),
        (lambda w, b: jnp.sum(abs(w - 1) ** 1.5), {}, "no finite second derivative"),
    ],
)
def test_bad_input_is_named(loss, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        analysis.curvature(loss, np.ones(3), **{"data": (X, Y), "key": KEY} | changes)


def test_a_traced_call_is_refused():
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda a: analysis.curvature(lambda x: a * x * x, 1.0, key=KEY))(1.0)
    with pytest.raises(TypeError, match="outside jit"):
        jax.vmap(lambda x: analysis.curvature(jnp.square, x, key=KEY))(np.ones(2))
