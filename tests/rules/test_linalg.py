"""The small dense factorizations, against NumPy."""

import jax
import numpy as np

from gdjax.core import linalg


def test_factors_and_solves():
    rng = np.random.default_rng(0)
    tall, b = rng.normal(size=(9, 5)), rng.normal(size=5)
    gram, repeated = tall.T @ tall, tall[:, [0, 1, 0, 2, 3]] * [1, 1, 1, 0, 1]
    with jax.enable_x64():
        factor, cholesky = jax.jit(linalg.triangular_factor), jax.jit(linalg.cholesky)
        for upper in (factor(tall.T), cholesky(gram)[0]):
            np.testing.assert_allclose(upper, np.linalg.cholesky(gram).T, atol=1e-12)
        np.testing.assert_allclose(jax.jit(linalg.solve)(upper, b), np.linalg.solve(gram, b), rtol=1e-10)
        singular = np.asarray(factor(repeated.T))
        np.testing.assert_allclose(singular.T @ singular, repeated.T @ repeated, atol=1e-12)
        indefinite = gram - np.diag(np.diag(gram))
        upper, pivots = map(np.asarray, cholesky(indefinite))
    added = upper.T @ upper - indefinite
    np.testing.assert_allclose(added, np.diag(np.diag(added)), atol=1e-12)
    assert pivots.min() <= 0 < np.diag(upper).min() and np.diag(added).min() > -1e-12
