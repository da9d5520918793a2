"""Measures what gdjax costs beyond the steps themselves, and how that grows. Exits 1 if a goal is missed."""

from __future__ import annotations

import argparse
import contextlib
import functools
import io
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix

import gdjax as gd
from experiments.benchmarks import models
from experiments.benchmarks.goals import Goal, judge
from experiments.benchmarks.instruments import MB, Call, PeakMemory, describe, host_bytes, machine, timed, warm
from experiments.benchmarks.models import camel, normal, rosenbrock, squared_error

STEPS, LR = 100, 1e-3
LONG_SECONDS = 1.2
MEMORY_NOISE = 2 * MB  # resident memory moves by this much whatever the call


def each_call(calls: dict[str, Call], times: int) -> dict[str, float]:
    """Seconds of one call, for calls too short to time alone."""

    def repeated(call: Call) -> None:
        for _ in range(times):
            jax.block_until_ready(call())

    seconds = warm({name: functools.partial(repeated, call) for name, call in calls.items()}, 15)
    return {name: total / times for name, total in seconds.items()}


def beside_optimistix(name: str, rule: gd.Rule, solver: Any) -> Goal:
    start = jnp.array([-1.2, 1.0])
    ours = jax.jit(lambda x: gd.minimize(rosenbrock, x, rule, steps=STEPS, stop=(), record_every=0).params)
    solve = functools.partial(optimistix.minimise, lambda x, _: rosenbrock(x), solver, max_steps=STEPS, throw=False)
    theirs = jax.jit(lambda x: solve(x).value)
    np.testing.assert_allclose(ours(start), theirs(start), atol=5e-3, err_msg="not the same work")  # about one step
    seconds = each_call({"ours": lambda: ours(start), "theirs": lambda: theirs(start)}, 300)
    times = f"{1e6 * seconds['ours']:.1f} us over optimistix's {1e6 * seconds['theirs']:.1f} us"
    return Goal(f"{STEPS} steps of {name} under jit, {times}", seconds["ours"] / seconds["theirs"], most=1)


def small() -> Iterator[Goal]:
    yield beside_optimistix("gradient descent", gd.GradientDescent(LR), optimistix.GradientDescent(LR, 0, 0))
    yield beside_optimistix("Adam", gd.Adam(LR), optimistix.OptaxMinimiser(optax.adam(LR), 0, 0))
    start = jnp.array([-1.2, 1.0])
    calls = {
        "trace": lambda: jax.make_jaxpr(lambda x: rosenbrock(x))(start),  # a new function, so JAX does trace it
        "call": lambda: gd.minimize(rosenbrock, start, gd.GradientDescent(LR), steps=STEPS),
    }
    ms = {name: 1e3 * seconds for name, seconds in each_call(calls, 20).items()}
    what = f"A warm eager call of {ms['call']:.2f} ms, less one trace of {ms['trace']:.2f} ms"
    yield Goal(what, ms["call"] - ms["trace"], most=1, unit=" ms")


def watching() -> Iterator[Goal]:
    key, starts, network = jax.random.key(0), gd.Axis("start", normal(0, 4096, 10)), models.dense(64, 64, 10)
    rows, digits = jax.device_put((models.regression_rows(100_000, 50), models.digit_rows()[0]))
    adams = gd.Adam(gd.Axis("lr", models.rates(1e-4, 1e-2, 8)))
    calls = {
        "4,096 restarts": functools.partial(gd.sweep, rosenbrock, starts, gd.Adam(LR), stop=()),
        "one minibatch fit": functools.partial(
            gd.minimize, squared_error, jnp.zeros(50), gd.Momentum(LR), data=rows, batch_size=32, key=key
        ),
        "a network sweep": functools.partial(
            gd.sweep, network.loss, network.init, adams, data=digits, batch_size=32, seeds=2, key=key
        ),
    }
    for name, call in calls.items():
        bare, steps = functools.partial(call, record_every=0, progress=False), 1000
        bare(steps=steps)
        while (seconds := timed(functools.partial(bare, steps=steps))[0]) < LONG_SECONDS:
            steps = math.ceil(1.1 * steps * LONG_SECONDS / seconds)
        variants = {"bare": bare, "history": functools.partial(call, progress=False)}
        variants["both"] = functools.partial(call, progress=True)
        with contextlib.redirect_stderr(io.StringIO()):
            times = warm({label: functools.partial(variant, steps=steps) for label, variant in variants.items()}, 3)
        history, both = (100 * (times[label] / times["bare"] - 1) for label in ("history", "both"))
        what = f"History and the bar add to {name} of {times['bare']:.1f} s (history alone {history:.1f}%)"
        yield Goal(what, both, most=10, unit="%")


def restarts(runs: int, steps: int) -> Call:
    starts = gd.Axis("start", normal(0, runs, 10))
    return lambda: gd.sweep(rosenbrock, starts, gd.Adam(LR), steps=steps, stop=())


def epoch(rows: int) -> Call:
    options = {"data": jax.device_put(models.regression_rows(rows, 50)), "batch_size": 32, "key": jax.random.key(0)}
    return lambda: gd.minimize(squared_error, jnp.zeros(50), gd.Momentum(LR), epochs=1, **options)


def leaves(count: int) -> Call:
    def loss(params: list[jax.Array]) -> jax.Array:
        return sum(jnp.sum(jnp.square(leaf - place)) for place, leaf in enumerate(params))

    start = list(normal(0, count, 16))
    return lambda: gd.minimize(loss, start, gd.Adam(LR), steps=2000, stop=())


def costs(call: Call) -> tuple[float, float, float]:
    """Cold seconds, warm seconds, and the bytes that a warm call adds."""
    jax.clear_caches()
    cold = timed(call)[0]
    with PeakMemory() as memory:
        call()
    return cold, warm({"": call}, 3)[""], max(memory.added, MEMORY_NOISE)


def growth() -> Iterator[Goal]:
    kinds: dict[str, tuple[Callable[[int], Call], int]] = {
        "runs": (lambda runs: restarts(runs, 500), 4000),
        "steps": (lambda steps: restarts(1000, steps), 3000),
        "rows": (epoch, 400_000),
        "leaves": (leaves, 10),
    }
    for kind, (build, size) in kinds.items():
        measures = zip(("cold time", "warm time", "memory"), ((1, "s"), (1, "s"), (MB, "MB")))
        for (name, (scale, unit)), few, many in zip(measures, costs(build(size)), costs(build(10 * size))):
            what = f"{size:,} to {10 * size:,} {kind}, {name} from {few / scale:.3g} to {many / scale:.3g} {unit}"
            yield Goal(what, many / few, most=10)


def million() -> Iterator[Goal]:
    def run_print_and_rank(starts: np.ndarray) -> None:
        runs = gd.sweep(camel, gd.Axis("start", starts))
        str(runs)
        np.testing.assert_allclose(runs.best().loss, -1.0316285, rtol=1e-5, err_msg="not the camel's lowest point")

    calls = {count: functools.partial(run_print_and_rank, normal(0, count, 2)) for count in (10**5, 10**6)}
    with PeakMemory(host_bytes) as memory:
        few, many = warm(calls, 1).values()
    yield Goal(f"A million restarts in {many:.2f} s, over a tenth as many in {few:.2f} s", many / few, most=10)
    yield Goal("The whole process's peak memory meanwhile", memory.peak / 1e9, most=2, unit=" GB")


PARTS = {part.__name__: part for part in (million, small, watching, growth)}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments.benchmarks.overheads", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parts = parser.parse_args().parts
    print(describe(machine()))
    return judge(goal for name in parts for goal in PARTS[name]())


if __name__ == "__main__":
    sys.exit(main())
