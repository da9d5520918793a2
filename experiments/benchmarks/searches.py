"""Random searches over a rate and a momentum, for measuring pruning."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gdjax as gd
from experiments.benchmarks import models
from experiments.benchmarks.models import Model, Rows, normal

SETTINGS = 128
Settings = dict[str, np.ndarray]
ADAM, MOMENTUM = (gd.Adam, optax.adam), (gd.Momentum, optax.sgd)


class Search(NamedTuple):
    model: Model
    data: Rows
    val_data: Rows
    batch: int
    epochs: int
    lrs: tuple[float, float]
    rules: tuple[Callable, Callable]  # gdjax's and optax's, from a rate and a momentum

    def settings(self, trial: int) -> Settings:
        rng = np.random.default_rng(trial)
        logs = (rng.uniform(np.log(low), np.log(high), SETTINGS) for low, high in (self.lrs, (0.01, 1)))
        lrs, gaps = (np.exp(column).astype(np.float32) for column in logs)
        return {"lr": lrs, "beta": 1 - gaps}

    def options(self) -> dict[str, Any]:
        return {"data": self.data, "val_data": self.val_data, "batch_size": self.batch, "epochs": self.epochs}


def split(rows: Rows, count: int) -> tuple[Rows, Rows]:
    return (rows[0][:count], rows[1][:count]), (rows[0][count:], rows[1][count:])


def digits_network() -> Search:
    return Search(models.dense(64, 32, 10), *models.digit_rows(), 32, 16, (1e-5, 1), ADAM)


def logistic_regression() -> Search:
    model = Model(lambda key: jnp.zeros(50), models.logistic_loss)
    return Search(model, *split(models.class_rows(10_192, 50, 2), 8192), 32, 16, (1e-5, 10), MOMENTUM)


def uneven_least_squares() -> Search:
    x, y = models.regression_rows(10_192, 40)
    rows = x * np.geomspace(0.03, 1, 40, dtype=np.float32), y
    model = Model(lambda key: jnp.zeros(40), models.squared_error)
    return Search(model, *split(rows, 8192), 16, 16, (1e-4, 3), MOMENTUM)


def wave_network() -> Search:
    def loss(p: Any, batch: Rows) -> jax.Array:
        hidden = jnp.tanh(jnp.tanh(batch[0] @ p["first"] + p["shift"]) @ p["second"])
        return jnp.mean(jnp.square(hidden @ p["out"] - batch[1]))

    x = normal(1, 1524, 2)
    y = (np.sin(3 * x[:, 0]) * np.cos(x[:, 1]) + 0.1 * normal(2, len(x)))[:, None]
    model = Model(lambda key: models.weights(key, first=(2, 24), shift=(24,), second=(24, 24), out=(24, 1)), loss)
    return Search(model, *split((x, y), 1024), 32, 48, (1e-4, 1), ADAM)


def matrix_completion(rows: int = 100, columns: int = 80, known: int = 4096, batch: int = 64) -> Search:
    def loss(p: Any, batch: Rows) -> jax.Array:
        fitted = jnp.sum(p["left"][batch[0][:, 0]] * p["right"][batch[0][:, 1]], axis=1)
        return jnp.mean(jnp.square(fitted - batch[1]))

    chosen = np.random.default_rng(0).permutation(rows * columns)[: known + 904]
    cells = np.array(np.divmod(chosen, columns), np.int32).T
    ratings = (normal(1, rows, 4) @ normal(2, 4, columns))[*cells.T] + 0.3 * normal(3, len(cells))
    model = Model(lambda key: models.weights(key, left=(rows, 6), right=(columns, 6)), loss)
    return Search(model, *split((cells, ratings), known), batch, 16, (1e-4, 1), ADAM)


def convolution() -> Search:
    return Search(models.convolutional(), *models.digit_rows(), 32, 16, (1e-5, 1), ADAM)


def attention() -> Search:
    return Search(models.attention(), *models.digit_rows(), 32, 16, (1e-4, 3), MOMENTUM)


def deep_network() -> Search:
    rows = split(models.class_rows(9216, 32, 10), 8192)
    return Search(models.dense(32, 96, 96, 10), *rows, 64, 16, (1e-5, 1), ADAM)


def recurrent_network() -> Search:
    """Reads a digit a line at a time."""

    def loss(p: Any, batch: Rows) -> jax.Array:
        def read(memory: jax.Array, line: jax.Array) -> tuple[jax.Array, None]:
            return jnp.tanh(line @ p["read"] + memory @ p["keep"]), None

        memory, _ = jax.lax.scan(read, jnp.zeros((len(batch[1]), 48)), batch[0].reshape(-1, 8, 8).swapaxes(0, 1))
        return models.cross_entropy(memory @ p["out"], batch[1])

    model = Model(lambda key: models.weights(key, read=(8, 48), keep=(48, 48), out=(48, 10)), loss)
    return Search(model, *models.digit_rows(), 32, 16, (1e-5, 1), ADAM)


def large_completion() -> Search:
    return matrix_completion(1500, 1000, 65_536, 512)


def _named(*builds: Callable[[], Search]) -> dict[str, Callable[[], Search]]:
    return {build.__name__.replace("_", "-"): build for build in builds}


# A full sweep of the first kind takes seconds, and of the second a blink.
SEARCHES = _named(convolution, attention, deep_network, recurrent_network, large_completion) | _named(
    digits_network, logistic_regression, uneven_least_squares, wave_network, matrix_completion
)
