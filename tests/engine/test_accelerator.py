"""An accelerator's plan, run on whatever device is at hand, with counts of what would cost time on one."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax.compile.executables import Source
from gdjax.compile.hardware import Hardware
from gdjax.core.tracing import equations
from gdjax.core.unstable import eval_jaxpr, opened
from gdjax.engine import workers
from gdjax.run import loop
from tests.common import key, regression, squares
from tests.engine.test_plan import many_starts, plan_on, restarts, training

GPU = Hardware("gpu", 1, 2**28)


@pytest.fixture
def sources(monkeypatch):
    """Plans for a GPU, and lists the programs that are compiled."""
    seen = []
    monkeypatch.setattr(workers, "hardware_of", lambda devices: GPU)
    monkeypatch.setattr(Source, "lower", lambda source, lower=Source.lower: seen.append(source) or lower(source))
    return seen


def fits():
    sets = gd.Axis.stacked("set", jax.tree.map(lambda *a: np.stack(a), *(regression(seed=seed) for seed in range(5))))
    return gd.sweep(squares, np.zeros(3), data=sets)


@pytest.mark.parametrize("call", [restarts, training, fits])
def test_it_gives_the_same_answers_and_lowers_for_cuda_and_tpu(call, request):
    wanted = call()
    sources = request.getfixturevalue("sources")
    jax.clear_caches()
    found = call()
    assert "gpu" in found.plan and (found.status == wanted.status).all()
    finite = wanted.status < gd.Status.DIVERGED
    np.testing.assert_allclose(found.loss[finite], wanted.loss[finite], rtol=1e-2, atol=1e-4)
    assert len(sources) >= 2
    for source in sources:
        program = jax.jit(lambda *arrays, closed=source.closed: eval_jaxpr(closed, *arrays))
        assert program.trace(*source.closed.in_avals).lower(lowering_platforms=("cuda", "tpu")).as_text()
        products = [eqn for eqn in equations(opened(source.closed)) if eqn.primitive.name == "dot_general"]
        assert all((eqn.params["precision"] is None) == (call is training) for eqn in products)


@pytest.mark.parametrize(("record_every", "most_trips"), [(None, 0.25), (1, 3.1), (0, 0.2)])
def test_it_computes_only_the_steps_asked_for_with_few_trips_to_the_host(
    record_every, most_trips, sources, monkeypatch
):
    counts = collections.Counter()

    def counted(name, function):
        return lambda *given: jax.debug.callback(lambda: counts.update([name])) or function(*given)

    monkeypatch.setattr(loop, "evaluate", counted("steps", loop.evaluate))
    monkeypatch.setattr(loop, "_goes_on", counted("trips", loop._goes_on))  # a while loop's test is read by the host
    rule = gd.GradientDescent(gd.Axis("lr", [0.1, 0.2, 0.3]))
    runs = gd.sweep(jnp.cos, 1.0, rule, steps=1000, stop=(), record_every=record_every)
    jax.effects_barrier()
    jax.clear_caches()  # of programs that count
    assert (runs.steps == 1000).all() and 1000 <= counts["steps"] <= 1100 and counts["trips"] <= 1000 * most_trips


def test_each_of_32_processes_gets_an_equal_share(monkeypatch):
    plan, job = plan_on(GPU._replace(processes=32), many_starts, monkeypatch)
    assert job.runs == 32 * plan.width


def test_metrics_stay_within_its_memory(sources):
    def loss(weights, rows):
        return jnp.mean(jnp.tanh(rows @ weights) ** 2)

    def median(weights, rows):  # which cannot be taken in chunks
        return jnp.median(jnp.tanh(rows @ weights).sum(axis=1))

    rows = np.random.default_rng(0).standard_normal((4000, 8), np.float32)
    options = {"data": rows[:64], "val_data": rows, "metrics": {"median": median}, "batch_size": 32, "key": key()}
    runs = gd.sweep(loss, np.ones((8, 256)), gd.Adam(gd.Axis("lr", np.linspace(0.01, 0.1, 128))), steps=1, **options)
    assert GPU.memory < 128 * 4000 * 256 * 4 and runs.plans[0].width > 1
    assert max(source.lower().compile().memory_analysis().temp_size_in_bytes for source in sources[:]) < GPU.memory
