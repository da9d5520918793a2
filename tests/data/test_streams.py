"""Data that is read a block at a time."""

import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax.prepare import sources
from tests.common import assert_same_bits, key, regression, squares

DATA = regression(203)
ADAM = gd.Adam(0.1)


def batches_of(data, size):
    return [tuple(array[first : first + size] for array in data) for first in range(0, len(data[0]), size)]


@pytest.mark.parametrize(
    "options",
    [
        {"rule": ADAM, "batch_size": 8, "epochs": 3, "val_data": DATA, "stop": gd.Plateau(9)},
        {"rule": gd.Averaged(ADAM), "batch_size": 8, "steps": 70, "keep": "best", "stop": gd.GradNorm(0.1)},
        {"rule": gd.GradientDescent(0.02), "batch_size": 8, "stop": gd.LossBelow(0.6)},
        {"chunk_size": 16},
        {"rule": gd.FastGradient(0.1), "chunk_size": 16, "steps": 13},
    ],
)
def test_streamed_equals_in_memory(options):
    streamed, held = (
        gd.minimize(squares, np.zeros(3), data=data, sampling="ordered", **options)
        for data in (gd.Stream(DATA, block_bytes=700), DATA)
    )
    assert (streamed.status, streamed.steps) == (held.status, held.steps)
    np.testing.assert_allclose(streamed.params, held.params, rtol=1e-4)
    np.testing.assert_allclose(streamed.loss, held.loss, rtol=1e-5)
    np.testing.assert_allclose(streamed.grad_norm, held.grad_norm, atol=1e-4)


@pytest.mark.parametrize(("rows", "block_bytes"), [(203, 100), (10_007, 8000)])
def test_a_shuffled_stream_uses_each_row_once_an_epoch(rows, block_bytes):
    data = gd.Stream(np.arange(rows), block_bytes)
    options = {"data": data, "batch_size": 8, "epochs": 2, "reduction": "sum", "key": key()}
    result = gd.minimize(lambda uses, rows: -uses[rows].sum(), np.zeros(rows), gd.GradientDescent(1), **options)
    assert (result.params == 2).all()


def test_a_sorted_file_trains_as_well_as_a_shuffled_one(tmp_path, monkeypatch):
    labels = np.repeat(np.arange(10), 6000)
    file = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float64, (60_000, 10))
    file[:] = np.eye(10)[labels] + np.random.default_rng(0).normal(size=file.shape)

    def loss(w, batch):
        logits = batch[0] @ w
        return jnp.mean(jnp.log(jnp.exp(logits).sum(1)) - jnp.take_along_axis(logits, batch[1][:, None], 1)[:, 0])

    def losses(data):
        options = {"batch_size": 50, "epochs": 1, "seeds": 4, "key": key()}
        return gd.sweep(loss, np.zeros((10, 10)), gd.GradientDescent(0.05), data=data, **options).loss

    held, streamed = losses((file, labels)), losses(gd.Stream((file, labels), block_bytes=100_000))
    assert streamed.mean() < 1.002 * held.mean() and len(set(streamed)) == 4
    monkeypatch.setattr(sources, "MAPPED_BYTES", 1000)
    assert_same_bits(losses((file, labels)), losses(gd.Stream((file, labels))))


class Counted:
    def __init__(self, batches, fault=None):
        self.batches, self.fault, self.passes = batches, fault, 0

    def __iter__(self):
        self.passes += 1
        for index, batch in enumerate(self.batches):
            yield self.fault(batch) if self.fault and (self.passes, index) == (4, 17) else batch


def test_one_pass_feeds_every_run():
    lr, source = gd.Axis("lr", [0.01, 0.1]), Counted(batches_of(DATA, 8))
    rules = gd.Axis("rule", [gd.Adam(lr), gd.Momentum(lr)])
    runs = gd.sweep(squares, np.zeros(3), rules, data=gd.Batches(source, 700), steps=70)
    assert source.passes == 1 + 3 + 1  # to count, to train and to report
    held = gd.sweep(squares, np.zeros(3), rules, data=DATA, batch_size=8, sampling="ordered", steps=70)
    np.testing.assert_allclose(runs.loss, held.loss, rtol=1e-4)
    assert_same_bits(runs.rerun(3).params, runs[3].params)


@pytest.mark.parametrize("fault", [lambda batch: 1 / 0, lambda batch: (batch[0][:, :2], batch[1])])
def test_a_failing_source_is_named_and_the_checkpoint_survives(fault, tmp_path):
    def fit(source, **options):
        return gd.minimize(squares, np.zeros(3), ADAM, data=gd.Batches(source, 700), epochs=3, **options)

    with pytest.raises(gd.SourceError, match="batch 17 of epoch 1"):
        fit(Counted(batches_of(DATA, 8), fault), checkpoint=tmp_path)
    source = Counted(batches_of(DATA, 8))
    assert_same_bits(fit(source, checkpoint=tmp_path), fit(batches_of(DATA, 8)))
    assert source.passes == 2 + 3 + 1  # to count and recognise it, epochs 1 and 2 and a look into 3, and to report


def test_a_grain_pipeline():
    grain = pytest.importorskip("grain")
    rows = grain.MapDataset.source(list(zip(*DATA))).shuffle(seed=0)
    wanted = gd.minimize(squares, np.zeros(3), ADAM, data=gd.Batches(list(rows.batch(8))), epochs=2)
    for pipeline in (rows.batch(8), rows.to_iter_dataset().batch(8)):
        assert_same_bits(gd.minimize(squares, np.zeros(3), ADAM, data=pipeline, epochs=2), wanted)
    np.testing.assert_allclose(wanted.loss, squares(wanted.params, DATA), rtol=1e-5)
    reshuffled = gd.minimize(squares, np.zeros(3), ADAM, data=lambda epoch: rows.shuffle(seed=epoch).batch(8), epochs=2)
    assert reshuffled.steps == wanted.steps and reshuffled.loss != wanted.loss
    with pytest.raises(ValueError, match="repeat"):
        gd.minimize(squares, np.zeros(3), ADAM, data=rows.repeat().batch(8), steps=5)


def test_a_nan_in_a_stream_is_named():
    y = DATA[1].copy()
    y[150] = np.nan
    result = gd.minimize(squares, np.zeros(3), data=gd.Stream((DATA[0], y), 700), chunk_size=16)
    assert result.status == gd.Status.NONFINITE and "row 150" in str(result)


def test_what_streams_cannot_do_is_refused():
    with pytest.raises(ValueError, match="batch_size or chunk_size"):
        gd.minimize(squares, np.zeros(3), data=gd.Stream(DATA))
    with pytest.raises(ValueError, match="need val_data"):
        gd.minimize(squares, np.zeros(3), data=gd.Stream(DATA), chunk_size=8, metrics={"fit": squares})
    with pytest.raises(ValueError, match="its own batches of 8"):
        gd.minimize(squares, np.zeros(3), ADAM, data=gd.Batches(batches_of(DATA, 8)), batch_size=4)
