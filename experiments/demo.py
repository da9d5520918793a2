"""Picks an optimizer and a learning rate for a small network, then finds every minimum of a function."""

from pathlib import Path

import jax
import jax.numpy as jnp
import optax
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import gdjax as gd

FIGURE = Path("out/loss-against-rate.png")


def draw_network(key):
    first, second = jax.random.split(key)
    hidden, out = jax.random.normal(first, (64, 48)) / 8, jax.random.normal(second, (48, 10)) / 7
    return {"hidden": hidden, "hidden_bias": jnp.zeros(48), "out": out, "out_bias": jnp.zeros(10)}


def logits(params, pixels):
    return jax.nn.relu(pixels @ params["hidden"] + params["hidden_bias"]) @ params["out"] + params["out_bias"]


def loss(params, batch):
    return optax.softmax_cross_entropy_with_integer_labels(logits(params, batch[0]), batch[1]).mean()


def accuracy(params, batch):
    return jnp.mean(logits(params, batch[0]).argmax(axis=1) == batch[1])


def split(data, rows):
    x, held_x, y, held_y = train_test_split(*data, test_size=rows, stratify=data[1], random_state=0)
    return (x, y), (held_x, held_y)


def tune_a_network(key):
    pixels, labels = load_digits(return_X_y=True)
    rest, test = split((pixels / 16, labels), 357)
    train, val = split(rest, 256)

    lr = gd.Axis("lr", jnp.logspace(-3.5, 1, 16))
    rules = gd.Axis("rule", [gd.GradientDescent(lr), gd.Momentum(lr), gd.Nesterov(lr), gd.RMSProp(lr), gd.Adam(lr)])
    runs = gd.sweep(
        loss, draw_network, rules, data=train, val_data=val, batch_size=32, epochs=30, seeds=3, key=key, progress=True
    )
    print(runs)

    best = runs.sel(**runs.best_setting())
    score = sum(accuracy(run.params, test) for run in best) / len(best)
    print(f"Held-out accuracy of the best setting, on {len(test[1])} digits that chose nothing: {score:.1%}")

    figure = Figure(layout="constrained")
    gd.plot.against(runs, "lr", by="rule", ax=figure.subplots())
    FIGURE.parent.mkdir(exist_ok=True)
    figure.savefig(FIGURE, dpi=150)
    print(f"Saved {FIGURE}")


def himmelblau(p):
    return (p[0] ** 2 + p[1] - 11) ** 2 + (p[0] + p[1] ** 2 - 7) ** 2


def find_every_minimum(key):
    runs = gd.sweep(himmelblau, lambda key: jax.random.uniform(key, (2,), minval=-5, maxval=5), seeds=1000, key=key)
    print(runs.minima())


if __name__ == "__main__":
    gd.use_cache()
    print("Five rules x 16 learning rates x 3 seeds, on scikit-learn's digits")
    tune_a_network(jax.random.key(0))
    print("\nHimmelblau's function, from 1,000 random starts")
    find_every_minimum(jax.random.key(1))
