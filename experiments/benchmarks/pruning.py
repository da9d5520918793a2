"""Measures what default pruning saves and what it loses, on random searches of 128 settings over ten problems.

Each trial draws new settings, a new start and a new batch order. Optuna's successive halving gets the first trial's
settings and start, takes about as many steps, and drives a jitted optax loop. No one records a history.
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
import numpy as np
import optuna

import gdjax as gd
from experiments.benchmarks import peers
from experiments.benchmarks.goals import Goal, judge, table
from experiments.benchmarks.instruments import describe, machine, timed
from experiments.benchmarks.models import Rows
from experiments.benchmarks.searches import SEARCHES, SETTINGS, Search

TOP, SEEDS = 4, 8
PIECES = 16  # of the budget; Optuna cuts after 1, 2, 4 and 8 of them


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
            if done.bit_count() == 1:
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
    theirs = with_optuna(search, 0)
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


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmarks.pruning", description=__doc__)
    parser.add_argument("--problems", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    parser.add_argument("--trials", type=int, default=10, help="of each problem")
    parser.add_argument("--stretch", type=int, default=1, help="multiplies every budget")
    parser.add_argument("--share", type=float, default=gd.SuccessiveHalving().share, help="of the steps")
    options = parser.parse_args()
    if min(options.trials, options.stretch) < 1:
        parser.error("--trials and --stretch must be at least 1")
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    halving = gd.SuccessiveHalving(share=options.share)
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
