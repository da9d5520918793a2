"""Metrics that are trees or large, what a result shows, and debugging."""

import jax
import jax.numpy as jnp
import numpy as np

import gdjax as gd
from gdjax.prepare import chunking
from tests.common import quadratic, regression, squares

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
