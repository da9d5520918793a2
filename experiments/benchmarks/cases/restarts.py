"""Many starts on a small loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix

import gdjax as gd
from experiments.benchmarks import peers
from experiments.benchmarks.case import Case
from experiments.benchmarks.models import camel, normal, rates


def adam_restarts(
    about: str, loss: Callable, starts: Any, lr: float, steps: int, chunks: tuple[int, ...] = (64,), **check: Any
) -> Case:
    count = len(jax.tree.leaves(starts)[0])
    return Case(
        f"{about}: {count:,} starts x {steps:,} steps of Adam",
        lambda: gd.sweep(loss, gd.Axis.stacked("start", starts), gd.Adam(lr), steps=steps, stop=(), record_every=0),
        peers.forms(lambda start: peers.for_steps(loss, optax.adam(lr), start, steps), starts, chunks),
        steps=count * steps,
        **check,
    )


def lbfgs_peers(loss: Callable, starts: np.ndarray, tol: float, steps: int, chunk: int) -> dict[str, peers.Peer]:
    solver = optimistix.BFGS(rtol=tol, atol=tol)
    forms = peers.forms(lambda start: peers.optax_lbfgs(loss, start, tol, steps), starts, (chunk,))
    del forms["loop"]  # lax.map's program again, and slow to compile
    return forms | {
        "optimistix": peers.mapped(lambda start: peers.optimistix_solve(loss, solver, start, 3 * steps), starts),
        "SciPy": peers.looped(peers.scipy_lbfgs(loss, tol), starts, most=32),
    }


def uneven_stops() -> Case:
    starts, lrs, tol, steps = normal(0, 8192, 2), rates(3e-4, 5e-2, 12), 1e-3, 1000

    def run(lane: Any) -> jax.Array:
        return peers.to_tolerance(camel, optax.sgd(lane[1], momentum=0.8), lane[0], tol, steps)

    def ours() -> gd.Runs:
        rule = gd.Momentum(gd.Axis("lr", lrs), beta=0.8)
        return gd.sweep(camel, gd.Axis("start", starts), rule, steps=steps, stop=gd.GradNorm(tol), record_every=0)

    lanes = np.repeat(starts, len(lrs), axis=0), np.tile(lrs, len(starts))
    about = f"six-hump camel: {len(starts):,} starts x {len(lrs)} rates of momentum, each until it is flat"
    return Case(about, ours, peers.forms(run, lanes, (64,)))


def morse_cluster() -> Case:
    apart = 1 - np.eye(19, dtype=np.float32)

    def energy(atoms: jax.Array) -> jax.Array:
        distances = jnp.sqrt(jnp.sum(jnp.square(atoms[:, None] - atoms), axis=-1) + (1 - apart))
        pull = jnp.exp(3 * (1 - distances))
        return jnp.sum(apart * pull * (pull - 2)) / 2

    return adam_restarts("19 atoms under the Morse potential", energy, normal(0, 192, 19, 3), 0.03, 400, (16,))


def curve_fit() -> Case:
    times = np.linspace(0, 4, 80, dtype=np.float32)
    seen = 1.5 * np.exp(-0.6 * times) * np.cos(2 * times + 0.4) + 0.05 * normal(1, 80)

    def misfit(p: jax.Array) -> jax.Array:
        return jnp.mean(jnp.square(p[0] * jnp.exp(-jnp.square(p[1]) * times) * jnp.cos(p[2] * times + p[3]) - seen))

    return adam_restarts("a damped wave through 80 points", misfit, normal(0, 512, 4), 0.02, 500)


def dixon_price(x: jax.Array) -> jax.Array:
    return jnp.square(x[0] - 1) + jnp.sum(jnp.arange(2, len(x) + 1) * jnp.square(2 * jnp.square(x[1:]) - x[:-1]))


def polynomial() -> Case:
    return adam_restarts("Dixon-Price in 12 dimensions", dixon_price, normal(0, 6000, 12), 0.02, 1200)


def lbfgs_restarts() -> Case:
    starts, tol, steps = normal(0, 6400, 8), 1e-3, 200

    def ours() -> gd.Runs:  # its steps count evaluations, and the peers' count whole line searches
        return gd.sweep(dixon_price, gd.Axis("start", starts), steps=3 * steps, stop=gd.GradNorm(tol), record_every=0)

    about = f"Dixon-Price in 8 dimensions: {len(starts):,} starts of L-BFGS, each until it is flat"
    return Case(about, ours, lbfgs_peers(dixon_price, starts, tol, steps, 32))


CASES = uneven_stops, morse_cluster, curve_fit, polynomial, lbfgs_restarts
