import json
import os
import shutil
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax.engine.loaded import LoadedTiles
from tests.common import assert_same_bits, finished, key, python, quadratic, regression, squares
from tests.engine import long_sweep

KILLS = int(os.environ.get("GDJAX_KILLS", 4))
CALL = {
    "loss": squares,
    "start": np.zeros(3),
    "rule": gd.Adam(0.1),
    "data": regression(),
    "batch_size": 10,
    "steps": 20,
}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def latest(folder):
    """Changes with each write."""
    return (folder / "runs.zip").stat().st_mtime_ns if (folder / "runs.zip").exists() else 0


def test_a_larger_budget_continues_to_the_bits_of_an_unbroken_call(tmp_path):
    options = {"record_every": 40}
    long_sweep.sweep(130, checkpoint=tmp_path, **options)
    resumed, unbroken = long_sweep.sweep(300, checkpoint=tmp_path, **options), long_sweep.sweep(300, **options)
    assert_same_bits(long_sweep.columns(resumed), long_sweep.columns(unbroken))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gdjax-checkpoint.json", "gdjax.lock", "runs.zip"]
    before = contents(tmp_path)
    assert_same_bits(long_sweep.sweep(300, checkpoint=tmp_path, **options).params, unbroken.params)
    with pytest.raises(ValueError, match="past this call's budget"):
        long_sweep.sweep(200, checkpoint=tmp_path, **options)
    assert contents(tmp_path) == before


def test_minimize_resumes_after_a_time_limit(tmp_path):
    def solve(**options):
        start = {"w": jnp.ones(2, jnp.bfloat16), "n": jnp.arange(2)}
        return gd.minimize(lambda p: quadratic(p["w"].astype(float)), start, gd.Adam(0.01), steps=50, **options)

    assert solve(stop=gd.TimeLimit(0), checkpoint=tmp_path).steps == 0
    assert_same_bits(solve(stop=(), checkpoint=tmp_path), solve(stop=()))


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"loss": lambda w, batch: 2 * squares(w, batch)}, "loss"),
        ({"data": regression(seed=1)}, "data"),
        ({"rule": gd.Adam(0.2)}, "rule"),
        ({"rule": gd.NAdam(0.1)}, "rule"),
        ({"start": np.ones(3)}, "start"),
        ({"key": key(1)}, "key"),
        ({"batch_size": 20}, "batch_size"),
        ({"skip_nonfinite": 2}, "accumulate, skip_nonfinite"),
    ],
)
def test_another_problems_folder_is_refused_and_left_intact(change, part, tmp_path):
    gd.minimize(**CALL, key=key(), checkpoint=tmp_path)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=f"another problem: it differs in its {part}"):
        gd.minimize(**CALL | {"key": key()} | change, checkpoint=tmp_path)
    assert contents(tmp_path) == before


def test_another_model_state_is_refused(tmp_path):
    def solve(count):
        return gd.minimize(
            lambda x, n: (x * x, n + 1), 1.0, gd.Adam(0.1), model_state=count, steps=3, checkpoint=tmp_path
        )

    assert solve(np.float32(0)).model_state == gd.load(tmp_path)[0].model_state
    with pytest.raises(ValueError, match="differs in its model_state"):
        solve(np.float32(1))


def test_a_study_grows_and_makes_only_its_new_runs(tmp_path, monkeypatch):
    def study(rates, seeds=None, rules=("sgd",), **options):
        lr = gd.Axis("lr", rates)
        rule = gd.Axis("rule", {name: {"sgd": gd.Momentum, "adam": gd.Adam}[name](lr) for name in rules})
        return gd.sweep(**CALL | {"rule": rule, "key": key(), "record_every": 5} | options, seeds=seeds)

    begun, begin = [], LoadedTiles._begun
    monkeypatch.setattr(LoadedTiles, "_begun", lambda self: begun.append(len(set(self.tile_set.rows))) or begin(self))
    size = {"size": lambda w, batch: abs(w).sum()}
    calls = [([0.03, 0.01],), ([0.01, 0.02, 0.03], 2), ([0.01, 0.02, 0.03], 2, ("adam", "sgd"))]
    before = study(*calls[0], checkpoint=tmp_path)
    for call, options in [(calls[1], {}), (calls[2], {"metrics": size})]:
        begun.clear()
        runs = study(*call, checkpoint=tmp_path, **options)
        assert sum(begun) == len(runs) - len(before)
        for old in before:
            [new] = runs.sel(**{"seed": 0} | old.coords)
            assert_same_bits((new.params, new.state, new.history["loss"]), (old.params, old.state, old.history["loss"]))
        whole, before = study(*call, **options), runs
        for name in ("params", "loss", "status"):
            np.testing.assert_allclose(getattr(runs, name), getattr(whole, name), rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(gd.load(tmp_path).metrics["size"], abs(runs.params).sum(axis=1), rtol=1e-5)
    assert (np.isnan(runs.history["size"]).all(axis=1) == (runs["rule"] == "sgd")).all()

    held, other = contents(tmp_path), {"size": lambda w, batch: abs(w).max()}
    refused = [([0.01, 0.02, 0.04, 0.05], {}), ([0.01, 0.02, 0.03], {"metrics": other})]
    refused += [([0.01, 0.02, 0.03, 0.04], change) for change in ({"data": regression(seed=1)}, {"key": key(1)})]
    for rates, change in refused:
        with pytest.raises(ValueError, match="another problem"):
            study(rates, *calls[2][1:], checkpoint=tmp_path, **{"metrics": size} | change)
    assert contents(tmp_path) == held


def test_pruning_fixes_the_budget(tmp_path):
    long_sweep.sweep(32, prune=gd.SuccessiveHalving(), checkpoint=tmp_path)
    with pytest.raises(ValueError, match="budget"):
        long_sweep.sweep(64, prune=gd.SuccessiveHalving(), checkpoint=tmp_path)


def test_foreign_damaged_and_newer_folders(tmp_path):
    def solve(folder):
        return gd.minimize(**CALL, key=key(), checkpoint=folder)

    solve(tmp_path / "run")
    with pytest.raises(ValueError, match="holds no gdjax checkpoint"):
        solve(tmp_path)
    shutil.copytree(tmp_path / "run", tmp_path / "newer")
    label = tmp_path / "newer" / "gdjax-checkpoint.json"
    label.write_text(json.dumps(json.loads(label.read_text()) | {"format": 99}))
    with pytest.raises(ValueError, match="Upgrade gdjax"):
        solve(tmp_path / "newer")
    archive = tmp_path / "run" / "runs.zip"
    archive.write_bytes(archive.read_bytes()[:-10])
    with pytest.raises(ValueError, match="damaged"):
        solve(tmp_path / "run")


def stored_call(**options):
    rule = gd.Axis("rule", [gd.Adam(gd.Axis("lr", [0.05, 0.1])), gd.LBFGS()])
    data = np.linspace(0, 1, 12, dtype=np.float32).reshape(4, 3), np.arange(4, dtype=np.float32)
    return gd.sweep(**{"loss": squares, "start": np.ones(3), "rule": rule, "data": data, "val_data": data} | options)


def test_a_checkpoint_from_the_first_release_still_resumes(tmp_path):
    """Never write this file again: it stands for those that users hold. It is `stored_call(steps=3)`."""
    shutil.unpack_archive(Path(__file__).with_name("checkpoint-format-1.zip"), tmp_path)
    with pytest.raises(ValueError, match="another problem: it differs in its loss"):
        stored_call(loss=lambda w, batch: 2 * squares(w, batch), steps=5, checkpoint=tmp_path)
    with pytest.raises(ValueError, match="is at step 3"):
        stored_call(steps=2, checkpoint=tmp_path)
    resumed, unbroken = stored_call(steps=5, checkpoint=tmp_path), stored_call(steps=5)
    np.testing.assert_allclose(resumed.params, unbroken.params, rtol=1e-3)
    np.testing.assert_allclose(resumed.history["val_loss"], unbroken.history["val_loss"], rtol=1e-3, atol=1e-6)


def test_a_killed_sweep_resumes_to_the_bits_of_an_unbroken_one(tmp_path):
    folder, output, rng = tmp_path / "runs", tmp_path / "table.npz", np.random.default_rng(0)
    for kill in range(KILLS):
        done, process = latest(folder), python(Path(long_sweep.__file__), output, folder)
        while latest(folder) == done and process.poll() is None:
            time.sleep(0.002)
        while kill % 2 and not any(folder.glob("*.draft")) and process.poll() is None:  # until a write is under way
            time.sleep(0.001)
        time.sleep(rng.uniform(0, 0.01))
        process.kill()
        assert process.wait() == -9, process.stdout.read()
    finished(python(Path(long_sweep.__file__), output, folder))
    assert_same_bits(dict(np.load(output)), long_sweep.columns(long_sweep.pruned()))
