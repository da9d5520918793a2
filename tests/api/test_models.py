"""Parameters of every kind, through minimize and sweep."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen

import gdjax as gd
from experiments import batch_norm
from gdjax.pytree import is_key
from tests.common import assert_same_bits, key, quadratic, regression, squares
from tests.rules.helpers import import_nnx


def test_integers_train():
    assert gd.minimize(quadratic, 100, gd.GradientDescent(0.002), steps=1).params == pytest.approx(99.8, rel=1e-6)
    start = {"w": jnp.ones(3), "b": gd.Axis("b", [0, 4])}
    runs = gd.sweep(lambda p: quadratic(p["w"]) + quadratic(p["b"] - 2), start, gd.GradientDescent(0.5), steps=1)
    assert runs.params["b"].tolist() == [1, 3] and (runs.params["w"] == 0.5).all()


def test_complex_parameters():
    def loss(z):
        return abs(z - (1 + 2j)) ** 2

    np.testing.assert_allclose(gd.minimize(loss, 0j, gd.GradientDescent(0.25), steps=1).params, 0.5 + 1j, rtol=1e-6)
    runs = gd.sweep(loss, 0j, gd.GradientDescent(gd.Axis("lr", np.linspace(0.25, 0.5, 40))), steps=1)
    np.testing.assert_allclose(runs.params[[0, -1]], [0.5 + 1j, 1 + 2j], rtol=1e-6)


def test_bfloat16_steps_are_not_rounded_away():
    one = jnp.ones((), jnp.bfloat16)
    result = gd.minimize(lambda x: x, one, gd.Adam(1e-3), steps=100, stop=())
    runs = gd.sweep(lambda x: x, one, gd.Adam(gd.Axis("lr", [1e-3, 2e-3])), steps=100, stop=())
    assert result.params.dtype == runs.params.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.float32([result.params, *runs.params]), [0.9, 0.9, 0.8], atol=4e-3)


def test_float32_parameters_stay_so_with_x64(x64):
    result = gd.minimize(quadratic, np.ones(2, np.float32), gd.Adam(0.1), steps=3)
    assert result.params.dtype == result.loss.dtype == np.float32
    runs = gd.sweep(quadratic, 1.0, gd.GradientDescent(gd.Axis("lr", np.linspace(0.1, 0.2, 300))), steps=1)
    np.testing.assert_allclose(runs.params, 1 - runs.coords["lr"], rtol=1e-15)


def test_what_cannot_train_comes_back_untouched():
    start = {"w": jnp.ones(2), "n": jnp.arange(2), "f": jnp.tanh, "s": "text", "none": None, "key": key(3)}

    def loss(p):
        return quadratic(p["f"](p["w"]) - p["n"].astype(float) / 2)

    swept = gd.sweep(loss, start, gd.Adam(gd.Axis("lr", np.linspace(0.05, 0.1, 30))), steps=500)
    for params in (gd.minimize(loss, start).params, swept[29].params):
        np.testing.assert_allclose(params["w"], np.arctanh([0, 0.5]), atol=1e-3)
        assert (params["f"], params["s"], params["none"], params["n"].tolist()) == (jnp.tanh, "text", None, [0, 1])
        assert params["key"] == key(3)


def test_an_equinox_model_with_dropout(lenient):
    def draw(key):
        layers = [eqx.nn.Linear(3, 8, key=key), eqx.nn.Dropout(0.25), eqx.nn.Linear(8, "scalar", key=key)]
        return eqx.nn.Sequential(layers)

    def loss(model, batch, key, inference):
        predict = jax.vmap(lambda x, key: eqx.nn.inference_mode(model, inference)(x, key=key))
        return jnp.mean((predict(batch[0], jax.random.split(key, len(batch[0]))) - batch[1]) ** 2)

    data = regression(96)
    options = {"args": {"inference": False}, "eval_args": {"inference": True}, "has_key": True, "key": key()}
    best = gd.sweep(loss, draw, gd.Adam(0.05), data=data, batch_size=32, epochs=30, seeds=2, **options).best()
    assert best.params.layers[1].p == 0.25 and best.loss < 1.5
    np.testing.assert_allclose(best.loss, loss(best.params, data, key(9), True), rtol=1e-5)


def test_an_nnx_state(lenient):
    nnx = import_nnx()

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.linear, self.scale = nnx.Linear(3, 1, rngs=rngs), nnx.BatchStat(jnp.full((), 2.0))

    graph, state = nnx.split(Model(nnx.Rngs(0)))

    def loss(state, batch):
        model = nnx.merge(graph, state)
        return jnp.mean((model.scale[...] * model.linear(batch[0])[:, 0] - batch[1]) ** 2)

    best = gd.sweep(loss, state, gd.Adam(gd.Axis("lr", [1e-4, 0.1])), data=regression(), steps=200).best()
    assert best.loss < 1.5 and best.params["scale"][...] == 2


def test_a_frozen_leaf_counts_in_neither_steps_nor_stopping():
    start, rule = {"a": jnp.ones(2), "b": jnp.full(2, 1e3)}, gd.Frozen(gd.AdamW(0.05), {"b": True})
    result = gd.minimize(lambda p: quadratic(p["a"]) + quadratic(p["b"]), start, rule, stop=gd.GradNorm(1e-3))
    assert result.status == gd.Status.CONVERGED
    assert_same_bits(result.params["b"], start["b"])


@pytest.mark.parametrize("rule", [gd.Adam(gd.InverseSqrt(0.1)), gd.Averaged(gd.Momentum(0.01))])
def test_a_run_continues_from_its_state(rule):
    options = {"data": regression(), "batch_size": 10, "key": key()}
    first = gd.minimize(squares, np.zeros(3), rule, steps=17, **options)
    second = gd.minimize(squares, first.params, rule, steps=23, state=first.state, **options)
    unbroken = gd.minimize(squares, np.zeros(3), rule, steps=40, **options)
    np.testing.assert_allclose(second.params, unbroken.params, rtol=1e-5)
    assert second.state.count == 40
    with pytest.raises(ValueError, match="another kind of rule"):
        gd.minimize(squares, first.params, gd.GradientDescent(0.1), state=first.state, **options)


@pytest.mark.parametrize("library", batch_norm.LIBRARIES)
def test_a_network_with_batch_normalization_follows_a_plain_loop(library, lenient):
    nnx = import_nnx() if library == "nnx" else None
    network = batch_norm.LIBRARIES[library](4, 0.5 if nnx else 0.0)  # NNX draws from its own keys, in either form
    before, rng = jax.tree.map(np.array, jax.tree.leaves(network.params)), np.random.default_rng(0)
    x, y = rng.normal(size=(24, 4, 4, 1)).astype(np.float32), rng.integers(10, size=24)
    options = {"data": (x, y), "batch_size": 8, "sampling": "ordered", "epochs": 1, "record_every": 0}
    run = batch_norm.swept(network, gd.GradientDescent(gd.Axis("lr", [0.01, 0.1])), **options)[1]
    params, state = batch_norm.plain_loop(network, optax.sgd)(0.1, zip(np.split(x, 3), np.split(y, 3)))
    found = nnx.split(run.params, nnx.Param, ...)[1:] if nnx else (run.params, run.model_state)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves((params, state)), strict=True):
        assert a == b if is_key(b) else np.allclose(a, b, rtol=1e-4, atol=1e-5)
    logits = jax.jit(lambda: network.apply(params, state, x, key(), False)[0])()
    np.testing.assert_allclose(run.loss, batch_norm.cross_entropy(logits, y), rtol=1e-4)
    assert_same_bits(jax.tree.leaves(nnx.state(network.module, nnx.Param) if nnx else network.params), before)


def test_what_an_nnx_state_writes_is_carried_under_jit(lenient):
    nnx, x = import_nnx(), regression()[0] + 5
    graph, state = nnx.split(nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0)))

    def solve(rule):
        return gd.minimize(lambda state, x: jnp.mean(nnx.merge(graph, state)(x) ** 2), state, rule, data=x, steps=2)

    np.testing.assert_allclose(jax.jit(solve)(gd.AdamW(0.1)).params["mean"][...], 0.75 * x.mean(0), rtol=1e-5)
    assert (state["mean"][...] == 0).all()
    with pytest.raises(ValueError, match="updates the model's state"):
        solve(None)


def normalized_by_linen():
    layer = linen.BatchNorm(use_running_average=False)
    start = layer.init(key(), regression()[0])
    return start, lambda v, x: layer.apply(v, x, mutable=["batch_stats"])[0], lambda v: v["batch_stats"]


def normalized_by_equinox():
    def apply(pair, x):
        return jax.vmap(pair[0], (0, None), (0, None), "rows")(x, pair[1])[0]

    return eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "rows", mode="batch"), apply, lambda pair: pair[1]


@pytest.mark.parametrize("make", [normalized_by_linen, normalized_by_equinox])
def test_running_statistics_in_the_start_are_pointed_out_and_never_decayed(make, lenient):
    start, apply, statistics = make()
    rule = gd.AdamW(0.1, weight_decay=0.5)
    with pytest.warns(UserWarning, match="running statistic"):
        found = gd.minimize(lambda p, x: jnp.mean((apply(p, x) - 1) ** 2), start, rule, data=regression()[0], steps=5)
    assert found.loss < 1
    assert_same_bits(statistics(found.params), statistics(start))


def test_batch_stats_stay_as_they_are_when_frozen_and_in_an_update():
    start = {"net": {"params": jnp.ones(2), "batch_stats": {"var": jnp.ones(2)}}}
    for rule in (gd.AdamW(0.1), gd.Frozen(gd.AdamW(0.1), {"net": {"batch_stats": True}})):
        moved, _ = rule.update(start, rule.init(start), grad=start)
        assert (moved["net"]["batch_stats"]["var"] == 1).all() and (moved["net"]["params"] < 1).all()
