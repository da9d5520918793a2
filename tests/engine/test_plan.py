"""Plans for machines that are not at hand, and what a plan may not change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax.compile.cost import Cost
from gdjax.compile.hardware import Hardware
from gdjax.compile.plan import Work, make_plan
from gdjax.engine import pacing, workers
from gdjax.engine.loaded import LoadedTiles
from gdjax.engine.parking import tile_sets_of
from tests.common import assert_same_bits, draw_network, himmelblau, key, network, regression, squares

TINY = Cost(elementwise=3, largest=2, scratch=100)
NETWORK = Cost(elementwise=2e4, shared_products=3e7, own_products=4e5, largest=10**5, scratch=10**6)
GPU = Hardware("gpu", 1, 2**30)


def work(runs, cost, state_bytes, cohort=None):
    return Work(runs, cohort or runs, cost, cost, state_bytes, 0, 0)


@pytest.mark.parametrize("cores", [1, 2, 16, 64])
@pytest.mark.parametrize("job", [work(100_000, TINY, 60), work(64, NETWORK, 2 * 10**6, cohort=16)])
def test_every_core_gets_a_tile_set(job, cores):
    plan = make_plan(job, Hardware("cpu", cores, 0), None)
    tile_sets = tile_sets_of(np.arange(job.runs), job.cohort, plan, cores)
    assert len(tile_sets) >= cores and plan.tiles * plan.width * job.state_bytes <= 2**25
    assert set(np.concatenate([tile_set.rows for tile_set in tile_sets])) == set(range(job.runs))


def test_a_shared_tile_holds_one_cohort():
    job = work(60, NETWORK, 10**5, cohort=20)
    plan = make_plan(job, Hardware("cpu", 2, 0), None)
    live = np.flatnonzero(np.random.default_rng(0).random(60) < 0.7)
    tiles = np.concatenate([tile_set.tiles for tile_set in tile_sets_of(live, 20, plan, 2)])
    assert plan.shares and plan.width > 1 and not np.ptp(tiles // 20, axis=1).any() and set(tiles.ravel()) == set(live)


def test_a_gpu_gets_wide_tiles_within_its_memory():
    small, large = make_plan(work(10_000, TINY, 60), GPU, None), make_plan(work(10_000, NETWORK, 2 * 10**6), GPU, None)
    assert small.width == 10_000 and small.burst > 1 and not small.fused and small.axis == 0
    assert large.width > 16 and large.width * 3 * 2 * 10**6 < GPU.memory


def restarts(**options):
    starts = gd.Axis("start", np.random.default_rng(0).normal(size=(150, 2)))
    rule = gd.Momentum(gd.Axis("lr", [1e-3, 3e-3, 1.0]))
    return gd.sweep(himmelblau, starts, rule, steps=203, stop=gd.GradNorm(1e-2), record_every=50, **options)


def training():
    options = {"data": regression(), "batch_size": 10, "epochs": 3, "seeds": 3, "key": key(), "record_every": 7}
    return gd.sweep(network, draw_network, gd.Adam(gd.Axis("lr", [0.01, 0.02])), stop=gd.Plateau(2), **options)


@pytest.mark.parametrize("call", [restarts, training])
def test_the_gpu_plan_gives_the_same_answers_on_a_cpu(call, monkeypatch):
    wanted = call()
    monkeypatch.setattr(workers, "hardware_of", lambda devices: GPU)
    found = call()
    assert "gpu" in found.plan and (found.status == wanted.status).all() and (found.steps == wanted.steps).mean() > 0.99
    np.testing.assert_allclose(found.history["loss"][:, :2], wanted.history["loss"][:, :2], rtol=1e-2, atol=1e-4)


@pytest.mark.parametrize("call", [restarts, training])
def test_where_python_looks_in_changes_no_bit(call, monkeypatch):
    wanted = call()
    for name in ("CALL", "ROUND", "ROUND_OVERHEAD", "PARKING_PER_RUN", "PARKING_PER_BYTE"):
        monkeypatch.setattr(pacing, name, 0)
    found = call()
    assert_same_bits((found.params, found.steps, found.history), (wanted.params, wanted.steps, wanted.history))


def test_an_odd_number_of_tiles_take_turns(monkeypatch):
    monkeypatch.setattr(workers, "hardware_of", lambda devices: Hardware("cpu", 2, 0))
    monkeypatch.setattr(pacing.Pace, "round_steps", lambda *_: 1000)
    rule = gd.Adam(gd.Axis("lr", [0.01, 0.02, 0.03]))
    options = {"data": regression(), "batch_size": 10, "steps": 99, "key": key(), "record_every": 7, "width": 1}
    wanted, parked = gd.sweep(network, draw_network, rule, **options), []
    monkeypatch.setattr(pacing, "_parking_seconds", lambda *_: 0)
    monkeypatch.setattr(
        LoadedTiles, "park", lambda loaded, park=LoadedTiles.park: (park(loaded), parked.append(loaded.clock))
    )
    found = gd.sweep(network, draw_network, rule, **options)
    assert sorted(parked) == [49] * 3 + [99] * 3
    assert_same_bits((found.params, found.loss, found.history), (wanted.params, wanted.loss, wanted.history))


@pytest.mark.parametrize(("columns", "written_out"), [(10, True), (1000, False)])
def test_a_few_small_linear_models_keep_clear_of_libraries(columns, written_out):
    data, rates = regression(64, columns), np.float32([1e-4, 2e-4, 3e-4])
    rule, options = gd.GradientDescent(gd.Axis("lr", rates)), {"data": data, "steps": 1, "stop": (), "width": 3}
    runs = gd.sweep(squares, np.zeros(columns), rule, **options)
    np.testing.assert_allclose(runs.params, np.outer(rates, data[1] @ data[0] / 64), rtol=1e-3, atol=1e-5)
    assert_same_bits(runs.rerun(2).params, runs[2].params)
    cost = Cost().add(jax.make_jaxpr(squares)(np.zeros(columns), data).jaxpr, [True, False, False])
    assert make_plan(work(3, cost, 12 * columns), Hardware("cpu", 1, 0), 3).libraries != written_out


def test_a_doubted_run_changes_no_neighbours_status():
    def loss(clock, row, shape):
        first, others, climb = shape
        return jnp.mean(jnp.where(row == 0, first, others)) + jax.lax.stop_gradient((1 + climb) * clock) - clock

    shapes, rule = np.float32([[1, 100, 1], [100, 1, 3], [1, 1, 3]]), gd.GradientDescent(1.0)
    options = {"data": np.arange(10), "batch_size": 1, "sampling": "ordered", "steps": 1000}
    runs = gd.sweep(loss, 0.0, rule, args={"shape": gd.Axis("shape", shapes)}, width=3, **options)
    alone = [gd.minimize(loss, 0.0, rule, args={"shape": shape}, **options).status for shape in shapes]
    assert runs.status.tolist() == alone == [gd.Status.MAX_STEPS, gd.Status.MAX_STEPS, gd.Status.DIVERGED]


def test_the_width_can_be_seen_and_set():
    assert "tiles of 7" in restarts(width=7).plan


def test_a_tile_that_has_ended_keeps_its_last_point_of_history(monkeypatch):
    monkeypatch.setattr(pacing, "CALL", 0)
    monkeypatch.setattr(pacing.Pace, "round_steps", lambda *_: 1000)
    monkeypatch.setattr(workers, "hardware_of", lambda devices: Hardware("cpu", 1, 0))
    rule, data = gd.GradientDescent(gd.Axis("lr", [1e-3, 1e3])), regression()
    options = {"data": data, "val_data": data, "steps": 50, "record_every": 50, "width": 1}
    runs = gd.sweep(network, draw_network, rule, key=key(), **options)
    assert runs.status[1] == gd.Status.DIVERGED and 0 < runs.steps[1] < 40
    assert runs.history["loss"][1, 1] == runs.loss[1]
