"""Data and models that several benchmarks use."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

Rows = tuple[Any, Any]


class Model(NamedTuple):
    init: Callable[[jax.Array], Any]
    loss: Callable[[Any, Rows], jax.Array]


def normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def rates(low: float, high: float, count: int) -> np.ndarray:
    return np.geomspace(low, high, count, dtype=np.float32)


def regression_rows(rows: int, columns: int) -> Rows:
    x = normal(1, rows, columns)
    return x, x @ normal(2, columns) + 0.5 * normal(3, rows)


def class_rows(rows: int, columns: int, classes: int) -> Rows:
    """Labels from a linear teacher with noise, so that the classes overlap."""
    x = normal(1, rows, columns)
    scores = x @ normal(2, columns, classes) * columns**-0.5 + 0.5 * normal(3, rows, classes)
    return x, np.int32(scores.argmax(axis=1))


def digit_rows() -> tuple[Rows, Rows]:
    """scikit-learn's 8 x 8 digits: 1,536 to train on and 261 held out."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    x, y = np.float32(pixels / 16), np.int32(labels)
    return (x[:1536], y[:1536]), (x[1536:], y[1536:])


def squared_error(weights: jax.Array, batch: Rows) -> jax.Array:
    return jnp.mean(jnp.square(batch[0] @ weights - batch[1])) / 2


def logistic_loss(weights: jax.Array, batch: Rows) -> jax.Array:
    return jnp.mean(jax.nn.softplus((1 - 2 * batch[1]) * (batch[0] @ weights)))


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def weights(key: jax.Array, **shapes: tuple[int, ...]) -> dict[str, jax.Array]:
    pairs = zip(jax.random.split(key, len(shapes)), shapes.items())
    return {name: jax.random.normal(k, shape) * float(np.prod(shape[:-1])) ** -0.5 for k, (name, shape) in pairs}


def dense(*widths: int, activation: Callable = jax.nn.relu) -> Model:
    shapes = {f"w{layer}": shape for layer, shape in enumerate(itertools.pairwise(widths))}

    def init(key: jax.Array) -> dict[str, jax.Array]:
        return weights(key, **shapes) | {f"b{layer}": jnp.zeros(width) for layer, width in enumerate(widths[1:])}

    def loss(params: Any, batch: Rows) -> jax.Array:
        x = batch[0]
        for layer in range(len(shapes)):
            x = (activation(x) if layer else x) @ params[f"w{layer}"] + params[f"b{layer}"]
        return cross_entropy(x, batch[1])

    return Model(init, loss)


def dense_flops(widths: tuple[int, ...], rows: int, epochs: int) -> int:
    """In one run's products: training, which needs no gradient of the inputs, and the final loss."""
    sizes = [a * b for a, b in itertools.pairwise(widths)]
    return 2 * rows * (epochs * (3 * sum(sizes) - sizes[0]) + sum(sizes))


def convolutional() -> Model:
    """Two 3 x 3 convolutions on 8 x 8 images, the second with a stride of 2, and a dense layer."""

    def loss(params: Any, batch: Rows) -> jax.Array:
        x, layout = batch[0].reshape(-1, 8, 8, 1), ("NHWC", "HWIO", "NHWC")
        for name, stride in (("first", 1), ("second", 2)):
            x = jax.lax.conv_general_dilated(x, params[name], (stride, stride), "SAME", dimension_numbers=layout)
            x = jax.nn.relu(x)
        return cross_entropy(x.reshape(len(x), -1) @ params["out"], batch[1])

    return Model(lambda key: weights(key, first=(3, 3, 1, 8), second=(3, 3, 8, 16), out=(256, 10)), loss)


def attention(width: int = 32) -> Model:
    """One block of self-attention over the eight lines of an 8 x 8 image."""
    shapes = {"embed": (8, width), "place": (8, width), "qkv": (width, 3 * width), "mix": (width, width)}

    def loss(params: Any, batch: Rows) -> jax.Array:
        x = batch[0].reshape(-1, 8, 8) @ params["embed"] + params["place"]
        queries, keys, values = jnp.split(jax.nn.standardize(x) @ params["qkv"], 3, axis=-1)
        x += jax.nn.softmax(queries @ keys.mT * width**-0.5) @ values
        x += jax.nn.gelu(x @ params["mix"])
        return cross_entropy(x.mean(axis=1) @ params["out"], batch[1])

    return Model(lambda key: weights(key, **shapes, out=(width, 10)), loss)


def rosenbrock(x: jax.Array) -> jax.Array:
    return jnp.sum(jnp.square(1 - x[:-1]) + 100 * jnp.square(x[1:] - jnp.square(x[:-1])))


def camel(point: jax.Array) -> jax.Array:
    """The six-hump camel."""
    x, y = point
    return (4 - 2.1 * x**2 + x**4 / 3) * x**2 + x * y + 4 * (y**2 - 1) * y**2
