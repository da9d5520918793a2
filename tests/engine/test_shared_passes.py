"""A lone run's passes over its data, when several cores take part of each."""

import jax
import numpy as np
import pytest

import gdjax as gd
from gdjax.compile import planning
from gdjax.compile.hardware import Hardware
from gdjax.engine import feeds, workers
from tests.common import assert_same_bits, key, regression, squares

DATA, HELD_OUT = regression(203), regression(50, seed=1)
FULL = {"chunk_size": 16, "steps": 12, "record_every": 5}
MINI = {"batch_size": 20, "steps": 15, "key": key(), "chunk_size": 32}
SIZE = {"size": lambda w, batch: abs(batch[0] @ w).mean()}


@pytest.fixture
def sharing(monkeypatch):
    """Turns sharing on, and returns the first row of each part as it is made."""
    rows, part = [], feeds.Part

    def start():
        monkeypatch.setattr(planning, "PART_NANOSECONDS", 1)
        monkeypatch.setattr(workers, "hardware_of", lambda devices: Hardware("cpu", 3, 0))
        monkeypatch.setattr(feeds, "Part", lambda row, *rest: rows.append(row) or part(row, *rest))
        return rows

    return start


def solve(rule=None, loss=squares, **options):
    return gd.minimize(loss, np.zeros(3), rule or gd.Momentum(0.05), data=DATA, **options)


@pytest.mark.parametrize(
    ("options", "firsts"),
    [
        (FULL, {0, 80, 160}),
        (FULL | {"rule": gd.LBFGS(), "stop": gd.GradNorm(0.01), "val_data": HELD_OUT, "metrics": SIZE}, {0, 80, 160}),
        (FULL | {"loss": lambda w, b: len(b[0]) * squares(w, b) / 200, "reduction": "sum"}, {0, 80, 160}),
        (FULL | {"chunk_size": 200}, {0, 200}),
        (MINI | {"val_data": HELD_OUT, "keep": "best"}, {0, 96, 192}),
        (MINI | {"rule": gd.GradientDescent(1.5)}, {0, 96, 192}),
        (MINI | {"metrics": SIZE}, set()),
        (MINI | {"stop": gd.LossBelow(1)}, set()),
        (FULL | {"rule": gd.FastGradient(0.1)}, set()),
    ],
)
def test_the_result_is_that_of_one_core(options, firsts, sharing):
    wanted, rows = solve(**options), sharing()
    found = solve(**options)
    assert set(rows) == firsts and (found.status, found.steps) == (wanted.status, wanted.steps)
    for a, b in zip(*(jax.tree.leaves(result) for result in (found, wanted)), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5)
    assert_same_bits(solve(**options), found)


def test_a_checkpoint_resumes_to_the_same_bits(sharing, tmp_path):
    sharing()
    solve(**FULL | {"steps": 5}, checkpoint=tmp_path)
    assert_same_bits(solve(**FULL, checkpoint=tmp_path).params, solve(**FULL).params)


@pytest.mark.parametrize("data", [DATA, gd.Stream(DATA)])
def test_the_loss_belongs_to_a_best_point_found_by_the_last_check(data):
    result = gd.minimize(squares, np.zeros(3), gd.GradientDescent(0.01), data=data, val_data=DATA, keep="best", **MINI)
    np.testing.assert_allclose([result.loss, result.val_loss], squares(result.params, DATA), rtol=1e-5)
