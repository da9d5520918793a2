"""A convolutional network with batch normalization and dropout on Fashion-MNIST: a sweep against a plain optax loop.

Run as `python -m experiments.batch_norm`. The network is written three times, in Flax NNX, Flax linen and Equinox.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gdjax as gd
from experiments import fashion_mnist

CHANNELS, CLASSES, BATCH_SIZE, RATES = (8, 16), 10, 100, (1e-3, 3e-3, 1e-2)
MOMENTUM = 0.9  # of the running statistics


class Network(NamedTuple):
    params: Any
    state: Any
    apply: Callable[..., Any]  # (params, state, images, key, train) -> (logits, state)
    module: Any = None  # in NNX, the object that holds both


def in_linen(side: int, dropout: float) -> Network:
    from flax import linen as nn

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x: jax.Array, train: bool) -> jax.Array:
            for channels in CHANNELS:
                x = nn.Conv(channels, (3, 3), 2, use_bias=False)(x)
                x = nn.relu(nn.BatchNorm(not train, momentum=MOMENTUM)(x))
            return nn.Dense(CLASSES)(nn.Dropout(dropout, deterministic=not train)(x.reshape(len(x), -1)))

    def apply(params: Any, state: Any, x: jax.Array, key: jax.Array, train: bool) -> Any:
        return Net().apply({"params": params, **state}, x, train, rngs={"dropout": key}, mutable=["batch_stats"])

    variables = jax.jit(lambda: Net().init(jax.random.key(0), jnp.zeros((1, side, side, 1)), False))()
    return Network(variables.pop("params"), variables, apply)


def in_nnx(side: int, dropout: float) -> Network:
    from flax import nnx

    class Net(nnx.Module):
        def __init__(self, rngs: nnx.Rngs) -> None:
            sizes = zip((1, *CHANNELS), CHANNELS)
            self.convs = nnx.List(nnx.Conv(*pair, (3, 3), 2, use_bias=False, rngs=rngs) for pair in sizes)
            self.norms = nnx.List(nnx.BatchNorm(channels, momentum=MOMENTUM, rngs=rngs) for channels in CHANNELS)
            self.dropout = nnx.Dropout(dropout, rngs=rngs)
            self.dense = nnx.Linear(CHANNELS[-1] * (side // 4) ** 2, CLASSES, rngs=rngs)

        def __call__(self, x: jax.Array, train: bool) -> jax.Array:
            for conv, norm in zip(self.convs, self.norms):
                x = nnx.relu(norm(conv(x), use_running_average=not train))
            return self.dense(self.dropout(x.reshape(len(x), -1), deterministic=not train))

    module = nnx.jit(lambda: Net(nnx.Rngs(0)))()
    graph, params, state = nnx.split(module, nnx.Param, ...)

    def apply(params: Any, state: Any, x: jax.Array, key: jax.Array, train: bool) -> Any:
        model = nnx.merge(graph, params, state, copy=True)
        return model(x, train), nnx.split(model, nnx.Param, ...)[2]

    return Network(params, state, apply, module)


def in_equinox(side: int, dropout: float) -> Network:
    import equinox as eqx

    def make(key: jax.Array) -> eqx.nn.Sequential:
        keys, layers = jax.random.split(key, 3), []
        for *pair, key in zip((1, *CHANNELS), CHANNELS, keys):
            layers.append(eqx.nn.Conv2d(*pair, 3, 2, 1, use_bias=False, key=key))
            layers += [eqx.nn.BatchNorm(pair[1], "rows", momentum=MOMENTUM, mode="batch"), eqx.nn.Lambda(jax.nn.relu)]
        dense = eqx.nn.Linear(CHANNELS[-1] * (side // 4) ** 2, CLASSES, key=keys[-1])
        return eqx.nn.Sequential([*layers, eqx.nn.Lambda(jnp.ravel), eqx.nn.Dropout(dropout), dense])

    model, state = eqx.nn.make_with_state(make)(jax.random.key(0))
    params, rest = eqx.partition(model, eqx.is_inexact_array)

    def apply(params: Any, state: Any, x: jax.Array, key: jax.Array, train: bool) -> Any:
        model = eqx.nn.inference_mode(eqx.combine(params, rest), not train)
        each = jax.vmap(lambda x, key: model(x, state, key=key), out_axes=(0, None), axis_name="rows")
        return each(jnp.moveaxis(x, -1, 1), jax.random.split(key, len(x)))

    return Network(params, state, apply)


LIBRARIES = {"nnx": in_nnx, "linen": in_linen, "equinox": in_equinox}


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def accuracy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.mean(logits.argmax(-1) == labels)


def swept(network: Network, rule: gd.Rule, **options: Any) -> gd.Runs:
    options |= {"args": {"train": True}, "eval_args": {"train": False}, "key": jax.random.key(1)}
    if network.module is not None:
        metrics = {"accuracy": gd.Maximize(lambda model, batch: accuracy(model(batch[0], False), batch[1]))}

        def module_loss(model: Any, batch: Any, train: bool) -> jax.Array:
            return cross_entropy(model(batch[0], train), batch[1])

        return gd.sweep(module_loss, network.module, rule, metrics=metrics, **options)

    def loss(params: Any, state: Any, batch: Any, key: jax.Array, train: bool) -> Any:
        logits, state = network.apply(params, state, batch[0], key, train)
        return cross_entropy(logits, batch[1]), state

    def metric(params: Any, state: Any, batch: Any, key: jax.Array) -> jax.Array:
        return accuracy(network.apply(params, state, batch[0], key, False)[0], batch[1])

    options |= {"model_state": network.state, "has_key": True, "metrics": {"accuracy": gd.Maximize(metric)}}
    return gd.sweep(loss, network.params, rule, **options)


def plain_loop(network: Network, optimizer: Callable[[Any], Any]) -> Callable[..., Any]:
    """A function from a rate and some batches to the parameters and the model's state after them."""

    @jax.jit
    def step(lr: float, params: Any, state: Any, memory: Any, batch: Any, count: int) -> Any:
        def loss(params: Any) -> Any:
            logits, new = network.apply(params, state, batch[0], jax.random.fold_in(jax.random.key(2), count), True)
            return cross_entropy(logits, batch[1]), new

        grad, state = jax.grad(loss, has_aux=True)(params)
        updates, memory = optimizer(lr).update(grad, memory)
        return optax.apply_updates(params, updates), state, memory

    def train(lr: float, batches: Any) -> Any:
        carry = network.params, network.state, optimizer(lr).init(network.params)
        for count, batch in enumerate(batches):
            carry = step(lr, *carry, batch, count)
        return carry[:2]

    return train


def compare(name: str, data: Any, test: Any, epochs: int) -> None:
    network, rng = LIBRARIES[name](28, 0.2), np.random.default_rng(0)
    steps = epochs * len(data[1]) // BATCH_SIZE
    train = plain_loop(network, lambda lr: optax.adam(optax.cosine_decay_schedule(lr, steps)))

    @jax.jit
    def measured(model: Any, x: jax.Array, y: jax.Array) -> jax.Array:
        logits, _ = network.apply(*model, x, jax.random.key(0), False)
        return jnp.stack([cross_entropy(logits, y), accuracy(logits, y)])

    def score(model: Any) -> float:
        """The test accuracy. Like the sweep, it also finds the loss on both sets."""
        batches = [zip(*(np.split(array, len(array) // 500) for array in rows)) for rows in (data, test)]
        return [np.mean([measured(model, *batch) for batch in each], axis=0) for each in batches][1][1]

    def by_hand() -> list[float]:
        order = np.concatenate([rng.permutation(len(data[1])) for _ in range(epochs)]).reshape(-1, BATCH_SIZE)
        return [score(train(lr, ((data[0][rows], data[1][rows]) for rows in order))) for lr in RATES]

    def by_gdjax() -> Any:
        rule = gd.Adam(gd.WarmupCosine(gd.Axis("lr", RATES), warmup=0))
        options = {"data": data, "val_data": test, "batch_size": BATCH_SIZE, "epochs": epochs, "record_every": 0}
        return swept(network, rule, **options).metrics["accuracy"]

    for form in (by_hand, by_gdjax):
        seconds = []
        for _ in range(2):  # the first call compiles
            started = time.perf_counter()
            found = form()
            seconds.append(time.perf_counter() - started)
        print(f"{name:8} {form.__name__:9} accuracy {np.round(found, 3)}, seconds {np.round(seconds, 1)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("libraries", nargs="*", default=LIBRARIES)
    parser.add_argument("--folder", default=fashion_mnist.FOLDER)
    parser.add_argument("--rows", type=int, default=12_000)
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    data, test = ((x.reshape(-1, 28, 28, 1), y) for x, y in fashion_mnist.load(options.folder))
    for name in options.libraries:
        compare(name, (data[0][: options.rows], data[1][: options.rows]), test, options.epochs)


if __name__ == "__main__":
    main()
