"""Mean losses of a linear model, as `loss(params, (x, y))`. `params` is a weight array `w`, or a pair `(w, b)`."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

from gdjax.problems.base import as_float
from gdjax.pytree import PyTree


def predict(params: PyTree, x: Any) -> Array:
    """x @ w + b. With one feature, x may be a vector and w a number."""
    paired = isinstance(params, tuple | list)
    if isinstance(params, dict) or (paired and len(params) != 2):
        raise TypeError(f"A linear model's params are an array w or a pair (w, b), but are {params!r:.100}.")
    w, b = params if paired else (params, 0)
    w = jnp.atleast_1d(as_float(w))
    x, b = jnp.asarray(x).astype(w.dtype), jnp.asarray(b).astype(w.dtype)
    table = x[:, None] if x.ndim == 1 else x
    if table.ndim != 2 or w.ndim > 2 or table.shape[1] != len(w):
        raise ValueError(f"x has shape {x.shape} and w has {w.shape}. x needs one column for each row of w.")
    if b.size != 1 and b.shape != w.shape[1:]:
        raise ValueError(f"b has shape {b.shape}, but w of shape {w.shape} needs {w.shape[1:]}.")
    return table @ w + b.reshape((1,) * (w.ndim - 1) + (-1,))


def squared_error(params: PyTree, batch: tuple[Any, Any]) -> Array:
    """Half the mean over rows of the squared residual, which is summed over the outputs if there are several."""
    predicted = predict(params, batch[0])
    targets = _paired(batch[1], predicted.shape).astype(predicted.dtype)
    return jnp.sum(optax.losses.l2_loss(predicted, targets)) / len(predicted)


def logistic_loss(params: PyTree, batch: tuple[Any, Any]) -> Array:
    """The mean cross-entropy of labels 0 and 1, or of probabilities. It is NaN for any other label, such as -1."""
    logits = predict(params, batch[0])
    labels = _paired(batch[1], logits.shape).astype(logits.dtype)
    each = optax.losses.sigmoid_binary_cross_entropy(logits, labels)
    return jnp.sum(jnp.where((labels >= 0) & (labels <= 1), each, jnp.nan)) / len(logits)


def softmax_loss(params: PyTree, batch: tuple[Any, Any]) -> Array:
    """The mean cross-entropy of integer labels, with one column of w a class. It is NaN for a label with no column."""
    logits = predict(params, batch[0])
    if logits.ndim != 2 or logits.shape[1] < 2:
        raise ValueError("softmax_loss needs w of shape (features, classes). For a single score use logistic_loss.")
    labels = _paired(batch[1], logits.shape[:1])
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"softmax_loss needs integer labels, but y has dtype {labels.dtype}.")
    each = optax.losses.softmax_cross_entropy_with_integer_labels(logits, labels)
    return jnp.mean(jnp.where(labels >= 0, each, jnp.nan))  # a negative index would count from the end


def _paired(y: Any, shape: tuple[int, ...]) -> Array:
    """`y` with this shape. A column against a vector would otherwise broadcast to every pair of rows."""
    y = jnp.asarray(y)
    if y.shape not in (shape, (*shape, 1)) and (*y.shape, 1) != shape:
        raise ValueError(f"y has shape {y.shape}, but the model needs targets of shape {shape}.")
    return y.reshape(shape)
