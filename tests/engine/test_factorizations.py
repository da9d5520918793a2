"""Batches of factorizations become loops, wherever in a run they are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from gdjax.compile.cpu.factorizations import FACTORIZATIONS
from gdjax.compile.cpu.rewrites import in_program
from gdjax.compile.options import jit
from gdjax.core.tracing import equations
from tests.common import finished, python

pytestmark = pytest.mark.usefixtures("lenient")

CASES = {
    "cholesky": lambda xp, a: xp.linalg.cholesky(a),
    "eigh": lambda xp, a: xp.linalg.eigvalsh(a),
    "eig": lambda xp, a: xp.sort(xp.linalg.eigvals(a).real),
    "svd": lambda xp, a: xp.linalg.svd(a[..., :3], compute_uv=False),
    "qr": lambda xp, a: abs(xp.linalg.qr(a)[1]),
    "solve": lambda xp, a: xp.linalg.solve(a, a[..., :2] + 1),
    "determinant": lambda xp, a: xp.linalg.slogdet(a)[1],
}


@pytest.mark.parametrize("shape", [(3, 101, 4, 4), (2, 3, 30, 30)])
@pytest.mark.parametrize("name", CASES)
def test_a_loop_gives_what_the_batch_would(name, shape):
    a = np.random.default_rng(0).standard_normal(shape)
    a = a @ a.mT / shape[-1] + np.eye(shape[-1])

    def nested(a):
        return jax.lax.cond(
            a.sum() > 0, jax.checkpoint(lambda a: CASES[name](jnp, a)), lambda a: CASES[name](jnp, -a), a
        )

    np.testing.assert_allclose(jit(nested)(a), CASES[name](np, a), rtol=1e-3, atol=1e-4)
    rewritten = in_program(jax.make_jaxpr(nested)(a))
    sizes = [eqn.invars[0].aval.size for eqn in equations(rewritten.jaxpr) if eqn.primitive.name in FACTORIZATIONS]
    assert sizes and max(sizes) <= 900


def test_no_part_of_a_run_deadlocks():
    code = """
from concurrent.futures import ThreadPoolExecutor
import jax, jax.numpy as jnp, numpy as np, gdjax as gd
def start(key):
    return jnp.linalg.qr(jax.random.normal(key, (2, 80, 80)))[0]
def nearest_orthogonal(w):
    u, _, vt = jnp.linalg.svd(w)
    return u @ vt
def loss(w, _):
    return jnp.sum(jnp.linalg.cholesky(w @ w.mT + jnp.eye(80))) + jnp.sum(w)
def solve(seed):
    rule = gd.Constrained(gd.GradientDescent(gd.Axis("lr", np.linspace(1e-3, 1e-2, 8))), nearest_orthogonal)
    metrics = {"norm": lambda w, _: jnp.linalg.eigvalsh(w @ w.mT).max()}
    runs = gd.sweep(loss, start, rule, data=np.ones(1), metrics=metrics, steps=3, key=jax.random.key(seed), width=4)
    np.testing.assert_allclose(runs.metrics["norm"], 1, rtol=1e-3)
with ThreadPoolExecutor(2) as pool:
    list(pool.map(solve, range(4)))
"""
    finished(python("-c", code), timeout=240)
