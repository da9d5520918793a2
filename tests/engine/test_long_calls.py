"""Time limits, Ctrl-C and the progress bar."""

import _thread
import signal
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax.compile.hardware import cpu_cores
from gdjax.engine import pacing
from gdjax.engine.loaded import LoadedTiles
from tests.common import assert_same_bits, key, quadratic, regression, squares

ENDLESS = {"steps": 10**9, "stop": gd.GradNorm(1e-6)}


@pytest.fixture(autouse=True)
def ctrl_c():
    """Python's own handler, which a process that was started in the background lacks."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def on_host(action):
    """The identity on a scalar, which calls `action` each time."""

    def callback(x):
        action()
        return np.asarray(x)

    def call(x):
        return jax.pure_callback(callback, jax.ShapeDtypeStruct((), x.dtype), x, vmap_method="sequential")

    identity = jax.custom_jvp(call)
    identity.defjvp(lambda primals, tangents: (call(*primals), *tangents))
    return identity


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
    monkeypatch.setattr(LoadedTiles, "park", lambda loaded, park=LoadedTiles.park: (park(loaded), stepping.set()))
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


@pytest.mark.parametrize("quick_steps", [0, 500])
def test_ctrl_c_waits_for_few_steps_however_quick_the_earlier_ones_were(quick_steps):
    steps = []

    def step():
        steps.append(None)
        if len(steps) == quick_steps + 1:
            _thread.interrupt_main()

    identity = on_host(step)
    with pytest.raises(KeyboardInterrupt):
        gd.minimize(lambda x: identity(x) ** 2, 1.0, gd.GradientDescent(1e-5), steps=10**5, stop=())
    assert len(steps) <= quick_steps + 2 * pacing.WATCHED_STEPS


@pytest.mark.parametrize("runs", [1, 200])
def test_an_inner_loop_that_was_short_in_an_earlier_call_does_not_outlast_a_time_limit(runs):
    def loss(x, turns):
        first = 0, jax.lax.stop_gradient(x)
        return (x - jax.lax.while_loop(lambda c: c[0] < turns, lambda c: (c[0] + 1, jnp.cos(c[1])), first)[1]) ** 2

    def solve(turns, steps):
        starts, args = gd.Axis("start", np.linspace(1, 2, runs)), {"turns": np.array(turns, np.int32)}
        return gd.sweep(loss, starts, gd.GradientDescent(1e-6), args=args, steps=steps, stop=gd.TimeLimit(0.5))

    solve(1, 100), solve(1, 1000)
    slow = solve(8_000_000 // runs, 1000)
    assert (slow.status == gd.Status.TIMED_OUT).all() and slow.steps.max() < 500


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(("steps", "points"), [(60, 4), (50, 4), (7, 2)])
def test_passes_are_made_at_points_of_history_however_short_the_calls(steps, points, streamed, monkeypatch):
    monkeypatch.setattr(pacing, "CALL", 0)
    passes, data = [], regression()
    counted = on_host(lambda: passes.append(None))
    options = {"val_data": data, "batch_size": 10, "key": key(), "record_every": 20, "steps": steps}
    options |= {"data": gd.Stream(data) if streamed else data, "metrics": {"m": lambda *a: counted(squares(*a))}}
    result = gd.minimize(squares, np.zeros(3), gd.Adam(0.01), **options)
    assert len(passes) == points + 1 and len(result.history["m"]) == points  # and one for the result
    wanted = 0.5 * np.mean((data[0] @ np.asarray(result.params, float) - data[1]) ** 2)
    np.testing.assert_allclose([result.history["m"][-1], result.history["val_loss"][-1]], wanted, rtol=1e-4)


@pytest.mark.parametrize("stop", [gd.Plateau(1), gd.TimeLimit(0.3)])
def test_a_run_that_ends_between_two_points_has_its_last_one(stop):
    data, rule = regression(), gd.GradientDescent(gd.Axis("lr", [1e-3, 0.1, 0.5]))
    options = {"data": data, "val_data": data, "batch_size": 10, "key": key(), "record_every": 10**8, "stop": stop}
    gd.sweep(squares, np.zeros(3), rule, steps=1, **options)
    runs = gd.sweep(squares, np.zeros(3), rule, steps=10**8, **options)
    last = np.minimum(runs.steps, 1)
    np.testing.assert_allclose(runs.history["val_loss"][np.arange(3), last], runs.val_loss, rtol=1e-5)


def test_ctrl_c_does_not_wait_for_a_step_of_every_run():
    steps, workers = [], cpu_cores()

    def step():
        steps.append(None)
        if len(steps) == pressed:
            _thread.interrupt_main()
        if len(steps) >= pressed:
            time.sleep(0.05)

    runs = 100 * workers
    pressed, identity, starts = 4 * runs, on_host(step), gd.Axis("start", np.ones(runs))
    with pytest.raises(KeyboardInterrupt):
        gd.sweep(lambda x: identity(x) ** 2, starts, gd.GradientDescent(1e-5), steps=10**5, stop=())
    assert len(steps) - pressed < runs / 2
