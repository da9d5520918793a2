"""Models trained by minibatches, over learning rates and seeds."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gdjax as gd
from experiments.benchmarks import models, peers
from experiments.benchmarks.case import Case, Peer
from experiments.benchmarks.models import Model, Rows, rates

ADAM, MOMENTUM = (gd.Adam, optax.adam), (gd.Momentum, lambda lr: optax.sgd(lr, momentum=0.9))
OTHER_DRAWS = 0.25  # how far final losses may differ when starts and batch orders do


def trainer(model: Model, optimizer_at: Any, watch: bool = False) -> Any:
    """A function that makes one run. If it is to `watch`, it also returns the two losses after each epoch."""

    def run(lr: jax.Array, seed: jax.Array, order: jax.Array, data: Rows, val_data: Rows | None = None) -> Any:
        optimizer, start = optimizer_at(lr), model.init(jax.random.key(seed))

        def epoch(carry: Any, order: jax.Array) -> Any:
            carry, losses = peers.over_batches(model.loss, optimizer, carry, data, order)
            return carry, (losses.mean(), model.loss(carry[0], val_data)) if watch else ()

        (params, _), curves = jax.lax.scan(epoch, (start, optimizer.init(start)), order)
        return model.loss(params, data), curves

    return run


def sweep_forms(run: Any, lrs: np.ndarray, seeds: int, epochs: int, batch: int, *data: Any) -> dict[str, Peer]:
    """The usual form shuffles in its program. The rest share NumPy's shuffle among the rates of a seed."""
    shape, chunk = (len(data[0][1]), epochs, batch), max(2, len(lrs) // 4)
    all_rates = jax.vmap(run, (0, None, None, *[None] * len(data)))

    def over_rates(width: int | None) -> Any:
        return lambda lrs, *rest: jax.lax.map(lambda lr: run(lr, *rest), lrs, batch_size=width)

    def one_seed(lrs: jax.Array, seed: jax.Array, *data: Any) -> Any:
        order = peers.device_order(jax.random.fold_in(jax.random.key(seed), 1), *shape)
        return all_rates(lrs, seed, order, *data)

    def by_seed(function: Any, arguments: Any) -> Peer:
        function = jax.jit(function)

        def call() -> list[jax.Array]:
            orders = [jnp.asarray(peers.host_order(seed, *shape)) for seed in range(seeds)]
            return [function(a, seed, order, *data)[0] for seed, order in enumerate(orders) for a in arguments]

        return Peer(call)

    everything = jax.jit(jax.vmap(one_seed, (None, 0, *[None] * len(data))))
    return {
        "vmap": Peer(lambda: everything(lrs, np.arange(seeds), *data)[0]),
        "vmap by seed": by_seed(all_rates, [lrs]),
        f"lax.map by {chunk}": by_seed(over_rates(chunk), [lrs]),
        "lax.map": by_seed(over_rates(None), [lrs]),
        "loop": by_seed(run, lrs),
    }


def rate_sweep(
    about: str,
    model: Model,
    data: Rows,
    lrs: np.ndarray,
    *,
    seeds: int,
    epochs: int,
    batch: int,
    pair: tuple[Any, Any] = ADAM,
    val_data: Rows | None = None,
    run_flops: int = 0,
) -> Case:
    data, val_data = jax.device_put((data, val_data))
    options = {"data": data, "batch_size": batch, "epochs": epochs, "seeds": seeds, "key": jax.random.key(0)}
    options |= {"val_data": val_data} if val_data else {"record_every": 0}
    runs = len(lrs) * seeds
    return Case(
        f"{about}: {len(lrs)} rates x {seeds} seeds, {epochs} epochs of {len(data[1]):,} rows in batches of {batch}",
        lambda: gd.sweep(model.loss, model.init, pair[0](gd.Axis("lr", lrs)), **options),
        sweep_forms(trainer(model, pair[1], watch=bool(val_data)), lrs, seeds, epochs, batch, data, val_data),
        steps=runs * epochs * len(data[1]) // batch,
        rtol=OTHER_DRAWS,
        atol=0.01,
        flops=runs * run_flops or None,
    )


def small_network() -> Case:
    widths, data = (64, 48, 10), models.digit_rows()[0]
    model, flops = models.dense(*widths, activation=jnp.tanh), models.dense_flops(widths, len(data[1]), 8)
    lrs = rates(2e-4, 2e-2, 12)
    return rate_sweep("64-48-10 on digits", model, data, lrs, seeds=3, epochs=8, batch=48, run_flops=flops)


def wide_network() -> Case:
    widths, data = (784, 128, 10), models.class_rows(12800, 784, 10)
    model, flops = models.dense(*widths), models.dense_flops(widths, len(data[1]), 1)
    return rate_sweep("784-128-10", model, data, rates(1e-4, 3e-3, 6), seeds=1, epochs=1, batch=128, run_flops=flops)


def convolution() -> Case:
    model, data = models.convolutional(), models.digit_rows()[0]
    return rate_sweep("two convolutions on digits", model, data, rates(5e-4, 1e-2, 4), seeds=2, epochs=2, batch=32)


def attention() -> Case:
    model, data = models.attention(), models.digit_rows()[0]
    return rate_sweep("self-attention on digits", model, data, rates(5e-4, 1e-2, 4), seeds=2, epochs=2, batch=32)


def logistic_rates() -> Case:
    model, data = Model(lambda key: jnp.zeros(200), models.logistic_loss), models.class_rows(64000, 200, 2)
    about, lrs = "logistic regression on 200 columns", rates(1e-4, 1e-1, 32)
    return rate_sweep(about, model, data, lrs, seeds=1, epochs=6, batch=64, pair=MOMENTUM)


def all_defaults() -> Case:
    about, (data, val_data) = "64-32-32-10 on digits, with val_data and every default", models.digit_rows()
    model, lrs = models.dense(64, 32, 32, 10), rates(3e-4, 1e-2, 8)
    return rate_sweep(about, model, data, lrs, seeds=3, epochs=10, batch=32, val_data=val_data)


CASES = small_network, wide_network, convolution, attention, logistic_rates, all_defaults
