"""Parameters spread over four devices stay so. This file runs itself, since the device count is fixed at start-up."""

import os
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import optax
from jax.sharding import AxisType, PartitionSpec

import gdjax as gd
from tests.rules.helpers import quick_jit

SPECS = {"b": PartitionSpec("rows"), "w": PartitionSpec("rows", "columns"), "z": PartitionSpec(None, "columns")}
LEAFWISE = [
    gd.Clipped(gd.Penalized(gd.Adam(0.1), gd.L1(0.1)), 1),
    gd.Averaged(gd.Grouped({0: gd.Muon(0.1), 1: optax.adamw(0.1)}, {"b": 1, "w": 0, "z": 1})),
    gd.Frozen(gd.Prodigy(), {"b": True}),
]
# Under automatic axes, the compiler chooses afresh where the results of these go.
FLATTENING = [gd.Constrained(gd.LBFGS(), gd.Box(-9, 9)), gd.Constrained(gd.FastGradient(0.1), gd.Ball(3))]


def check(rule, kind):
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), axis_types=(kind, kind))
    shardings = {name: jax.NamedSharding(mesh, spec) for name, spec in SPECS.items()}
    rng = np.random.default_rng(0)
    whole = {name: rng.standard_normal((4,) * len(spec), np.float32) for name, spec in SPECS.items()}
    whole["z"] = whole["z"].astype(jax.numpy.bfloat16)

    def advance(params, state):
        params, state = rule.update(params, state, params, 30.0)
        return params, state, rule.solution(params, state)

    advance = quick_jit(advance)
    params = jax.device_put(whole, shardings)
    moved, state, solution = advance(params, rule.init(params))
    chex.assert_trees_all_close(jax.device_get(moved), advance(whole, quick_jit(rule.init)(whole))[0], rtol=1e-4)
    for name, sharding in shardings.items():
        assert all(tree[name].sharding.is_equivalent_to(sharding, tree[name].ndim) for tree in (moved, solution)), rule
    if not rule.traits.searches:
        assert not any(leaf.ndim and leaf.sharding.is_fully_replicated for leaf in jax.tree.leaves(state)), rule


def test_parameters_and_state_keep_their_sharding():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    command = [sys.executable, "-W", "error::DeprecationWarning", "-m", "tests.rules.test_sharding"]
    done = subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    for rule in LEAFWISE:
        check(rule, AxisType.Auto)
    for rule in LEAFWISE + FLATTENING:
        check(rule, AxisType.Explicit)
