"""Time limits, Ctrl-C and the progress bar."""

import _thread
import threading
import time

import numpy as np
import pytest

import gdjax as gd
from gdjax.engine.voyage import Voyage
from tests.common import assert_same_bits, quadratic

ENDLESS = {"steps": 10**9, "stop": gd.GradNorm(1e-6)}


def alone(**options):
    return gd.minimize(quadratic, 1.0, gd.GradientDescent(2), **ENDLESS | options)


def swept(**options):
    return gd.sweep(quadratic, 1.0, gd.GradientDescent(gd.Axis("lr", [1, 2, 2])), **ENDLESS | options)


def test_a_time_limit_keeps_finished_work():
    swept(steps=1), alone(steps=1)  # compiled, so that the limit is spent on steps
    stop = ENDLESS["stop"], gd.TimeLimit(0.5)
    result, runs = alone(stop=stop), swept(stop=stop)
    assert result.status == gd.Status.TIMED_OUT and 0 < result.steps < 10**9 and result.loss == 0.5
    assert runs.status.tolist() == [gd.Status.CONVERGED, gd.Status.TIMED_OUT, gd.Status.TIMED_OUT]
    assert_same_bits(runs.rerun(1).params, runs[1].params)


def test_no_time_at_all_reports_the_start():
    runs = swept(stop=gd.TimeLimit(0))
    assert (runs.status == gd.Status.TIMED_OUT).all() and not runs.steps.any() and (runs.loss == 0.5).all()


@pytest.mark.parametrize("solve", [alone, swept])
def test_ctrl_c_reraises_with_the_work_so_far(solve, monkeypatch):
    stepping = threading.Event()
    monkeypatch.setattr(Voyage, "park", lambda voyage, park=Voyage.park: (park(voyage), stepping.set()))
    threading.Thread(target=lambda: (stepping.wait(), time.sleep(0.3), _thread.interrupt_main())).start()
    with pytest.raises(KeyboardInterrupt) as caught:
        solve()
    partial = caught.value.partial
    assert np.max(partial.status) == gd.Status.INTERRUPTED and np.max(partial.steps) > 0


def test_the_bar_counts_runs_and_is_silent_in_logs(capsys):
    rule = gd.GradientDescent(gd.Axis("lr", [1, 2, 9]))
    gd.sweep(quadratic, 1.0, rule, steps=10**9, stop=(gd.GradNorm(1e-6), gd.TimeLimit(1.5)))
    assert capsys.readouterr() == ("", "")
    gd.sweep(quadratic, 1.0, rule, steps=100, stop=gd.GradNorm(1e-6), progress=True)
    assert "0 live, 2 finished, 1 failed, best loss 0" in capsys.readouterr().err
