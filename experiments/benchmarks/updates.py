"""Time a jitted `update` beside optax's, on one vector of 10, on 200 small leaves and on 10 million numbers.

    python experiments/benchmarks/updates.py [--rules Adam Lion ...] [--trees vector leaves large]

Each side is what a user writes: one jitted function from (params, state, grad) to (params, state), with params and
state donated, called from Python. The sides take turns, and each reports its fastest round.
Exits 1 if gdjax is more than 5% slower anywhere, which is about the noise between two timings of one program.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gdjax as gd

LR, ROUNDS, ROUND_SECONDS, NOISE = 1e-3, 40, 0.005, 1.05
RULES = {
    "GradientDescent": (gd.GradientDescent(LR), optax.sgd(LR)),
    "Momentum": (gd.Momentum(LR), optax.sgd(LR, 0.9)),
    "Nesterov": (gd.Nesterov(LR), optax.sgd(LR, 0.9, nesterov=True)),
    "Adagrad": (gd.Adagrad(LR), optax.adagrad(LR)),
    "RMSProp": (gd.RMSProp(LR), optax.rmsprop(LR)),
    "Adam": (gd.Adam(LR), optax.adam(LR)),
    "AdamW": (gd.AdamW(LR), optax.adamw(LR)),
    "AMSGrad": (gd.AMSGrad(LR), optax.amsgrad(LR)),
    "NAdam": (gd.NAdam(LR), optax.nadam(LR)),
    "Lion": (gd.Lion(LR), optax.lion(LR)),
    "Prodigy": (gd.Prodigy(), optax.contrib.prodigy()),
    "Clipped": (gd.Clipped(gd.Adam(LR), 1), optax.chain(optax.clip_by_global_norm(1), optax.adam(LR))),
}
TREES = {"vector": 10, "leaves": {f"layer{i}": 32 for i in range(200)}, "large": 10_000_000}


def as_update(optimizer: optax.GradientTransformation) -> Callable[..., Any]:
    def update(params: Any, state: Any, grad: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(grad, state, params)
        return optax.apply_updates(params, updates), state

    return update


class Side:
    """One library's update, compiled, with the arrays that it carries from call to call."""

    def __init__(self, init: Callable[..., Any], update: Callable[..., Any], grad: Any) -> None:
        self.update, self.grad = jax.jit(update, donate_argnums=(0, 1)), grad
        self.carry = jax.tree.map(jnp.copy, (grad, init(grad)))  # copies, since a donated array may not appear twice
        self.seconds(2)

    def seconds(self, calls: int) -> float:
        update, (params, state), grad = self.update, self.carry, self.grad
        began = time.perf_counter()
        for _ in range(calls):
            params, state = update(params, state, grad)
        self.carry = jax.block_until_ready((params, state))
        return (time.perf_counter() - began) / calls


def compare(rule: gd.Rule, optimizer: optax.GradientTransformation, grad: Any) -> np.ndarray:
    """Seconds a call, for gdjax and for optax."""
    sides = Side(rule.init, rule.update, grad), Side(optimizer.init, as_update(optimizer), grad)
    calls = max(1, round(ROUND_SECONDS / sides[1].seconds(2)))
    return np.min([[side.seconds(calls) for side in sides] for _ in range(ROUNDS)], axis=0)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rules", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--trees", nargs="+", choices=TREES, default=list(TREES))
    arguments = parser.parse_args()
    print(f"JAX {jax.__version__}, optax {optax.__version__}, {jax.devices()[0].device_kind}, float32")
    print(f"{'tree':8}{'rule':17}{'gdjax (us)':>12}{'optax (us)':>12}{'ratio':>8}")
    rng, ratios = np.random.default_rng(0), []
    for tree in arguments.trees:
        grad = jax.tree.map(lambda size: jnp.asarray(rng.standard_normal(size, np.float32)), TREES[tree])
        for name in arguments.rules:
            ours, theirs = 1e6 * compare(*RULES[name], grad)
            ratios.append(ours / theirs)
            print(f"{tree:8}{name:17}{ours:12.1f}{theirs:12.1f}{ratios[-1]:8.2f}", flush=True)
    print(
        f"gdjax's time over optax's: {np.exp(np.mean(np.log(ratios))):.2f} in geometric mean, {max(ratios):.2f} at most"
    )
    return int(max(ratios) > NOISE)


if __name__ == "__main__":
    sys.exit(main())
