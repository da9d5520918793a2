"""A sweep for other tests to start, kill and resume: long_sweep.py OUTPUT FOLDER [PORT PROCESSES RANK]."""

import sys

import jax
import numpy as np

import gdjax as gd
from gdjax.engine import pacing
from tests.common import key, regression, squares


def sweep(steps, **options):
    rule = gd.Momentum(gd.Axis("lr", np.logspace(-4, 0, 9)))
    data = {"data": regression(), "val_data": regression(seed=1), "batch_size": 10}
    return gd.sweep(squares, np.zeros(3), rule, steps=steps, seeds=2, key=key(), width=2, **data, **options)


def columns(runs):
    return {"params": runs.params, "status": runs.status, "val_loss": runs.val_loss, "curve": runs.history["loss"]}


def pruned(**options):
    return sweep(20_000, prune=gd.SuccessiveHalving(first=1 / 8, at_least=2), **options)


def main(output, folder, port=None, processes=None, rank=None):
    if port:
        address = f"127.0.0.1:{port}"
        jax.distributed.initialize(
            address,
            int(processes),
            int(rank),
            coordinator_bind_address=address,
            cluster_detection_method="deactivate",
            heartbeat_timeout_seconds=10,
        )
    found = {f"plain {name}": column for name, column in columns(sweep(300)).items()} if port else {}
    pacing.Pace.round_steps = lambda *_: 500  # forty checkpoints, however fast the machine
    np.savez(output, **found, **columns(pruned(checkpoint=gd.Checkpoint(folder, every=0))))


if __name__ == "__main__":
    main(*sys.argv[1:])
