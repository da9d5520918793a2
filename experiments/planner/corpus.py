"""Losses generated from a grammar: a source of values, a few layers, and a reduction."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import gdjax as gd

FUNCTIONS = [jnp.tanh, jax.nn.relu, jax.nn.softplus, jnp.sin, lambda h: jnp.exp(-(h**2)), lambda h: h / (1 + h**2)]
MOST_ENTRIES = 2**15  # of one layer's output


@dataclasses.dataclass
class Builder:
    """Draws a loss's structure and constants, and hands out its parameters. The same seed draws the same loss."""

    rng: np.random.Generator
    params: dict[str, Any]
    reach: float  # the share of each size's range, on a log scale, that is used
    batch: int | None = None  # the rows of a minibatch, whose loss must also take any other number
    count: int = 0

    def size(self, least: int, most: int) -> int:
        return int(least * ((most + 1) / least) ** (self.reach * self.rng.random()))

    def pick(self, choices: list[Any]) -> Any:
        return choices[self.rng.integers(len(choices))]

    def constant(self, *shape: int) -> np.ndarray:
        return self.rng.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)

    def parameter(self, *shape: int) -> Any:
        self.count += 1
        return self.params.setdefault(f"p{self.count}", self.constant(*shape))

    def columns(self, h: Any, most: int) -> int:
        return self.size(2, max(2, min(most, MOST_ENTRIES * h.shape[-1] // self.entries(h))))

    def entries(self, h: Any) -> int:
        return h.size // len(h) * (self.batch or len(h))


def elementwise(b: Builder, h: Any) -> Any:
    return b.pick(FUNCTIONS)(h) * (h + 1) if b.rng.random() < 0.5 else b.pick(FUNCTIONS)(h)


def dense(b: Builder, h: Any) -> Any:
    columns = b.columns(h, 192)
    return b.pick(FUNCTIONS)(h @ b.parameter(h.shape[-1], columns) + b.parameter(columns))


def fixed_map(b: Builder, h: Any) -> Any:
    return h @ b.constant(h.shape[-1], b.columns(h, 256))


def pairwise(b: Builder, h: Any) -> Any:
    points = h.reshape(len(h), -1)[:48, :4]
    return lax.rsqrt(1 + jnp.sum((points[:, None] - points) ** 2, axis=-1))


def gram(b: Builder, h: Any) -> Any:
    rows = h.reshape(len(h), -1)[:64]
    return rows @ rows.T


def gathered(b: Builder, h: Any) -> Any:
    first, second = b.rng.integers(len(h), size=(2, min(3 * len(h), 600)))
    return h[first] - h[second]


def differenced(b: Builder, h: Any) -> Any:
    return h[1:] - h[:-1] ** 2 if len(h) > 2 else h


def normalized(b: Builder, h: Any) -> Any:
    return b.pick([jax.nn.log_softmax, jax.nn.standardize])(h, axis=int(b.rng.integers(h.ndim)))


def filtered(b: Builder, h: Any) -> Any:
    spectrum = jnp.fft.rfft(h)
    return jnp.fft.irfft(spectrum * b.constant(spectrum.shape[-1]).astype(np.complex64), h.shape[-1])


def modulus(b: Builder, h: Any) -> Any:
    mixed = lax.complex(h, h**2) @ b.constant(h.shape[-1], b.columns(h, 64)).astype(np.complex64)
    return mixed.real**2 + mixed.imag**2


def accumulated(b: Builder, h: Any) -> Any:
    return jnp.cumsum(h, axis=0) / len(h)


def recurrent(b: Builder, h: Any) -> Any:
    size = h.shape[-1]
    mixing = b.parameter(size, size) if size <= 64 and b.rng.random() < 0.6 else None

    def step(state: Any, _: None) -> tuple[Any, Any]:
        return (state := state + 0.1 * (state * (1 - state**2) if mixing is None else jnp.tanh(state @ mixing))), state

    return lax.scan(step, jnp.tanh(h), length=b.size(4, max(4, min(40, MOST_ENTRIES // b.entries(h)))))[1].mean(axis=0)


def convolved(b: Builder, h: Any) -> Any:
    kernel, layout = b.parameter(3, 1, b.size(2, 8)), ("NWC", "WIO", "NWC")
    return lax.conv_general_dilated(h.reshape(-1, h.shape[-1], 1), kernel, (1,), "SAME", None, None, layout).max(-1)


def linear_model(b: Builder, rows: Any) -> Any:
    return rows @ b.parameter(rows.shape[1]) + b.parameter(1)


def curve(b: Builder, rows: Any) -> Any:
    terms = b.parameter(b.size(1, 4), 2)
    return sum(height * b.pick(FUNCTIONS)(rate * rows[:, 0]) for height, rate in terms)


def network(b: Builder, rows: Any) -> Any:
    hidden = dense(b, rows) if b.rng.random() < 0.7 else rows
    return jax.nn.log_softmax(hidden @ b.parameter(hidden.shape[1], b.size(2, 32)))


LAYERS = [*[elementwise] * 3, *[dense] * 2, fixed_map, fixed_map, pairwise, gram, gathered, differenced, normalized]
LAYERS += [filtered, modulus, accumulated, recurrent, convolved]
BY_ROW = [elementwise, dense, dense, dense, fixed_map, recurrent]


def generated(seed: int) -> Callable[..., gd.Runs]:
    """A sweep of one generated loss, as a function of the number of runs and of `sweep`'s keywords."""
    outer = Builder(np.random.default_rng([seed, 0]), {}, 1)
    source = outer.pick(["none", "none", "none", "shared", "private", "batches", "batches"])
    model = outer.pick([network, network, linear_model] if source == "batches" else [linear_model, curve, network])
    batch, columns = outer.size(8, 256), 1 if model is curve else outer.size(2, 600 if source == "batches" else 30)
    batch = min(batch, MOST_ENTRIES // columns)
    searches = source != "batches" and outer.rng.random() < 0.25

    reach = outer.pick([0.5, 0.75, 1, 1])

    def loss(params: dict[str, Any], rows: Any = None) -> Any:
        b = Builder(np.random.default_rng([seed, 1]), params, reach, batch if source == "batches" else None)
        shape = b.pick([(b.size(2, 300),), (b.size(4, 100), b.size(2, 12))])
        h = b.parameter(*shape) if rows is None else model(b, rows)
        for _ in range(b.rng.integers(1, 4) if rows is None else b.rng.integers(3)):
            h = b.pick(LAYERS if b.batch is None else BY_ROW if h.ndim > 1 else [elementwise])(b, h)
        return jnp.mean((h - (0.5 if b.batch else b.constant(*h.shape))) ** 2)

    start: dict[str, Any] = {}
    jax.eval_shape(lambda: loss(start, None if source == "none" else jnp.zeros((batch, columns))))

    def sweep(runs: int, **options: Any) -> gd.Runs:
        rng, scales = np.random.default_rng(seed), np.linspace(0.9, 1.1, runs, dtype=np.float32)
        shape = {"private": (runs, batch), "batches": (8 * batch,)}.get(source, (batch,))
        data = rng.standard_normal((*shape, columns), np.float32)
        options |= {} if source == "none" else {"data": gd.Axis.stacked("run", data) if source == "private" else data}
        options |= {"batch_size": batch, "key": jax.random.key(0)} if source == "batches" else {}
        starts = gd.Axis.stacked("run", jax.tree.map(lambda leaf: np.multiply.outer(scales, leaf), start))
        rule = gd.LBFGS() if searches else gd.Adam(1e-4)
        return gd.sweep(loss, start if source == "private" else starts, rule, stop=(), record_every=0, **options)

    return sweep
