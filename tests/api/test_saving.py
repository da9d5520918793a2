import json
import os
import pickle
import zipfile
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax as gd
from gdjax.storage.tables import MANIFEST

KEY = jax.random.key(0)
DATA = (np.linspace(-1, 1, 20, dtype=np.float32), np.linspace(3, -1, 20, dtype=np.float32))


def loss(p, batch, scale):
    errors = p["w"].astype(jnp.float32) * batch[0] + p["b"] - batch[1]
    return scale * jnp.mean(errors**2), {"worst": abs(errors).max()}


METRICS = {"slope": gd.Maximize(lambda p, batch: -p["b"])}
AGAIN = {"loss": loss, "data": DATA, "val_data": DATA, "metrics": METRICS}


@pytest.fixture(scope="module")
def runs():
    rate = gd.Warmup(gd.Axis("lr", [0.1, 0.7, 90.0]), 2)
    boxed = gd.Frozen(gd.Constrained(gd.Adam(0.1), gd.Box(-1, np.inf)), {"w": True})
    start = {"w": jnp.bfloat16(1), "b": 0, "key": KEY, "count": np.int32(3), "name": "line", "none": None}
    return gd.sweep(
        start=start,
        rule=gd.Axis("rule", {"momentum": gd.Momentum(rate), ("boxed", 1): boxed}),
        **AGAIN,
        args={"scale": 0.5},
        has_aux=True,
        batch_size=5,
        steps=12,
        stop=gd.LossBelow(1e-9),
        record_params=True,
        seeds=2,
        key=KEY,
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "new folder" / "$HOME [1] *%s"


def assert_same(found, expected):
    def bits(leaf):
        if not hasattr(leaf, "dtype"):
            return leaf
        raw = jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
        return str(leaf.dtype), leaf.shape, np.asarray(raw).tobytes()

    chex.assert_trees_all_equal_structs(found, expected)
    assert [*map(bits, jax.tree.leaves(found))] == [*map(bits, jax.tree.leaves(expected))]


def rewritten(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    change(manifest := json.loads(members[MANIFEST]))
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {MANIFEST: json.dumps(manifest)}).items():
            archive.writestr(name, content)


@pytest.mark.parametrize("chosen", [slice(None), [7, 2, 2, 0], [6], []], ids=str)
def test_a_table_comes_back_whole(runs, path, chosen):
    saved = runs[chosen]
    saved.save(path)
    loaded = gd.load(path)
    assert os.listdir(path.parent) == [path.name]
    assert (str(loaded), loaded.plan, loaded.provenance) == (str(saved), saved.plan, saved.provenance)
    assert loaded.provenance["versions"]["jax"] == jax.__version__
    assert [result.coords for result in loaded] == [result.coords for result in saved]
    assert_same([*loaded, loaded.history], [*saved, saved.history])


def test_a_loaded_selection_reruns_bit_for_bit_after_two_saves(runs, path):
    runs[1:].save(path)
    gd.load(path)[[6, 2]].save(path)
    loaded = gd.load(path)
    assert_same([loaded.rerun(0, **AGAIN), loaded.rerun(1, **AGAIN)], [runs[7], runs[3]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": (DATA[0], DATA[1] + 1)}, "differs in its data"),
        ({"loss": lambda p, batch, scale: loss(p, batch, 2 * scale)}, "differs in its loss"),
        ({"key": jax.random.key(1)}, "differs in its key"),
    ],
    ids=["data", "loss", "key"],
)
def test_a_rerun_names_what_differs(runs, path, change, message):
    runs.save(path)
    with pytest.raises(ValueError, match=message):
        gd.load(path).rerun(0, **AGAIN | change)


def test_a_rerun_names_what_is_missing(runs, path):
    runs.save(path)
    with pytest.raises(ValueError, match="Pass data=, val_data=, metrics= again"):
        gd.load(path).rerun(0, loss=loss)


def test_a_rerun_that_ends_elsewhere_raises_and_names_the_versions(runs, path):
    runs.save(path)
    rewritten(path, lambda manifest: manifest["provenance"]["versions"].update(jax="0.1"))
    with pytest.raises(RuntimeError, match=f"jax was 0.1 and is {jax.__version__}"):
        gd.load(path).rerun(0, **AGAIN | {"loss": lambda p, batch, scale: loss(p, batch, 2 * scale)})


def test_float64_restarts_keep_their_digits_and_their_minima(path):
    def well(x):
        return (x * x - 2) ** 2

    with jax.enable_x64(True):
        runs = gd.sweep(well, gd.Axis("x", [-2.0, 0.0, 1.0]), stop=gd.GradNorm(1e-11))
        runs.save(path)
    loaded = gd.load(path)
    assert loaded[2].params == loaded.rerun(2, loss=well).params == pytest.approx(2**0.5, rel=1e-10)
    assert loaded[1:].minima(loss=well).of_run.tolist() == [-1, 0]


def test_equinox_models_of_two_sizes_with_an_optax_rule(path):
    eqx = pytest.importorskip("equinox")
    models = gd.Axis("width", {n: eqx.nn.MLP(1, 1, n, 1, jnp.tanh, key=KEY) for n in (2, 3)})
    call = {"loss": lambda model: jnp.sum(model(jnp.ones(1)) ** 2), "rule": optax.adam(0.1)}
    runs = gd.sweep(start=models, steps=3, record_params=True, **call)
    runs.save(path)
    assert_same(list(gd.load(path, like=models)), list(runs))
    with pytest.raises(ValueError, match=r"\['weight'\] was of shape \(3, 1\), and in like it is of shape \(2, 1\)"):
        gd.load(path, like=models.entry(0))
    plain = gd.load(path)
    np.testing.assert_array_equal(plain[1].params["layers"][0]["weight"], runs[1].params.layers[0].weight)
    assert repr(plain[1].params["activation"]) == "<tanh: not saved>"
    with pytest.raises(ValueError, match="Pass loss=, start=, rule= again"):
        plain.rerun(0)


def test_an_nnx_model_that_is_lent_its_classes_reruns_from_its_saved_start(path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax 0.12.12 does not import on JAX 0.12.2

    def square(model):
        return jnp.sum(model(jnp.ones(2)) ** 2)

    runs = gd.sweep(square, nnx.Linear(2, 1, rngs=nnx.Rngs(0)), gd.Adam(gd.Axis("lr", [0.1, 0.2])), steps=3)
    runs.save(path)
    loaded = gd.load(path, like=lambda key: nnx.Linear(2, 1, rngs=nnx.Rngs(1)))
    assert_same([loaded[1], loaded.rerun(1, loss=square)], [runs[1], runs[1]])


def test_a_failed_save_leaves_the_old_file(runs, path, monkeypatch):
    runs[:2].save(path)

    def full(*args, **options):
        raise OSError("No space left on device")

    monkeypatch.setattr(np.lib.format, "write_array", full)
    with pytest.raises(OSError, match="No space"):
        runs.save(path)
    assert len(gd.load(path)) == 2 and os.listdir(path.parent) == [path.name]


def test_a_damaged_file_is_refused(runs, path):
    runs.save(path)
    whole, losses = path.read_bytes(), runs.loss[[0]].tobytes()
    for content in (b"", whole[:100], whole[: len(whole) // 2], whole[:-5], whole.replace(losses, bytes(4))):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged or cut short"):
            gd.load(path)


def test_a_foreign_or_newer_file_is_refused(runs, tmp_path):
    (tmp_path / "pickle").write_bytes(pickle.dumps([1]))
    np.savez(tmp_path / "arrays.npz", a=1)
    for name in ("pickle", "arrays.npz"):
        with pytest.raises(ValueError, match="not a table saved by gdjax"):
            gd.load(tmp_path / name)
    for use in (gd.load, runs.save):
        with pytest.raises(IsADirectoryError, match="is a folder"):
            use(tmp_path)
    runs.save(tmp_path / "runs")
    rewritten(tmp_path / "runs", lambda manifest: manifest.update(format=3))
    with pytest.raises(ValueError, match="has format 3.*Upgrade gdjax"):
        gd.load(tmp_path / "runs")


@pytest.mark.parametrize(("module", "name"), [("this", "Zen"), ("pathlib", "Path")])
def test_a_file_cannot_have_a_module_imported_or_a_class_called(runs, path, capsys, module, name):
    runs.save(path)
    statics = {"is": "dict", "keys": [], "items": []}
    node = {"is": "node", "module": module, "name": name, "like": None, "keys": [], "items": [], "statics": statics}
    rewritten(path, lambda manifest: manifest["parts"][0]["result"].update(aux=node))
    assert type(gd.load(path)[0].aux) is dict and not capsys.readouterr().out


def test_a_file_from_the_first_release_still_opens():
    """Never write this file again: it stands for those that users hold."""
    runs = gd.load(Path(__file__).with_name("format-1.gdjax"))
    assert runs.coords["rule"].tolist() == ["gd", "gd", "gd", "adam"]
    np.testing.assert_array_equal(runs.coords["lr"], [0.1, 0.5, 30, np.nan])
    np.testing.assert_allclose(runs.params["x"][:2], [0.729, 0.125], rtol=1e-6)
    assert runs.history["loss"][1].tolist() == [0.5, 0.125, 0.03125, 0.0078125]
    assert runs.status[2] == gd.Status.DIVERGED and runs.best_setting() == {"rule": "gd", "lr": 0.5}
    assert runs[3].params["half"].dtype == jnp.bfloat16 and runs[3].params["key"] == jax.random.key(7)
    assert isinstance(runs[3].state, gd.State) and "tiles of" in runs.plan and str(runs).startswith("4 runs")
    assert runs.rerun(1, loss=lambda p: p["x"] ** 2 / 2).params["x"] == 0.125
