"""Basin hopping, on losses whose minima are known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax import Status
from tests.common import assert_same_bits, himmelblau, key, quadratic


def rastrigin(x):
    """Its minima lie near the whole numbers, and the least is 0."""
    return jnp.sum(x**2 + 20 * jnp.sin(jnp.pi * x) ** 2)


def scaled(x, unit):
    return unit**3 * rastrigin(x / unit)


def chains(unit=1.0, hops=120, **options):
    starts = gd.Axis("start", unit * np.float32([[4, -3, 5, 2], [4, -3, 5, 2], [-5, 5, 3, 4]]))
    options = {"key": key(), "search": gd.BasinHopping(hops), "args": {"unit": np.float32(unit)}} | options
    return gd.sweep(scaled, starts, **options)


def everything(runs):
    return runs.params, runs.loss, runs.steps, runs.status, runs.history


@pytest.mark.parametrize("unit", [1e-3, 1.0, 1e4])
def test_every_chain_reaches_the_least_minimum_in_any_units(unit):
    runs = chains(unit, hops=300)
    assert (runs.status == Status.CONVERGED).all()
    np.testing.assert_allclose(runs.params / unit, 0, atol=1e-3)
    history = runs.history
    np.testing.assert_allclose(
        history["loss"],
        jax.vmap(jax.vmap(rastrigin))(history["params"] / unit) * unit**3,
        rtol=1e-3,
        atol=1e-4 * unit**3,
    )
    assert_same_bits(history["best_loss"], np.minimum.accumulate(history["loss"], axis=1))
    assert (history["step"][:, -1] == runs.steps).all() and (history["loss"][0] != history["loss"][1]).any()


def test_chains_repeat_from_their_key_resume_and_rerun_to_the_same_bits(tmp_path, monkeypatch):
    def stop(runs):
        assert set(runs.status) <= {Status.RUNNING, Status.INTERRUPTED}
        if np.isfinite(runs.history["step"]).sum(axis=1).min() > 10:
            raise StopIteration

    whole = chains(hops=30)
    assert (chains(hops=30, key=key(1)).steps != whole.steps).all()
    monkeypatch.setattr(gd.Observer, "every", 0)
    monkeypatch.setattr("gdjax.engine.observers.CALLBACK_SHARE", np.inf)
    stopped = chains(hops=30, callback=stop, checkpoint=tmp_path / "runs")
    done = np.isfinite(stopped.history["step"][0]).sum()
    assert 10 < done < 31 and (stopped.status == Status.INTERRUPTED).all()
    np.testing.assert_allclose(stopped.loss, whole.history["best_loss"][:, done - 1], rtol=1e-5, atol=1e-9)
    assert_same_bits(everything(stopped.rerun(2)), everything(stopped[2]))
    for _ in range(2):
        assert_same_bits(everything(chains(hops=30, checkpoint=tmp_path / "runs")), everything(whole))
    with pytest.raises(ValueError, match="differs in its prune or search"):
        chains(hops=31, checkpoint=tmp_path / "runs")
    whole.save(tmp_path / "table")
    assert_same_bits(everything(gd.load(tmp_path / "table").rerun(1, loss=scaled)), everything(whole[1]))
    assert chains(hops=30, stop=(gd.Stationary(), gd.TimeLimit(0))).rerun(0).steps == 0
    with pytest.raises(ValueError, match="only from a checkpoint"):
        stopped.resume(steps=5)


def test_minima_lists_what_all_the_hops_found(x64):
    runs = gd.sweep(himmelblau, np.array([3.0, 2.0]), seeds=2, search=gd.BasinHopping(40), key=key())
    found = sorted(tuple(minimum.params) for minimum in runs.minima())
    wanted = [(-3.779310, -3.283186), (-2.805118, 3.131312), (3, 2), (3.584428, -1.848126)]
    np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_lone_chain_keeps_to_its_bounds_and_leaves_frozen_entries_alone():
    def loss(p):
        return rastrigin(p["free"]) + rastrigin(p["fixed"]) + jnp.where(p["free"][1] > 6, jnp.nan, 0)

    start = {"free": np.float32([4, 4, 4]), "fixed": np.float32(2.3), "name": "model"}
    rule = gd.Frozen(gd.Constrained(gd.LBFGS(), gd.Box(lo=0.6)), {"fixed": True, "free": np.array([0, 0, 1], bool)})
    seen = []
    result = gd.minimize(loss, start, rule, search=gd.BasinHopping(80, 1.5, 2.0), key=key(), callback=seen.append)
    np.testing.assert_allclose(result.params["free"], [0.995, 0.995, 4], atol=1e-3)
    assert (result.history["params"]["fixed"] == start["fixed"]).all() and result.params["name"] == "model"
    assert result.status == Status.CONVERGED and seen[-1].loss == result.loss


def test_what_cannot_hop_is_refused():
    options = {"search": gd.BasinHopping(3), "key": key()}
    cases = {
        "key is needed": lambda: gd.minimize(quadratic, 1.0, search=gd.BasinHopping(3)),
        "search must be": lambda: gd.sweep(quadratic, 1.0, search="basinhopping", key=key()),
        "cannot be pruned": lambda: gd.sweep(quadratic, 1.0, prune=gd.SuccessiveHalving(), **options),
        "leave out record_every": lambda: gd.sweep(quadratic, 1.0, record_every=1, **options),
        "inside jit": lambda: jax.jit(lambda x: gd.minimize(quadratic, x, **options))(1.0),
        "model_state": lambda: gd.minimize(lambda x, n: (x * x, n + 1), 1.0, gd.Adam(0.1), model_state=0.0, **options),
        "step_size must be": lambda: gd.BasinHopping(3, step_size=0),
        "hops must be": lambda: gd.BasinHopping(2.5),
    }
    for message, call in cases.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
