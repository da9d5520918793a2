"""Mistakes in a call, and what is and is not compiled again."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax as gd
from gdjax.compile import cache
from tests.common import assert_same_bits, finished, himmelblau, key, python, quadratic, regression, squares

RULE = gd.GradientDescent(0.1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 2.5}, "batch_size must be a fixed whole number"),
        ({"steps": 1, "epochs": 1}, "steps or epochs, not both"),
        ({"steps": -1}, "steps must be at least 0"),
        ({"steps": 2**31}, "the limit is"),
        ({"sampling": "random"}, "sampling must be one of"),
        ({"reduction": "average"}, "reduction must be one of"),
        ({"keep": "first"}, "keep must be one of"),
        ({"batch_size": 10}, "a key is needed"),
        ({"batch_size": 10, "key": 0}, "key must be one PRNG key"),
        ({"batch_size": 10, "rule": None}, "a rule must be named"),
        ({"batch_size": 10, "rule": gd.LBFGS()}, "compares losses along a line"),
        ({"rule": gd.Adam}, "is the class Adam"),
        ({"rule": gd.Adam(np.array([0.1, 0.2, 0.3]))}, "use gd.sweep with a gd.Axis"),
        ({"stop": 1e-6}, "stop takes a criterion"),
        ({"stop": gd.Plateau(3, metric="val_loss")}, "Pass val_data"),
        ({"metrics": {"loss": squares}}, "cannot be named 'loss'"),
        ({"metrics": {"fit": squares}, "keep": "fit"}, "no direction"),
        ({"val_data": {"x": np.ones((2, 3))}}, "val_data must be arranged like data"),
        ({"loss": lambda w, batch: w}, r"must return a scalar, but returns shape \(3,\)"),
        ({"loss": lambda w, batch: (w[0], w)}, "pass has_aux=True"),
        ({"has_aux": True}, "must return a pair"),
        ({"data": None, "epochs": 3}, "epochs needs data"),
        ({"devices": "cpu"}, "devices must be a device"),
    ],
)
def test_a_bad_argument_is_named(options, message, compilations):
    arguments = {"loss": squares, "start": np.zeros(3), "rule": RULE, "data": regression()} | options
    for solve in (gd.minimize, gd.sweep):
        with pytest.raises((TypeError, ValueError), match=message):
            solve(**arguments)
    assert not compilations


def test_what_belongs_to_a_sweep_is_refused_by_minimize():
    with pytest.raises(TypeError, match="Call sweep instead"):
        gd.minimize(quadratic, 1.0, gd.Adam(gd.Axis("lr", [1, 2])))
    with pytest.raises(ValueError, match="TimeLimit"):
        jax.jit(lambda x: gd.minimize(quadratic, x, stop=gd.TimeLimit(1)).params)(1.0)
    with pytest.raises(TypeError, match="cannot be traced"):
        jax.jit(lambda x: gd.sweep(quadratic, x).params)(1.0)


def test_both_kinds_of_key_work():
    options = {"data": regression(), "batch_size": 10, "steps": 5}
    old, new = (gd.minimize(squares, np.zeros(3), RULE, key=k, **options) for k in (jax.random.PRNGKey(1), key(1)))
    other = gd.minimize(squares, np.zeros(3), RULE, key=key(2), **options)
    assert_same_bits(old.params, new.params)
    assert not np.array_equal(other.params, new.params)


@pytest.mark.parametrize("swept", [False, True])
def test_only_the_first_of_three_solves_compiles(swept, compilations):
    counts, keys = [], [key(seed) for seed in range(3)]
    for index, lr in enumerate((0.1, 1, np.float32(0.3))):
        rule = gd.Adam(gd.Axis("lr", [lr, lr / 2]) if swept else lr)
        before, shift = len(compilations), np.full(3, index, np.float32)
        (gd.sweep if swept else gd.minimize)(
            lambda w, batch, weight, shift=shift: squares(w + shift, batch) + weight * w @ w * 1.2345,
            np.zeros(3),
            rule,
            data=regression(seed=index),
            args={"weight": index / 7},
            batch_size=10,
            steps=50 + index,
            stop=gd.GradNorm(lr / 100),
            key=keys[index],
        )
        counts.append(len(compilations) - before)
    assert counts[0] > 0 and counts[1:] == [0, 0]


def test_a_changed_global_is_a_new_problem():
    now = {}

    def loss(x):
        return quadratic(x - now["target"])

    rule = gd.GradientDescent(lambda step: now["lr"])
    for now["target"], now["lr"] in ((1.0, 1.0), (2.0, 1.0), (2.0, 0.5), (np.float32([4])[0], 0.5)):
        assert gd.minimize(loss, 0.0, rule, steps=1).params == now["target"] * now["lr"]


def test_a_changed_custom_derivative_is_a_new_problem():
    def with_slope(slope):
        loss = jax.custom_jvp(lambda x: 1.0 * x)
        loss.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        return loss

    assert [gd.minimize(with_slope(s), 0.0, gd.GradientDescent(1), steps=1).params for s in (1.0, 2.0)] == [-1, -2]


def test_ready_made_optax_optimizers_are_told_apart(compilations):
    assert [gd.minimize(quadratic, 1.0, optax.sgd(lr), steps=1).params for lr in (0.5, 0.25)] == [0.5, 0.75]
    before = len(compilations)
    gd.minimize(quadratic, 1.0, optax.sgd(0.5), steps=1)
    assert len(compilations) == before


def test_fresh_closures_are_not_kept_alive(monkeypatch):
    watched = []
    for index in range(200):
        target = np.full(2000, index, np.float32)
        gd.minimize(lambda x, target=target: quadratic(x - target), np.zeros(2000), RULE, steps=1)
        watched.append(weakref.ref(target))
    del target
    gc.collect()
    assert sum(reference() is not None for reference in watched) <= 2
    monkeypatch.setattr(cache, "CACHED", 2)
    jax.clear_caches()
    for constant in (1.0, 2.0, 3.0):
        gd.minimize(lambda x, constant=constant: constant * x, 0.0, RULE, steps=1, record_every=0)
    assert len(cache._shelf.trace().out_info.values) == 2


def test_jit_and_vmap_round_minimize_return_the_whole_result():
    def solve(start, lr, key):
        return gd.minimize(squares, start, gd.Adam(lr), data=regression(), batch_size=10, steps=30, key=key)

    starts, rates, keys = jnp.eye(3), jnp.array([0.1, 0.2, 0.3]), jax.random.split(key(), 3)
    batched = jax.jit(jax.vmap(solve))(starts, rates, keys)
    alone = solve(starts[1], rates[1], keys[1])
    np.testing.assert_allclose(batched.params[1], alone.params, rtol=1e-4)
    np.testing.assert_allclose(batched.history["loss"][1], alone.history["loss"], rtol=1e-4)
    assert (batched.status == gd.Status.MAX_STEPS).all() and "Result" in repr(batched)


def test_calls_from_several_threads():
    def solve(index):
        starts = gd.Axis("start", np.random.default_rng(index % 2).normal(size=(200, 2)))
        return gd.sweep(himmelblau, starts, gd.Momentum(1e-3), steps=200).params

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(solve, range(8)))
    for index, params in enumerate(found):
        assert_same_bits(params, solve(index))


def test_what_cannot_fit_in_memory_is_refused_quickly(compilations):
    rates = gd.Axis("lr", np.linspace(0.1, 1, 100_000))
    with pytest.raises(MemoryError, match=r"100,000 runs need [\d.]+TB.*fewer runs"):
        gd.sweep(quadratic, np.zeros(10**7, np.float32), gd.Adam(rates))
    with pytest.raises(MemoryError, match="record_every"):
        gd.sweep(quadratic, 0.0, gd.Adam(rates), steps=10**9, record_every=1)
    with pytest.raises(MemoryError, match=r"lr \(100,000\) x b1 \(100,000\)"):
        gd.sweep(quadratic, 0.0, gd.Adam(rates, gd.Axis("b1", np.linspace(0, 0.9, 100_000))))
    assert not compilations


def test_a_memory_cap_gives_the_same_refusal():
    code = """
import resource, psutil, numpy as np, gdjax as gd
gd.minimize(lambda x: x * x, 1.0, gd.GradientDescent(0.1), steps=1)
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29,) * 2)
try:
    gd.sweep(lambda x: x @ x, np.ones(10**5), gd.Adam(gd.Axis("lr", np.ones(1000))))
except MemoryError as error:
    print(error)
"""
    assert "1,000 runs need" in finished(python("-c", code))


def test_import_is_light_and_changes_nothing():
    code = """
import sys, jax
before = dict(jax.config.values)
import gdjax
assert jax.config.values == before and not {"pandas", "matplotlib", "orbax"} & set(sys.modules)
jax.config.update("jax_num_cpu_devices", 3)
assert jax.local_device_count("cpu") == 3
"""
    finished(python("-c", code))
