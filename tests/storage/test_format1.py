import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import gdjax as gd
from gdjax.storage import format1
from tests.engine.test_checkpoint import contents
from tests.storage.released import STEPS, cases

pytest.importorskip("orbax.checkpoint")


@pytest.fixture
def folder(tmp_path, name):
    shutil.unpack_archive(Path(__file__).with_name("format-1-kinds.zip"), tmp_path)
    return tmp_path / name


@pytest.mark.parametrize("name", cases())
def test_only_its_own_problem_resumes(folder, name):
    (call, changes), before = cases()[name], contents(folder)
    for change in changes:
        with pytest.raises(ValueError, match="another problem"):
            gd.sweep(**call | change, steps=40, checkpoint=folder)
    assert contents(folder) == before
    resumed, unbroken = gd.sweep(**call, steps=40, checkpoint=folder), gd.sweep(**call, steps=40)
    sound = unbroken.status < gd.Status.DIVERGED
    np.testing.assert_array_equal(resumed.status < gd.Status.DIVERGED, sound)
    np.testing.assert_allclose(resumed.loss[sound], unbroken.loss[sound], rtol=1e-3)


@pytest.mark.parametrize("name", ["search"])
def test_a_converged_run_stays_so_and_reading_changes_nothing(folder, name):
    before = contents(folder)
    assert gd.sweep(**cases()[name][0], steps=STEPS, checkpoint=folder).status == gd.Status.CONVERGED
    assert before.items() <= contents(folder).items() and not (folder / "runs.zip").exists()


@pytest.mark.parametrize("name", ["streamed-batches"])
def test_the_old_files_go_only_after_the_new_ones_are_whole(folder, name, monkeypatch):
    call = cases()[name][0] | {"checkpoint": folder}
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(format1, "remove_steps", sys.exit)
        gd.sweep(**call, steps=30)
    with pytest.raises(ValueError, match="is at step 30"):
        gd.sweep(**call, steps=STEPS)
    gd.sweep(**call, steps=35)
    assert not format1.steps_in(folder) and json.loads((folder / "gdjax-checkpoint.json").read_text())["format"] == 2
