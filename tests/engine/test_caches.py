"""A call reuses the programs of earlier ones, and nothing else of theirs."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax as gd
from gdjax.compile import executables
from tests.common import finished, python, quadratic

RULE = gd.GradientDescent(0.1)


def scaled_backward(factor):
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, g: (g * factor(),))
    return identity


def on_host(callback):
    return lambda x: jax.pure_callback(callback, jax.ShapeDtypeStruct((), x.dtype), x, vmap_method="sequential")


def descend(starts, loss=quadratic, rule=RULE, **options):
    return gd.sweep(loss, gd.Axis("start", np.ones(starts)), rule, steps=1, **options)


READING = {  # one step from 1 ends at 1 - value()
    "schedule": lambda value: {"rule": gd.GradientDescent(lambda step: value())},
    "optax": lambda value: {"rule": optax.sgd(lambda step: value())},
    "projection": lambda value: {"rule": gd.Constrained(gd.GradientDescent(0), lambda x: 0 * x + 1 - value())},
    "derivative": lambda value: {"loss": scaled_backward(lambda: 10 * value())},
    "jit": lambda value: {"loss": jax.jit(lambda x: 10 * value() * x)},
    "jit in a loop": lambda value: {"loss": lambda x: jax.lax.map(jax.jit(lambda x: 10 * value() * x), x[None])[0]},
    "callback": lambda value: {"loss": lambda x: x * on_host(lambda _: np.float32(10 * value()))(jnp.float32(0))},
}


@pytest.mark.parametrize("kind", READING)
def test_a_new_plan_is_traced_from_this_calls_functions(kind):
    earlier = [0.25]
    descend(2, **READING[kind](lambda: earlier[0]))
    earlier[0] = 0.75
    np.testing.assert_allclose(descend(200, **READING[kind](lambda: 0.25)).params, 0.75, rtol=1e-6)


@pytest.mark.parametrize("kind", READING)
def test_no_function_or_array_outlives_its_call(kind):
    def solve():
        table = jnp.full(50, 0.5)

        def value():
            return table.mean()

        np.testing.assert_allclose(descend(3, **READING[kind](value)).params, 0.5, rtol=1e-6)
        return weakref.ref(table), weakref.ref(value)

    references = solve()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_function_among_the_parameters_does_not_outlive_its_call():
    def solve():
        def activation(x):
            return 3 * x

        gd.minimize(lambda p: p["f"](p["x"]), {"x": 1.0, "f": activation}, RULE, steps=1)
        return weakref.ref(activation)

    reference = solve()
    gc.collect()
    assert reference() is None


def test_new_data_in_a_jitted_loss_compiles_nothing(compilations):
    counts = []
    for target in (np.full(40, 2, np.float32), np.full(40, 3, np.float32)):
        inner, before = jax.jit(lambda x, target=target: quadratic(x - target)), len(compilations)
        result = gd.minimize(jax.jit(lambda x, inner=inner: inner(x)), np.zeros(40), gd.GradientDescent(1), steps=1)
        np.testing.assert_allclose(result.params, target)
        counts.append(len(compilations) - before)
    assert counts[1] == 0


def test_a_callback_that_lives_on_is_compiled_once(compilations):
    class Simulator:
        def slope(self, _):
            return np.float32(self.value)

    simulator, counts = Simulator(), []
    for simulator.value in (1, 2):
        before = len(compilations)
        result = gd.minimize(lambda x: x * on_host(simulator.slope)(np.float32(0)), 0.0, RULE, steps=1)
        np.testing.assert_allclose(result.params, -0.1 * simulator.value)
        counts.append(len(compilations) - before)
        gc.collect()
    assert counts[1] == 0


@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_captured_array_of_64_bits_is_narrowed(wrap, lenient):
    with jax.enable_x64():
        target, picks = jnp.array([1.0, -2.0]), jnp.array([1, 0])
    result = gd.minimize(wrap(lambda x: quadratic(x - target[picks])), np.zeros(2), gd.GradientDescent(1), steps=1)
    np.testing.assert_allclose(result.params, [-2, 1])


def test_groups_that_there_is_no_room_for_are_compiled_when_they_run(monkeypatch):
    monkeypatch.setattr(executables, "MOST_LOADED", 0)
    starts = gd.Axis("size", [np.ones(size) for size in (11, 12, 13)])
    runs = gd.sweep(quadratic, starts, gd.GradientDescent(gd.Axis("lr", [0.5, 0.25])), steps=2)
    np.testing.assert_allclose(np.sort(runs.loss), np.sort(np.outer([5.5, 6, 6.5], [0.5**4, 0.75**4]).ravel()))


@pytest.mark.skipif(not executables.MAPPING_LIMIT.exists(), reason="only Linux limits memory mappings")
def test_many_groups_and_many_calls_fit_in_few_memory_mappings():
    code = """
import jax.numpy as jnp, numpy as np, gdjax as gd
from gdjax.compile.executables import MAPPINGS, MAPPING_LIMIT
def count():
    return MAPPINGS.read_bytes().count(b"\\n")
def solve(sizes):
    starts = gd.Axis("size", [np.ones(size) for size in sizes])
    runs = gd.sweep(lambda x: jnp.sum(x**2), starts, gd.GradientDescent(0.25), steps=1, record_every=0)
    np.testing.assert_allclose(runs.loss, np.divide(sizes, 4))
    return count()
before = solve([2])
each = solve([3]) - before
gd.compile.executables.MAPPING_SHARE = (before + 3 * each) / int(MAPPING_LIMIT.read_text())
gd.compile.executables._recent = gd.compile.executables.collections.deque(maxlen=2)
peak = max(solve(range(4, 24)), *(solve([size]) for size in range(24, 36)))
print((peak - before) / each)
"""
    assert float(finished(python("-c", code)).split()[-1]) < 10


@pytest.mark.parametrize("follow", [lambda runs: None, lambda runs: runs.rerun(0), lambda runs: runs.minima()])
def test_nothing_outlives_a_call_with_data_and_metrics(follow):
    def solve():
        table, rows = jnp.ones(50), jnp.linspace(0, 1, 64)
        scaled = scaled_backward(table.mean)

        def loss(x, rows):
            return jnp.mean((scaled(x) - rows) ** 2)

        options = {"data": rows, "val_data": rows, "chunk_size": 16, "metrics": {"again": loss}}
        follow(gd.sweep(loss, gd.Axis("start", [1.0, 2.0]), **options))
        return weakref.ref(table), weakref.ref(rows), weakref.ref(loss)

    references = solve()
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_loss_in_chunks_is_traced_from_this_calls_derivative():
    def step(factor, starts):
        scaled = scaled_backward(factor)
        return descend(starts, lambda x, rows: jnp.mean(scaled(x * rows)), data=np.ones(64), chunk_size=16)

    earlier = [2.0]
    step(lambda: earlier[0], 2)
    earlier[0] = 7.0
    np.testing.assert_allclose(step(lambda: 2.0, 200).params, 0.8, rtol=1e-6)


def test_a_second_launch_reads_every_program_from_the_disk(tmp_path):
    code = f"""
import collections, jax, gdjax as gd
jax.jit(lambda: 1)()  # JAX has then read its cache's settings
gd.use_cache({str(tmp_path / "cache")!r})
events = collections.Counter()
jax.monitoring.register_event_listener(lambda event, **_: events.update([event.rsplit("/")[-1]]))
runs = gd.sweep(lambda x: (x - 3) ** 2, 0.0, gd.Adam(gd.Axis("lr", [0.1, 0.2])), steps=5)
print(events["cache_hits"], events["cache_misses"], runs.loss.tobytes().hex())
"""
    (_, misses, first), (hits, later_misses, second) = (finished(python("-c", code)).split() for _ in range(2))
    assert int(misses) >= 2 and int(hits) >= int(misses) and later_misses == "0" and first == second
