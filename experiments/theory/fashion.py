"""Five rules on Fashion-MNIST, each tuned by one sweep and then run beside its namesake in optax."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gdjax as gd
from experiments import fashion_mnist
from experiments.theory.lab import COLOURS, NEUTRAL, Lab
from experiments.theory.verdicts import Verdict, near, skipped

FLOAT64 = False
HIDDEN, BATCH, EPOCHS, WARMUP, SEEDS = 64, 128, 3, 50, 3
RULES = {  # ours, optax's, and the middle of the rates to try
    "minibatch": (gd.GradientDescent, optax.sgd, 0.5),
    "Momentum": (gd.Momentum, functools.partial(optax.sgd, momentum=0.9), 0.1),
    "RMSProp": (gd.RMSProp, optax.rmsprop, 5e-3),
    "Adam": (gd.Adam, optax.adam, 1e-2),
    "Lion": (gd.Lion, optax.lion, 1e-3),
}
FACTORS = 3.0 ** np.arange(-2, 3)


def init(key):
    first, second = jax.random.split(key)
    draw = jax.nn.initializers.lecun_normal()
    return (draw(first, (784, HIDDEN)), jnp.zeros(HIDDEN)), (draw(second, (HIDDEN, 10)), jnp.zeros(10))


def features(params, x):
    return jax.nn.relu(gd.problems.predict(params[0], x))


def loss(params, batch):
    return gd.problems.softmax_loss(params[1], (features(params, batch[0]), batch[1]))


def accuracy(params, batch):
    return jnp.mean(gd.problems.predict(params[1], features(params, batch[0])).argmax(axis=1) == batch[1])


def run(lab: Lab) -> Iterator[Verdict]:
    if lab.quick or not lab.fashion_mnist.is_dir():
        yield skipped(
            "Tuned rules beside optax on Fashion-MNIST", "quick mode" if lab.quick else "no --fashion-mnist folder"
        )
        return
    (x, y), (test_x, test_y) = fashion_mnist.load(lab.fashion_mnist)
    centre = x.mean(axis=0)
    train, val, test = (x[5000:] - centre, y[5000:]), (x[:5000] - centre, y[:5000]), (test_x - centre, test_y)
    steps = EPOCHS * -(-len(train[1]) // BATCH)
    common = {"data": train, "batch_size": BATCH, "epochs": EPOCHS, "key": lab.key, "record_every": 0}
    common |= {"seeds": SEEDS, "val_data": val, "metrics": {"accuracy": gd.Maximize(accuracy)}}
    score = jax.jit(jax.vmap(accuracy, (0, None)))

    with lab.figure("fashion", 2) as (tuning, final):
        for place, (name, (ours, theirs, middle)) in enumerate(RULES.items()):
            rates = middle * FACTORS
            # Tuning over seeds matters: the rate that wins on one seed may collapse on the next.
            tried = gd.sweep(loss, init, ours(gd.WarmupCosine(gd.Axis("lr", rates), steps, WARMUP)), **common)
            lr = float(tried.best_setting("accuracy", over="seed")["lr"])
            beside = gd.sweep(loss, init, theirs(optax.warmup_cosine_decay_schedule(0.0, lr, WARMUP, steps)), **common)
            mine, other = score(tried.sel(lr=lr).params, test), score(beside.params, test)
            claim = f"{name} at its best rate, {lr:.2g}: test accuracy beside optax's"
            yield near(claim, other.mean(), mine.mean(), within=0.005)

            means = [100 * tried.sel(lr=rate).metrics["accuracy"].mean() for rate in rates]
            tuning.semilogx(rates, means, "o-", ms=4, color=COLOURS[name], label=name)
            final.plot([place - 0.13] * SEEDS, 100 * mine, "o", color=COLOURS[name])
            final.plot([place + 0.13] * SEEDS, 100 * other, "s", color=COLOURS[name], mfc="none")
        tuning.set(xlabel="peak learning rate", ylabel="mean validation accuracy, %", ylim=(80, 90), title="Tuning")
        tuning.legend(ncols=2, loc="lower left")
        final.plot([], "o", color=NEUTRAL, label="gdjax")
        final.plot([], "s", color=NEUTRAL, mfc="none", label="optax")
        final.legend(loc="lower center")
        final.set_xticks(range(len(RULES)), RULES, fontsize=8.5)
        final.set(xlabel="rule", ylabel="test accuracy, %", title=f"{SEEDS} seeds at the best rate")
