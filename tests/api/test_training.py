"""Model state, and the rest of training as it is done, against plain loops."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax as gd
from tests.common import assert_same_bits, key, quadratic, regression, squares

X, Y = DATA = regression(22)
ORDERED = {"data": DATA, "batch_size": 4, "sampling": "ordered"}
BATCHES = [(X[i : i + 4], Y[i : i + 4]) for i in range(0, 22, 4)]


def assert_close(found, wanted):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-4, atol=1e-6), found, wanted)


def centred(w, state, batch, beta=1.0):
    """Couples its rows, and reads what it writes."""
    x, y = batch
    value = beta * jnp.mean(((x - x.mean(0, keepdims=True) + state["mean"][None]) @ w - y) ** 2)
    return value, {"mean": 0.9 * state["mean"] + 0.1 * x.mean(0), "calls": state["calls"] + 1}


STATE = {"mean": np.zeros(3, np.float32), "calls": 0}


def by_hand(optimizer, groups, beta=lambda step: 1.0):
    """The parameters and the model's state after an update from each group of batches."""
    w, state = jnp.zeros(3), STATE
    memory, gradient = optimizer.init(w), jax.jit(jax.grad(centred, has_aux=True))
    for step, group in enumerate(groups):
        total, new = 0, state
        for batch in group:
            g, new = gradient(w, new, batch, beta(step))
            total += g * len(batch[1]) / sum(len(y) for _, y in group)
        if jnp.isfinite(total).all():
            with jax.numpy_dtype_promotion("standard"):
                updates, memory = optimizer.update(total, memory)
            w, state = w + updates, new
    return w, state


def test_model_state_and_a_scheduled_argument_follow_a_plain_loop(tmp_path):
    def draw(key):
        return STATE

    call = {"loss": centred, "model_state": draw, "metrics": {"calls": lambda w, state, batch: state["calls"]}}
    options = {"args": {"beta": gd.Warmup(1.0, gd.Axis("warmup", [4.0, 16.0]))}, "key": key(), **ORDERED, **call}
    options |= {"start": np.zeros(3), "rule": gd.GradientDescent(0.05), "checkpoint": tmp_path / "runs"}
    gd.sweep(steps=5, record_every=1, **options)
    runs = gd.sweep(steps=9, record_every=1, **options)
    for run, warmup in zip(runs, [4, 16]):
        w, state = by_hand(optax.sgd(0.05), [[b] for b in BATCHES * 2][:9], lambda k, n=warmup: min(1, (k + 1) / n))
        assert_close((run.params, run.model_state), (w, state))
        assert_close(run.loss, centred(w, state, DATA, min(1, 10 / warmup))[0])
        assert run.history["calls"].tolist() == list(range(10))
    runs.save(tmp_path / "runs.gdjax")
    loaded = gd.load(tmp_path / "runs.gdjax")
    assert_same_bits(loaded[1].model_state, runs[1].model_state)
    assert_same_bits(loaded.rerun(1, data=DATA, **call).model_state, runs[1].model_state)


def test_the_best_point_has_its_own_state_and_goes_on_from_there():
    options = {"metrics": {"off": gd.Minimize(lambda w, state, batch: abs(state["calls"] - 3))}, **ORDERED}
    rule = gd.Adam(0.1)
    best = gd.minimize(centred, np.zeros(3), rule, model_state=STATE, steps=8, keep="off", check_every=1, **options)
    assert (best.kept_step, best.state.count, best.model_state["calls"], best.steps) == (3, 3, 3, 8)
    on = gd.minimize(centred, best.params, rule, model_state=best.model_state, state=best.state, steps=2, **ORDERED)
    assert_close((on.params, on.model_state), by_hand(optax.adam(0.1), [[b] for b in BATCHES[:5]]))


@pytest.mark.parametrize(
    ("options", "groups"),
    [
        ({"accumulate": 4}, [BATCHES[:4], BATCHES[4:]]),
        ({"accumulate": 2, "drop_last": True, "data": gd.Batches(BATCHES)}, [BATCHES[:2], BATCHES[2:4]]),
        ({"drop_last": True, "chunk_size": 2, "grad": "forward"}, [[batch] for batch in BATCHES[:5]]),
    ],
)
def test_accumulated_and_dropped_batches(options, groups):
    rule = gd.GradientDescent(0.05)
    result = gd.minimize(centred, np.zeros(3), rule, model_state=STATE, epochs=2, **ORDERED | options)
    assert_close((result.params, result.model_state), by_hand(optax.sgd(0.05), groups * 2))


def test_accumulation_averages_sums_and_keys():
    rule, total = gd.GradientDescent(0.01), gd.SumOfSquares(lambda w, batch: batch[0] @ w - batch[1])
    result = gd.minimize(total, np.zeros(3), rule, accumulate=2, steps=1, **ORDERED)
    assert_close(result.params, 0.01 * X[:8].T @ Y[:8])
    noise = {"has_key": True, "key": key(), "accumulate": 400, "steps": 1}
    result = gd.minimize(lambda x, key: x @ jax.random.normal(key, (500,)), np.zeros(500), rule, **noise)
    assert np.std(result.params) == pytest.approx(0.01 / 20, rel=0.15)


def test_bad_batches_are_skipped_up_to_a_limit():
    y = np.where(np.isin(np.arange(22), [0, 9, 13]), np.nan, Y)
    options = ORDERED | {"data": (X, y), "model_state": STATE}
    runs = gd.sweep(centred, np.zeros(3), gd.Adam(0.1), skip_nonfinite=gd.Axis("most", [1, 2]), steps=8, **options)
    assert runs.status.tolist() == [gd.Status.NONFINITE, gd.Status.MAX_STEPS] and runs[1].state.skipped == 4
    options |= {"model_state": runs[1].model_state, "state": runs[1].state}
    on = gd.minimize(centred, runs[1].params, gd.Adam(0.1), skip_nonfinite=2, steps=4, **options)
    groups = [[(X[i : i + 4], y[i : i + 4])] for i in range(0, 22, 4)]
    assert_close((on.params, on.model_state), by_hand(optax.adam(0.1), groups * 2))
    assert "skipped for a bad batch: 6" in repr(on)


def test_forward_mode_differentiates_a_while_loop():
    def loss(a):
        root = jax.lax.while_loop(lambda x: abs(x * x - a) > 1e-6 * a, lambda x: (x + a / x) / 2, a)
        return (root - 3) ** 2

    assert gd.minimize(loss, 4.0, grad="forward").params == pytest.approx(9, rel=1e-3)
    with pytest.raises(ValueError, match="grad='forward'"):
        gd.minimize(loss, 4.0)


@pytest.mark.parametrize("loss", [lambda w, key: w @ w, lambda w, batch, key: squares(w, batch or (X[:1], Y[:1]))])
def test_val_data_needs_no_data(loss):
    options = {"val_data": DATA, "metrics": {"error": squares}, "has_key": True, "key": key(), "steps": 2}
    result = gd.minimize(loss, np.ones(3), gd.GradientDescent(0.1), **options)
    assert_close(result.metrics["error"], squares(result.params, DATA))
    assert result.val_loss is None if loss.__code__.co_argcount == 2 else result.val_loss == result.metrics["error"]


def test_a_plateau_waits_for_its_grace_period():
    stop = gd.Plateau(3, after=gd.Axis("after", [0, 10]))
    assert gd.sweep(quadratic, 1.0, gd.GradientDescent(2.0), stop=stop).steps.tolist() == [3, 13]


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (centred, {"model_state": STATE, "rule": None}, "updates the model's state"),
        (lambda w, batch, beta: beta * w @ w, {"args": {"beta": gd.Warmup(1.0, 3)}, "rule": None}, "takes a schedule"),
        (lambda w, state, batch: w @ w, {"model_state": 0}, r"pair \(loss, model_state\)"),
        (lambda w, state, batch: (w @ w, {}), {"model_state": STATE}, "arranged as it was given"),
        (lambda w, state, batch: (w @ w, w[0]), {"model_state": 0}, "starts as int32"),
        (squares, {"accumulate": 2}, "batches that differ"),
        (squares, {"metrics": {"each": gd.Maximize(lambda w, batch: w)}}, "To rank"),
        (centred, {"model_state": STATE, "data": gd.Stream(DATA), "chunk_size": 22}, "streamed"),
    ],
)
def test_refusals(loss, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        gd.minimize(loss, np.zeros(3, np.float32), **{"rule": gd.Adam(0.1), "data": DATA} | options)
