"""A reported loss is the user's function on all the rows, however they are held and split."""

import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gdjax as gd
from gdjax.compile import planning
from gdjax.compile.hardware import Hardware
from gdjax.engine import workers
from gdjax.prepare import chunking
from gdjax.split import statistics
from tests.common import key

pytestmark = pytest.mark.usefixtures("lenient")

ROWS = 4501
rng = np.random.default_rng(0)
WEIGHTS = np.float32(np.arange(ROWS) < 900) * rng.integers(1, 9, ROWS).astype(np.float32)
Y = rng.normal(size=ROWS).astype(np.float32) + np.linspace(4, 0, ROWS, dtype=np.float32)
DATA, STILL = (Y, WEIGHTS), gd.GradientDescent(0)
MINI = {"batch_size": 100, "steps": 1, "key": key()}
BATCHES = [(Y[first : first + 100], WEIGHTS[first : first + 100]) for first in range(0, ROWS, 100)]
HELD = {"arrays": DATA, "stream": gd.Stream(DATA, 4000), "batches": gd.Batches(BATCHES, 4000)}


def weighted(m, batch, decay=0.0):
    return jnp.average((m - batch[0]) ** 2, weights=batch[1]) + decay * m**2


def worst(m, batch):
    return jnp.sort((m - batch[0]) ** 2)[-1:].mean()


def explained(m, batch):
    return jnp.mean((m - batch[0]) ** 2) / jnp.var(batch[0])


@pytest.fixture
def too_large(monkeypatch):
    """No data can be taken whole."""
    monkeypatch.setattr(chunking, "WHOLE_PASS_BYTES", 0)


@pytest.mark.parametrize("held", HELD)
def test_a_weighted_mean_with_aux_in_bounded_memory(held, too_large):
    def loss(m, batch):
        return weighted(m, batch, 0.5), {"count": jnp.sum(batch[1] > 0), "root": jnp.sqrt(jnp.mean(batch[0] ** 2))}

    options = MINI | {
        "sampling": "ordered",
        "has_aux": True,
        "val_data": (Y[::-1][1000:], WEIGHTS[1000:] + Y[1000:] ** 2),
    }
    result = gd.minimize(loss, 1.0, STILL, data=HELD[held], **options)
    assert_allclose(result.loss, np.average((1 - Y) ** 2, weights=WEIGHTS) + 0.5, rtol=1e-5)
    y, weights = options["val_data"]
    assert_allclose(result.val_loss, np.average((1 - y) ** 2, weights=weights) + 0.5, rtol=1e-5)
    assert result.aux["count"] == 900
    assert_allclose(result.aux["root"], np.sqrt(np.mean(Y**2)), rtol=1e-5)


@pytest.mark.parametrize("held", ["arrays", "stream", "cores"])
def test_full_batch_steps_on_chunks_of_a_weighted_mean(held, too_large, monkeypatch):
    if held == "cores":
        monkeypatch.setattr(planning, "PART_NANOSECONDS", 1)
        monkeypatch.setattr(workers, "hardware_of", lambda devices: Hardware("cpu", 3, 0))
    options = {"data": HELD.get(held, DATA), "chunk_size": 250, "args": {"decay": 1.0}, "steps": 2, "stop": ()}
    result, mean = gd.minimize(weighted, 1.0, gd.GradientDescent(0.125), **options), np.average(Y, weights=WEIGHTS)
    assert_allclose(result.params, mean / 2 + (1 - mean / 2) / 4, rtol=1e-5)
    assert_allclose(result.loss, np.average((result.params - Y) ** 2, weights=WEIGHTS) + result.params**2, rtol=1e-5)


def test_a_streamed_sweep_of_a_loss_of_several_means(too_large):
    def loss(m, batch, power):
        return jnp.sum(jnp.mean((m - batch[0][:, None]) ** 2, axis=0) ** power)

    powers, start = np.array([0.5, 2.0]), np.array([[0.0, 1.0]])
    options = {"args": {"power": gd.Axis("power", powers)}, "chunk_size": 500, "steps": 1}
    runs = gd.sweep(loss, start, gd.GradientDescent(0.01), data=HELD["stream"], **options)
    squares = np.mean((start - Y[:, None]) ** 2, axis=0)
    slopes = [power * squares ** (power - 1) * 2 * (start - Y.mean()) for power in powers]
    assert_allclose(runs.params, start - 0.01 * np.array(slopes), rtol=1e-4)


def test_a_statistic_that_is_fed_back_to_the_rows_takes_two_passes(too_large):
    result = gd.minimize(explained, 1.0, STILL, data=DATA, **MINI)
    assert_allclose(result.loss, np.mean((1 - Y) ** 2) / Y.var(), rtol=1e-5)
    with pytest.raises(ValueError, match="one pass over streamed data"):
        gd.minimize(explained, 1.0, STILL, data=HELD["stream"], **MINI)


@pytest.mark.parametrize("held", HELD)
def test_a_coupled_loss_is_taken_whole_or_refused(held, monkeypatch):
    options = MINI | {"data": HELD[held]} | ({} if held == "batches" else {"chunk_size": 200})
    assert_allclose(gd.minimize(worst, 1.0, STILL, **options).loss, np.max((1 - Y) ** 2), rtol=1e-6)
    monkeypatch.setattr(chunking, "WHOLE_PASS_BYTES", 0)
    with pytest.raises(ValueError, match="applies sort across rows, so it needs all 4,501 rows at once"):
        gd.minimize(worst, 1.0, STILL, data=HELD[held], **MINI)


@pytest.mark.parametrize("held", ["arrays", "stream"])
def test_aux_of_every_kind(held):
    def loss(m, batch):
        errors = m - batch[0]
        return jnp.mean(errors**2), (errors.max(), jnp.stack([errors, batch[1]]), m)

    def with_median(m, batch):
        return loss(m, batch)[0], jnp.median(batch[0])

    options = {"data": HELD[held], "has_aux": True, "chunk_size": 300, "steps": 1}
    for found, wanted in zip(gd.minimize(loss, 1.0, STILL, **options).aux, (1 - Y.min(), [1 - Y, WEIGHTS], 1)):
        assert_allclose(found, wanted, rtol=1e-6)
    assert gd.minimize(with_median, 1.0, STILL, **options).aux == np.median(Y)


def test_eval_args_choose_the_loss_that_is_reported(too_large):
    def loss(m, batch, key, train):
        return worst(m + jax.random.normal(key), batch) if train else weighted(m, batch)

    options = {"args": {"train": True}, "eval_args": {"train": False}, "has_key": True}
    result = gd.minimize(loss, 1.0, STILL, data=DATA, **options, **MINI)
    assert_allclose(result.loss, np.average((1 - Y) ** 2, weights=WEIGHTS), rtol=1e-5)


def test_each_row_draws_its_own_noise_and_a_shared_draw_stays_shared(too_large):
    def loss(m, y, key):
        first, second, third = jax.random.split(key, 3)
        shared = jax.random.normal(first) + 0 * y
        own = jax.random.normal(second, y.shape), jax.vmap(jax.random.normal)(jax.random.split(third, len(y)))
        return jnp.mean((m - y) ** 2), (shared, *own)

    shared, *own = gd.minimize(loss, 1.0, STILL, data=Y, has_key=True, has_aux=True, chunk_size=100, **MINI).aux
    assert len(np.unique(shared)) == 1
    assert all(len(np.unique(draws)) > 0.99 * ROWS for draws in own)


def test_under_jit_and_grad_with_captured_weights():
    def solved(scale):
        def loss(m, batch):
            return weighted(m, (batch[0], batch[1] + scale))

        return gd.minimize(loss, 0.0, gd.GradientDescent(0.5), data=DATA, chunk_size=1000, steps=1, stop=()).params

    mean, slope = jax.jit(jax.value_and_grad(solved))(1.0)
    assert_allclose(mean, np.average(Y, weights=WEIGHTS + 1), rtol=1e-5)
    assert_allclose(slope, np.sum(Y - mean) / np.sum(WEIGHTS + 1), rtol=1e-3)


def test_a_like_call_is_not_analysed_again_and_sees_new_arrays(monkeypatch):
    def solve(offsets):
        return gd.minimize(lambda m, b: weighted(m + offsets.dot(m * jnp.ones(2)), b), 1.0, STILL, data=DATA, **MINI)

    solve(jnp.zeros(2))
    monkeypatch.delattr(statistics, "Graph")
    assert_allclose(solve(jnp.ones(2)).loss, np.average((3 - Y) ** 2, weights=WEIGHTS), rtol=1e-5)


def test_an_edited_custom_derivative_is_seen():
    def solve(factor):
        scaled = jax.custom_vjp(lambda a: a)
        scaled.defvjp(lambda a: (a, None), lambda _, g: (factor * g,))
        options = {"data": Y, "chunk_size": 1000, "steps": 1}
        return gd.minimize(lambda m, y: scaled((m - y) ** 2).mean(), 0.0, gd.GradientDescent(0.25), **options).params

    assert_allclose([solve(1.0), solve(2.0)], [Y.mean() / 2, Y.mean()], rtol=1e-5)


@pytest.mark.parametrize("use", [gd.minimize, gd.analysis.curvature])
def test_a_split_keeps_no_function_or_array_of_its_call(use):
    def solve():
        table = jnp.ones(50)

        def backward(_, g):
            return (g * table.mean(),)

        scaled = jax.custom_vjp(lambda a: a)
        scaled.defvjp(lambda a: (a, None), backward)
        use(lambda m, y: scaled((m - y) ** 2).mean(), 0.0, data=Y, chunk_size=1000, key=key())
        return weakref.ref(table), weakref.ref(backward)

    references = solve()
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_split_loss_still_prints(capfd):
    def loss(m, y):
        jax.debug.print("rows {}", y.shape[0] + 0 * y)
        jax.debug.print("loss {}", value := jnp.mean((m - y) ** 2))
        return value

    gd.minimize(loss, 1.0, STILL, data=np.full(4, 3.0), chunk_size=2, steps=1)
    jax.effects_barrier()
    assert set(capfd.readouterr().out.splitlines()) == {"rows [4. 4.]", "loss 4.0"}


@pytest.mark.parametrize(
    ("loss", "right"),
    [
        (weighted, "mean"),
        (lambda m, b: jnp.sum((m - b[0]) ** 2 / len(b[0])), "mean"),
        (lambda m, b: jnp.mean((m - b[0]) ** 2) * len(b[0]), "sum"),
        (lambda m, b: (m - b[0]) @ (m - b[0]) + 1e6 * m**2, "sum"),
        (lambda m, b: jnp.sum(b[1] * (m - b[0]) ** 2) / (b[1].sum() + 1e-8), "mean"),
    ],
)
def test_the_wrong_reduction_is_refused_whatever_the_numbers(loss, right, compilations):
    with pytest.raises(ValueError, match=f"Pass reduction='{right}'"):
        gd.minimize(loss, 1.0, STILL, data=DATA, reduction="sum" if right == "mean" else "mean", **MINI)
    assert not compilations


@pytest.mark.parametrize(
    ("reduce", "reduction"),
    [
        (lambda errors: np.full(len(errors), 1 / len(errors), np.float32) @ errors, "mean"),
        (lambda errors: jax.checkpoint(lambda mean: mean * len(errors))(errors.mean()), "sum"),
        (lambda errors: errors.sum() / (len(errors) - 1), "mean"),
    ],
)
def test_the_right_reduction_is_not_refused(reduce, reduction):
    result = gd.minimize(lambda m, y: reduce((m - y) ** 2), 1.0, STILL, data=Y, reduction=reduction, **MINI)
    assert_allclose(result.loss, reduce((1 - Y) ** 2), rtol=1e-5)
