"""An axis can stand for any value."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax import Axis
from tests.common import assert_same_bits, draw_network, himmelblau, key, network, quadratic, regression, squares


def test_axes_form_a_product_in_the_order_written():
    runs = gd.sweep(
        quadratic, Axis("x", [1, 2]), gd.GradientDescent(Axis("lr", [0.5, 0.25, 0])), steps=Axis("n", [1, 2])
    )
    assert list(runs.coords) == ["x", "lr", "n"] and runs.coords["n"].tolist() == [1, 2] * 6
    np.testing.assert_allclose(runs.params, runs.coords["x"] * (1 - runs.coords["lr"]) ** runs.coords["n"])


def test_one_axis_twice_or_one_dim_moves_together():
    both = Axis("v", [0.25, 0.5])
    assert gd.sweep(quadratic, both, gd.GradientDescent(both), steps=1).params.tolist() == [0.1875, 0.25]
    start, lr = Axis("x", [1, 2], dim="trial"), Axis("lr", [0.25, 0.5], dim="trial")
    runs = gd.sweep(quadratic, start, gd.GradientDescent(lr), steps=1)
    assert runs.params.tolist() == [0.75, 1] and runs.best_setting() == {"x": 1, "lr": 0.25}


def test_a_nested_axis_applies_to_its_entry_alone():
    rules = {
        "plain": gd.GradientDescent(Axis("lr", [0.5, 1])),
        "heavy": gd.Momentum(Axis("lr", [0.25]), Axis("beta", [0, 0.5])),
    }
    runs = gd.sweep(quadratic, 1.0, Axis("rule", rules), steps=2, stop=())
    assert [run.coords for run in runs] == [
        {"rule": "plain", "lr": 0.5},
        {"rule": "plain", "lr": 1},
        {"rule": "heavy", "lr": 0.25, "beta": 0},
        {"rule": "heavy", "lr": 0.25, "beta": 0.5},
    ]
    assert runs.params.tolist() == [0.25, 0, 0.5625, 0.4375] and np.isnan(runs.coords["beta"][:2]).all()


def test_like_entries_share_a_program():
    rules = Axis("rule", {"slow": gd.GradientDescent(0.25), "other": gd.Momentum(1), "fast": gd.GradientDescent(0.5)})
    runs = gd.sweep(quadratic, 1.0, rules, steps=1)
    assert runs.params.tolist() == [0.75, 0, 0.5] and len(runs.plan.splitlines()) == 2


def test_tolerances_and_schedules():
    rule, stop = gd.GradientDescent(0.5), gd.GradNorm(Axis("tol", [0.3, 0.1]))
    assert gd.sweep(quadratic, 1.0, rule, stop=stop).steps.tolist() == [2, 4]
    schedules = Axis(
        "schedule", {"fixed": 0.5, "function": lambda step: 0.25, "decay": gd.InverseTime(Axis("lr", [0.75]))}
    )
    assert gd.sweep(quadratic, 1.0, gd.GradientDescent(schedules), steps=1).params.tolist() == [0.5, 0.75, 0.25]


def test_args_are_vectorized_unless_the_loss_needs_them_plain():
    def loss(x, target, copies, power):
        return sum(quadratic(x - target) for _ in range(copies)) * {"one": 1, "two": 2}[power]

    rule = gd.GradientDescent(0.125)
    runs = gd.sweep(loss, 0.0, rule, steps=1, args={"target": Axis("target", [1.0, 2.0]), "copies": 2, "power": "one"})
    assert runs.params.tolist() == [0.25, 0.5] and len(runs.plan.splitlines()) == 1
    args = {"target": 1.0, "copies": Axis("copies", [1, 3]), "power": Axis("power", ["one", "two"])}
    assert gd.sweep(loss, 0.0, rule, steps=1, args=args).params.tolist() == [0.125, 0.25, 0.375, 0.75]
    branching = gd.sweep(lambda x, c: x if c > 0 else -x, 0.0, rule, steps=1, args={"c": Axis("c", [1.0, -1.0])})
    assert branching.params.tolist() == [-0.125, 0.125]


def test_model_sizes_through_the_start():
    def draw(key, size):
        return jnp.ones(size)

    runs = gd.sweep(quadratic, functools.partial(draw, size=Axis("size", [2, 4])), gd.Adam(0), steps=1, key=key())
    assert runs.loss.tolist() == [1, 2] and runs.sel(size=4).params.shape == (1, 4)
    with pytest.raises(ValueError, match="differ in shape"):
        _ = runs.params


@pytest.mark.parametrize("count", [3, 300])
def test_many_data_sets(count):
    sets = [regression(20, seed=seed) for seed in range(count)]
    runs = gd.sweep(squares, np.zeros(3), data=Axis.stacked("set", tuple(map(np.stack, zip(*sets)))))
    np.testing.assert_allclose(runs.params, [np.linalg.lstsq(*pair)[0] for pair in sets], atol=2e-3)
    with pytest.raises(ValueError, match="another function at each value of 'set'"):
        runs.best()


def test_folds_of_uneven_size_choose_a_penalty():
    x, y = regression(32, 20)
    held = [np.arange(32) % 3 == fold for fold in range(3)]
    data = Axis("fold", [(x[~mask], y[~mask]) for mask in held])
    val_data = Axis("held_out", [(x[mask], y[mask]) for mask in held], dim="fold")
    rule = gd.Penalized(gd.LBFGS(), gd.L2(Axis("weight", [1e-3, 1e3])))
    runs = gd.sweep(squares, np.zeros(20), rule, data=data, val_data=val_data, steps=200)
    assert len(runs) == 6 and runs.best_setting(over="fold") == {"weight": 1e-3}


def test_penalties_do_not_rank_by_loss_unasked():
    rule = gd.Penalized(gd.GradientDescent(0.1), gd.L1(Axis("weight", [0.1, 1])))
    runs = gd.sweep(squares, np.zeros(3), rule, data=regression(), steps=50)
    with pytest.raises(ValueError, match="'weight'"):
        runs.best_setting()
    assert runs.best("loss").coords == runs.sel(weight=0.1).best().coords == {"weight": 0.1}


def test_a_metric_ranks_in_its_own_direction():
    metrics = {"size": gd.Maximize(lambda x: abs(x)), "bare": lambda x: x}
    runs = gd.sweep(quadratic, 1.0, gd.GradientDescent(Axis("lr", [0.5, 0.1])), steps=1, metrics=metrics)
    assert (runs.best_setting("size"), runs.best_setting()) == ({"lr": 0.1}, {"lr": 0.5})
    with pytest.raises(ValueError, match="no direction"):
        runs.best("bare")


def test_a_setting_that_fails_on_some_seeds_does_not_win():
    def loss(x):
        return x**4

    runs = gd.sweep(loss, Axis("seed", [0.5, 3, 4]), gd.GradientDescent(Axis("lr", [1e-3, 0.5])), steps=100)
    assert runs.best().coords == {"seed": 0.5, "lr": 0.5} and runs.best_setting() == {"lr": 1e-3}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Axis("lr", []), "'lr' has no values"),
        (lambda: Axis("lr", 0.1), "takes an array, a list or a dict"),
        (lambda: Axis([1, 2], "lr"), "takes a name"),
        (lambda: gd.Adam(Axis("lr", [0.1, -1])), "Adam's lr must be finite and at least 0, but is -1"),
        (lambda: gd.Momentum(0.1, Axis("beta", np.linspace(0, 1, 100))), "Momentum's beta"),
        (lambda: Axis.stacked("set", (np.ones(3), np.ones(4))), "share a first axis"),
        (
            lambda: gd.sweep(quadratic, Axis("a", [1, 2]), gd.Adam(Axis("a", [3, 4]))),
            "Two different axes are named 'a'",
        ),
        (lambda: gd.sweep(quadratic, Axis("a", [1, 2], dim="t"), gd.Adam(Axis("b", [3], dim="t"))), "2 and 1 values"),
        (lambda: gd.sweep(quadratic, 1.0, steps=Axis("steps", [1, -1])), "steps must be at least 0"),
        (lambda: gd.sweep(quadratic, 1.0, seeds=0), "seeds must be at least 1"),
    ],
)
def test_a_bad_axis_is_named(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize("width", [None, 1, 3, 16])
def test_a_run_in_a_sweep_equals_the_run_alone(width):
    options = {"data": regression(), "batch_size": 10, "steps": 40, "key": key(), "record_every": 10}
    runs = gd.sweep(network, draw_network, gd.Adam(Axis("lr", [0.01, 0.02, 0.03])), seeds=3, width=width, **options)
    alone = gd.minimize(network, draw_network, gd.Adam(0.02), seed=2, **options)
    swept = runs.sel(lr=0.02, seed=2)[0]
    np.testing.assert_allclose(swept.params["hidden"], alone.params["hidden"], atol=1e-4)
    np.testing.assert_allclose(swept.history["loss"], alone.history["loss"], rtol=1e-4)
    assert len(set(runs.loss)) == 9


def test_a_new_value_changes_no_other_runs_draws():
    options = {"data": regression(), "batch_size": 10, "steps": 20, "key": key(), "width": 1}
    few = gd.sweep(network, draw_network, gd.Adam(Axis("lr", [0.01, 0.03])), seeds=2, **options)
    more = gd.sweep(network, draw_network, gd.Adam(Axis("lr", [0.02, 0.01, 0.03])), seeds=3, **options)
    np.testing.assert_allclose(more.sel(lr=[0.01, 0.03], seed=[0, 1]).loss, few.loss, rtol=1e-5)


def test_the_same_call_gives_the_same_bits():
    def call():
        starts = Axis("start", np.random.default_rng(0).normal(size=(300, 2)))
        runs = gd.sweep(himmelblau, starts, gd.Momentum(Axis("lr", np.logspace(-4, -1, 8))), steps=500)
        return runs.params, runs.steps, runs.status, runs.history

    assert_same_bits(call(), call())


def test_arithmetic_on_axes_is_done_for_each_run():
    lr, size, scale = Axis("lr", [0.5, 1.0, 0.25]), Axis("size", [2, 4]), Axis("scale", np.array([1.0, 0.5]))
    start = gd.derive(lambda size: np.full(4, size, np.float32), size)
    rule = gd.GradientDescent(np.float64(2) * lr * scale / np.sqrt(size**2))
    runs = gd.sweep(lambda x, c: quadratic(x - c), start, rule, args={"c": -(1 - scale)}, steps=8 // size, stop=())
    assert list(runs.coords) == ["size", "lr", "scale"] and len(runs) == 12
    size, lr, scale = runs.coords.values()
    expected = (scale - 1) + (size - scale + 1) * (1 - 2 * lr * scale / size) ** (8 // size)
    np.testing.assert_allclose(runs.params[:, 0], expected, atol=1e-6)
    assert runs.rerun(7).loss == runs.loss[7]


def test_derive_builds_rules_and_says_where_it_failed():
    lr, weight = Axis("lr", [0.5, 1.0]), Axis("weight", [0.25, 0.5])
    rule = gd.derive(lambda lr, weight: gd.Penalized(gd.GradientDescent(lr), gd.L1(weight)), lr, weight)
    runs = gd.sweep(quadratic, 4.0, rule, steps=1)
    assert runs.params.tolist() == [1.875, 1.75, 0, 0] and runs.sel(weight=0.5).best_setting() == {
        "lr": 1,
        "weight": 0.5,
    }
    with pytest.raises(ValueError, match="each value of 'weight'"):
        runs.best_setting()
    with pytest.raises(ZeroDivisionError, match=r"at lr=0\.5, weight=0\.5"):
        gd.sweep(quadratic, 4.0, gd.Adam(1 / (lr - weight)))
    with pytest.raises(ValueError, match=r"Adam's lr must be finite and at least 0, but is -0\.5"):
        gd.sweep(quadratic, 4.0, gd.Adam(lr - 1))
    with pytest.raises(TypeError, match="Call sweep instead"):
        gd.minimize(quadratic, 4.0, gd.Adam(lr / 2))
    assert gd.derive(max, 1, 2) == 2
