"""Measures what default pruning saves and what it loses, on random searches of 128 settings over five problems.

Each trial draws new settings, a new start and a new batch order. Optuna's successive halving gets the first trial's
settings and start and the same rungs, and drives a jitted optax loop. No one records a history.
Exits 1 if a goal is missed.
"""

from __future__ import annotations

import argparse
import functools
import statistics
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optuna

import gdjax as gd
from experiments.benchmarks import models, peers
from experiments.benchmarks.goals import Goal, judge, table
from experiments.benchmarks.instruments import describe, machine, timed
from experiments.benchmarks.models import Model, Rows, normal

SETTINGS, TOP, PIECES = 128, 4, 16  # the first rung is after one of 16 pieces of the budget
Settings = dict[str, np.ndarray]
ADAM, MOMENTUM = (gd.Adam, optax.adam), (gd.Momentum, optax.sgd)


class Search(NamedTuple):
    model: Model
    data: Rows
    val_data: Rows
    batch: int
    epochs: int
    lrs: tuple[float, float]
    rules: tuple[Callable, Callable]  # gdjax's and optax's, from a rate and a momentum

    def settings(self, trial: int) -> Settings:
        rng = np.random.default_rng(trial)
        lrs, gaps = (np.float32(np.exp(rng.uniform(*np.log(ends), SETTINGS))) for ends in (self.lrs, (0.01, 1)))
        return {"lr": lrs, "beta": 1 - gaps}


def split(rows: Rows, count: int) -> tuple[Rows, Rows]:
    return (rows[0][:count], rows[1][:count]), (rows[0][count:], rows[1][count:])


def digits_network() -> Search:
    return Search(models.dense(64, 32, 10), *models.digit_rows(), 32, 16, (1e-5, 1), ADAM)


def logistic_regression() -> Search:
    model = Model(lambda key: jnp.zeros(50), models.logistic_loss)
    return Search(model, *split(models.class_rows(10_192, 50, 2), 8192), 32, 16, (1e-5, 10), MOMENTUM)


def uneven_least_squares() -> Search:
    x, y = models.regression_rows(10_192, 40)
    rows = x * np.geomspace(0.03, 1, 40, dtype=np.float32), y
    model = Model(lambda key: jnp.zeros(40), models.squared_error)
    return Search(model, *split(rows, 8192), 16, 16, (1e-4, 3), MOMENTUM)


def wave_network() -> Search:
    def loss(p: Any, batch: Rows) -> jax.Array:
        hidden = jnp.tanh(jnp.tanh(batch[0] @ p["first"] + p["shift"]) @ p["second"])
        return jnp.mean(jnp.square(hidden @ p["out"] - batch[1]))

    x = normal(1, 1524, 2)
    y = (np.sin(3 * x[:, 0]) * np.cos(x[:, 1]) + 0.1 * normal(2, len(x)))[:, None]
    model = Model(lambda key: models.weights(key, first=(2, 24), shift=(24,), second=(24, 24), out=(24, 1)), loss)
    return Search(model, *split((x, y), 1024), 32, 48, (1e-4, 1), ADAM)


def matrix_completion() -> Search:
    def loss(p: Any, batch: Rows) -> jax.Array:
        fitted = jnp.sum(p["left"][batch[0][:, 0]] * p["right"][batch[0][:, 1]], axis=1)
        return jnp.mean(jnp.square(fitted - batch[1]))

    cells = np.int32(np.divmod(np.random.default_rng(0).permutation(100 * 80)[:5000], 80)).T
    ratings = (normal(1, 100, 4) @ normal(2, 4, 80))[*cells.T] + 0.3 * normal(3, len(cells))
    model = Model(lambda key: models.weights(key, left=(100, 6), right=(80, 6)), loss)
    return Search(model, *split((cells, ratings), 4096), 64, 16, (1e-4, 1), ADAM)


def with_gdjax(search: Search, trial: int, prune: gd.SuccessiveHalving | None) -> gd.Runs:
    key, axes = jax.random.key(trial), [gd.Axis(*pair, dim="setting") for pair in search.settings(trial).items()]
    options = {"data": search.data, "val_data": search.val_data, "batch_size": search.batch, "epochs": search.epochs}
    start, rule = search.model.init(key), search.rules[0](*axes)
    return gd.sweep(search.model.loss, start, rule, key=key, record_every=0, prune=prune, **options)


def with_optuna(search: Search, trial: int) -> Callable[[], tuple[int, float]]:
    """A call that returns the winning setting and the share of all steps that it took."""
    loss, settings, start = search.model.loss, search.settings(trial), search.model.init(jax.random.key(trial))
    first, validate = (start, search.rules[1](1.0, 0.0).init(start)), jax.jit(loss)

    @jax.jit
    def advance(carry: Any, lr: float, beta: float, order: jax.Array, data: Rows) -> Any:
        return peers.over_batches(loss, search.rules[1](lr, beta), carry, data, order)[0]

    def objective(orders: list[jax.Array], attempt: optuna.Trial) -> float:
        carry, setting = first, [column[attempt.number] for column in settings.values()]
        for done, order in enumerate(orders, 1):
            carry = advance(carry, *setting, order, search.data)
            if done.bit_count() == 1:  # a rung
                attempt.report(value := float(validate(carry[0], search.val_data)), done)
                if done < PIECES and attempt.should_prune():
                    raise optuna.TrialPruned
        return value

    def call() -> tuple[int, float]:
        order = peers.host_order(trial, len(search.data[1]), search.epochs, search.batch)
        orders = jax.device_put(list(order.reshape(PIECES, -1, search.batch)))
        pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2)
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0), pruner=pruner)
        study.optimize(functools.partial(objective, orders), n_trials=SETTINGS)
        return study.best_trial.number, sum(attempt.last_step for attempt in study.trials) / (PIECES * SETTINGS)

    return call


def scores(runs: gd.Runs) -> np.ndarray:
    finished = (runs.status == gd.Status.MAX_STEPS) & np.isfinite(runs.val_loss)
    return np.where(finished, runs.val_loss, np.inf)


class Figures(NamedTuple):
    ranks: list[int]  # of each trial's winner in the full sweep
    regret: float  # the most by which a winner's val_loss in the full sweep was above the best, in percent
    steps: float  # in percent of the full sweep's, which also stops runs that fail
    full: float
    pruned: float
    optuna: float
    optuna_rank: int
    optuna_steps: float


def measure(search: Search, trials: int, stretch: int) -> Figures:
    search = search._replace(epochs=stretch * search.epochs)
    search = search._replace(data=jax.device_put(search.data), val_data=jax.device_put(search.val_data))
    ranks, regrets, lines, tables = [], [], [], []
    for trial in (0, *range(trials)):  # the first pass compiles
        (full_seconds, full), (seconds, pruned) = (
            timed(functools.partial(with_gdjax, search, trial, prune)) for prune in (None, gd.SuccessiveHalving())
        )
        tables.append(scores(full))
        winner = tables[-1][scores(pruned).argmin()]
        ranks.append(1 + int(np.sum(tables[-1] < winner)))
        regrets.append(100 * (winner / tables[-1].min() - 1))
        lines.append((100 * pruned.steps.sum() / full.steps.sum(), full_seconds, seconds))
    theirs = with_optuna(search, 0)
    winner, share = theirs()
    rank = 1 + int(np.sum(tables[0] < tables[0][winner]))
    return Figures(ranks[1:], max(regrets), *np.median(lines[1:], axis=0), timed(theirs)[0], rank, 100 * share)


def goals(found: dict[str, Figures]) -> Iterator[Goal]:
    for name, row in found.items():
        yield Goal(f"{name}: steps", row.steps, most=20, unit="%")
        yield Goal(f"{name}: warm time", 100 * row.pruned / row.full, most=25, unit="%")
        kept = 100 * np.mean(np.less_equal(row.ranks, TOP))
        yield Goal(f"{name}: trials whose winner is in the top {TOP}", kept, 90, unit="%")
    ahead = statistics.geometric_mean(row.optuna / row.pruned for row in found.values())
    yield Goal("Against Optuna, in geometric mean", ahead, 10)


SEARCHES = {
    build.__name__.replace("_", "-"): build
    for build in (digits_network, logistic_regression, uneven_least_squares, wave_network, matrix_completion)
}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmarks.pruning", description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    parser.add_argument("--trials", type=int, default=10, help="of each problem")
    parser.add_argument("--stretch", type=int, default=1, help="multiplies every budget")
    options = parser.parse_args()
    if min(options.trials, options.stretch) < 1:
        parser.error("--trials and --stretch must be at least 1")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    found = {name: measure(SEARCHES[name](), options.trials, options.stretch) for name in options.problems}
    head = "Problem", "Full (s)", "Pruned (s)", "Winners' ranks", "Worst excess", "Optuna (s)", "Its steps", "Its rank"
    rows = [
        (name, f"{row.full:.2f}", f"{row.pruned:.3f}", " ".join(map(str, row.ranks)), f"{row.regret:.2g}%")
        + (f"{row.optuna:.2f}", f"{row.optuna_steps:.0f}%", str(row.optuna_rank))
        for name, row in found.items()
    ]
    print(describe(machine()), table(head, rows), sep="\n")
    return judge(goals(found))


if __name__ == "__main__":
    sys.exit(main())
