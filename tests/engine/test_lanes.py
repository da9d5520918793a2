"""The runs-last layout computes what vmap does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gdjax.compile.cpu.runs_last import Lanes, lift

MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4) / 12
LOSSES = {
    "slices": lambda x: jnp.sum((x[1:] - x[:-1] ** 2) ** 2) + x[0, 1] * x[::-1, ::2].sum(),
    "products": lambda x: jnp.sum(jnp.tanh(x @ MATRIX.T) @ x) + jnp.einsum("ij,ij->i", x, x)[0],
    "large product": lambda x: jnp.sum(jnp.tanh(np.ones((500, 3), np.float32) @ x)),
    "indexing": lambda x: jnp.sum(x[np.array([2, 0, 2])] ** 2) + x.ravel()[jnp.argmax(x)] ** 2,
    "updates": lambda x: jnp.sum(jnp.pad(x, 1).at[1, 2].add(x[0, 0]).at[0].set(x[1, 1]) ** 3),
    "sorting": lambda x: jnp.sum(jnp.sort(x, axis=1).cumsum(axis=1) ** 2),
    "softmax": lambda x: jax.nn.logsumexp(jax.nn.softplus(x).T.reshape(2, 6), axis=0).prod(),
    "scan": lambda x: lax.scan(lambda c, row: ((jnp.sin(c[0] * row), c[1] + 1), c[0].sum()), (x[0], 0), x)[1].sum(),
    "cond": lambda x: lax.cond(x[0, 0] > 0, jnp.sum, lambda x: jnp.sum(x**2), x),
    "linear algebra": lambda x: jnp.linalg.slogdet(x @ x.T + jnp.eye(3))[1],
    "constant": lambda x: jnp.float32(3),
}


@pytest.mark.parametrize("name", LOSSES)
def test_equals_vmap(name):
    function, xs = jax.value_and_grad(LOSSES[name]), np.random.default_rng(0).standard_normal((5, 3, 4), np.float32)
    found = jax.jit(lambda xs: lift(function, -1)(Lanes(jnp.moveaxis(xs, 0, -1))))(xs)
    for ours, wanted in zip(found, jax.jit(jax.vmap(function))(xs)):
        np.testing.assert_allclose(np.moveaxis(ours.array, -1, 0), wanted, rtol=2e-4, atol=1e-5)
