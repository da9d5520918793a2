import jax
import numpy as np
import pytest

import gdjax as gd
from tests.common import assert_same_bits, draw_network, himmelblau, key, network, quadratic, regression, squares


@pytest.mark.parametrize("width", [4, 16])
def test_every_run_can_be_had_again(width):
    rule = gd.Momentum(gd.Axis("lr", np.logspace(-3, 0.5, 15)))
    runs = gd.sweep(
        network, draw_network, rule, data=regression(), batch_size=10, epochs=20, seeds=2, key=key(), width=width
    )
    assert {gd.Status.MAX_STEPS, gd.Status.DIVERGED} == set(runs.status)
    for index, run in enumerate(runs):
        assert_same_bits(runs.rerun(index), run)


@pytest.mark.parametrize("record_every", [None, 0])
def test_a_full_path_changes_no_bit(record_every):
    rule = gd.Adam(gd.Axis("lr", np.logspace(-2, 1, 7)))
    options = {"data": regression(), "batch_size": 10, "steps": 150, "record_every": record_every}
    runs = gd.sweep(network, draw_network, rule, key=key(), **options)
    for index, run in enumerate(runs):
        again = runs.rerun(index, record_params=True)
        assert again.history["params"]["out"].shape == (151, 24)
        assert_same_bits(again.history["params"]["out"][run.steps], run.params["out"])


def test_restarts_in_a_part_filled_tile():
    runs = gd.sweep(himmelblau, lambda key: 3 * jax.random.normal(key, (2,)), seeds=70, key=key())
    for index, run in enumerate(runs):
        assert_same_bits(runs.rerun(index), run)


def test_a_result_can_stand_for_its_index():
    runs = gd.sweep(quadratic, 1.0, gd.GradientDescent(gd.Axis("lr", [0.1, 0.5, 0.2])), steps=2)
    assert runs.best().index == 1 and runs.rerun(runs.best()).params == 0.25
    with pytest.raises(ValueError, match="not taken from this table"):
        runs.rerun(runs[1:].best())


def test_a_rerun_solves_the_problem_as_it_was():
    now = {"target": 1.0}
    runs = gd.sweep(lambda x: quadratic(x - now["target"]), 0.0, gd.GradientDescent(gd.Axis("lr", [0.5, 1])), steps=1)
    now["target"] = 2.0
    assert runs.rerun(0).params == 0.5


@pytest.mark.parametrize("loaded", [False, True])
def test_a_keyword_given_again_is_as_it_was_or_is_refused(loaded, tmp_path):
    given = {"loss": squares, "data": regression()}
    runs = gd.sweep(**given, start=np.zeros(3), rule=gd.Adam(gd.Axis("lr", [0.1, 0.2])), steps=20, stop=())
    if loaded:
        runs.save(tmp_path / "runs")
        runs = gd.load(tmp_path / "runs")
    assert runs.rerun(1, **given, steps=20, stop=(), keep="last").loss == runs[1].loss
    others = {"steps": 40, "epochs": 5, "stop": gd.TimeLimit(9), "keep": "best", "reduction": "sum", "width": 2}
    others |= {"seed": 1, "batch_size": 10, "val_data": regression(), "start": np.ones(3), "checkpoint": tmp_path}
    for name, value in others.items():
        with pytest.raises((TypeError, ValueError)):
            runs.rerun(1, **given, **{name: value})
