"""Data as users hold it."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import gdjax as gd
from tests.common import TABLES, assert_same_bits, key, regression, squares

RULE = gd.GradientDescent(0.1)


def summed(w, batch):
    return 0.5 * jnp.sum((batch[0] @ w - batch[1]) ** 2)


@pytest.mark.parametrize("batch_size", [2, 3, 8])
def test_each_row_counts_once(batch_size):
    options = {"batch_size": batch_size, "key": key()}
    still = gd.minimize(
        lambda x, y: 0.5 * jnp.mean((x - y) ** 2),
        0.0,
        gd.GradientDescent(0),
        data=[0.0, 0, 0, 0, 10],
        steps=4,
        **options,
    )
    assert still.loss == 10
    tally = gd.minimize(
        lambda uses, rows: -jnp.sum(uses[rows]),
        np.zeros(5),
        gd.GradientDescent(1),
        data=np.arange(5),
        epochs=3,
        reduction="sum",
        **options,
    )
    assert tally.params.tolist() == [3] * 5


def test_every_form_of_data_gives_the_same_bits():
    x, y = regression()
    labels = np.arange(len(y))[::-1]
    forms = [
        (jnp.asarray(x), jnp.asarray(y)),
        (np.float64(x), np.float64(y)),
        (x.tolist(), y.tolist()),
        (pd.DataFrame(np.float64(x), index=labels), pd.Series(y, index=labels)),
        (np.asfortranarray(x), y.astype(">f4")),
    ]
    results = [gd.minimize(squares, np.zeros(3), RULE, data=d, batch_size=10, steps=30, key=key()) for d in forms]
    for result in results[1:]:
        assert_same_bits(result.params, results[0].params)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((np.ones((5, 3)), np.ones(4)), r"data\[0\] has 5 rows but data\[1\] has 4"),
        ((np.ones((0, 3)), np.ones(0)), r"data\[0\] has no rows"),
        ({"x": pd.DataFrame({"a": [1.0], "species": ["Adelie"]})}, r"'species' of data\['x'\] holds text"),
        ({"time": 1.7e9 + np.arange(100.0)}, r"data\['time'\].*offset.*jax_enable_x64"),
        ({"id": 2**40 + np.arange(3)}, r"data\['id'\].*Renumber.*jax_enable_x64"),
        ((np.ones((2, 3)), 1.0), r"data\[1\] is a single number"),
        ((scipy.sparse.eye(3), np.ones(3)), r"data\[0\] is sparse"),
        ((batch for batch in []), "iterator"),
    ],
)
def test_bad_data_is_named_before_anything_compiles(data, message, compilations):
    for solve in (gd.minimize, gd.sweep):
        with pytest.raises((TypeError, ValueError), match=message):
            solve(squares, np.zeros(3), RULE, data=data)
    assert not compilations


def test_the_groups_of_a_sweep_share_one_copy_of_the_data(monkeypatch):
    sizes, put = [], jax.device_put
    monkeypatch.setattr(jax, "device_put", lambda array, *rest: (sizes.append(array.size), put(array, *rest))[1])
    x, y = regression(1000)
    gd.sweep(squares, np.zeros(3), RULE, data=(np.float64(x), y), steps=gd.Axis("steps", [1, 2, 3]))
    assert sizes.count(3000) == jax.local_device_count()


def test_held_out_data_is_not_matched_by_position_alone():
    x, y = regression()
    table = pd.DataFrame(x, columns=["a", "b", "c"])
    with pytest.raises(ValueError, match="columns in the same order"):
        gd.minimize(squares, np.zeros(3), data=(table, y), val_data=(table[["c", "b", "a"]], y))
    with pytest.raises(ValueError, match="arranged like data"):
        gd.minimize(squares, np.zeros(3), data=(x, y), val_data={"x": x, "target": y})


def test_an_npz_file_and_a_column_of_keys(tmp_path):
    np.savez(tmp_path / "table.npz", y=np.full(20, 3.0))
    with np.load(tmp_path / "table.npz") as file:
        assert gd.minimize(lambda w, batch: jnp.mean((w - batch["y"]) ** 2), 0.0, data=file).params == pytest.approx(3)

    def loss(w, keys):
        return jnp.mean((w - jax.vmap(jax.random.uniform)(keys)) ** 2)

    result = gd.minimize(loss, 0.0, RULE, data=jax.random.split(key(), 100), batch_size=50, steps=50, key=key())
    assert 0.4 < result.params < 0.6


def test_a_nan_in_the_data_is_named_unless_the_loss_masks_it():
    x, y = regression()
    y[7] = np.nan
    for options in ({}, {"batch_size": 10, "key": key(), "steps": 2}):
        result = gd.minimize(squares, np.zeros(3), RULE, data=(x, y), **options)
        assert result.status == gd.Status.NONFINITE and "data[1] has a NaN or an infinity, first in row 7" in str(
            result
        )
    runs = gd.sweep(squares, np.zeros(3), gd.GradientDescent(gd.Axis("lr", [0.1, 0.2])), data=(x, y))
    with pytest.raises(ValueError, match="row 7"):
        runs.best()
    masked = gd.minimize(lambda w, b: squares(w, (b[0], jnp.nan_to_num(b[1]))), np.zeros(3), data=(x, y))
    assert masked.status == gd.Status.CONVERGED


@pytest.mark.skipif(not TABLES.exists(), reason="needs the penguins table")
def test_a_real_table_with_gaps():
    table = pd.read_csv(TABLES / "penguins.csv")
    data = table[["bill_length_mm", "bill_depth_mm"]], table["flipper_length_mm"]
    assert "data[0] has a NaN or an infinity, first in row 3" in str(gd.minimize(squares, np.zeros(2), data=data))


def test_a_column_against_a_vector_is_warned_of(lenient):
    x, y = regression()
    with pytest.warns(UserWarning, match=r"\(103, 103\)"):
        gd.minimize(squares, np.zeros(3), RULE, data=(x, y[:, None]), steps=1)
    with pytest.warns(UserWarning, match=r"\(103, 103\)"):
        gd.minimize(squares, np.zeros((3, 1)), RULE, data=(x, y), steps=1)

    def pairwise(w, batch):
        scores = batch[0] @ w
        return jnp.mean(
            (scores[:, None] - scores - (batch[1][:, None] - batch[1][None, :])) ** 2 + scores[:, None] * batch[1]
        )

    with warnings.catch_warnings(action="error"):
        gd.minimize(pairwise, np.zeros(3), RULE, data=(x, y), steps=1)


def test_a_summed_loss_is_not_biased_by_the_batch_size():
    data, options = regression(3000), {"batch_size": gd.Axis("batch_size", [10, 100]), "steps": 3, "key": key()}
    with pytest.raises(ValueError, match="reduction='sum'"):
        gd.sweep(summed, np.zeros(3), RULE, data=data, **options)
    with pytest.raises(ValueError, match="not a sum over rows"):
        gd.sweep(squares, np.zeros(3), RULE, data=data, reduction="sum", **options)
    runs = gd.sweep(summed, np.zeros(3), gd.GradientDescent(0), data=data, reduction="sum", **options)
    np.testing.assert_allclose(runs.loss, summed(np.zeros(3, np.float32), data), rtol=1e-5)


def test_a_sum_behind_a_large_constant_is_caught():
    with pytest.raises(ValueError, match="the loss is a sum over rows"):
        gd.minimize(lambda w, b: summed(w, b) + 1e3, np.zeros(3), RULE, data=regression(), chunk_size=10)


@pytest.mark.parametrize(("loss", "reduction"), [(squares, "mean"), (summed, "sum")])
@pytest.mark.parametrize("batch_size", [None, 40])
def test_chunks_change_nothing(loss, reduction, batch_size):
    def with_aux(w, batch):
        return loss(w, batch), batch[0] @ w

    options = {"data": regression(), "batch_size": batch_size, "reduction": reduction, "steps": 9, "key": key()}
    whole, split = (
        gd.minimize(with_aux, np.zeros(3), gd.GradientDescent(1e-3), has_aux=True, chunk_size=size, **options)
        for size in (None, 16)
    )
    for a, b in ((whole.params, split.params), (whole.loss, split.loss), (whole.aux, split.aux)):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)


def test_ordered_sampling_is_the_plain_loop():
    (x, y), w = regression(), jnp.zeros(3)
    for first in [*range(0, 103, 25)] * 2:
        w = w - 0.1 * jax.grad(squares)(w, (x[first : first + 25], y[first : first + 25]))
    result = gd.minimize(squares, np.zeros(3), RULE, data=(x, y), batch_size=25, epochs=2, sampling="ordered")
    np.testing.assert_allclose(result.params, w, rtol=1e-5)


def test_has_key_gives_a_new_key_each_step_and_seed():
    def walk(x, key):
        return x * jax.random.normal(key)

    runs = gd.sweep(walk, 0.0, gd.GradientDescent(1e-2), has_key=True, steps=400, seeds=400, key=key())
    assert 0.17 < runs.params.std() < 0.23
