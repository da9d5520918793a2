"""Callbacks, observers, TensorBoard, and the table of a live checkpoint."""

import collections
import functools
import threading
import time
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax import Status
from gdjax.engine import observers, pacing
from tests.common import ROOT, assert_same_bits, finished, key, python, quadratic, regression, squares
from tests.engine.test_checkpoint import contents
from tests.test_docs import EXAMPLE

DATA, HELD_OUT = regression(), regression(40, seed=1)
STEPS = 45


@pytest.fixture(autouse=True)
def short_rounds(monkeypatch):
    """Rounds of 7 steps, or one block, and every observer after each."""
    monkeypatch.setattr(pacing.Pace, "round_steps", lambda *_: 7)
    monkeypatch.setattr(pacing, "ROUND", 0)
    monkeypatch.setattr(observers, "CALLBACK_SHARE", np.inf)
    monkeypatch.setattr(gd.Observer, "every", 0)
    monkeypatch.setattr(gd.TensorBoard, "every", 0)


def solve(kind, **options):
    options = {"data": DATA, "val_data": HELD_OUT, "batch_size": 10, "key": key(), "record_every": 5} | options
    options |= {"data": gd.Stream(DATA, 800)} if kind == "streamed" else {}
    if kind == "alone":
        return gd.minimize(squares, np.zeros(3), gd.Adam(0.05), steps=STEPS, **options)
    return gd.sweep(squares, np.zeros(3), gd.Adam(gd.Axis("lr", [0.01, 0.05, 0.1])), steps=STEPS, **options)


def everything(table):
    return table.params, table.loss, table.val_loss, table.status, table.steps, table.history


def mean_squares(params, data):
    return 0.5 * np.mean((np.asarray(params, float) @ data[0].T - data[1]) ** 2, axis=-1)


@pytest.mark.parametrize("kind", ["alone", "swept", "streamed"])
def test_a_callback_sees_the_work_so_far_and_changes_no_bit(kind):
    seen, threads = [], set()

    def vandal(table):
        threads.add(threading.current_thread())
        for array in jax.tree.leaves(table if kind == "alone" else table._parts[0].result):
            if isinstance(array, np.ndarray):
                array[...] = 0

    final = solve(kind, callback=[seen.append, vandal])
    assert_same_bits(everything(final), everything(solve(kind)))
    assert_same_bits(everything(seen[-1]), everything(final))
    under_way = [table for table in seen if np.max(table.steps) < STEPS]
    assert len(under_way) > 3 and threads == {threading.current_thread()} and type(seen[0]) is type(final)
    for table in under_way:
        assert np.all(table.status == Status.RUNNING) and "running" in str(table).lower()
        reached = np.isfinite(table.history["step"])
        assert np.all(reached.sum(-1) == table.steps // 5 + 1)
        for name, curve in table.history.items():
            np.testing.assert_array_equal(curve[reached], final.history[name][reached])
        if kind == "streamed":
            assert_same_bits(table.val_loss, table.history["val_loss"][:, table.steps[0] // 5])
        else:
            np.testing.assert_allclose(table.loss, mean_squares(table.params, DATA), rtol=1e-4)
            np.testing.assert_allclose(table.val_loss, mean_squares(table.params, HELD_OUT), rtol=1e-4)


@pytest.mark.parametrize("kind", ["alone", "swept"])
@pytest.mark.parametrize("error", [StopIteration, ZeroDivisionError, SystemExit])
def test_a_callback_that_raises_loses_no_work(kind, error, tmp_path):
    def impatient(table):
        if np.max(table.steps) > 15:
            raise error

    try:
        stopped = solve(kind, callback=impatient, checkpoint=tmp_path)
        assert error is StopIteration
    except (ZeroDivisionError, SystemExit) as caught:
        stopped = caught.partial
    assert np.all(stopped.status == Status.INTERRUPTED) and np.all(stopped.steps == 20)
    np.testing.assert_allclose(stopped.loss, mean_squares(stopped.params, DATA), rtol=1e-4)
    loaded = gd.load(tmp_path)
    assert_same_bits(everything(loaded[0] if kind == "alone" else loaded), everything(stopped))
    assert_same_bits(everything(solve(kind, checkpoint=tmp_path)), everything(solve(kind)))


def test_a_live_checkpoint_is_read_with_nothing_written(tmp_path):
    steps = []

    def look(table):
        if table.steps.max() < STEPS:
            before, loaded = contents(tmp_path), gd.load(tmp_path)
            assert contents(tmp_path) == before and loaded.best_setting() == table.best_setting()
            assert_same_bits(everything(loaded), everything(table))
            steps.append(loaded.steps[0])

    runs = solve("swept", callback=look, checkpoint=gd.Checkpoint(tmp_path, every=0))
    assert len(steps) > 3 and steps == sorted(set(steps))
    again = gd.load(tmp_path).rerun(1, loss=squares, data=DATA, val_data=HELD_OUT)
    assert_same_bits(again.params, runs[1].params)


def test_a_checkpoint_holds_a_large_model_about_once(tmp_path):
    result = gd.minimize(quadratic, np.ones(10**5, np.float32), gd.Adam(0.1), steps=2, stop=(), checkpoint=tmp_path)
    assert (tmp_path / "runs.zip").stat().st_size < 7 * result.params.nbytes  # 5 in the state, and 1 in the start


def test_bad_callbacks_and_folders(tmp_path):
    for callback in ("log", gd.TensorBoard, [print, 3], gd.Axis("callback", [print])):
        with pytest.raises(TypeError, match="callback must be"):
            gd.sweep(quadratic, 1.0, callback=callback)
    with pytest.raises(ValueError, match="callback needs Python"):
        jax.jit(lambda x: gd.minimize(quadratic, x, callback=print))(1.0)
    with pytest.raises(IsADirectoryError, match="no gdjax checkpoint"):
        gd.load(tmp_path)


def logged(folder):
    """Each run's scalars, as TensorBoard's reader finds them when it drops no duplicate."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found = collections.defaultdict(dict)
    for run in {path.parent for path in folder.rglob("*.tfevents.*")}:
        events = EventAccumulator(str(run), {"scalars": 0}, purge_orphaned_data=False).Reload()
        for tag in events.Tags()["scalars"]:
            found[str(run.relative_to(folder))][tag] = [(point.step, point.value) for point in events.Scalars(tag)]
    return found


def points(history):
    reached = np.isfinite(history["step"])
    return {name: [*zip(history["step"][reached], history[name][reached])] for name in history if name != "step"}


@pytest.mark.parametrize("kind", ["alone", "swept"])
def test_tensorboard_gets_each_point_once_from_a_call_that_stops_between_two(kind, tmp_path):
    def stop(table):
        if np.max(table.steps) > 10:
            raise StopIteration

    board = gd.TensorBoard(tmp_path / "logs")
    assert np.all(solve(kind, callback=[board, stop], checkpoint=tmp_path / "runs").steps % 5)
    for _ in range(2):
        table = solve(kind, callback=board, checkpoint=tmp_path / "runs")
    named = {".": table} if kind == "alone" else {f"lr={run.coords['lr']}": run for run in table}
    np.testing.assert_equal(dict(logged(tmp_path / "logs")), {n: points(run.history) for n, run in named.items()})


def test_tensorboard_tells_runs_apart_whatever_their_labels(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

    starts = gd.Axis("start", {"a/b": 1.0, "a b": 2.0, "x" * 300: 3.0})
    rule = gd.GradientDescent(gd.Axis("lr", [0.5, 1e30]))
    runs = gd.sweep(lambda x: jnp.square(x), starts, rule, steps=9, stop=(), callback=gd.TensorBoard(tmp_path))
    found = logged(tmp_path)
    assert len(found) == len(runs) and Status.DIVERGED in runs.counts
    for name, scalars in found.items():
        [content] = EventAccumulator(str(tmp_path / name)).Reload().PluginTagToContent("hparams").values()
        settings = parse_session_start_info_plugin_data(content).hparams
        [run] = runs.sel(start=settings["start"].string_value, lr=settings["lr"].number_value)
        np.testing.assert_equal(scalars, points(run.history))


def test_tensorboard_logs_each_layers_gradient_norm_from_a_streamed_run_that_keeps_its_best(tmp_path):
    def norms(w, batch):
        gradient = jax.grad(squares)(w, batch)
        return {"first": abs(gradient[0]), "rest": abs(gradient[1:])}

    seen, options = [], {"metrics": {"norms": norms}, "record_params": True, "keep": "best", "record_every": 6}
    run = solve("streamed", callback=[gd.TensorBoard(tmp_path), seen.append], **options)[0]
    gradients = (run.history["params"] @ HELD_OUT[0].T - HELD_OUT[1]) @ HELD_OUT[0] / 40
    found = logged(tmp_path)["lr=0.01"]
    for tag, wanted in zip(("norms/first", "norms/rest/0", "norms/rest/1"), abs(gradients.T)):
        np.testing.assert_allclose(found[tag], [*zip(run.history["step"], wanted)], rtol=1e-4)
    assert_same_bits((seen[2][0].kept_step, seen[2][0].state.count), (seen[2].steps[0],) * 2)


KILLED = """
import sys, gdjax as gd
from gdjax.engine import pacing
from tests.engine import long_sweep

pacing.Pace.round_steps, gd.TensorBoard.every = lambda *_: 100, 0
checkpoint = gd.Checkpoint(sys.argv[1] + "/runs", every=float(sys.argv[2]))
long_sweep.sweep(20_000, record_every=333, checkpoint=checkpoint, callback=gd.TensorBoard(sys.argv[1] + "/logs"))
"""


def test_tensorboard_gets_each_point_once_from_a_sweep_that_was_killed(tmp_path):
    """The first kill leaves the log ahead of the checkpoint, and cuts its last record short."""

    def size():
        return sum(path.stat().st_size for path in tmp_path.glob("logs/*/*"))

    for every in (0.2, 0):
        before, process = size(), python("-c", KILLED, tmp_path, every)
        while size() < before + 10_000 and process.poll() is None:
            time.sleep(0.005)
        process.kill()
        assert process.wait() == -9, process.stdout.read()
        torn = max(tmp_path.glob("logs/*/*"))
        torn.write_bytes(torn.read_bytes()[:-3])
    finished(python("-c", KILLED, tmp_path, 10))
    wanted = {
        f"lr={run.coords['lr']},seed={run.coords['seed']}": points(run.history) for run in gd.load(tmp_path / "runs")
    }
    np.testing.assert_equal(dict(logged(tmp_path / "logs")), wanted)


def test_the_manuals_recipes_send_each_point_once_to_stand_ins():
    names = {"functools": functools}
    exec(next(code for code in EXAMPLE.findall((ROOT / "docs/watching.md").read_text()) if "to_wandb" in code), names)
    wandb, mlflow = mock.Mock(), mock.Mock()
    mlflow.create_run.side_effect = (mock.Mock(**{"info.run_id": number}) for number in range(3))
    runs = solve("swept", callback=[names["to_wandb"](wandb), names["to_mlflow"](mlflow, "0")])
    rates = {call.args[0]: call.args[2] for call in mlflow.log_param.call_args_list}
    rows = [call.args[0] for call in wandb.log.call_args_list]
    metrics = [(rates[c.args[0]], c.args[1], c.kwargs["step"], c.args[2]) for c in mlflow.log_metric.call_args_list]
    for run in runs:
        lr, wanted = run.coords["lr"], points(run.history)["val_loss"]
        assert [(r[f"lr={lr}/step"], r[f"lr={lr}/val_loss"]) for r in rows if f"lr={lr}/step" in r] == wanted
        assert [metric[2:] for metric in metrics if metric[:2] == (lr, "val_loss")] == wanted
