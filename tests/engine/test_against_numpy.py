"""Losses and gradients of seeded random problems, small and large, in each layout, against float64 NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax.compile.options import COMPILER_OPTIONS, jit

pytestmark = pytest.mark.usefixtures("lenient")


def autoencoder(xp, p, x):
    hidden = x @ p[0]
    return xp.mean(((hidden / (1 + xp.exp(-hidden))) @ p[1] - x) ** 2)


def softmax(xp, p, x):
    logits = xp.tanh(x @ p[0]) @ p[1]
    logits = logits - logits.max(axis=1, keepdims=True)
    return xp.mean(xp.log(xp.exp(logits).sum(axis=1)) - logits[:, 0])


def waves(xp, p, x):
    return xp.mean((xp.sin(x * p[0][:, 0]) * p[1][0] + xp.cos(x @ p[0][:, 1])[:, None] - 1) ** 2)


def broadcast(xp, p, x):
    column = (x @ p[0][:, :1] + p[1][0, 0]) ** 2
    return xp.mean(xp.broadcast_to(column, (2, len(x), 64)))


def distances(xp, p, x):
    squares = ((x[:, None, :] - p[1][None, :4] - p[0].T[None, :4]) ** 2).mean(axis=2)
    return xp.mean(1 / (1 + squares))


def seven_axes(xp, p, x):
    blocks = (x * p[1][0] + p[0][:, 0]).reshape(-1, 1, 2, 2, 2, 2, x.shape[1] // 2)
    return xp.mean((blocks.sum(axis=3) - 1) ** 2)


def batched_products(xp, p, x):
    rows = (x @ p[0]).reshape(-1, 8, p[0].shape[1])
    return xp.mean(xp.tanh(rows @ rows.transpose(0, 2, 1) / 8) ** 2) + xp.mean(p[1] ** 2)


def convolution(xp, p, x):
    """3 by 3, on images of 4 by 2."""
    images, mix = x.reshape(-1, 4, 2, x.shape[1]), p[0]
    kernel = xp.arange(1, 10).reshape(3, 3, 1, 1) / 20 * mix
    if xp is jnp:
        found = jax.lax.conv_general_dilated(images, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
    else:
        padded = np.pad(images, [(0, 0), (1, 1), (1, 1), (0, 0)])
        found = sum(padded[:, i : i + 4, j : j + 2] @ kernel[i, j] for i in range(3) for j in range(3))
    return xp.mean(xp.tanh(found @ p[1]) ** 2)


LOSSES = [autoencoder, softmax, waves, broadcast, distances, seven_axes, batched_products, convolution]


def drawn(seed, large, runs):
    """Data, and each run's start."""
    rng = np.random.default_rng(seed)
    rows = 8 * rng.integers(*((1000, 1400) if large else (1, 4)))
    columns, hidden = 2 * rng.integers(*((40, 56) if large else (2, 4)), size=2)
    shapes = (columns, hidden), (hidden, columns)
    starts = [tuple(rng.standard_normal(s, np.float32) / np.float32(s[0] ** 0.5) for s in shapes) for _ in range(runs)]
    return rng.standard_normal((rows, columns), np.float32), starts


def assert_right(loss, x, start, result):
    """`result` is of one step of size 1 from `start`."""

    def exact(p):
        return loss(np, [np.asarray(a, float) for a in p], x.astype(float))

    np.testing.assert_allclose(result.history["loss"][0], exact(start), rtol=1e-4)
    np.testing.assert_allclose([result.loss, result.val_loss], exact(result.params), rtol=1e-4)
    gradient = [a.astype(float) - np.asarray(b) for a, b in zip(start, result.params)]
    norm, rng = np.sqrt(sum(np.sum(g**2) for g in gradient)), np.random.default_rng(0)
    for direction in [g / norm for g in gradient], [rng.standard_normal(g.shape) for g in gradient]:
        ends = (exact([a + h * d for a, d in zip(start, direction)]) for h in (1e-6, -1e-6))
        slope = sum(np.sum(g * d) for g, d in zip(gradient, direction))
        np.testing.assert_allclose(slope, np.subtract(*ends) / 2e-6, atol=2e-3 * norm)


@pytest.mark.parametrize(("large", "width"), [(False, 1), (False, 3), (False, 64), (True, None), (True, 3)])
@pytest.mark.parametrize("loss", LOSSES)
def test_one_step(loss, large, width):
    x, starts = drawn([LOSSES.index(loss), large, width or 0], large, runs=(width or 0) + 1)
    x = x[:800] if loss is convolution else x  # XLA's convolutions are slow inside a loop
    options = {"rule": gd.GradientDescent(1), "data": x, "val_data": x, "steps": 1, "stop": ()}
    if width is None:
        results = [gd.minimize(lambda p, x: loss(jnp, p, x), starts[0], **options)]
    else:
        results = gd.sweep(lambda p, x: loss(jnp, p, x), gd.Axis("start", starts), width=width, **options)
    for index in {0, len(starts) - 1}:
        assert_right(loss, x, starts[index], results[index])


def test_one_step_inside_a_jit_with_the_options():
    x, (start,) = drawn(0, True, runs=1)

    def solve(start, x):
        options = {"data": x, "val_data": x, "steps": 1, "stop": ()}
        return gd.minimize(lambda p, x: autoencoder(jnp, p, x), start, gd.GradientDescent(1), **options)

    assert_right(autoencoder, x, start, jax.jit(solve, compiler_options=COMPILER_OPTIONS)(start, x))


def test_a_large_maximum_keeps_a_nan():
    values = np.where(np.arange(2**20) == 54321, np.nan, 1).astype(np.float32)
    assert np.isnan(jit(jnp.max)(values))
    result = gd.minimize(lambda x: jnp.max(x * values), 1.0, gd.GradientDescent(0.1), steps=1)
    assert result.status == gd.Status.NONFINITE


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint8, np.int32, np.float16, jnp.bfloat16, np.complex64])
def test_a_product_of_any_dtype_with_the_run_axis_last(dtype):
    links, starts = np.random.default_rng(0).random((6, 3)) < 0.6, np.random.default_rng(1).normal(size=(100, 3))

    def loss(x):
        return jnp.sum((links.astype(dtype) @ (x > 0).astype(dtype)).real.astype(x.dtype)) * jnp.sum(x)

    runs = gd.sweep(loss, gd.Axis("start", starts), gd.GradientDescent(1), steps=1, width=64)
    counts = (starts > 0).astype(int) @ links.T
    wanted = (counts > 0 if dtype is bool else counts).sum(axis=1, keepdims=True)
    np.testing.assert_allclose(runs.params, starts - wanted, atol=1e-5)
