"""Files outlive changes to the classes whose contents they hold."""

import ast
import dataclasses
import shutil
import subprocess
import sys
from typing import NamedTuple

import numpy as np
import pytest

import gdjax as gd
from gdjax.pytree import Record
from gdjax.rules.prox.term import Term
from gdjax.storage import digests, restoring, schema
from tests.common import ROOT, quadratic
from tests.engine.test_checkpoint import stored_call

RENAMED = {"Moments": "Averages", "square": "second", "Best": "Kept", "first_loss": "initial", "burst": "stretch"}
SWAPPED = {"RunState": ("grad", "point"), "_AdamFamily": ("b1", "b2"), "Result": ("loss", "grad_norm")}
LATER = """
import numpy as np, gdjax as gd
from tests.storage.test_schema import by_setting, call, stored_call

table = gd.load("table.gdjax")
moments = table[-1].state.memory
assert type(moments).__name__ == "Averages"
found = dict(new=by_setting(call(steps=9, checkpoint="new")), old=stored_call(steps=5, checkpoint="old").params)
np.savez("found.npz", **found, second=moments.second, loss=table.loss)
"""


def call(**options):
    rule = gd.Adam(0.1, b1=gd.Axis("b1", [0.5, 0.9]), b2=gd.Axis("b2", [0.6, 0.9, 0.99]))
    return gd.sweep(quadratic, np.ones(2), rule, stop=gd.Plateau(50), keep="best", **options)


def by_setting(runs):
    return runs.params[np.lexsort((runs["b1"], runs["b2"]))]


def edited(source):
    """As a later release might have it."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        for field in ("id", "attr", "arg", "name"):
            if getattr(node, field, None) in RENAMED and getattr(getattr(node, "value", None), "id", "") != "jnp":
                setattr(node, field, RENAMED[getattr(node, field)])
        if isinstance(node, ast.ClassDef) and node.name in SWAPPED:
            names = [line.target.id if isinstance(line, ast.AnnAssign) else None for line in node.body]
            i, j = map(names.index, SWAPPED[node.name])
            node.body[i], node.body[j] = node.body[j], node.body[i]
    return ast.unparse(tree)


def test_renaming_and_reordering_breaks_no_file(tmp_path):
    runs = call(steps=5, checkpoint=tmp_path / "new")
    runs.save(tmp_path / "table.gdjax")
    shutil.unpack_archive(ROOT / "tests" / "engine" / "checkpoint-format-1.zip", tmp_path / "old")
    for path in shutil.copytree(ROOT / "gdjax", tmp_path / "gdjax").rglob("*.py"):
        source = edited(path.read_text())
        if path.name == "schema.py":
            source = source.replace("mean square", "mean square=second").replace(" first_loss", " first_loss=initial")
        path.write_text(source)
    script = f"import sys; sys.path.insert(1, {str(ROOT)!r})\n{LATER}"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=300)
    found = np.load(tmp_path / "found.npz")
    np.testing.assert_allclose(found["new"], by_setting(call(steps=9)), rtol=1e-5)
    np.testing.assert_allclose(found["old"], stored_call(steps=5).params, rtol=1e-3)
    np.testing.assert_array_equal(found["second"], runs[-1].state.memory.square)
    np.testing.assert_array_equal(found["loss"], runs.loss)


def test_every_class_that_can_be_stored_has_a_tag_and_its_listed_fields():
    def concrete(cls):
        public = cls.__name__ in gd.__all__ and cls.__module__.startswith("gdjax.")
        bases = (gd.Rule, gd.PlainRule, gd.ElementwiseRule, gd.Wrapper, gd.Schedule, gd.Curve, gd.Criterion, Term)
        return {cls} - set(bases) if public else set()

    def family(cls):
        return concrete(cls).union(*map(family, cls.__subclasses__()))

    assert family(Record) <= {cls for cls, _ in schema.RECORDS.values()}
    for tag, (cls, _) in schema.RECORDS.items():
        fields = getattr(cls, "_fields", None) or [field.name for field in dataclasses.fields(cls)]
        assert set(schema.attributes(tag).values()) <= set(fields), tag


def test_statuses_keep_their_stored_numbers():
    names = "CONVERGED TARGET_REACHED STALLED MAX_STEPS TIMED_OUT PRUNED INTERRUPTED DIVERGED NONFINITE"
    assert [gd.Status[name] for name in names.split()] == list(range(1, 10))


def test_a_new_option_changes_a_digest_only_when_it_is_used(monkeypatch):
    class Later(gd.Plateau):
        after: float = gd.nonnegative(0.0)

    before = digests.digest(gd.Plateau(3))
    monkeypatch.setitem(schema.RECORDS, "Plateau", (Later, schema.RECORDS["Plateau"][1]))
    assert digests.digest(Later(3)) == before != digests.digest(Later(3, after=5))


def test_digests_tell_structures_apart():
    class Pair(NamedTuple):
        a: float
        b: float

    trees = [(1.0, None), (None, 1.0), {"a": 1.0}, {"b": 1.0}, {"a": {"b": 1.0}}, (1.0,), ((1.0,),), 1.0, None, ()]
    trees += [(1, 11), (11, 1), "1.0", Pair(1.0, None), "at 0x1", "a at 0x1", "a at 0x2", {1: 0}, {"1": 0}]
    trees += [np.zeros((2, 3)), np.zeros((3, 2)), gd.Box(lo=0), gd.Box(hi=0), gd.L1(1.0), gd.L2(1.0)]
    assert len(set(map(digests.digest, trees))) == len(trees)
    assert digests.digest({"a": 1, "b": 2}) == digests.digest({"b": 2, "a": 1})


@pytest.mark.parametrize(
    "change",
    [
        lambda plan: plan["fields"].update(dropped_since=3),
        lambda plan: plan["fields"].pop("gathered"),
        lambda plan: plan.update(version=0, fields=plan["fields"] | {"tiles": "something else"}),
    ],
    ids=["lost a field", "gained a field", "another version"],
)
def test_a_plan_from_another_release_is_no_obstacle(change, tmp_path, monkeypatch):
    def stored_plan(plan, original=schema.stored_plan):
        change(stored := original(plan))
        return stored

    with monkeypatch.context() as patch:
        patch.setattr(schema, "stored_plan", stored_plan)
        runs = call(steps=5, checkpoint=tmp_path / "runs")
        runs.save(tmp_path / "table")
    np.testing.assert_allclose(call(steps=9, checkpoint=tmp_path / "runs").params, call(steps=9).params, rtol=1e-5)
    loaded = gd.load(tmp_path / "table")
    assert "tiles of" in loaded.plan and loaded.rerun(2, loss=quadratic).loss == runs[2].loss


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda arrays: arrays.pop("run.memory.mean"), "lacks run.memory.mean"),
        (lambda arrays: arrays.update(stray=arrays["clock"]), "has stray"),
        (lambda arrays: arrays.update({"run.grad": arrays["run.grad"][:, :1]}), r"run.grad is float32\[6, 1\]"),
        (lambda arrays: arrays.update({"run.x": arrays["run.x"].astype(float)}), "run.x is float64"),
    ],
)
def test_arrays_must_fit_exactly(change, message, tmp_path, monkeypatch):
    def arrays_of(group, original=restoring.arrays_of):
        change(arrays := original(group))
        return arrays

    with monkeypatch.context() as patch:
        patch.setattr(restoring, "arrays_of", arrays_of)
        call(steps=5, checkpoint=tmp_path)
    with pytest.raises(ValueError, match=message):
        call(steps=9, checkpoint=tmp_path)
