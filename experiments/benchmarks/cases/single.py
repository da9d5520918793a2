"""One large run."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
from sklearn.linear_model import LogisticRegression, SGDRegressor

import gdjax as gd
from experiments import fashion_mnist as fashion_files
from experiments.benchmarks import models, peers
from experiments.benchmarks.case import Case, Peer, Unavailable
from experiments.benchmarks.cases.training import ADAM, trainer
from experiments.benchmarks.models import Model, Rows, normal, squared_error

PLAIN = gd.GradientDescent, optax.sgd


def one_epoch(about: str, model: Model, data: Rows, pair: Any, lr: float, batch: int, **check: Any) -> Case:
    data, key, shape = jax.device_put(data), jax.random.key(0), (len(data[1]), 1, batch)
    train = trainer(model, pair[1])

    def run(order: jax.Array, data: Rows) -> jax.Array:
        return train(lr, 0, order, data)[0]

    def drawn(key: jax.Array, data: Rows) -> jax.Array:
        return run(jax.random.randint(key, (1, shape[0] // batch, batch), 0, shape[0]), data)

    given, options = jax.jit(run), {"data": data, "batch_size": batch, "epochs": 1, "key": key, "record_every": 0}
    return Case(
        f"{about}: an epoch of {shape[0]:,} rows in batches of {batch}",
        lambda: gd.minimize(model.loss, model.init, pair[0](lr), **options),
        {
            "scan": peers.compiled(lambda key, data: run(peers.device_order(key, *shape), data), key, data),
            "scan, NumPy's shuffle": Peer(lambda: given(peers.host_order(0, *shape), data)),
            "scan, with replacement": peers.compiled(drawn, key, data),
        },
        steps=shape[0] // batch,
        **check,
    )


def linear(columns: int) -> Model:
    return Model(lambda key: jnp.zeros(columns), squared_error)


def minibatch_epoch() -> Case:
    return one_epoch("least squares on 80 columns", linear(80), models.regression_rows(1_600_000, 80), PLAIN, 3e-3, 64)


def one_row_sgd() -> Case:
    (x, y), lr = models.regression_rows(800_000, 50), 1e-4
    case = one_epoch("least squares on 50 columns", linear(50), (x, y), PLAIN, lr, 1)

    def scikit_learn() -> float:
        model = SGDRegressor(penalty=None, fit_intercept=False, learning_rate="constant", eta0=lr, random_state=0)
        return np.mean(np.square(x @ model.partial_fit(x, y).coef_ - y)) / 2

    case.peers["scikit-learn"] = Peer(scikit_learn)
    return case


def fashion_mnist() -> Case:
    try:
        data, widths = fashion_files.load()[0], (784, 256, 10)
    except FileNotFoundError as error:
        raise Unavailable(f"{fashion_files.FOLDER} is absent (Debian's dataset-fashion-mnist)") from error
    flops = models.dense_flops(widths, len(data[1]), 1)
    return one_epoch(
        "784-256-10 on Fashion-MNIST", models.dense(*widths), data, ADAM, 1e-3, 120, rtol=0.15, flops=flops
    )


def full_batch() -> Case:
    rows, columns, chunk, lr, steps = 600_000, 64, 2000, 0.3, 20
    data, start = jax.device_put(models.regression_rows(rows, columns)), np.zeros(columns, np.float32)

    def whole(data: Rows) -> jax.Array:
        return peers.for_steps(lambda w: squared_error(w, data), optax.sgd(lr), start, steps)

    def chunked(data: Rows) -> jax.Array:
        parts = jax.tree.map(lambda array: array.reshape(-1, chunk, *array.shape[1:]), data)

        def step(_: Any, weights: jax.Array) -> jax.Array:
            return weights - lr * jax.lax.map(lambda part: jax.grad(squared_error)(weights, part), parts).mean(axis=0)

        return squared_error(jax.lax.fori_loop(0, steps, step, start), data)

    options = {"data": data, "chunk_size": chunk, "steps": steps, "stop": (), "record_every": 0}
    return Case(
        f"least squares on {rows:,} x {columns}: {steps} full-batch steps, in chunks of {chunk:,}",
        lambda: gd.minimize(squared_error, start, gd.GradientDescent(lr), **options),
        {"fori_loop": peers.compiled(whole, data), "fori_loop, in chunks": peers.compiled(chunked, data)},
        steps=steps,
    )


def large_lbfgs() -> Case:
    rows, columns, penalty, tol, steps = 70_000, 300, 1e-4, 1e-4, 300
    x, y = models.class_rows(rows, columns, 2)
    x *= np.geomspace(0.2, 2, columns, dtype=np.float32)  # columns of unlike scales, as in real tables
    data, start = jax.device_put((x, y)), np.zeros(columns, np.float32)

    def loss(weights: jax.Array, data: Rows) -> jax.Array:
        return models.logistic_loss(weights, data) + penalty * jnp.sum(jnp.square(weights)) / 2

    def scikit_learn() -> jax.Array:
        model = LogisticRegression(C=1 / (penalty * rows), fit_intercept=False, tol=tol, max_iter=steps)
        return final(np.float32(model.fit(x, y).coef_[0]), data)

    def with_optimistix(data: Rows) -> jax.Array:
        return peers.optimistix_solve(lambda w: loss(w, data), optimistix.LBFGS(3e-3, 3e-3), start, steps)

    final, scipy_solve = jax.jit(loss), peers.scipy_lbfgs(loss, tol)
    # SciPy and scikit-learn test the largest entry of the gradient, so the others get the norm that goes with it.
    norm = tol * columns**0.5 / 3
    return Case(
        f"logistic regression on {rows:,} x {columns}: one fit by L-BFGS",
        lambda: gd.minimize(loss, start, data=data, stop=gd.GradNorm(norm), record_every=0),
        {
            "optax": peers.compiled(lambda data: peers.optax_lbfgs(lambda w: loss(w, data), start, norm, steps), data),
            "optimistix": peers.compiled(with_optimistix, data),
            "SciPy": Peer(lambda: scipy_solve(start, data)),
            "scikit-learn": Peer(scikit_learn),
        },
        rtol=0,
    )


def many_leaves() -> Case:
    groups, lr, steps = 100, 0.01, 4000
    x, y = normal(1, groups, 16, 8), normal(2, groups, 16)
    start = {f"group{i}": {"slopes": 0.1 * normal(i, 8), "intercept": np.float32(0)} for i in range(groups)}

    def loss(params: Any) -> jax.Array:
        slopes, intercepts = (jnp.stack([p[name] for p in params.values()]) for name in ("slopes", "intercept"))
        fitted = jnp.einsum("grc,gc->gr", x, slopes) + intercepts[:, None]
        return jnp.mean(jnp.square(fitted - y)) + jnp.var(slopes, axis=0).sum()

    def by_hand(optimizer: Any) -> Peer:
        return peers.compiled(lambda start: peers.for_steps(loss, optimizer, start, steps), start)

    return Case(
        f"a hierarchical regression with {2 * groups} small leaves: {steps:,} steps of Adam",
        lambda: gd.minimize(loss, start, gd.Adam(lr), steps=steps, stop=(), record_every=0),
        {"fori_loop": by_hand(optax.adam(lr)), "optax.flatten": by_hand(optax.flatten(optax.adam(lr)))},
        steps=steps,
    )


CASES = minibatch_epoch, one_row_sgd, fashion_mnist, full_batch, large_lbfgs, many_leaves
