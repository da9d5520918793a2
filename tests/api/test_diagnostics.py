"""Metrics that are trees or large, what a result shows, and debugging."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax.prepare import chunking
from tests.common import key, quadratic, regression, squares

GD = gd.GradientDescent
X, Y = DATA = regression(40)


def test_trees_of_metrics_and_aux_are_recorded():
    def loss(p):
        return quadratic(p["w"]), {"largest": p["w"].max(), "place": p["w"].argmax()}

    options = {"metrics": {"size": lambda p: {"each": abs(p["w"]), "sum": p["w"].sum()}}, "steps": 2, "stop": ()}
    options |= {"has_aux": True, "record_aux": True, "record_every": 1}
    runs = gd.sweep(loss, {"w": np.array([1.0, 2.0])}, GD(gd.Axis("lr", [0.25, 0.5])), **options)
    assert runs.metrics["size"]["each"].shape == (2, 2) and "lr=0.5" in repr(runs)
    assert runs[1].to_pandas().drop(columns=["loss", "grad_norm"]).to_dict("list") == {
        "step": [0, 1, 2],
        "aux/largest": [2, 1, 0.5],
        "aux/place": [1, 1, 1],
        "size/each/0": [1, 0.5, 0.25],
        "size/each/1": [2, 1, 0.5],
        "size/sum": [3, 1.5, 0.75],
    }
    assert "params['w']   [0.25 0.5]" in repr(runs[1]) and not runs[1].success


def test_a_curve_that_would_cost_too_much_holds_only_its_last_point():
    held_out = regression(1_000_000)
    options = {"data": DATA, "val_data": held_out, "batch_size": 4, "sampling": "ordered", "steps": 10}
    result = gd.sweep(squares, np.zeros(3), GD(gd.Axis("lr", np.linspace(0.01, 0.1, 64))), **options)[0]
    table = result.to_pandas()
    assert table["loss"].notna().all() and table["val_loss"].dropna().tolist() == [result.val_loss]


def test_a_large_metric_is_exact_in_chunks(monkeypatch):
    def error(w, batch):
        residuals = jnp.where(batch[1] > 0, batch[0] @ w - batch[1], 0)
        return {"rms": jnp.sqrt(jnp.sum(residuals**2) / jnp.sum(batch[1] > 0, dtype=float)), "worst": residuals.max()}

    monkeypatch.setattr(chunking, "METRIC_BYTES", 200)
    metrics = {"error": error, "median": lambda w, batch: jnp.median(batch[0] @ w)}
    runs = gd.sweep(squares, np.zeros(3), GD(0.1), data=DATA, metrics=metrics, steps=1, stop=(), record_every=0)
    assert runs.problem(0).metrics["error"].splits
    wanted = {name: metric(runs[0].params, DATA) for name, metric in metrics.items()}
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), runs[0].metrics, wanted)


def root_of_products(p, x):
    """Finite where x is 0, but with no gradient there."""
    return jnp.mean(jnp.sqrt((p["w"] * x) ** 2)) + p["b"] ** 2


START = {"b": 1.0, "w": 1.0}


@pytest.mark.parametrize(("bad", "cause", "leaves"), [(0.0, "gradient", ("params['w']",)), (np.nan, "loss", ())])
def test_a_failure_is_located(bad, cause, leaves):
    x = np.where(np.arange(40) == 17, bad, 1).astype(np.float32)
    options = {"data": x, "batch_size": 3, "key": key(), "epochs": 2}
    runs = gd.sweep(root_of_products, START, GD(gd.Axis("lr", [0.01, 0.02])), **options)
    assert runs[1].status == gd.Status.NONFINITE and "rerun(1)" in repr(runs[1])
    failure = runs.rerun(1).failure
    assert (failure.cause, failure.leaves) == (cause, leaves) and 17 in failure.rows
    np.testing.assert_array_equal(failure.batch, x[failure.rows])
    np.testing.assert_allclose(failure.params["w"], 1 - 0.02 * failure.step, rtol=1e-5)


def test_a_printed_failure_names_the_step_and_the_leaf():
    result = gd.minimize(lambda p: abs(p["b"]) + jnp.sqrt(p["w"] ** 2), START, GD(0.25))
    assert "the gradient of params['w'] was NaN or infinite at step 4" in repr(result)
    x = gd.Stream(np.float32([1, 1, 1, 1, 0]))
    failure = gd.minimize(root_of_products, START, GD(0.1), data=x, batch_size=2, sampling="ordered", steps=9).failure
    assert (failure.step, failure.batch.tolist()) == (2, [0])


@pytest.mark.parametrize("eager", [False, True])
def test_debug_nans_raises_in_the_loss(eager):
    def logarithm(x):
        return jnp.log(x)

    with jax.debug_nans(True), jax.disable_jit(eager), pytest.raises(FloatingPointError) as raised:
        gd.minimize(logarithm, 1.0, GD(2.0), steps=3, stop=())
    assert "logarithm" in [entry.name for entry in raised.traceback]


def test_without_jit_the_loss_sees_real_arrays():
    seen = []

    def loss(w, calls, batch):
        seen.append(np.asarray(batch).tolist())
        return quadratic(w) if w > 0 else -w, calls + 1

    options = {"data": np.arange(3.0), "batch_size": 2, "sampling": "ordered", "model_state": 0, "steps": 2}
    with jax.disable_jit():
        result = gd.minimize(loss, 1.0, GD(0.5), **options)
    assert seen == [[0, 1], [2], [0, 1], [0, 1, 2]]
    assert (result.params, result.model_state, result.status) == (0.25, 2, gd.Status.MAX_STEPS)


def test_debug_print_shows_each_step_of_each_run_once(capfd):
    def loss(x):
        jax.debug.print("at {}", x)
        return quadratic(x)

    runs = gd.sweep(loss, gd.Axis("x", 2.0 ** np.arange(1, 20)), GD(0.5), stop=gd.LossBelow(0.5))
    jax.effects_barrier()
    assert capfd.readouterr().out.count("at ") == (runs.steps + 1).sum() and runs[0].success
