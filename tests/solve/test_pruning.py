import jax
import numpy as np
import pytest

import gdjax as gd
from gdjax import Axis, Status
from tests.common import assert_same_bits, himmelblau, key, quadratic, regression, squares

OPTIONS = {"data": regression(200), "val_data": regression(50, seed=1), "batch_size": 20, "steps": 320}


def rates(count):
    return gd.GradientDescent(Axis("lr", np.logspace(-4, 0.5, count)))


def test_settings_are_pruned_whole_and_survivors_are_untouched():
    options = OPTIONS | {"seeds": 2, "key": key()}
    full = gd.sweep(squares, np.zeros(3), rates(128), **options)
    pruned = gd.sweep(squares, np.zeros(3), rates(128), prune=gd.SuccessiveHalving(), **options)
    kept = pruned.steps == 320
    assert kept.sum() == 16 and (kept[::2] == kept[1::2]).all()
    assert pruned.steps.sum() <= 0.2 * 256 * 320
    assert set(pruned.steps[pruned.status == Status.PRUNED]) == {20, 40, 80, 160}
    np.testing.assert_allclose(pruned.val_loss[kept], full.val_loss[kept], rtol=1e-4)
    assert pruned.best().status == Status.MAX_STEPS
    assert (pruned.sel(**pruned.best_setting()).steps == 320).all()


def test_restarts_are_judged_one_by_one():
    def draw(key):
        return 4 * jax.random.normal(key, (2,))

    runs = gd.sweep(
        himmelblau, draw, gd.Adam(0.01), seeds=64, key=key(), steps=160, stop=(), prune=gd.SuccessiveHalving()
    )
    assert (runs.status == Status.PRUNED).sum() == 60


def test_a_run_that_has_ended_keeps_its_status():
    rule = gd.GradientDescent(Axis("lr", [1, 1e9, *np.logspace(-6, -5, 14)]))
    runs = gd.sweep(quadratic, 1.0, rule, steps=160, prune=gd.SuccessiveHalving(at_least=1))
    assert runs.status.tolist() == [Status.CONVERGED, Status.DIVERGED] + [Status.PRUNED] * 14


def test_a_pruned_setting_never_wins():
    rule = gd.GradientDescent(Axis("lr", [0.1, 2.0001]))
    metrics = {"size": gd.Maximize(lambda x: abs(x))}
    runs = gd.sweep(quadratic, 1.0, rule, steps=32, metrics=metrics, prune=gd.SuccessiveHalving(at_least=1))
    assert runs.metrics["size"].argmax() == 1
    assert runs.best_setting("size") == runs.best("size").coords == {"lr": 0.1}


def test_different_objectives_are_refused_before_compiling(compilations):
    rule = gd.Penalized(gd.GradientDescent(0.1), gd.L1(Axis("weight", [0.1, 1])))
    with pytest.raises(ValueError, match="'weight'"):
        gd.sweep(quadratic, 1.0, rule, prune=gd.SuccessiveHalving())
    assert not compilations


def test_rerun_replays_a_change_of_width(monkeypatch):
    monkeypatch.setattr("gdjax.engine.fleet.REPLAN_SECONDS", 0)
    runs = gd.sweep(squares, np.zeros(3), rates(32), key=key(), prune=gd.SuccessiveHalving(at_least=2), **OPTIONS)
    assert "after step" in runs.plan
    for index in np.unique(runs.steps, return_index=True)[1]:
        again = runs.rerun(index)
        assert_same_bits(
            (again.params, again.val_loss, again.status), (runs[index].params, runs.val_loss[index], runs[index].status)
        )
