"""The printed summary, and the pandas frames."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd

KEY = jax.random.key(0)
ODD = "<b>$a$ & b</b>"
RATES = [0.01, 0.03, 0.1, 0.3, 3, 10]


def lines(runs):
    """The summary, without its time and its leaderboard."""
    text = re.sub(r", [\d.]+ s\n", "\n", str(runs), count=1)
    return [line.strip() for line in text.splitlines() if not line.startswith("    ")]


@pytest.fixture(scope="module")
def runs():
    """Nested axes of one name, a rule that has none, and two rates that blow up."""
    rate, slow = gd.Axis("lr", RATES), gd.Axis("lr", [0.01, 0.02])
    rules = gd.Axis("rule", {"gd": gd.GradientDescent(rate), ODD: gd.GradientDescent(slow), "fixed": gd.Momentum(0.01)})
    return gd.sweep(lambda x: x * x / 2, lambda k: 3 + jax.random.uniform(k), rules, seeds=3, steps=5, key=KEY)


def test_the_summary_has_the_shape_the_endings_and_the_best(runs):
    best = runs.sel(rule="gd", lr=0.3).loss
    title, endings, verdict, status = lines(runs)
    assert status == f"its status: max steps, not converged; {gd.Status.MAX_STEPS.advice}"
    assert title == "27 runs: rule (3) x lr (7) x seed (3)" and repr(runs) == str(runs)
    assert endings == "21 max steps, 6 diverged (gd, lr >= 3)"
    mean, error = map(float, re.fullmatch(r"best loss (\S+) \+- (\S+): rule=gd, lr=0.3", verdict).groups())
    assert error == pytest.approx(best.std(ddof=1) / 3**0.5, rel=0.4) and abs(mean - best.mean()) < error


def test_the_status_is_that_of_the_best_setting_alone():
    def wells(x):
        return jnp.where(x < 0, (x + 2) ** 2, 1e-3 * (x - 5) ** 2 - 1)

    runs = gd.sweep(wells, gd.Axis("start", [-3.0, -1.0, 1.0]), gd.GradientDescent(0.4), steps=100)
    assert lines(runs)[3].startswith("its status: max steps, not converged")
    assert lines(runs[:2])[3] == "its status: converged"


def test_a_best_setting_whose_runs_ended_differently():
    rule = gd.GradientDescent(gd.Axis("lr", [0.01, 0.25]))
    runs = gd.sweep(lambda x: x * x, gd.Axis("seed", [0.01, 0.02, 99.0]), rule, steps=5, stop=gd.LossBelow(1e-3))
    assert lines(runs)[3] == f"its status: 2 target reached, 1 max steps; {gd.Status.MAX_STEPS.advice}"


def test_advice_at_the_edge_of_the_grid(runs):
    assert lines(runs.sel(lr=RATES[:3]))[-1] == "lr=0.1 is the largest value tried; the best may lie beyond it"
    assert "lr=0.3 is the smallest value tried" in str(runs.sel(lr=RATES[3:]))
    assert "tried" not in str(runs.sel(rule=ODD))  # one of two values is always at an edge


def test_it_prints_when_nothing_can_win(runs):
    assert lines(runs[:0]) == lines(runs[[]]) == ["0 runs"] and "0 runs" in runs[:0]._repr_html_()
    failed = runs.sel(lr=[3, 10])
    assert lines(failed)[1] == "6 diverged" and lines(failed)[2].startswith("no best")
    assert "<table>" not in failed._repr_html_()


def test_html_keeps_a_label_as_text(runs):
    html = runs.sel(rule=[ODD, "fixed"])._repr_html_()
    assert "<b>" not in html and "<td>&lt;b&gt;$a$ &amp; b&lt;/b&gt;</td>" in html and "mathjax_ignore" in html


def test_different_objectives_are_not_ranked_and_bad_data_is_named():
    data = gd.Axis.stacked("fold", np.array([[1, 2, 3], [1, np.nan, 3], [4, 5, 6]]))
    runs = gd.sweep(lambda x, y: jnp.mean((x - y) ** 2), 0.0, gd.GradientDescent(0.5), data=data)
    assert lines(runs)[1:3] == [
        "2 converged, 1 nonfinite (fold 1)",
        "loss over fold: median 0.6667, from 0.6667 to 0.6667",
    ]
    assert lines(runs)[3] == "data has a NaN or an infinity, first in row 1 of fold 1" in runs._repr_html_()
    assert "NaN" not in str(runs.sel(fold=[0, 2]))


def test_objectives_that_are_settings_get_no_ranking():
    runs = gd.sweep(lambda x, c: (x - c) ** 2 + c, 0.0, gd.GradientDescent(0.5), args={"c": gd.Axis("c", [1.0, 2.0])})
    assert lines(runs)[2].startswith("no ranking: the loss is another function at each c")


def test_a_ranked_metric_is_shown_at_the_best_setting():
    metrics = {"near": gd.Maximize(lambda x: 1 - x), "far": lambda x: x}
    runs = gd.sweep(lambda x: x * x / 2, 1.0, gd.GradientDescent(gd.Axis("lr", [0.25, 0.75])), steps=1, metrics=metrics)
    assert lines(runs)[2::2] == ["best loss 0.03125: lr=0.75", "with near 0.75"]


def test_restarts_say_how_often_the_best_was_found():
    runs = gd.sweep(lambda x: (x * x - 1) ** 2 + x / 4, gd.Axis("x", [-1.4, -1.2, -0.9, 0.9, 1.1, 1.2, 1.4]))
    assert lines(runs)[-1] == "that loss was reached from 3 of 7 starts"
    assert lines(runs[2:])[-1] == "that loss was reached from 1 of 5 starts; more starts may find a lower one"


def test_a_frame_of_runs(runs):
    frame = runs.to_pandas(params=True)
    assert list(frame) == ["rule", "lr", "seed", "status", "steps", "loss", "grad_norm", "params"]
    assert frame.status.tolist() == [result.status.name for result in runs]
    assert frame.lr.isna().tolist() == (frame.rule == "fixed").tolist()
    np.testing.assert_array_equal(frame.params, runs.params)
    assert len(runs[:0].to_pandas()) == len(runs[:0].history_to_pandas()) == 0


def test_a_frame_of_histories_has_only_the_steps_that_were_reached():
    budget = gd.Axis("steps", [1, 3])
    start, options = {"w": jnp.ones(2, jnp.bfloat16)}, {"record_every": 1, "record_params": True}
    runs = gd.sweep(lambda p: jnp.sum(p["w"] ** 2) / 2, start, gd.GradientDescent(0.5), steps=budget, **options)
    frame = runs.history_to_pandas(params=True)
    assert frame.run.tolist() == [0, 0, 1, 1, 1, 1] and frame.step.tolist() == [0, 1, 0, 1, 2, 3]
    assert frame.loss.tolist() == [0.25**step for step in frame.step]
    assert frame["params['w'][1]"].tolist() == [0.5**step for step in frame.step]
    assert list(runs.to_pandas())[:3] == ["steps_axis", "status", "steps"]


def test_importing_gdjax_loads_no_optional_library():
    code = "import sys, gdjax; print([m for m in ('pandas', 'matplotlib', 'scipy.stats') if m in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"


def test_the_leaderboard_and_the_leading_settings(runs):
    head, first, second, *rest = [line.split() for line in str(runs).splitlines() if line.startswith("    ")]
    assert head == ["rule", "lr", "loss", "runs", "failed"] and len(rest) == 3
    assert (first[:2], second[:2], first[-2:]) == (["gd", "0.3"], ["gd", "0.1"], ["3", "0"])
    assert runs.top(2).coords["lr"].tolist() == [0.3] * 3 + [0.1] * 3
    assert len(runs.top(100)) == 21 and runs.top(1, over=())[0].coords == runs.best().coords
    best = runs.best_setting(by="rule")
    assert best == {"gd": {"rule": "gd", "lr": 0.3}, ODD: {"rule": ODD, "lr": 0.02}, "fixed": {"rule": "fixed"}}
    assert runs.top(2, by="rule").sel(seed=0).coords["lr"][:4].tolist() == [0.3, 0.1, 0.02, 0.01]
    assert runs.sel(rule="gd").best_setting(by=["rule", "lr"])["gd", 10] is None
    assert runs.best_setting(by="seed")[2] == {"rule": "gd", "lr": 0.3}


def test_the_best_rate_for_each_objective_and_curves_by_epoch(tmp_path):
    rule, size = gd.GradientDescent(gd.Axis("lr", [0.1, 0.5, 1])), gd.Axis("size", [2, 6])
    options = {"data": np.zeros(6), "batch_size": size, "sampling": "ordered", "epochs": 2, "record_every": 1}
    runs = gd.sweep(lambda x, rows, c: c * x * x, 1.0, rule, args={"c": gd.Axis("c", [1.0, 5.0])}, stop=(), **options)
    assert {c: best["lr"] for c, best in runs.best_setting(by="c").items()} == {1: 0.5, 5: 0.1}
    runs.save(tmp_path / "runs")
    finished = gd.load(tmp_path / "runs").sel(lr=0.1, c=1)
    np.testing.assert_allclose(finished.curve("epoch"), [np.arange(7) / 3, [0, 1, 2, *[np.nan] * 4]], rtol=1e-6)
    ax = gd.plot.curves(finished, x="epoch")
    assert ax.get_xlabel() == "epoch" and [line.get_xdata()[-1] for line in ax.lines] == [2, 2]


def test_a_metric_that_is_a_tree_is_flattened_for_frames_and_curves():
    metrics, rule = {"parts": lambda x: {"x": x, "sum": x.sum()}}, gd.GradientDescent(gd.Axis("lr", [0.25, 0.5]))
    runs = gd.sweep(lambda x: x @ x, np.array([1.0, 2.0]), rule, steps=1, stop=(), metrics=metrics, record_every=1)
    assert runs.to_pandas()["parts/x/1"].tolist() == [1, 0] and "best loss 0" in str(runs)
    assert runs.history_to_pandas()["parts/sum"].tolist() == [3, 1.5, 3, 0]
    assert [line.get_ydata()[-1] for line in gd.plot.curves(runs, "parts/sum").lines] == [1.5, 0]
    assert [line.get_label() for line in gd.plot.curves(runs[0], "parts/x").lines] == ["parts/x/0", "parts/x/1"]
    with pytest.raises(ValueError, match="Name one, such as 'parts/sum'"):
        gd.plot.curves(runs, "parts")
