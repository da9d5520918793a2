"""Which losses are split into chunks of rows, and that each split gives what one call on all the rows does."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import lax
from jax.flatten_util import ravel_pytree

from gdjax.analysis.flat_loss import FlatLoss
from tests.common import key

pytestmark = pytest.mark.usefixtures("lenient")

ROWS = 23
rng = np.random.default_rng(0)
DATA = {
    "x": rng.normal(size=(ROWS, 4)).astype(np.float32),
    "y": rng.normal(size=ROWS).astype(np.float32) + 3 * (np.arange(ROWS) < 6),
    "mask": np.float32(np.arange(ROWS) % 9 < 3) * (np.arange(ROWS) < 14),
    "label": rng.integers(3, size=ROWS),
    "tokens": rng.integers(4, size=(ROWS, 5)),
}
W = rng.normal(size=(4, 3)).astype(np.float32)


def errors(w, b):
    return (b["x"] @ w[:, 0] - b["y"]) ** 2


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def picked(w, b, arange):
    return -jnp.mean(jax.nn.log_softmax(b["x"] @ w)[arange(len(b["y"])), b["label"]])


def recurrent(w, b, per_step):
    def step(carry, tokens):
        hidden = jnp.tanh(carry[0] @ w[:3] + w[tokens])
        return (hidden, carry[1] + per_step(hidden**2)), per_step(hidden)

    (hidden, total), each = lax.scan(step, (jnp.zeros((len(b["y"]), 3)), 0.0), b["tokens"].T)
    return jnp.mean(hidden) + jnp.sqrt(total) + each.sum()


def flattened(w, b, order):
    logits, targets = order(w[b["tokens"]]).reshape(-1, 3), order(b["tokens"] % 3).ravel()
    return jnp.sum(cross_entropy(logits, targets) * (targets > 0)) / jnp.sum(targets > 0)


def attention(w, b):
    q = jax.nn.standardize(w[b["tokens"]])[:, :, None]
    return jnp.mean(jax.nn.gelu(jax.nn.dot_product_attention(q, q, q, is_causal=True)))


def convolution(w, b):
    images = jnp.pad(b["x"][:, :, None, None] * b["x"][:, None, :, None], ((0, 0), (1, 1), (0, 2), (0, 0)))
    layout = "NHWC", "HWIO", "NHWC"
    features = lax.conv_general_dilated(images, w.reshape(2, 2, 1, 3), (1, 1), "SAME", dimension_numbers=layout)
    pooled = linen.avg_pool(jax.nn.relu(features), (2, 2), (2, 2))
    return cross_entropy(pooled.reshape(len(pooled), -1)[:, ::9], b["label"]).mean()


def gaussian(w, b):
    covariance = w @ w.T + jnp.eye(4)
    density = jax.scipy.stats.multivariate_normal.logpdf(b["x"], w[:, 0], covariance)
    return jnp.mean(jnp.sum(b["x"].T * jnp.linalg.solve(covariance, b["x"].T), 0) - density)


def by_class(w, b):
    counts = jnp.bincount(b["label"], length=3)
    return jnp.mean(jax.ops.segment_sum(errors(w, b), b["label"], 3) / counts)


def with_backward(backward):
    identity = jax.custom_vjp(lambda a: a)
    identity.defvjp(lambda a: (a, None), lambda _, g: (backward(g),))
    return identity


def custom_mean(a):
    mean = jax.custom_vjp(lambda a: jnp.mean(a))
    mean.defvjp(lambda a: (jnp.mean(a), a), lambda a, g: (jnp.full_like(a, g / len(a)),))
    return mean(a)


SPLIT = {
    "mean and regularizer": lambda w, b: errors(w, b).mean() + jnp.sum(w**2),
    "masked": lambda w, b: jnp.sum(b["mask"] * errors(w, b)) / jnp.maximum(b["mask"].sum(), 1),
    "where": lambda w, b: jnp.mean(errors(w, b), where=b["mask"] > 0),
    "nanmean": lambda w, b: jnp.nanmean(errors(w, b) + jnp.where(b["mask"] > 0, 0, jnp.nan)),
    "average": lambda w, b: jnp.average(errors(w, b), weights=jnp.array([1.0, 5, 20])[b["label"]]),
    "by a product": lambda w, b: b["mask"] @ errors(w, b) / b["mask"].sum(),
    "normalized weights": lambda w, b: jnp.sum(b["mask"] / b["mask"].sum() * errors(w, b)),
    "root": lambda w, b: jnp.sqrt(errors(w, b).mean()),
    "learned variance": lambda w, b: errors(w, b).mean() * jnp.exp(-w[0, 1]) + w[0, 1],
    "mean and log": lambda w, b: errors(w, b).mean() + jnp.log(jnp.mean(abs(b["x"] @ w), 0)).sum(),
    "count in each row": lambda w, b: jnp.mean(jnp.tanh(errors(w, b) + jnp.sum(w**2) / len(b["y"]))),
    "count less one": lambda w, b: errors(w, b).sum() / (len(b["y"]) - 1),
    "variance": lambda w, b: jnp.var(errors(w, b)),
    "relative to the largest": lambda w, b: jnp.mean(jnp.exp(errors(w, b) - errors(w, b).max())),
    "tables": lambda w, b: jnp.mean(jnp.interp(b["y"], jnp.arange(4.0), w[:, 0]) * jnp.polyval(w[:, 1], b["y"])),
    "tiled": lambda w, b: jnp.mean(jnp.concatenate([jnp.tile(w[:1], (len(b["y"]), 1)), b["x"]], 1) ** 2),
    "columns in turn": lambda w, b: lax.fori_loop(0, 3, lambda i, h: h.at[:, i].mul(h[:, i - 1]), b["x"] @ w).mean(),
    "extremes": lambda w, b: errors(w, b).max() - (b["x"] @ w).min(0).sum() + jnp.any(b["y"] > 3),
    "by class": by_class,
    "arange": lambda w, b: picked(w, b, jnp.arange),
    "NumPy's arange": lambda w, b: picked(w, b, np.arange),
    "one-hot by index": lambda w, b: jnp.mean(
        b["x"] @ w * jnp.zeros((len(b["y"]), 3)).at[jnp.arange(len(b["y"])), b["label"]].set(1)
    ),
    "a column of ones": lambda w, b: jnp.mean((jnp.c_[np.ones(len(b["y"])), b["x"][:, 1:]] @ w) ** 2),
    "vmap": lambda w, b: jax.vmap(lambda x, i: jnp.sort(x @ w)[i] + jnp.cumsum(x)[2])(b["x"], b["label"]).mean(),
    "map": lambda w, b: lax.map(lambda x: jnp.sum((x @ w) ** 2), b["x"]).mean(),
    "gradient inside": lambda w, b: jnp.mean(jax.vmap(jax.grad(lambda x: jnp.tanh(x @ w).sum()))(b["x"]) ** 2),
    "cond": lambda w, b: lax.cond(w[0, 0] > 0, lambda: errors(w, b).mean(), lambda: w.sum()),
    "checkpoint": jax.checkpoint(lambda w, b: errors(w, b).mean() + jnp.sum(w**2)),
    "recurrent": lambda w, b: recurrent(w, b, jnp.mean),
    "tokens": lambda w, b: flattened(w, b, lambda a: a),
    "time first": lambda w, b: flattened(w, b, lambda a: a.swapaxes(0, 1)),
    "attention": attention,
    "convolution": convolution,
    "gaussian": gaussian,
    "spectrum": lambda w, b: jnp.mean(abs(jnp.fft.rfft(b["x"] * w[:, 0])) ** 2),
    "clipped cotangents": lambda w, b: with_backward(lambda g: jnp.clip(g, 0, 0.01))(errors(w, b)).mean() ** 2,
    "straight through": lambda w, b: errors(with_backward(lambda g: 2 * g)(w), b).mean(),
    "custom mean": lambda w, b: custom_mean(errors(w, b)),
}
WHOLE = {
    "top_k": lambda w, b: lax.top_k(errors(w, b), 2)[0].mean(),
    "median": lambda w, b: jnp.median(errors(w, b)),
    "cumsum": lambda w, b: jnp.cumsum(errors(w, b)).mean(),
    "pairs": lambda w, b: jnp.mean((errors(w, b)[:, None] - b["y"]) ** 2),
    "differences": lambda w, b: jnp.mean(jnp.diff(errors(w, b)) ** 2),
    "roll": lambda w, b: jnp.mean(jnp.roll(errors(w, b), 1) * b["y"]),
    "reversed": lambda w, b: jnp.mean(errors(w, b)[::-1] * b["y"]),
    "shifted": lambda w, b: jnp.mean(lax.pad(errors(w, b), 0.0, [(1, -1, 0)]) * b["y"]),
    "first row": lambda w, b: errors(w, b).mean() + errors(w, b)[0],
    "all but the first": lambda w, b: errors(w, b).at[0].set(0).mean(),
    "another row": lambda w, b: errors(w, b)[b["label"]].mean(),
    "position": lambda w, b: jnp.mean(errors(w, b) * 0.9 ** jnp.arange(len(b["y"]))),
    "position in NumPy": lambda w, b: jnp.mean(errors(w, b) * np.linspace(0, 1, len(b["y"]))),
    "a weight for each position": lambda w, b: jnp.mean(errors(w, b) * jnp.tile(w.ravel(), 2)[: len(b["y"])]),
    "tiled along the rows": lambda w, b: jnp.mean(jnp.tile(w[0], len(b["y"])).reshape(3, -1) * b["y"]),
    "position as an index": lambda w, b: jnp.mean(errors(w, b) * w.ravel()[jnp.arange(len(b["y"]))]),
    "reshaped for transposed": lambda w, b: jnp.mean((b["x"] @ w).reshape(3, -1) * b["y"]),
    "two orders": lambda w, b: jnp.mean((b["x"] @ w).T.ravel() * b["x"][:, :3].ravel()),
    "smoothed": lambda w, b: jnp.mean(jnp.convolve(errors(w, b), jnp.ones(2), "same") ** 2),
    "carried": lambda w, b: lax.scan(lambda c, e: (c / 2 + e,) * 2, 0.0, errors(w, b))[1].mean(),
    "a maximum in a loop": lambda w, b: recurrent(w, b, jnp.max),
    "a root in a loop": lambda w, b: recurrent(w, b, lambda a: jnp.sqrt(jnp.mean(a**2))),
    "a branch on the count": lambda w, b: errors(w, b).mean() if len(b["y"]) > 10 else jnp.sin(errors(w, b)).mean(),
    "a power by the count": lambda w, b: jnp.mean(jnp.tanh(errors(w, b)) ** len(b["y"])),
    "a fixed key": lambda w, b: jnp.mean(errors(w, b) * jax.random.uniform(key(), b["y"].shape)),
    "normalized cotangents": lambda w, b: with_backward(lambda g: g / jnp.linalg.norm(g))(errors(w, b)).mean(),
    "clipped gradient": lambda w, b: errors(with_backward(lambda g: jnp.clip(g, -1, 1))(w), b).mean(),
}


def assert_split_is_exact(loss, params, chunk, data=DATA):
    flat = FlatLoss.of(loss, params, data, {"chunk_size": chunk})
    value, grad = flat.evaluate(flat.x)
    wanted, slope = eqx.filter_jit(eqx.filter_value_and_grad(loss))(
        jax.tree.map(lambda a: jnp.asarray(a) if isinstance(a, np.ndarray) else a, params), data
    )
    np.testing.assert_allclose(value, wanted, rtol=1e-4)
    np.testing.assert_allclose(grad, ravel_pytree(slope)[0], rtol=1e-3, atol=1e-4 * abs(grad).max())


@pytest.mark.parametrize("name", SPLIT)
def test_a_split_loss_has_the_value_and_gradient_of_one_call(name):
    assert_split_is_exact(SPLIT[name], W, 11)  # which leaves a chunk of one row


@pytest.mark.parametrize("chunk", [1, 3, 4, 22])
def test_any_size_of_chunk(chunk):
    assert_split_is_exact(SPLIT["tokens"], W, chunk)
    assert_split_is_exact(SPLIT["root"], W, 1, jax.tree.map(lambda a: a[:2], DATA))


@pytest.mark.parametrize("name", WHOLE)
def test_a_loss_that_couples_its_rows_is_not_split(name):
    with pytest.raises(ValueError, match="chunk_size would change its gradient"):
        FlatLoss.of(WHOLE[name], W, DATA, {"chunk_size": 6})


class Network(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        x = linen.LayerNorm()(linen.Embed(4, 4)(tokens))
        x = x + linen.MultiHeadDotProductAttention(2)(x, mask=linen.make_causal_mask(tokens))
        x = linen.max_pool(linen.GroupNorm(2)(linen.Conv(4, (3,))(x)), (2,))
        return linen.Dense(3)(linen.RNN(linen.LSTMCell(3))(x)[:, -1])


def test_a_flax_model_is_split():
    params = jax.jit(Network().init)(key(), DATA["tokens"])
    assert_split_is_exact(lambda p, b: cross_entropy(Network().apply(p, b["tokens"]), b["label"]).mean(), params, 8)


def test_an_equinox_model_is_split():
    def loss(model, b):
        def one(x):
            hidden = lax.scan(lambda h, v: (model[0](v[None], h), None), jnp.zeros(3), x)[0]
            return model[2](model[1](hidden[None]).ravel())

        return optax.huber_loss(jax.vmap(one)(b["x"])[:, 0], b["y"]).mean()

    model = eqx.nn.GRUCell(1, 3, key=key()), eqx.nn.Conv1d(1, 2, 2, key=key()), eqx.nn.MLP(4, 1, 5, 1, key=key())
    assert_split_is_exact(loss, model, 8)
