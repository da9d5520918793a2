"""Rules that ask the objective for more than one gradient."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax.pytree import tree_add_scaled, tree_norm


class SAM(gd.Wrapper):
    rho: float = gd.positive(0.05)

    def evaluate(self, objective, x, memory, tick):
        here = objective.value_and_grad(x)
        uphill = tree_add_scaled(x, self.rho / tree_norm(here.grad), here.grad)
        return here._replace(grad=objective.value_and_grad(uphill).grad)


def test_a_users_rule_sees_only_its_leaves_through_wrappers():
    inner = gd.Frozen(SAM(gd.GradientDescent(0.1), gd.Axis("rho", [0.1, 0.5])), {"c": True})
    rule = gd.Averaged(gd.Grouped({0: inner, 1: gd.GradientDescent(0.1)}, {"a": 0, "b": 1, "c": 0}), after=1)
    start = {"a": 1.0, "b": 1.0, "c": 3.0}
    runs = gd.sweep(lambda p: p["c"] * p["a"] ** 2 / 2 + p["b"] ** 2, start, rule, steps=1, stop=())
    np.testing.assert_allclose(runs.params["a"], 1 - 0.3 * np.array([1.1, 1.5]), rtol=1e-6)
    np.testing.assert_allclose([runs.params["b"], runs.params["c"]], [[0.8] * 2, [3] * 2], rtol=1e-6)


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_svrg_reaches_a_penalized_optimum_at_a_constant_rate(reduction, x64):
    rows, total = np.random.default_rng(0).normal([2, 0.1], 1, (22, 2)), 22 if reduction == "sum" else 1

    def loss(x, batch):
        return getattr(jnp, reduction)(jnp.sum((1 + batch**2) * (x[None] - batch) ** 2, axis=1)) / 2

    rule = gd.Penalized(gd.SVRG(0.01), gd.L1(2.0 * total))
    result = gd.minimize(
        loss, np.zeros(2), rule, data=rows, batch_size=4, epochs=300, reduction=reduction, key=jax.random.key(0)
    )
    pull = np.mean((1 + rows**2) * rows, axis=0)
    expected = np.sign(pull) * np.maximum(abs(pull) - 2, 0) / np.mean(1 + rows**2, axis=0)
    np.testing.assert_allclose(result.params, expected, atol=1e-10)
