"""Frames and series of pandas, polars and Arrow give what their NumPy arrays give."""

import decimal

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gdjax as gd
from gdjax.data.arrays import as_array
from tests.common import quadratic, regression, squares

X, Y = regression(20)
COLUMNS = dict(zip("abc", X.T.copy()))
ANSWER = np.linalg.lstsq(X, Y)[0]
STEP = {"rule": gd.GradientDescent(1.0), "steps": 1}
FRAMES = [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table, pa.record_batch]
SERIES = [
    pd.Series,
    pl.Series,
    pa.array,
    lambda values: pa.chunked_array([values[:1], values[1:]], pa.array(values).type),
]


def fit(data, function=gd.minimize, **options):
    return function(squares, np.zeros(3), data=data, **options)


@pytest.mark.parametrize(("frame", "series"), list(zip(FRAMES, SERIES * 2)))
def test_as_data_and_val_data(frame, series):
    data = frame(COLUMNS), series(Y)
    result = fit(data, val_data=data)
    assert_allclose(result.params, ANSWER, rtol=2e-3)
    assert_allclose(result.val_loss, np.mean((X @ ANSWER - Y) ** 2) / 2, rtol=1e-4)
    with pytest.raises(ValueError, match="same order"):
        fit(data, val_data=(frame({name: COLUMNS[name] for name in "bac"}), series(Y)))


@pytest.mark.parametrize("series", SERIES)
def test_a_series_as_the_data_a_start_an_argument_or_an_axis(series):
    values = np.array([1.0, 2.0, 6.0])
    assert gd.minimize(
        lambda m, y: jnp.mean((m - y) ** 2) / 2, 0.0, data=series(values), **STEP
    ).params == pytest.approx(3)
    assert_allclose(gd.minimize(quadratic, series(values), gd.GradientDescent(0.5), steps=1).params, values / 2)

    def pull(x, target):
        return quadratic(x - target)

    assert_allclose(gd.minimize(pull, np.zeros(3), args={"target": series(values)}, **STEP).params, values)
    runs = gd.sweep(pull, 0.0, args={"target": gd.Axis("target", series(values))}, **STEP)
    assert_allclose([runs.params, runs["target"]], [values, values])
    several = gd.Axis("target", [series(values), series(2 * values)])
    assert_allclose(gd.sweep(pull, np.zeros(3), args={"target": several}, **STEP).params, [values, 2 * values])
    assert gd.Axis("name", series(["p", "q"])).labels.tolist() == ["p", "q"]


@pytest.mark.parametrize("frame", FRAMES)
def test_a_frame_as_starts_an_argument_or_one_of_several_data_sets(frame):
    assert_allclose(gd.sweep(quadratic, gd.Axis("start", frame(COLUMNS)), gd.Momentum(0.5), steps=1).params, X / 2)
    assert_allclose(
        gd.minimize(lambda w, x: squares(w, (x, Y)), np.zeros(3), args={"x": frame(COLUMNS)}).params, ANSWER, 2e-3
    )
    sets = gd.Axis("set", [(frame(COLUMNS), Y), (frame(COLUMNS), 2 * Y)])
    assert_allclose(fit(sets, gd.sweep).params, [ANSWER, 2 * ANSWER], rtol=2e-3)


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        (pl.Series([1, None]), [1, np.nan]),
        (pl.Series([True, None]), [1, np.nan]),
        (pa.array([False, None]), [0, np.nan]),
        (pa.array([3, 4, 3]).dictionary_encode(), [3, 4, 3]),
        (pd.Series([True, None], dtype="boolean"), [1, np.nan]),
        (pd.Series([1, None], dtype="int64[pyarrow]"), [1, np.nan]),
        (pd.Index([1, None], dtype="Int64"), [1, np.nan]),
        (pl.Series([decimal.Decimal("1.5")]), [1.5]),
        (pl.Series([[1, 2], [3, 4]]), [[1, 2], [3, 4]]),
        (pl.Series(np.eye(2)), np.eye(2)),
        (pa.array([[1, 2], [3, 4]]), [[1, 2], [3, 4]]),
        (pl.DataFrame({"a": [True, None], "b": [2, 3]}), [[1, 2], [np.nan, 3]]),
        (pa.table({"a": [True, False], "b": [0.5, None]}), [[1, 0.5], [0, np.nan]]),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), [[1, 2]]),
    ],
)
def test_nulls_booleans_decimals_and_lists(given, wanted):
    assert_array_equal(as_array(given, "data"), wanted)


@pytest.mark.parametrize("series", SERIES)
def test_booleans_and_labels_keep_their_kind(series):
    assert [as_array(series(values), "data").dtype for values in ([True, False], [1, 2])] == [bool, np.int32]


@pytest.mark.parametrize("frame", FRAMES)
def test_a_text_column_is_named(frame):
    with pytest.raises(TypeError, match=r"Column 'b' of data\[0\] holds text"):
        fit((frame({"a": [1.0, 2.0], "b": ["p", "q"]}), Y[:2]))


def test_a_null_that_spoils_the_loss_is_found():
    assert "data[1] has a NaN or an infinity, first in row 2" in str(fit((X[:3], pl.Series([1, 2, None]))))


def test_pandas_indexes_that_disagree_are_refused():
    x, y = pd.DataFrame(COLUMNS).sort_values("a"), pd.Series(Y)
    calls = [
        lambda: fit((x, y)),
        lambda: fit((x.sort_index()[1:], y.drop(7))),
        lambda: fit((X, Y), val_data=(x, y)),
        lambda: fit(gd.Axis("set", [(x, y)]), gd.sweep),
        lambda: fit((gd.Axis("columns", [x, 2 * x]), y), gd.sweep),
        lambda: gd.minimize(lambda w, x, y: squares(w, (x, y)), np.zeros(3), args={"x": x, "y": y}),
        lambda: gd.minimize(lambda w, x, y: squares(w, (x, y)), np.zeros(3), data=x, args={"y": y}),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="different pandas indexes"):
            call()
    for data in [(x, y.loc[x.index]), (x.sort_index(), Y)]:
        assert_allclose(fit(data).params, ANSWER, rtol=2e-3)
