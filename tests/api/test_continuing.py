"""Tables can be joined, evaluated, resumed and refitted, also after they were saved."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax.prepare import chunking
from gdjax.results import evaluation
from tests.common import key, quadratic, regression

DATA = regression(40)


def draw(key):
    return jax.random.normal(key, (3,))


def loss(w, calls, batch, key, noise):
    return jnp.mean((batch[0] @ w - batch[1] + noise * jax.random.normal(key)) ** 2), calls + 1


GIVEN = {"loss": loss, "start": draw, "data": DATA}


def sweep(epochs):
    rule, args = gd.Momentum(gd.Axis("lr", [0.01, 0.1, 1e12]) / 2), {"noise": gd.Axis("noise", [0.25, 0.5])}
    options = {
        "batch_size": 10,
        "has_key": True,
        "key": key(),
        "seeds": 2,
        "record_every": 2,
        "model_state": jnp.zeros(()),
    }
    return gd.sweep(rule=rule, args=args, epochs=epochs, **options, **GIVEN)


@pytest.fixture(scope="module")
def runs():
    return sweep(1.5)


def test_a_resumed_table_is_the_longer_sweep(runs, tmp_path):
    runs.save(tmp_path / "short")
    resumed, whole = gd.load(tmp_path / "short").resume(steps=2, **GIVEN).resume(epochs=0.5), sweep(2.5)
    assert resumed.counts == whole.counts and resumed.steps.tolist() == whole.steps.tolist()
    assert resumed.model_state.tolist() == whole.model_state.tolist()
    np.testing.assert_allclose(resumed.params, whole.params, rtol=1e-5)
    np.testing.assert_array_equal(resumed.curve("step"), whole.curve("step"))
    np.testing.assert_allclose(resumed.curve("loss")[:8], whole.curve("loss")[:8], rtol=1e-4)
    resumed.save(tmp_path / "long")
    assert gd.load(tmp_path / "long").rerun(5, **GIVEN).loss == resumed.loss[5]
    best = runs.top(1, "loss").resume(epochs=1)
    np.testing.assert_allclose(best.params, whole.sel(**runs.best_setting("loss")).params, rtol=1e-5)
    with pytest.raises(ValueError, match="either steps or epochs"):
        runs.resume()


def test_evaluate_gives_each_run_its_own_state_and_arguments(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(chunking, "METRIC_BYTES", 256)
    monkeypatch.setattr(evaluation, "BATCH_BYTES", 1024)
    (x, y), runs = regression(100, seed=1), runs[7::-1]

    def scores(w, calls, batch, noise):
        return {"error": abs(batch[0] @ w - batch[1]).mean(), "own": calls + noise}

    found = runs.evaluate(scores, (x, y))
    np.testing.assert_allclose(found["error"], abs(runs.params @ x.T - y[None]).mean(1), rtol=1e-5)
    assert found["own"].tolist() == (runs.model_state + runs["noise"]).tolist()
    np.testing.assert_allclose(runs.evaluate(lambda *a, **k: loss(*a, **k)[0], DATA), runs.loss, rtol=1e-5)
    runs.save(tmp_path / "runs")
    assert (gd.load(tmp_path / "runs").evaluate(lambda w, calls: w[0]) == runs.params[:, 0]).all()


def test_failures_are_refitted_and_merged_back():
    data = gd.Axis.stacked("set", np.array([[1.0], [4.0], [6.0]]))
    start = gd.Axis("guess", [3.0, 3.0, 3.0], dim="set")
    fits = gd.sweep(
        lambda x, c: x - jnp.log(x - c[0]), start, gd.GradientDescent(0.5), data=data, stop=gd.GradNorm(1e-4)
    )
    assert fits.success.tolist() == [True, False, False]
    refitted = fits.refit(gd.Axis("start", [0.0, 5.5]))
    assert refitted.success.tolist() == [True, True, False] and list(refitted.coords) == list(fits.coords)
    np.testing.assert_allclose(refitted.refit(gd.Axis("own", [0.0, 0.0, 9.0], dim="set")).params, [2, 5, 7], rtol=1e-3)


def test_joined_tables_rank_save_and_rerun_as_one(tmp_path):
    def table(rates, start=1.0):
        return gd.sweep(quadratic, start, gd.GradientDescent(gd.Axis("lr", rates)), steps=1, stop=())

    a, b = table(np.float32([0.1, 0.5])), table([0.75, 0.1], start=2.0)
    joined = gd.concat([a, b[:1]])
    assert joined["lr"].tolist() == [0.1, 0.5, 0.75] and joined.params[1:].tolist() == [0.5, 0.5]
    both = gd.concat([a, b])
    assert both.sel(lr=0.1)["table"].tolist() == [0, 1]
    assert gd.concat({"near": a, "far": b}, "start").best_setting(by="start")["far"] == {"start": "far", "lr": 0.75}
    both.save(tmp_path / "both")
    loaded = gd.load(tmp_path / "both")
    assert loaded.rerun(2, loss=quadratic).params == 0.5
    assert loaded.resume(steps=1, loss=quadratic).params[1:3].tolist() == [0.25, 0.125]
    with pytest.raises(TypeError, match="a list or a dict"):
        gd.concat(a)


def test_joined_tables_of_different_losses_do_not_rank_and_a_kept_point_does_not_resume():
    def sweep(lr, decay, **options):
        rule = gd.GradientDescent(gd.Axis("lr", [lr]))
        return gd.sweep(
            lambda w, decay: (w - 3) ** 2 + decay * w**2, 0.0, rule, args={"decay": decay}, steps=3, **options
        )

    assert gd.concat([sweep(0.1, 1.0), sweep(0.2, 1.0)]).best_setting() == {"lr": 0.2}
    with pytest.raises(ValueError, match="another function"):
        gd.concat([sweep(0.1, 1.0), sweep(0.2, 0.0)]).best_setting()
    with pytest.raises(ValueError, match="best point and not their last"):
        sweep(0.6, 1.0, keep="best").resume(steps=1)
