"""Whatever happens to the folder or the process, a call gives the unbroken result or an error, and loses no work."""

import errno
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax as gd
from gdjax.engine.loaded import LoadedTiles
from tests.common import assert_same_bits, key, python, quadratic
from tests.engine.test_checkpoint import contents

RATES = np.array([0.01, 0.02, 0.03])


def sweep(steps, checkpoint=None):
    return gd.sweep(
        quadratic, 1.0, gd.GradientDescent(gd.Axis("lr", RATES)), steps=steps, stop=(), checkpoint=checkpoint
    )


def after_parking(monkeypatch, action):
    """Calls `action` once, while the runs are under way."""
    pending, park = [action], LoadedTiles.park

    def parked(loaded):
        park(loaded)
        if pending:
            pending.pop()()

    monkeypatch.setattr(LoadedTiles, "park", parked)


def test_a_flipped_bit_anywhere_gives_the_same_table_or_an_error(tmp_path):
    def columns(runs):
        return runs.params, runs.status, runs.steps, runs.history, runs.coords["lr"]

    runs = sweep(5, tmp_path / "runs")
    runs.save(tmp_path / "table")
    rng = np.random.default_rng(0)
    for path, content in contents(tmp_path).items():
        for place in rng.permutation(len(content))[:150]:
            path.write_bytes(content[:place] + bytes([content[place] ^ 1 << place % 8]) + content[place + 1 :])
            try:
                found = gd.load(path) if path.name == "table" else sweep(5, tmp_path / "runs")
            except ValueError:
                continue
            assert_same_bits(columns(found), columns(runs))
        path.write_bytes(content)


def test_a_second_caller_is_refused_and_harms_nothing(tmp_path, monkeypatch):
    def look():
        before = contents(tmp_path)
        with ThreadPoolExecutor() as other, pytest.raises(ValueError, match="in use by another call"):
            other.submit(sweep, 20, tmp_path).result()
        assert contents(tmp_path) == before

    sweep(5, tmp_path)
    after_parking(monkeypatch, look)
    np.testing.assert_allclose(sweep(10, tmp_path).params, (1 - RATES) ** 10, rtol=1e-5)
    assert (sweep(20, tmp_path).steps == 20).all()


@pytest.mark.parametrize("failing", ["numpy.lib.format.write_array", "os.fsync", "os.replace"])
def test_a_failed_write_keeps_the_result_and_the_earlier_checkpoint(failing, tmp_path, monkeypatch):
    def full(*args, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    sweep(5, tmp_path)
    before = contents(tmp_path)
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="No space left") as caught:
        patch.setattr(failing, full)
        runs = sweep(50, gd.Checkpoint(tmp_path, every=0))
    np.testing.assert_allclose(runs.params, (1 - RATES) ** 50, rtol=1e-5)
    assert len(caught) == 1 and contents(tmp_path) == before


def test_other_things_in_the_folder_are_left_alone(tmp_path):
    sweep(5, tmp_path)
    sweep(5, tmp_path / "1" / "runs")
    before = contents(tmp_path / "1")
    sweep(10, tmp_path)
    assert contents(tmp_path / "1") == before


def test_a_folder_that_cannot_be_made_fails_before_any_work(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError):
        sweep(5, tmp_path / "file" / "runs")


def test_a_folder_that_cannot_be_locked_still_gives_its_table(tmp_path, monkeypatch):
    def read_only(*args, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    runs = sweep(5, tmp_path)
    monkeypatch.setattr("filelock.FileLock.acquire", read_only)
    assert_same_bits(sweep(5, tmp_path).params, runs.params)


@pytest.mark.parametrize("kind", [str, Path, PurePosixPath])
@pytest.mark.parametrize("url", ["gs://bucket/runs", "S3://bucket", "file:///runs", "simplecache::az://runs"])
def test_a_url_never_becomes_a_local_folder(url, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for use in (lambda path: sweep(1, path), gd.Checkpoint, sweep(1).save, gd.load):
        with pytest.raises(ValueError, match="is the URL"):
            use(kind(url))
    assert not os.listdir()


TERMINATED = """
import os, signal, sys, pytest
from tests.storage.test_safety import after_parking, gd, sweep

signal.signal(signal.SIGTERM, signal.SIG_DFL)
after_parking(pytest.MonkeyPatch(), lambda: os.kill(os.getpid(), signal.SIGTERM))
sweep(2 * 10**9, gd.Checkpoint(sys.argv[1], every=3600))
"""


def test_sigterm_saves_and_then_ends_the_process(tmp_path):
    process = python("-c", TERMINATED, tmp_path)
    try:
        assert process.wait(120) == -signal.SIGTERM, process.stdout.read()
    finally:
        process.kill()
    with pytest.raises(ValueError, match="is at step"):
        sweep(0, tmp_path)


@pytest.mark.parametrize("exits", [False, True])
def test_the_users_sigterm_handler_runs_after_the_save(exits, tmp_path, monkeypatch):
    seen = []

    def handler(*_):
        seen.append((tmp_path / "runs.zip").exists())
        if exits:
            raise SystemExit

    previous = signal.signal(signal.SIGTERM, handler)
    try:
        after_parking(monkeypatch, lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM))
        try:
            assert (sweep(500, gd.Checkpoint(tmp_path, every=3600)).status == gd.Status.MAX_STEPS).all() and not exits
        except SystemExit:
            assert exits
        assert seen == [True] and signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert_same_bits(sweep(500, tmp_path).params, sweep(500).params)


def test_a_checkpoint_works_off_the_main_thread(tmp_path):
    with ThreadPoolExecutor() as pool:
        assert (pool.submit(sweep, 5, tmp_path).result().steps == 5).all()


@pytest.mark.parametrize("several", [False, True])
def test_a_rule_whose_state_holds_a_key_resumes(several, tmp_path):
    def solve(steps, **options):
        call, start = (gd.sweep, gd.Axis("start", [1.0, 2.0])) if several else (gd.minimize, jnp.ones(2))
        return call(quadratic, start, optax.noisy_sgd(0.1, key=key()), steps=steps, **options).params

    solve(3, checkpoint=tmp_path)
    assert_same_bits(solve(6, checkpoint=tmp_path), solve(6))


@pytest.mark.parametrize(
    ("rule", "refused"),
    [
        (gd.Clipped(gd.Adam(gd.WarmupCosine(gd.Axis("lr", [0.01, 0.02]), 10)), 1.0), True),
        (optax.sgd(optax.linear_schedule(0.1, 0.0, 8)), True),
        (gd.Adam(gd.WarmupCosine(0.01, gd.Axis("length", [10, 30]))), False),
        (gd.Adam(gd.WarmupCosine(0.01, 10, end=1e-5)), False),
        (gd.Grouped({0: gd.Adam(gd.WarmupCosine(0.01, 10)), 1: gd.Adam(0.01)}, [0, 1]), False),
    ],
    ids=["cosine", "optax", "one goes on", "floor", "one group goes on"],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_larger_budget_is_refused_if_no_run_could_move(rule, refused, tmp_path):
    def solve(steps):
        return gd.sweep(lambda p: p[0] ** 2 + p[1] ** 2, [1.0, 1.0], rule, steps=steps, stop=(), checkpoint=tmp_path)

    first = solve(10)
    if refused:
        with pytest.raises(ValueError, match="learning rate at 0"):
            solve(30)
    else:
        assert (solve(30).loss < first.loss).any()


@pytest.mark.parametrize("text", ["nan", "1e3", "None", "{0}", "at 0x1f", "a/b\n\udc80", '{"is": "array"}', ""])
def test_stored_text_stays_text(text, tmp_path):
    def call(steps):
        rules = gd.Axis("rule", {text: gd.Adam(0.1), "other": gd.Adam(0.2)})
        start = {text: 1.0, "is": text}
        return gd.sweep(lambda p: p[text] ** 2, start, rules, steps=steps, checkpoint=tmp_path / "runs")

    call(2)
    call(3).save(tmp_path / "table")
    first = gd.load(tmp_path / "table")[0]
    assert first.coords == {"rule": text} and first.params["is"] == text and set(first.params) == {text, "is"}


def test_a_killed_process_releases_the_lock(tmp_path):
    holder = "import os, sys, pathlib; from gdjax.storage.folder import Folder; f = Folder(pathlib.Path(sys.argv[1]))"
    assert python("-c", f"{holder}; f.lock(); os.kill(os.getpid(), 9)", tmp_path).wait(120) == -9
    assert (sweep(5, tmp_path).steps == 5).all()
