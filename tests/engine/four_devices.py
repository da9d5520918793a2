"""Checks that need several devices, which must be asked for before JAX starts. `test_devices` runs them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import gdjax as gd
from gdjax.engine.loaded import LoadedTiles
from tests.common import key, quadratic, regression, squares

RULE = gd.GradientDescent(0.05)  # Adam would hide a gradient of the wrong scale


def test_a_sweep_uses_every_device_and_agrees_with_one(monkeypatch):
    used, park = set(), LoadedTiles.park
    monkeypatch.setattr(LoadedTiles, "park", lambda loaded: (used.add(loaded.device), park(loaded)))

    def sweep(**options):
        rule = gd.GradientDescent(gd.Axis("lr", np.linspace(1e-4, 1e-3, 7)))
        data = {"data": regression(), "batch_size": 7, "steps": 20_000}
        return gd.sweep(squares, np.zeros(3), rule, seeds=3, key=key(), width=2, **data, **options).params

    one = sweep(devices=jax.devices()[1])
    assert used == {jax.devices()[1]}
    np.testing.assert_allclose(sweep(devices=jax.devices()[:2]), one, rtol=1e-4)
    np.testing.assert_allclose(sweep(), one, rtol=1e-4)
    assert used == set(jax.devices())


@pytest.mark.parametrize("options", [{"batch_size": 7}, {}, {"chunk_size": 30}, {"data": regression(100)}])
def test_data_parallel_runs_agree(options):
    def solve(count):
        arguments = {"data": regression(), "steps": 20, "key": key()} | options
        return gd.minimize(squares, np.zeros(3), RULE, devices=jax.devices()[:count], **arguments)

    one = solve(1)
    for count in (2, 4):
        found = solve(count)
        assert len(found.params.sharding.device_set) == count
        np.testing.assert_allclose(found.params, one.params, rtol=1e-5)
        np.testing.assert_allclose(found.loss, one.loss, rtol=1e-5)


def test_each_device_takes_its_own_rows():
    def solve(start):
        options = {"data": regression(), "batch_size": 10, "steps": 5, "key": key()}
        return gd.minimize(squares, start, RULE, devices=jax.devices(), **options).params

    assert "all-reduce" in jax.jit(solve).lower(jnp.zeros(3)).compile().as_text()
    np.testing.assert_allclose(jax.jit(solve)(jnp.zeros(3)), solve(jnp.zeros(3)), rtol=1e-5)


def test_streamed_data_on_several_devices():
    options = {"data": gd.Stream(regression(), 500), "batch_size": 7, "steps": 40, "key": key()}
    one = gd.minimize(squares, np.zeros(3), RULE, **options)
    split = gd.minimize(squares, np.zeros(3), RULE, devices=jax.devices(), **options)
    swept = gd.sweep(squares, np.zeros(3), gd.GradientDescent(gd.Axis("lr", [0.01] * 4 + [0.05])), **options)
    np.testing.assert_allclose([split.params, swept.params[4]], [one.params] * 2, rtol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("rule", [gd.Adam(0.1), gd.LBFGS()])
def test_sharded_parameters_stay_so(kind, rule, tmp_path):
    sharding = NamedSharding(jax.make_mesh((4,), ("model",), axis_types=(kind,)), PartitionSpec("model"))
    options = {"data": regression(50, 8), "steps": 10}
    result = gd.minimize(squares, jax.device_put(jnp.zeros(8), sharding), rule, **options)
    assert result.params.sharding == sharding
    np.testing.assert_allclose(result.params, gd.minimize(squares, np.zeros(8), rule, **options).params, atol=1e-4)
    more = gd.minimize(squares, result.params, rule, state=result.state, checkpoint=tmp_path, **options)
    again = gd.minimize(
        squares, result.params, rule, state=result.state, checkpoint=tmp_path, **options | {"steps": 12}
    )
    assert again.params.sharding == sharding
    whole = gd.minimize(squares, np.zeros(8), rule, **options | {"steps": 22})
    np.testing.assert_allclose(again.loss, whole.loss, rtol=1e-4)
    np.testing.assert_allclose(again.params, whole.params, atol=2e-3)
    assert more.loss <= result.loss * (1 + 1e-5)


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit])
def mesh(request):
    mesh = jax.make_mesh((4,), ("model",), axis_types=(request.param,))
    with jax.set_mesh(mesh):
        yield mesh


def split(array):
    return jax.device_put(np.float32(array), PartitionSpec("model"))


def test_minimize_under_a_mesh(mesh):
    target = np.arange(4.0)
    for start in (split(np.zeros(4)), jnp.zeros(4), np.zeros(4)):
        result = gd.minimize(lambda x: quadratic(x - target), start, gd.GradientDescent(0.5), steps=2)
        np.testing.assert_allclose(result.params + split(target), 1.75 * target)
    traced = jax.jit(lambda x: gd.minimize(lambda x: quadratic(x - target), x).params)(split(np.zeros(4)))
    np.testing.assert_allclose(traced, target, atol=1e-5)


def test_a_loss_may_name_the_axes_of_the_mesh(mesh):
    def loss(w, batch):
        if mesh.explicit_axes:
            w = jax.sharding.reshard(w, PartitionSpec("model"))
            return 0.5 * jnp.mean((jnp.dot(batch[0], w, out_sharding=PartitionSpec()) - batch[1]) ** 2)
        return squares(jax.lax.with_sharding_constraint(w, PartitionSpec("model")), batch)

    data = regression(50, 4)
    result = gd.minimize(loss, split(np.zeros(4)), data=data, metrics={"again": gd.Minimize(loss)})
    np.testing.assert_allclose(result.params, np.linalg.lstsq(*data)[0], rtol=2e-3)
    with pytest.raises((ValueError, RuntimeError), match="A sweep keeps each run on one device"):
        gd.sweep(loss, np.zeros(4), data=data)


def test_a_sweep_and_what_follows_it_under_a_mesh(mesh, tmp_path):
    target = split(np.arange(4))
    runs = gd.sweep(lambda x: quadratic(x - target), lambda key: jax.random.normal(key, (4,)), seeds=3, key=key())
    runs.save(tmp_path / "runs")
    for found in (runs.best(), runs.rerun(1), runs.minima()[0], gd.load(tmp_path / "runs")[2]):
        np.testing.assert_allclose(found.params - target, 0, atol=1e-4)
