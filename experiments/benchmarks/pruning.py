"""Measures what default pruning saves and what it loses, on random searches of 128 settings over five problems.

Each trial draws new settings, a new start and a new batch order. Optuna's successive halving gets the first trial's
settings and start and the same cuts, and drives a jitted optax loop. No one records a history.
Regret is how far the winner's val_loss in the full sweep is above the best. To read it against, the seeds' spread is
the standard deviation of val_loss over other starts and batch orders, at the first trial's best setting.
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

SETTINGS, TOP, SEEDS = 128, 4, 8
PIECES = 16  # of the budget; every cut falls between two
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
        logs = (rng.uniform(np.log(low), np.log(high), SETTINGS) for low, high in (self.lrs, (0.01, 1)))
        lrs, gaps = (np.exp(column).astype(np.float32) for column in logs)
        return {"lr": lrs, "beta": 1 - gaps}

    def options(self) -> dict[str, Any]:
        return {"data": self.data, "val_data": self.val_data, "batch_size": self.batch, "epochs": self.epochs}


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

    cells = np.array(np.divmod(np.random.default_rng(0).permutation(100 * 80)[:5000], 80), np.int32).T
    ratings = (normal(1, 100, 4) @ normal(2, 4, 80))[*cells.T] + 0.3 * normal(3, len(cells))
    model = Model(lambda key: models.weights(key, left=(100, 6), right=(80, 6)), loss)
    return Search(model, *split((cells, ratings), 4096), 64, 16, (1e-4, 1), ADAM)


def with_gdjax(search: Search, trial: int, prune: gd.SuccessiveHalving | None) -> gd.Runs:
    key, axes = jax.random.key(trial), [gd.Axis(*pair, dim="setting") for pair in search.settings(trial).items()]
    start, rule = search.model.init(key), search.rules[0](*axes)
    return gd.sweep(search.model.loss, start, rule, key=key, record_every=0, prune=prune, **search.options())


def seed_spread(search: Search, trial: int, setting: int) -> float:
    """In percent of the mean."""
    rule = search.rules[0](*(column[setting] for column in search.settings(trial).values()))
    key = jax.random.key(trial)
    runs = gd.sweep(search.model.loss, search.model.init, rule, seeds=SEEDS, key=key, **search.options())
    losses = runs.metric("val_loss")
    return float(100 * np.std(losses, ddof=1) / np.mean(losses))


def with_optuna(search: Search, trial: int, first_cut: int) -> Callable[[], tuple[int, float]]:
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
            if done >= first_cut and done.bit_count() == 1:
                attempt.report(value := float(validate(carry[0], search.val_data)), done)
                if done < PIECES and attempt.should_prune():
                    raise optuna.TrialPruned
        return value

    def call() -> tuple[int, float]:
        order = peers.host_order(trial, len(search.data[1]), search.epochs, search.batch)
        orders = jax.device_put(list(order.reshape(PIECES, -1, search.batch)))
        pruner = optuna.pruners.SuccessiveHalvingPruner(min_resource=first_cut, reduction_factor=2)
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0), pruner=pruner)
        study.optimize(functools.partial(objective, orders), n_trials=SETTINGS)
        return study.best_trial.number, sum(attempt.last_step or 0 for attempt in study.trials) / (PIECES * SETTINGS)

    return call


def scores(runs: gd.Runs) -> np.ndarray:
    losses = runs.metric("val_loss")
    return np.where((runs.status == gd.Status.MAX_STEPS) & np.isfinite(losses), losses, np.inf)


class Figures(NamedTuple):
    ranks: list[int]  # of each trial's winner in the full sweep
    regrets: list[float]  # in percent of the best
    spread: float
    steps: float  # in percent of the full sweep's, which also stops runs that fail
    full: float
    pruned: float
    optuna: float
    optuna_rank: int
    optuna_steps: float


def measure(search: Search, trials: int, stretch: int, halving: gd.SuccessiveHalving) -> Figures:
    search = search._replace(epochs=stretch * search.epochs)
    search = search._replace(data=jax.device_put(search.data), val_data=jax.device_put(search.val_data))
    ranks, regrets, lines, tables = [], [], [], []
    for trial in (0, *range(trials)):  # the first pass compiles
        (full_seconds, full), (seconds, pruned) = (
            timed(functools.partial(with_gdjax, search, trial, prune)) for prune in (None, halving)
        )
        tables.append(scores(full))
        winner = tables[-1][scores(pruned).argmin()]
        ranks.append(1 + int(np.sum(tables[-1] < winner)))
        regrets.append(100 * (winner / tables[-1].min() - 1))
        lines.append((100 * pruned.steps.sum() / full.steps.sum(), full_seconds, seconds))
    theirs = with_optuna(search, 0, round(PIECES * halving.first))
    winner, share = theirs()
    rank = 1 + int(np.sum(tables[0] < tables[0][winner]))
    spread = seed_spread(search, 0, int(tables[0].argmin()))
    steps, full_seconds, seconds = np.median(lines[1:], axis=0)
    return Figures(ranks[1:], regrets[1:], spread, steps, full_seconds, seconds, timed(theirs)[0], rank, 100 * share)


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
    parser.add_argument("--first", type=float, choices=[1 / 16, 1 / 8, 1 / 4], default=gd.SuccessiveHalving().first)
    options = parser.parse_args()
    if min(options.trials, options.stretch) < 1:
        parser.error("--trials and --stretch must be at least 1")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    halving = gd.SuccessiveHalving(first=options.first)
    found = {name: measure(SEARCHES[name](), options.trials, options.stretch, halving) for name in options.problems}
    head = "Problem", "Full (s)", "Pruned (s)", "Winners' ranks", "Median regret", "Worst regret", "Seeds' spread"
    rows = [
        (name, f"{row.full:.2f}", f"{row.pruned:.3f}", " ".join(map(str, row.ranks)))
        + tuple(f"{share:.2g}%" for share in (np.median(row.regrets), max(row.regrets), row.spread))
        + (f"{row.optuna:.2f}", f"{row.optuna_steps:.0f}%", str(row.optuna_rank))
        for name, row in found.items()
    ]
    print(describe(machine()), table((*head, "Optuna (s)", "Its steps", "Its rank"), rows), sep="\n")
    return judge(goals(found))


if __name__ == "__main__":
    sys.exit(main())
