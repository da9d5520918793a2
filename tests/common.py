"""Small problems that many tests share."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

ROOT = Path(__file__).parents[1]
TABLES = ROOT.parent / "shared" / "data" / "tables"


def key(seed=0):
    return jax.random.key(seed)


def quadratic(x):
    return 0.5 * jnp.sum(x**2)


def himmelblau(p):
    return (p[0] ** 2 + p[1] - 11) ** 2 + (p[0] + p[1] ** 2 - 7) ** 2


def squares(w, batch):
    return 0.5 * jnp.mean((batch[0] @ w - batch[1]) ** 2)


def regression(rows=103, columns=3, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((rows, columns), np.float32)
    return x, x @ np.arange(1, columns + 1, dtype=np.float32) + rng.standard_normal(rows, np.float32)


def draw_network(key):
    first, second = jax.random.split(key)
    return {"hidden": jax.random.normal(first, (3, 24)), "out": jax.random.normal(second, (24,)) / 5}


def network(params, batch):
    return jnp.mean((jnp.tanh(batch[0] @ params["hidden"]) @ params["out"] - batch[1]) ** 2)


def assert_same_bits(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for u, v in zip(jax.tree.leaves(a), jax.tree.leaves(b)):
        np.testing.assert_array_equal(u, v)


def python(*arguments, **environment):
    """Starts a new interpreter that can import the tests."""
    command, env = [sys.executable, *map(str, arguments)], os.environ | {"PYTHONPATH": str(ROOT)} | environment
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def finished(process, timeout=300):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output
