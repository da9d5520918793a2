import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy.optimize import lsq_linear

import gdjax as gd
from gdjax import problems
from gdjax.rules.line_search import inverse_hessian
from gdjax.rules.line_search.inverse_hessian import Curvature
from tests.rules.helpers import loop, quick_jit
from tests.rules.line_search.driver import follow, rosenbrock, squares


@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize("free", [None, np.array([True, False, True, True, False])])
def test_two_loops_equal_the_dense_bfgs_updates(x64, monkeypatch, ring, free):
    monkeypatch.setattr(inverse_hessian, "LARGE", 5 if ring else 6)
    rng = np.random.default_rng(0)
    s, diagonal, g = rng.normal(size=(7, 5)), rng.uniform(1, 2, 5), rng.normal(size=5)
    y = s * rng.uniform(1, 9, (7, 5))
    kept = np.array([True, True, False, True, True, False, True])

    @quick_jit
    def product(g):
        def remember(model, row):
            return model.remember(*row, row[1] @ row[2], diagonal), None

        return jax.lax.scan(remember, Curvature.empty(3, g), (kept, s, y))[0].times(g, free)

    mask = np.ones(5) if free is None else free
    inverse = np.diag(diagonal * mask)
    for u, v in zip(s[kept][-3:] * mask, y[kept][-3:] * mask):
        left = np.eye(5) - np.outer(u, v) / (u @ v)
        inverse = left @ inverse @ left.T + np.outer(u, u) / (u @ v)
    np.testing.assert_allclose(product(g), inverse @ g, rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("start", [(-1.2, 1), (1, 1)])
def test_rosenbrock(dtype, start):
    with jax.enable_x64(dtype == np.float64):
        path = follow(gd.LBFGS(), rosenbrock, np.array(start, dtype), 60)
    assert np.isfinite(path.trials).all() and path.answer.dtype == dtype
    np.testing.assert_allclose(path.answer, 1, rtol=100 * np.finfo(dtype).eps)


def test_it_learns_the_scale_of_each_parameter(x64):
    weights = np.geomspace(1e-6, 1e6, 50)
    path = follow(gd.LBFGS(), lambda x: jnp.sum(weights * (x - 1) ** 2), np.zeros(50), 1000)
    np.testing.assert_allclose(path.answer, 1, rtol=1e-8)


def test_float32_fits_a_tiny_rate_beside_a_large_amplitude():
    t = np.linspace(80, 800, 14, dtype=np.float32)
    y = 240 * -np.expm1(np.float32(-5e-4) * t)
    path = follow(
        gd.LBFGS(), lambda b: jnp.sum((b[0] * (1 - jnp.exp(-b[1] * t)) - y) ** 2), np.float32([500, 1e-4]), 300
    )
    np.testing.assert_allclose(path.answer, [240, 5e-4], rtol=1e-3)


def test_from_a_hilltop_it_finds_the_next_valley():
    answer = follow(gd.LBFGS(), lambda x: jnp.sum(jnp.cos(x)), np.float32([1e-6, 2e-6]), 40).answer
    np.testing.assert_allclose(answer, np.pi, rtol=1e-5)


@pytest.mark.parametrize(
    "problem", [problems.lennard_jones(7), problems.lennard_jones(13), problems.thomson(16)], ids=["7", "13", "thomson"]
)
def test_clusters_settle_from_normal_starts_in_float32(problem):
    starts = np.random.default_rng(0).normal(size=(12, *problem.start.shape)).astype(np.float32)
    paths = [follow(gd.LBFGS(), problem.loss, start, 600) for start in starts]
    steps, slope = [path.steps for path in paths], quick_jit(jax.grad(problem.loss))
    assert np.median(steps) < 220 and max(steps) < 600
    assert max(abs(slope(path.answer)).max() for path in paths) < 1e-4
    assert np.median([path.losses[-1] for path in paths]) < problem.minimum + 0.2 * abs(problem.minimum)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("lo", "hi"), [(0, np.inf), (-1, 1), (-np.inf, 1)])
@pytest.mark.parametrize("spread", [1, 100])
def test_bounded_least_squares_agrees_with_scipy(dtype, lo, hi, spread):
    rng = np.random.default_rng(1)
    a = (rng.normal(size=(40, 20)) + rng.normal(size=(40, 1))) * np.geomspace(1 / spread, spread, 20)
    a, b = a.astype(dtype), (a @ rng.normal(size=20) + rng.normal(size=40)).astype(dtype)
    best = lsq_linear(np.float64(a), np.float64(b), (lo, hi), method="bvls", tol=1e-15)
    assert 0 < np.count_nonzero(best.active_mask) < 20
    with jax.enable_x64(dtype == np.float64):
        path = follow(gd.Constrained(gd.LBFGS(), gd.Box(lo, hi)), Partial(squares, a, b), np.zeros(20, dtype), 400)
    assert dtype(lo) <= path.trials.min() and path.trials.max() <= dtype(hi)
    np.testing.assert_array_equal((path.answer == dtype(lo)) | (path.answer == dtype(hi)), best.active_mask != 0)
    np.testing.assert_allclose(path.answer, best.x, atol=np.finfo(dtype).eps ** 0.5 * abs(best.x).max())


def test_rings_that_turn_apart_under_vmap():
    weights = np.linspace(1, 30, inverse_hessian.LARGE, dtype=np.float32)

    def solve(center):
        return loop(gd.LBFGS(4), lambda x: jnp.sum(weights * (x - center) ** 2), jnp.zeros_like(weights), 60)[0]

    centers = np.float32([1e-4, 1, 1e3])
    np.testing.assert_allclose(jax.jit(jax.vmap(solve))(centers) / centers[:, None], 1, rtol=1e-4)


def test_refusals():
    with pytest.raises(ValueError, match="history must be at least 1"):
        gd.LBFGS(history=0)
    with pytest.raises(ValueError, match="LBFGS cannot be combined with Ball"):
        gd.Constrained(gd.LBFGS(), gd.Ball(1))
    with pytest.raises(TypeError, match="value=loss"):
        gd.LBFGS().update(1.0, gd.LBFGS().init(1.0), 1.0)
