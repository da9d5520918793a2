"""`val_loss` ranks rival models, and does not rank rival measures."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax as gd
from gdjax import Axis

pytestmark = pytest.mark.usefixtures("lenient")
X = np.linspace(-1, 1, 12)
DATA = (X, 2 * X)


def loss(w, batch, activation=lambda v: v, gain=1.0, decay=0.0, delta=9.0, unit=1.0, power=2, idle=0.0):
    errors = optax.huber_loss(activation(gain * batch[0]) * w, unit * batch[1], delta=delta)
    return jnp.mean(jnp.where(batch[1] < 5, errors, 0)) + decay * abs(w) ** power


def sweep(loss=loss, **options):
    return gd.sweep(loss, 0.0, gd.GradientDescent(1.0), **{"data": DATA, "val_data": DATA, "steps": 30} | options)


@pytest.mark.parametrize(
    "options",
    [
        {"loss": Axis("rival", [loss, lambda w, batch: 1e-3 * loss(w, batch)])},
        {"loss": functools.partial(loss, delta=Axis("rival", [0.01, 9.0]))},
        {"args": {"delta": Axis("rival", [0.01, 9.0])}},
        {"args": {"decay": Axis("rival", [0.0, 0.1])}},
        {"args": {"delta": Axis("rival", [0.01, 9.0])}, "loss": jax.jit(loss)},
        {"args": {"unit": Axis("rival", [0.1, 1.0])}},
        {"args": {"decay": 0.1, "power": Axis("rival", [2, 4])}},
        {"args": Axis("rival", {"plain": {}, "ridge": {"decay": 0.1}})},
        {"eval_args": {"delta": Axis("rival", [0.01, 9.0])}},
        {"val_data": Axis("rival", {"metres": DATA, "kilometres": (X, X / 500)})},
    ],
)
def test_rival_measures_are_not_ranked(options):
    runs = sweep(**options)
    assert "no ranking: the val_loss is another function at each rival" in str(runs)
    assert "<table>" not in runs._repr_html_()
    for rank in (runs.best, runs.best_setting, lambda: sweep(prune=gd.SuccessiveHalving(), **options)):
        with pytest.raises(ValueError, match="another function at each value of 'rival'"):
            rank()
    assert runs.best("val_loss").val_loss == runs.val_loss.min() and runs[:1].best().index == 0


@pytest.mark.parametrize(
    "options",
    [
        {"args": {"activation": Axis("model", {"wrong": jnp.cos, "right": lambda v: v})}},
        {"loss": functools.partial(loss, activation=Axis("model", {"wrong": jnp.cos, "right": lambda v: v}))},
        {"args": {"gain": Axis("model", {"wrong": 0.1, "right": 1.0})}},
        {"args": {"gain": Axis("model", {"wrong": 0.1, "right": 1.0})}, "loss": jax.jit(loss)},
        {"args": {"gain": Axis("model", {"wrong": 0.1, "right": 1.0}), "idle": Axis("idle", [0.0, 1.0])}},
        {"args": {"decay": Axis("model", {"wrong": 0.2, "right": 0.0})}, "eval_args": {"decay": 0.0}},
        {
            "args": {"gain": Axis("model", {"wrong": 0.1, "right": 1.0}, dim="trial")},
            "batch_size": Axis("batch_size", [4, 6], dim="trial"),
            "key": jax.random.key(0),
        },
        dict.fromkeys(("data", "val_data"), Axis("model", {"wrong": (X**2, 2 * X), "right": DATA})),
    ],
)
def test_rival_models_are_ranked(options):
    assert sweep(**options).best_setting()["model"] == "right"


def test_a_classifier_is_ranked_across_its_temperature_and_not_across_its_smoothing():
    def entropy(w, batch, temperature=1.0, smoothing=None):
        logits = jnp.outer(batch[0], jnp.array([-1.0, 1.0])) * w / temperature
        if smoothing is None:
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()
        return optax.softmax_cross_entropy(logits, optax.smooth_labels(jax.nn.one_hot(batch[1], 2), smoothing)).mean()

    options = dict.fromkeys(("data", "val_data"), (X, (X > 0).astype(int)))
    assert sweep(entropy, args={"temperature": Axis("t", [1.0, 9.0])}, **options).best_setting() == {"t": 1}
    assert "no ranking" in str(sweep(entropy, args={"smoothing": Axis("s", [0.0, 0.2])}, **options))


def test_a_saved_table_knows_its_rivals(tmp_path):
    sweep(args={"decay": Axis("rival", [0.0, 0.1])}).save(tmp_path / "runs")
    assert "no ranking" in str(gd.load(tmp_path / "runs"))
