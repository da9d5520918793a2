import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax import Axis, Status
from gdjax.engine.checkpoint import Store
from tests.common import assert_same_bits, himmelblau, key, quadratic, regression, squares

OPTIONS = {"data": regression(200), "val_data": regression(50, seed=1), "batch_size": 20, "steps": 320}


def rates(count):
    return gd.GradientDescent(Axis("lr", np.logspace(-4, 0.5, count)))


def test_settings_are_pruned_whole_and_survivors_are_untouched():
    options = OPTIONS | {"seeds": 2, "key": key()}
    full = gd.sweep(squares, np.zeros(3), rates(128), **options)
    pruned = gd.sweep(squares, np.zeros(3), rates(128), prune=gd.SuccessiveHalving(), **options)
    kept = pruned.steps == 320
    assert kept.sum() == 32 and (kept[::2] == kept[1::2]).all()
    assert pruned.steps.sum() <= 5 / 16 * 256 * 320
    assert set(pruned.steps[pruned.status == Status.PRUNED]) == {40, 80, 160}
    np.testing.assert_allclose(pruned.val_loss[kept], full.val_loss[kept], rtol=1e-4)
    assert pruned.best().status == Status.MAX_STEPS
    assert (pruned.sel(**pruned.best_setting()).steps == 320).all()


def test_an_earlier_first_cut_takes_a_fifth_of_the_steps():
    runs = gd.sweep(squares, np.zeros(3), rates(128), key=key(), prune=gd.SuccessiveHalving(first=1 / 16), **OPTIONS)
    assert runs.steps.sum() <= 0.2 * 128 * 320
    assert set(runs.steps[runs.status == Status.PRUNED]) == {20, 40, 80, 160}


def test_a_slow_starter_survives_and_wins():
    def noisy(x, noise, key):
        return jnp.sum(x**2 / 2 + noise * x * jax.random.normal(key, x.shape))

    # High rates reach their noise floor at once, and the floor rises with the rate.
    rule = gd.GradientDescent(Axis("lr", [1e-5, 1e-4, 1e-3, 0.02, *np.linspace(0.2, 1, 28)]))
    options = {"args": {"noise": 1.0}, "eval_args": {"noise": 0.0}, "has_key": True, "key": key(), "record_every": 0}
    start = np.full(200, 3.0)
    early = gd.sweep(noisy, start, rule, steps=32, **options)
    assert (early.loss < early.loss[3]).sum() == 28
    runs = gd.sweep(noisy, start, rule, steps=256, prune=gd.SuccessiveHalving(), **options)
    assert runs.best_setting() == {"lr": 0.02}
    assert runs.steps[:2].tolist() == [32, 32]  # improving, but too slowly to matter


# A metric at steps 8, 16 and 32 of 32, for one cut at step 16 that keeps four.
CURVES = {
    "leader": [1.0, 1.0, 1.0],
    "second": [1.0, 1.1, 1.1],
    "flat": [1.2, 1.2, 1.2],
    "rising": [1.0, 1.3, 1.3],
    "crawling": [1.41, 1.4, 1.4],
    "near": [2.0, 1.5, 0.9],
    "fast": [9.0, 4.0, 0.5],
    "fast but far": [99.0, 90.0, 70.0],
}
CHOSEN = ["leader", "second", "near", "fast"]


def scripted(curves, direction=gd.Minimize, **options):
    def score(clock, curve):
        return jnp.interp(clock, jnp.array([8.0, 16.0, 32.0]), curve)

    options |= {"args": {"curve": curves}, "metrics": {"score": direction(score)}, "stop": (), "record_every": 0}
    prune = gd.SuccessiveHalving("score", over=("seed", *options.pop("over", ())), first=1 / 2)
    return gd.sweep(lambda clock, curve: -clock, 0.0, gd.GradientDescent(1.0), steps=32, prune=prune, **options)


def named(scale=1, offset=0):
    return Axis("curve", {name: np.float32(curve) * scale + offset for name, curve in CURVES.items()})


def finishers(runs):
    return list(dict.fromkeys(runs.coords["curve"][runs.steps == 32]))


@pytest.mark.parametrize(
    ("direction", "scale", "offset"), [(gd.Minimize, 1, 0), (gd.Minimize, 1e-3, -5), (gd.Maximize, -100, 7)]
)
def test_places_go_to_the_best_and_to_those_catching_up_soonest(direction, scale, offset):
    runs = scripted(named(scale, offset), direction)
    assert finishers(runs) == CHOSEN
    assert runs.best_setting("score") == {"curve": "fast"}


def test_when_none_is_catching_up_the_best_go_on():
    runs = scripted(Axis("curve", {str(level): np.float32([0, level, level]) for level in (5, 3, 8, 1, 7, 2, 6, 4)}))
    assert finishers(runs) == ["3", "1", "2", "4"]


def test_a_setting_that_fails_in_one_fold_is_not_saved_by_its_pace():
    fold = {name: [np.float32(curve)] * 2 for name, curve in CURVES.items()}
    fold["fast"][1] = np.full(3, np.nan, np.float32)
    runs = scripted(Axis("curve", {name: Axis("fold", pair) for name, pair in fold.items()}), over=["fold"])
    assert finishers(runs) == ["leader", "second", "near", "fast but far"]


def test_a_resumed_sweep_remembers_each_pace(tmp_path, monkeypatch):
    def save_and_crash(store, fleets, rungs, save=Store.save):
        save(store, fleets, rungs)
        if rungs == 1:  # measured once, and not yet cut
            raise SystemExit

    checkpoint = gd.Checkpoint(tmp_path, every=0)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Store, "save", save_and_crash)
        scripted(named(), checkpoint=checkpoint)
    assert finishers(scripted(named(), checkpoint=checkpoint)) == CHOSEN


def test_restarts_are_judged_one_by_one():
    def draw(key):
        return 4 * jax.random.normal(key, (2,))

    runs = gd.sweep(
        himmelblau, draw, gd.Adam(0.01), seeds=64, key=key(), steps=160, stop=(), prune=gd.SuccessiveHalving()
    )
    assert (runs.status == Status.PRUNED).sum() == 56


def test_a_run_that_has_ended_keeps_its_status():
    rule = gd.GradientDescent(Axis("lr", [1, 1e9, *np.logspace(-6, -5, 14)]))
    runs = gd.sweep(quadratic, 1.0, rule, steps=160, prune=gd.SuccessiveHalving(first=1 / 16, at_least=1))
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
