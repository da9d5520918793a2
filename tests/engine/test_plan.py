"""Plans for machines that are not at hand, and what a plan may not change."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax.compile import planning
from gdjax.compile.hardware import Hardware
from gdjax.engine import pacing, workers
from gdjax.engine.parking import tile_sets_of
from tests.common import assert_same_bits, draw_network, himmelblau, key, network, regression


class Planned(Exception):
    pass


def plan_on(hardware, call, monkeypatch):
    """The plan that a call would get on this hardware, and its job. Nothing is compiled."""

    def stop(job, signature, _, *pinned, **options):
        raise Planned(planning.plan_for(job, signature, hardware, *pinned, **options), job)

    with monkeypatch.context() as patch, pytest.raises(Planned) as planned:
        patch.setattr("gdjax.engine.group.plan_for", stop)
        call()
    return planned.value.args


def many_starts():
    return gd.sweep(himmelblau, gd.Axis.stacked("start", np.zeros((65_536, 2))), gd.Adam(0.1))


def wide_networks():
    def loss(weights, batch):
        return jnp.mean((jnp.tanh(batch @ weights[0]) @ weights[1]) ** 2)

    start, options = (np.ones((200, 300)), np.ones((300, 10))), {"batch_size": 64, "seeds": 4, "key": key()}
    return gd.sweep(loss, start, gd.Adam(gd.Axis("lr", np.linspace(0.1, 0.2, 32))), data=np.ones((640, 200)), **options)


@pytest.mark.parametrize("call", [many_starts, wide_networks])
def test_every_core_gets_a_tile_set_and_a_shared_tile_holds_one_cohort(call, monkeypatch):
    for cores, vector_bytes in ((1, 16), (2, 64), (16, 32), (64, 64)):
        plan, job = plan_on(Hardware("cpu", cores, 0, vector_bytes=vector_bytes), call, monkeypatch)
        tile_sets = tile_sets_of(np.arange(job.runs), job.cohort, plan, cores)
        tiles = np.concatenate([tile_set.tiles for tile_set in tile_sets])
        assert len(tile_sets) >= cores and set(tiles.ravel()) == set(range(job.runs))
        assert not (plan.shares and np.ptp(tiles // job.cohort, axis=1).any())


def restarts(**options):
    starts = gd.Axis("start", np.random.default_rng(0).normal(size=(150, 2)))
    rule = gd.Momentum(gd.Axis("lr", [1e-3, 3e-3, 1.0]))
    return gd.sweep(himmelblau, starts, rule, steps=203, stop=gd.GradNorm(1e-2), record_every=50, **options)


def training(**options):
    options |= {"data": regression(), "batch_size": 10, "epochs": 3, "seeds": 3, "key": key(), "record_every": 7}
    return gd.sweep(network, draw_network, gd.Adam(gd.Axis("lr", [0.01, 0.02])), stop=gd.Plateau(2), **options)


@pytest.mark.parametrize("call", [restarts, training])
def test_where_python_looks_in_changes_no_bit(call, monkeypatch):
    wanted = call()
    for name in ("CALL", "ROUND", "ROUND_OVERHEAD", "PARKING_PER_RUN", "PARKING_PER_BYTE"):
        monkeypatch.setattr(pacing, name, 0)
    found = call()
    assert_same_bits((found.params, found.steps, found.history), (wanted.params, wanted.steps, wanted.history))


def test_every_layout_gives_the_same_answers_and_a_pinned_plan_the_same_bits():
    wanted = training()
    assert_same_bits(training(plan=wanted.plans[0]).params, wanted.params)
    for plan in ({"width": 1, "libraries": True, "rewrites": ()}, {"width": 16, "axis": -1, "shares": False}):
        found = training(plan=plan)
        assert all(getattr(found.plans[0], name) == value for name, value in plan.items())
        np.testing.assert_allclose(found.loss, wanted.loss, rtol=1e-3)
        assert_same_bits(found.rerun(2).params, found[2].params)


@pytest.mark.parametrize(
    ("plan", "message"),
    [({"wide": 2}, "no field 'wide'"), ({"axis": 1}, "0 or -1"), ({"rewrites": ["x"]}, "no rewrite"), (3, "a dict")],
)
def test_a_bad_plan_is_refused(plan, message):
    with pytest.raises((TypeError, ValueError), match=message):
        restarts(plan=plan)


@pytest.mark.parametrize("axis", [0, -1])
def test_a_run_has_the_same_bits_however_its_neighbours_end(axis):
    starts, plan = gd.Axis("start", np.random.default_rng(0).normal(size=(70, 2))), {"width": 35, "axis": axis}
    runs = gd.sweep(himmelblau, starts, stop=gd.GradNorm(1e-3), plan=plan)
    assert len(set(runs.steps)) > 1
    for index, run in enumerate(runs):
        assert_same_bits(runs.rerun(index), run)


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
