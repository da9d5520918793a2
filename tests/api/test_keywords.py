"""A keyword acts, or the call says why it cannot."""

import jax
import numpy as np
import pytest

import gdjax as gd
from tests.common import key, regression, squares

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Loader:
    def __iter__(self):
        return iter([regression(10), regression(10, seed=1)])


def solve(function=gd.minimize, rule=gd.GradientDescent(0.1), **options):  # noqa: B008
    return function(squares, np.zeros(3), rule, **{"data": regression(20), "steps": 3} | options)


@pytest.mark.parametrize("function", [gd.minimize, gd.sweep])
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampling": "replacement", "data": Loader()}, "its own batches"),
        ({"eval_args": {"trian": False}}, "trian"),
        ({"reduction": "median"}, "reduction"),
        ({"has_key": np.zeros(2, np.uint32)}, "has_key must be True or False"),
        ({"record_params": 10}, "record_params must be True or False"),
        ({"progress": "never"}, "progress must be True or False"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(function, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve(function, **options)


@pytest.mark.parametrize("function", [gd.minimize, gd.sweep])
@pytest.mark.parametrize(
    "options",
    [
        {"sampling": "replacement"},
        {"check_every": 2, "stop": ()},
        {"check_every": 2, "stop": gd.TimeLimit(99)},
        {"check_every": 2, "batch_size": 5, "sampling": "ordered"},
    ],
)
def test_what_is_moot_is_pointed_out(function, options):
    with pytest.warns(UserWarning, match=f"{next(iter(options))} has no effect"):
        solve(function, **options)


def test_a_seed_that_draws_nothing_is_pointed_out():
    with pytest.warns(UserWarning, match="leave out seed"):
        solve(seed=3, key=key())
    solve(seed=3, key=key(), batch_size=5)


def test_a_bar_cannot_be_shown_under_a_trace():
    with pytest.raises(ValueError, match="progress"):
        jax.jit(lambda: solve(progress=True).loss)()


def test_what_is_true_anyway_is_accepted():
    spare = {"key": key(), "reduction": "sum", "sampling": "ordered", "diff": "unroll", "chunk_size": 99}
    np.testing.assert_allclose(solve(**spare).params, solve().params, rtol=1e-5)


def test_a_keyword_may_be_moot_for_some_values_of_an_axis():
    sizes = gd.Axis("batch_size", [None, 5])
    assert len(solve(gd.sweep, batch_size=sizes, sampling="replacement", check_every=2, key=key())) == 2


@pytest.mark.parametrize("function", [gd.minimize, gd.sweep])
@pytest.mark.parametrize(
    ("keyword", "instead"),
    [("x0", "start="), ("method", "rule="), ("bounds", "gd.Box"), ("maxiter", "steps="), ("batchsize", "batch_size=")],
)
def test_a_keyword_from_scipy_or_a_misspelt_one_names_ours(function, keyword, instead):
    with pytest.raises(TypeError, match=f"no keyword '{keyword}'.*{instead}"):
        function(squares, **{keyword: 1})
