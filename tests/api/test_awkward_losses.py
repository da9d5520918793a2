"""Losses and rules that tempt a solver into a wrong answer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax as gd
from tests.common import key, quadratic, regression, squares

GD = gd.GradientDescent


def test_a_custom_rule_that_closes_over_an_array():
    def solve(matrix):
        apply = jax.custom_vjp(lambda x: matrix @ x)
        apply.defvjp(lambda x: (matrix @ x, None), lambda _, g: (g @ matrix,))
        return gd.minimize(lambda x: quadratic(apply(x) - 1), jnp.zeros(2)).params

    np.testing.assert_allclose([solve(jnp.eye(2)), solve(2 * jnp.eye(2))], [[1, 1], [0.5, 0.5]], rtol=1e-4)


def test_a_custom_rule_that_closes_over_an_argument():
    def loss(x, a):
        scale = jax.custom_jvp(lambda x: a * x)
        scale.defjvp(lambda x, dx: (a * x[0], a * dx[0]))
        return quadratic(scale(x) - 1)

    np.testing.assert_allclose(gd.sweep(loss, 0.0, args={"a": gd.Axis("a", [2.0, 4.0])}).params, [0.5, 0.25], rtol=1e-4)


@pytest.mark.parametrize(("term", "optimum"), [(gd.L1(10), 2.9), (gd.L2(100), 1.5)])
def test_a_penalty_on_a_summed_loss_does_not_depend_on_the_batch_size(term, optimum):
    options = {"data": np.full(100, 3.0), "reduction": "sum", "steps": 3000, "key": key()}
    sizes = gd.Axis("batch_size", [None, 30, 5])
    runs = gd.sweep(lambda w, y: quadratic(w - y), 0.0, gd.Penalized(GD(0.002), term), batch_size=sizes, **options)
    np.testing.assert_allclose(runs.params, optimum, rtol=1e-3)


def test_a_loss_that_is_no_mean_of_its_parts():
    def root_mean_square(w, y):
        return jnp.sqrt(jnp.mean((w - y) ** 2))

    y = np.repeat([1.0, 9.0], 2048)
    step = gd.minimize(root_mean_square, 0.0, GD(1), data=y, chunk_size=100, steps=1)
    np.testing.assert_allclose(step.params, 5 / 41**0.5, rtol=1e-5)
    result = gd.minimize(root_mean_square, 0.0, GD(0), data=y, val_data=y, batch_size=8, steps=1, key=key())
    np.testing.assert_allclose([result.loss, result.val_loss], 41**0.5, rtol=1e-5)


def test_a_coupled_loss_on_too_many_rows_needs_a_chunk_size():
    def pairwise(w, y):
        return jax.nn.logsumexp(w * jnp.outer(y, y))

    options = {"data": np.linspace(0, 1, 100_000), "batch_size": 50, "steps": 1, "key": key()}
    with pytest.raises(ValueError, match="chunk_size=50"):
        gd.minimize(pairwise, 0.0, GD(0), **options)
    with pytest.warns(UserWarning, match="the mean of the losses of chunks of 50"):
        result = gd.minimize(pairwise, 0.0, GD(0), chunk_size=50, **options)
    assert result.loss == pytest.approx(np.log(2500), rel=1e-4)


@pytest.mark.parametrize("streamed", [False, True])
def test_aux_from_chunks(streamed):
    def loss(w, batch):
        return quadratic(batch[0] @ w - batch[1]), {"w": w, "positive": jnp.sum(batch[1] > 0)}

    data = regression()
    options = {"data": gd.Stream(data, 500) if streamed else data, "chunk_size": 3, "has_aux": True}
    result = gd.minimize(loss, np.zeros(3), reduction="sum", **options)
    np.testing.assert_allclose(result.aux["w"], result.params, rtol=1e-5)
    assert float(result.aux["positive"]) == (data[1] > 0).sum()
    result = gd.minimize(lambda w, batch: (squares(w, batch), loss(w, batch)[1]), np.zeros(3), **options)
    assert result.aux["positive"] == (data[1] > 0).sum() and result.aux["positive"].dtype == np.int32


def test_a_derivative_from_a_start_that_is_already_the_answer():
    def solved(a):
        result = gd.minimize(lambda x: (x - a) ** 2 + x**2, 0.0, GD(0.2), steps=30)
        return result.params, result.steps

    assert jax.grad(solved, has_aux=True)(0.0) == (pytest.approx(0.5), 0)


def test_an_optimizer_that_waits_has_not_stalled():
    assert gd.minimize(quadratic, 1.0, optax.MultiSteps(optax.sgd(0.5), 64)).status == gd.Status.CONVERGED


def test_a_check_at_the_end_of_the_budget():
    assert gd.minimize(quadratic, 1.0, GD(1), steps=5, check_every=10).status == gd.Status.CONVERGED
    traced = jax.jit(lambda x: gd.minimize(quadratic, x, GD(1), steps=5, check_every=10).status)
    assert traced(1.0) == gd.Status.CONVERGED


@pytest.mark.parametrize("switch", [jax.debug_nans, jax.debug_infs, jax.disable_jit])
def test_jaxs_debugging_switches(switch):
    with switch(True):
        assert gd.minimize(quadratic, 1.0, GD(0.5), steps=2).params == 0.25
        assert gd.sweep(quadratic, 1.0, GD(gd.Axis("lr", [0.5, 1])), steps=2).params.tolist() == [0.25, 0]


def test_whole_numbers_on_an_axis_are_pythons():
    runs = gd.sweep(lambda x, n: quadratic(x - 10**n), 0.0, GD(1), args={"n": gd.Axis("n", [-2, 1])}, steps=1)
    np.testing.assert_allclose(runs.params, [0.01, 10], rtol=1e-6)
    picked = {"n": gd.Axis.stacked("n", np.arange(3))}
    runs = gd.sweep(lambda x, n: quadratic(x - jnp.array([5.0, 6, 7])[n]), 0.0, GD(1), args=picked, steps=1)
    assert runs.params.tolist() == [5, 6, 7] and len(runs.plan.splitlines()) == 1


def test_a_float_that_32_bits_would_spoil_reaches_the_loss_whole():
    assert gd.minimize(lambda x, t: quadratic(x - (t - 1.7e9)), 0.0, GD(1), args={"t": 1.7e9 + 5}).params == 5


def test_parameters_in_very_different_units():
    result = gd.minimize(lambda x: (x[0] - 1) ** 2 + (x[1] / 1e6 - 5) ** 2, jnp.zeros(2))
    np.testing.assert_allclose(result.params, [1, 5e6], rtol=1e-3)


def test_a_loss_with_no_slope_is_warned_of():
    with pytest.warns(UserWarning, match="gradient is 0 everywhere"):
        assert gd.minimize(lambda x: jnp.mean((x > 0).astype(float)), jnp.ones(3)).grad_norm == 0


def test_a_key_in_the_parameters_is_warned_of():
    with pytest.warns(UserWarning, match="same noise"):
        gd.minimize(lambda p: quadratic(p["w"] - jax.random.normal(p["key"])), {"w": 0.0, "key": key()})


def test_a_renamed_parameter_is_a_new_problem():
    options = {"data": regression(), "batch_size": 10, "steps": 3, "key": key()}
    found = [gd.minimize(lambda p, b, k=k: squares(p[k], b), {k: np.zeros(3)}, GD(0.1), **options) for k in "ab"]
    np.testing.assert_array_equal(found[0].params["a"], found[1].params["b"])


def test_seeds_need_something_random():
    with pytest.warns(UserWarning, match="Nothing is random"):
        gd.sweep(quadratic, lambda key: np.random.default_rng().normal(size=2), seeds=9, key=key())


def test_an_rbg_key_gives_each_seed_its_own_draws():
    options = {"steps": 0, "key": jax.random.key(0, impl="rbg")}
    swept = gd.sweep(quadratic, jax.random.normal, GD(1), seeds=100, **options).params[7]
    np.testing.assert_allclose(swept, gd.minimize(quadratic, jax.random.normal, GD(1), seed=7, **options).params, 1e-5)


def test_grad_of_vmap():
    def solved(a, start):
        return gd.minimize(lambda x: (x - a) ** 2, start, GD(0.25), steps=40).params

    assert jax.grad(lambda a: jax.vmap(solved, (None, 0))(a, jnp.array([0.0, 5.0])).sum())(1.0) == pytest.approx(2)


def test_an_optax_number_in_a_wide_tile():
    rule = gd.Clipped(gd.from_optax(optax.sgd, learning_rate=gd.Axis("lr", [0.1, 0.2])), 100)
    options = {"data": regression(), "batch_size": 7, "steps": 9, "key": key()}
    wide, narrow = (gd.sweep(squares, np.zeros(3), rule, width=width, **options).params for width in (2, 1))
    np.testing.assert_allclose(wide, narrow, rtol=1e-4)


def test_the_wrong_number_of_arguments_is_explained():
    with pytest.raises(TypeError, match=r"gdjax calls loss\(params, batch\)"):
        gd.minimize(lambda w, x, y: 0.0, np.zeros(3), data=regression())


def test_an_axis_keeps_its_values():
    rates = np.array([0.1, 0.2])
    runs = gd.sweep(quadratic, 1.0, GD(gd.Axis("lr", rates)), steps=1)
    rates *= 10
    assert runs.best_setting() == {"lr": 0.2}


@pytest.mark.parametrize("rule", [gd.Adam(0.05), gd.Averaged(gd.Clipped(gd.Momentum(0.05), 1)), gd.LBFGS()])
def test_many_small_leaves_follow_the_plain_loop(rule):
    start = {"count": jnp.arange(2)} | {f"w{i}": jnp.full((i % 3, 2)[: i % 3], float(i)) for i in range(14)}

    def loss(p):
        return sum((1 + i / 9) * quadratic(p[f"w{i}"] - 1) for i in range(14))

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(loss, allow_int=True)(params)
        return rule.update(params, state, grad, value)

    params, state = start, rule.init(start)
    for _ in range(4 + rule.traits.searches):  # a search's answer lags its trial
        params, state = step(params, state)
    result = gd.minimize(loss, start, rule, steps=4, stop=(), record_params=True)
    swept = gd.sweep(loss, start | {"w0": gd.Axis("w0", [9.0, 0.0])}, rule, steps=4, stop=())[1]
    for found in (result, swept):
        assert jax.tree.structure(found.state.memory) == jax.tree.structure(state.memory)
        for a, b in zip(jax.tree.leaves(found.params), jax.tree.leaves(rule.solution(params, state))):
            np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5)
    assert result.history["params"]["w2"].shape == (5, 2, 2)
    assert gd.minimize(loss, result.params, rule, state=result.state, steps=3).loss < result.loss
