"""Data sets of many lengths share a program wherever padding them is exact."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax.data.arrays import Padded
from gdjax.split.padding import on_padded
from gdjax.split.row_axis import Coupled
from tests.common import regression, squares

LENGTHS = [7, 30, 12, 9, 30, 21]


def sets(lengths=LENGTHS, first_seed=0):
    return [regression(length, seed=first_seed + seed) for seed, length in enumerate(lengths)]


def test_ragged_fits_with_their_own_starts_and_held_out_rows(tmp_path):
    data, held_out = sets(), sets([5, 30, 4, 6, 8, 8], 10)
    starts = gd.Axis("start", np.random.default_rng(0).normal(size=(6, 3)), dim="set")
    given = {
        "loss": squares,
        "data": gd.Axis("set", data),
        "val_data": gd.Axis("held_out", held_out, dim="set"),
        "metrics": {"worst": gd.Minimize(lambda w, batch: abs(batch[0] @ w - batch[1]).max())},
    }
    runs = gd.sweep(start=starts, rule=gd.GradientDescent(0.2), stop=gd.GradNorm(1e-5), **given)
    assert len(runs.plans) == 1
    for run, (x, y), (val_x, val_y) in zip(runs, data, held_out):
        np.testing.assert_allclose(run.params, np.linalg.lstsq(x, y)[0], atol=2e-3)
        w = np.asarray(run.params)
        expected = squares(w, (x, y)), squares(w, (val_x, val_y)), abs(val_x @ w - val_y).max()
        np.testing.assert_allclose((run.loss, run.val_loss, run.metrics["worst"]), expected, rtol=1e-4)
    runs.save(tmp_path / "fits")
    assert gd.load(tmp_path / "fits").rerun(2, **given).loss == runs.loss[2]


def test_residuals_of_columns_that_are_given_apart():
    xs, ys = zip(*sets())
    data = {"x": gd.Axis("x", xs, dim="set"), "y": gd.Axis("y", ys, dim="set")}
    runs = gd.sweep(gd.SumOfSquares(lambda w, rows: rows["x"] @ w - rows["y"]), np.zeros(3), data=data)
    assert len(runs.plans) == 1 and runs.success.all()
    np.testing.assert_allclose(runs.loss, [np.linalg.lstsq(x, y)[1][0] for x, y in zip(xs, ys)], rtol=1e-4)


def test_a_loss_that_couples_its_rows_gets_its_own_rows_alone():
    data = [np.arange(n, dtype=np.float32) ** 2 for n in (3, 4, 5)]
    runs = gd.sweep(lambda w, y: jnp.sum(jnp.diff(y) - w), 1.0, gd.Adam(0), data=gd.Axis("set", data), steps=0, stop=())
    assert runs.loss.tolist() == [2, 6, 12]


def evaluated(loss, length):
    """The loss and its gradient on `length` rows, alone and padded."""
    x, w = regression(9)[0].astype(np.float32), jnp.array([0.5, -1.0, 0.2])
    batch = Padded(jnp.asarray(x[np.arange(9) % length]), jnp.full(9, length))

    def padded(w):
        return on_padded(lambda rows: loss(w, rows), batch, [4, 6, 9], lambda output: None)

    return [jax.jit(jax.value_and_grad(f))(w) for f in (lambda w: loss(w, x[:length]), padded)]


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x: len(x) * jnp.log(jnp.var(x @ w, ddof=1)) + np.log(len(x)) * w @ w,
        lambda w, x: (
            jnp.exp(x @ w - (x @ w).max()).sum() + jnp.linalg.norm(x * w[None]) + jax.nn.softplus(x @ w).mean()
        ),
        lambda w, x: w @ (x.T @ x) @ w + jnp.sin((x * w[None]).ravel()).mean() + jnp.cos((x * w[None]).T.ravel()).sum(),
        lambda w, x: (
            (x * w[None])[jnp.arange(len(x)), x.argmax(1)].mean() + jnp.zeros(3).at[x.argmin(1)].add(x @ w) @ w
        ),
    ],
)
def test_padding_changes_neither_value_nor_gradient(loss):
    for alone, padded in zip(*evaluated(loss, 6)):
        np.testing.assert_allclose(padded, alone, rtol=1e-5)


@pytest.mark.parametrize(
    "loss",
    [
        lambda w, x: jnp.median(x @ w),
        lambda w, x: jnp.cumsum(x @ w).sum(),
        lambda w, x: (x @ w)[-1],
        lambda w, x: jnp.prod(x @ w),
        lambda w, x: (x @ w) @ np.linspace(0, 1, len(x), dtype=np.float32),
        lambda w, x: (x @ w).sum() ** len(x),
        lambda w, x: (x @ w).sum() * (w[0] if len(x) == 6 else w[1]),
        lambda w, x: jax.lax.fori_loop(0, 2, lambda _, total: total + (x @ w).sum(), 0.0),
        lambda w, x: jax.lax.fori_loop(0, 2, lambda _, total: total / len(x), (x @ w).sum()),
        lambda w, x: (x @ w) @ jax.random.normal(jax.random.key(0), (len(x),)),
    ],
)
def test_what_padding_would_change_is_not_padded(loss):
    with pytest.raises(Coupled):
        evaluated(loss, 6)


def test_timestamps_that_every_stacked_set_shares_are_not_rounded_together():
    times = np.tile(1.7e9 + np.arange(50.0), (4, 1))
    with pytest.raises(ValueError, match="float32 cannot tell apart"):
        gd.sweep(lambda w, t: jnp.mean((t - w) ** 2), 0.0, data=gd.Axis.stacked("set", times))


def test_a_checkpoint_with_a_job_for_each_length_resumes(tmp_path, monkeypatch):
    def sweep(steps, **options):
        data = gd.Axis("set", dict(enumerate(sets([5, 7, 9]))))
        return gd.sweep(squares, np.zeros(3), gd.Adam(0.1), data=data, steps=steps, stop=(), **options)

    with monkeypatch.context() as patch:  # as version 0.1 wrote it
        patch.setattr("gdjax.prepare.expand.padding_of", lambda call: None)
        sweep(5, checkpoint=tmp_path)
    resumed = sweep(10, checkpoint=tmp_path)
    np.testing.assert_allclose(resumed.params, sweep(10).params, rtol=1e-5)
    assert len(resumed.plans) == 3 and resumed.rerun(1).loss == resumed.loss[1]
