"""Two processes that are out of step, for a test to start: uneven_hosts.py FOLDER PORT RANK DELAY."""

import os
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest

import gdjax as gd
from tests.common import quadratic


def main(folder, port, rank, delay):
    folder, rank, address = Path(folder), int(rank), f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    # These make arrays as they are imported, which must come after that.
    from tests.engine.test_checkpoint import stored_call
    from tests.storage.test_safety import RATES, after_parking, sweep

    for steps in (5, 10):
        own = gd.minimize(quadratic, 1.0 + rank, gd.GradientDescent(0.1), steps=steps, checkpoint=folder / f"own{rank}")
    np.testing.assert_allclose(own.params, (1 + rank) * 0.9**10, rtol=1e-5)

    time.sleep(rank * float(delay))
    np.testing.assert_allclose(sweep(5, folder / "runs").params, (1 - RATES) ** 5, rtol=1e-5)
    assert (stored_call(steps=4, checkpoint=folder / "old").steps == 4).all()
    with pytest.raises(ValueError, match="differ in their checkpoint"):
        sweep(5, None if rank else folder / "runs")
    with pytest.raises(ValueError, match="shared storage"):
        sweep(5, folder / ("elsewhere" if rank else "runs"))
    with pytest.raises(ValueError, match="holds no gdjax checkpoint"):
        sweep(5, folder / ("runs" if rank else ""))

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    after_parking(pytest.MonkeyPatch(), lambda: os.kill(os.getpid(), signal.SIGTERM))
    rule = gd.GradientDescent(gd.Axis("lr", RATES))
    checkpoint = gd.Checkpoint(folder / "ended", every=3600)
    gd.sweep(quadratic, 1.0, rule, steps=2 * 10**9, stop=(), width=1, checkpoint=checkpoint)


if __name__ == "__main__":
    main(*sys.argv[1:])
