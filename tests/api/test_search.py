import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd

KEY = jax.random.key(0)
UNIT = {"a": gd.Uniform(0, 1), "b": gd.Uniform(0, 1)}


def test_log_range_gives_round_numbers():
    assert gd.log_range(1e-5, 10, 7).tolist() == [1e-5, 1e-4, 1e-3, 1e-2, 0.1, 1, 10]


@pytest.mark.parametrize("method", ["sobol", "halton", "latin", "random"])
def test_draws_follow_the_key_alone(method):
    def drawn(key):
        return gd.random_axes(key, 50, UNIT, method=method)["b"].labels

    assert (drawn(KEY) == drawn(jax.random.PRNGKey(0))).all() and (drawn(KEY) != drawn(jax.random.key(1))).all()


def test_sobol_trials_cover_each_range_evenly_and_extend():
    ranges = {"lr": gd.LogUniform(1e-4, 1), "depth": gd.Uniform(1, 4, whole=True), "act": {"a": jnp.sin, "b": jnp.cos}}
    axes = gd.random_axes(KEY, 64, ranges)
    assert np.histogram(np.log10(axes["lr"].labels), 4, (-4, 0))[0].tolist() == [16] * 4
    assert np.bincount(axes["depth"].labels).tolist() == [0, 16, 16, 16, 16] and type(axes["depth"].entry(0)) is int
    assert [ranges["act"][label] for label in axes["act"].labels] == axes["act"].entries
    assert (gd.random_axes(KEY, 50, ranges)["lr"].labels == axes["lr"].labels[:50]).all()


def test_a_random_search_has_one_setting_a_trial():
    axes = gd.random_axes(KEY, 16, {"lr": gd.LogUniform(0.01, 0.3), "beta": [0.0, 0.5]})
    runs = gd.sweep(lambda x: x * x / 2, 1.0, gd.Momentum(**axes), steps=2)
    lr, beta = runs.coords["lr"], runs.coords["beta"]
    np.testing.assert_allclose(runs.params, 1 - lr - lr * (beta + 1 - lr), rtol=1e-5)
    assert str(runs).startswith("16 runs: trial (16: lr, beta)") and len(runs.sel(beta=0.5)) == 8


def test_starts_fill_a_box():
    points = gd.starts_in_box(KEY, 16, (-2, 0), (2, 8)).stack
    assert (np.histogram2d(*points.T, 4, [[-2, 2], [0, 8]])[0] == 1).all()
    assert set(gd.starts_in_box(KEY, 4, {"a": 0, "b": [0, 1]}, {"a": 1, "b": 2}).entry(0)) == {"a", "b"}


def test_starts_take_the_form_of_like():
    like = {"w": jnp.zeros((2, 3), jnp.bfloat16), "b": 0.0, "count": jnp.int32(7), "key": KEY, "act": jnp.tanh}
    stack = gd.starts_in_box(KEY, 8, {"w": -1, "b": 5}, {"w": 1, "b": 6}, like=like).stack
    assert stack["w"].shape == (8, 2, 3) and stack["w"].dtype == jnp.bfloat16 and abs(stack["w"]).max() <= 1
    assert ((stack["b"] >= 5) & (stack["b"] <= 6)).all() and stack["count"].tolist() == [7] * 8
    assert stack["act"] is jnp.tanh and stack["key"][3] == KEY


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gd.log_range(-4, -1, 4), "not an exponent"),
        (lambda: gd.log_range(1, 2, 0), "count must be at least 1"),
        (lambda: gd.Uniform(1, 1), "low must be below"),
        (lambda: gd.LogUniform(0, 1), "above 0"),
        (lambda: gd.Uniform(0.5, 3, whole=True), "whole numbers"),
        (lambda: gd.random_axes(0, 4, UNIT), "must be one PRNG key"),
        (lambda: gd.random_axes(KEY, 4, UNIT, method="grid"), "method must be one of"),
        (lambda: gd.random_axes(KEY, 4, {"a": (0, 1)}), r"use gd.Uniform\(0, 1\)"),
        (lambda: gd.starts_in_box(KEY, 4, [0, 2], [1, 1]), "has 2 and 1"),
        (lambda: gd.starts_in_box(KEY, 4, [0, 0], [1, 1, 1]), "one shape"),
        (lambda: gd.starts_in_box(KEY, 4, 0, np.inf), "high must be finite"),
        (lambda: gd.starts_in_box(KEY, 4, {"a": 0}, 1, like={"a": 0.0, "b": 0.0}), "given for every parameter"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_starts_on_a_log_scale():
    axis = gd.starts_in_box(KEY, 64, {"a": 0, "w": 1e-2}, {"a": 1, "w": 1e2}, log={"w": True})
    a, w = np.array([[axis.entry(place)[name] for place in range(64)] for name in "aw"])
    assert np.histogram(np.log10(w), 4, (-2, 2))[0].tolist() == np.histogram(a, 4, (0, 1))[0].tolist() == [16] * 4
    with pytest.raises(ValueError, match="low must be above 0"):
        gd.starts_in_box(KEY, 4, 0, 1, log=True)
    with pytest.raises(TypeError, match="log=True"):
        gd.starts_in_box(KEY, 4, gd.LogUniform(1, 10), 10)


@pytest.mark.parametrize("method", ["sobol", "halton", "latin", "random"])
@pytest.mark.parametrize("trials", [17, 24, 60])
def test_no_combination_is_repeated_while_another_remains(method, trials):
    ranges = {"a": ["p", "q"], "b": gd.Uniform(-1, 1, whole=True), "c": gd.LogUniform(1, 4, whole=True)}

    def drawn(trials):
        axes = gd.random_axes(jax.random.key(1), trials, ranges, method=method)
        return list(zip(*(axis.labels.tolist() for axis in axes.values())))

    counts = [drawn(trials).count(each) for each in itertools.product("pq", (-1, 0, 1), (1, 2, 3, 4))]
    assert sum(counts) == trials and max(counts) - min(counts) <= 1
    assert method == "latin" or drawn(trials)[:10] == drawn(10)
