"""Schedules that depend on the run: on its budget, or on its progress."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax as gd

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def falling(x, batch=None):
    """Its gradient is 1, so descent from 0 ends at minus the sum of the rates."""
    return x + (0 if batch is None else 0 * jnp.mean(batch))


def cosine_sum(steps, warmup, first=0):
    k, warmup = np.arange(first, steps), warmup * steps if warmup < 1 else warmup
    return np.where(k < warmup, k / warmup, (1 + np.cos(np.pi * (k - warmup) / (steps - warmup))) / 2).sum()


def test_a_schedule_spans_the_budget_of_each_run():
    rule = gd.GradientDescent(gd.WarmupCosine(1.0, warmup=gd.Axis("warmup", [0.25, 3])))
    sizes = gd.Axis("size", [2, 5])
    runs = gd.sweep(falling, 0.0, rule, data=np.ones(10), batch_size=sizes, sampling="ordered", epochs=4)
    for run in runs:
        assert run.params == pytest.approx(-cosine_sum(40 // run.coords["size"], run.coords["warmup"]), rel=1e-5)


def test_a_continued_run_spans_all_its_steps():
    def descend(start, state, steps):
        schedule = gd.Warmup(gd.WarmupCosine(1.0, warmup=1), 0.1)
        return gd.minimize(falling, start, gd.GradientDescent(schedule), steps=steps, stop=(), state=state)

    first = descend(0.0, None, 10)
    k = np.arange(10, 120)
    wanted = float(first.params) - (np.minimum(1, (k + 1) / 12) * (1 + np.cos(np.pi * (k - 1) / 119)) / 2).sum()
    for continued in (descend, jax.jit(descend, static_argnums=2)):
        assert continued(first.params, first.state, 110).params == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("schedule", [gd.WarmupCosine(1.0), gd.Warmup(1.0, 0.1), gd.ReduceOnPlateau(1.0)])
def test_outside_a_run_they_are_refused(schedule):
    with pytest.raises(ValueError, match="minimize"):
        gd.Adam(schedule).init(1.0)


def test_a_warmup_longer_than_the_budget_is_refused():
    with pytest.raises(ValueError, match=r"warmup is 100\.0 and steps is 50"):
        gd.minimize(falling, 0.0, gd.Adam(gd.WarmupCosine(1.0, warmup=100)), steps=50)


def keras_descent(patience, epochs):
    """Descent on |x|, two steps an epoch, with the callback's logic: a factor of 0.3 and a cooldown of 2."""
    x, lr, best, wait, cooling = 1.0, 0.7, np.inf, 0, 0
    for _ in range(epochs):
        for _ in range(2):
            x -= lr * np.sign(x)
        if cooling:
            cooling, wait = cooling - 1, 0
        if abs(x) < best - 1e-4:
            best, wait = abs(x), 0
        elif not cooling:
            wait += 1
            if wait >= patience:
                lr, cooling, wait = max(0.3 * lr, 0.01), 2, 0
    return x


def test_reduce_on_plateau_follows_keras_and_continues(tmp_path):
    def descend(solve, patience, start=1.0, **options):
        schedule = gd.ReduceOnPlateau(0.7, 0.3, patience, min_delta=1e-4, cooldown=2, min_lr=0.01)
        rule = (
            gd.from_optax(optax.sgd, learning_rate=schedule) if solve is gd.minimize else gd.GradientDescent(schedule)
        )
        rows = {"data": np.ones(4), "val_data": np.ones(2), "batch_size": 2, "sampling": "ordered"}
        return solve(lambda x, rows: abs(x) * rows.mean(), start, rule, **rows, **options)

    runs = descend(gd.sweep, gd.Axis("patience", [1, 3]), epochs=20, checkpoint=tmp_path / "job")
    np.testing.assert_allclose(runs.params, [keras_descent(1, 20), keras_descent(3, 20)], atol=1e-5)
    runs.save(tmp_path / "runs")
    assert gd.load(tmp_path / "runs")[0].state.memory.plateaus[0].scale == runs[0].state.memory.plateaus[0].scale < 1
    first = descend(gd.minimize, 3, epochs=3)
    rest = descend(gd.minimize, 3, first.params, epochs=17, state=first.state)
    assert rest.params == pytest.approx(keras_descent(3, 20), abs=1e-5)
