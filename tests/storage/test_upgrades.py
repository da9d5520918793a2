"""After an upgrade a function is traced differently, and only its numbers can tell whether it is the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from tests.common import key
from tests.engine.test_checkpoint import contents
from tests.storage.released import X, Y, ridge, squares, tilted

FULL = {"loss": squares, "start": np.zeros(3), "data": (X, Y), "rule": gd.Momentum(gd.Axis("lr", [0.01, 0.1]))}
BATCHES = FULL | {"batch_size": 20, "key": key()}


def rewritten(w, batch):
    """`squares` in other operations, and with other rounding."""
    errors = jnp.sum(batch[0] * (3 * w[None]), axis=1) / 3 - batch[1]
    return jnp.sum(errors * errors) / len(errors)


def noisy(loss):
    return lambda w, batch, key: loss(w + 0.1 * jax.random.normal(key, (3,)), batch)


def two(loss):
    return gd.Axis("loss", {"first": lambda w, batch: 2 * squares(w, batch), "second": loss})


@pytest.fixture(params=["jax"])
def upgrade(request, monkeypatch):
    return lambda: monkeypatch.setattr(f"{request.param}.__version__", "999")


@pytest.mark.parametrize(
    ("call", "wrap"),
    [
        (FULL | {"rule": gd.LBFGS()}, None),
        (BATCHES, None),
        (BATCHES | {"has_key": True, "seeds": 2}, noisy),
        (FULL, two),
        (BATCHES | {"data": gd.Stream((X, Y), block_bytes=700)}, None),
        (FULL | {"data": gd.Stream((X, Y), block_bytes=700), "chunk_size": 30}, None),
    ],
    ids=["converged", "minibatches", "noise", "last group", "streamed batches", "streamed passes"],
)
def test_the_loss_and_gradient_at_the_parked_points_decide(call, wrap, upgrade, tmp_path):
    def sweep(loss, steps, **options):
        return gd.sweep(**call | {"loss": wrap(loss) if wrap else loss}, steps=steps, **options)

    sweep(squares, 20, checkpoint=tmp_path)
    upgrade()
    before = contents(tmp_path)
    for other in (ridge, tilted):
        with pytest.raises(ValueError, match="differs in its loss"):
            sweep(other, 30, checkpoint=tmp_path)
    assert contents(tmp_path) == before
    np.testing.assert_allclose(sweep(rewritten, 30, checkpoint=tmp_path).loss, sweep(squares, 30).loss, rtol=1e-3)


@pytest.mark.parametrize("upgrade", ["gdjax"], indirect=True)
@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_the_decision_is_free_of_units_at_a_minimum_near_zero(scale, upgrade, tmp_path):
    centred = Y - Y.mean()

    def solve(loss):
        return gd.minimize(
            lambda m: scale * loss(m), 1.0, gd.GradientDescent(0.5 / scale), steps=3, checkpoint=tmp_path
        )

    first = solve(lambda m: jnp.mean((m - centred) ** 2))
    upgrade()
    with pytest.raises(ValueError, match="differs in its loss"):
        solve(lambda m: jnp.mean((m - centred) ** 2) + 0.01 * (m * m - m))
    assert solve(lambda m: jnp.cumsum((m - np.sort(centred)) ** 2)[-1] / len(Y)).params == first.params


@pytest.mark.parametrize(
    ("call", "change", "part"),
    [
        ({"start": lambda key: jnp.ones(3)}, {"start": lambda key: 2 * jnp.ones(3)}, "start function"),
        ({"rule": gd.Adam(lambda k: 0.1 / (1.0 + k))}, {"rule": gd.Adam(lambda k: 0.1 / (2.0 + k))}, "rule's code"),
        ({"metrics": {"m": lambda w, batch: w.sum()}}, {"metrics": {"m": lambda w, batch: w.max()}}, "metrics"),
        ({}, {"reduction": "sum"}, "reduction"),
    ],
    ids=["start", "schedule", "metric", "reduction"],
)
def test_other_functions_are_tried_too(call, change, part, upgrade, tmp_path):
    call = FULL | {"key": key(), "steps": 10, "checkpoint": tmp_path} | call
    first = gd.sweep(**call)
    upgrade()
    with pytest.raises(ValueError, match=f"differs in its {part}"):
        gd.sweep(**call | change)
    np.testing.assert_array_equal(gd.sweep(**call | {"loss": rewritten}).params, first.params)


def test_a_loss_that_starts_at_zero_resumes(upgrade, tmp_path):
    gd.minimize(lambda x: x * x - 2 * x, 0.0, gd.GradientDescent(0.25), steps=2, checkpoint=tmp_path)
    upgrade()
    assert (
        gd.minimize(lambda x: x * (x - 2), 0.0, gd.GradientDescent(0.25), steps=3, checkpoint=tmp_path).params == 0.875
    )


def test_a_loss_that_differs_only_on_all_the_rows_is_noticed(tmp_path):
    def solve(scale):
        def loss(w, batch):
            return jnp.sum((batch[0] @ w - batch[1]) ** 2) * scale(len(batch[1]))

        return gd.sweep(**FULL | {"loss": loss}, chunk_size=30, reduction="sum", steps=3, checkpoint=tmp_path)

    solve(lambda rows: 0.01)
    with pytest.raises(ValueError):
        solve(lambda rows: 0.01 if rows <= 30 else 0.02)


def test_a_callback_that_now_computes_something_else_is_noticed(tmp_path):
    def solve(centre):
        def on_host(x):
            return np.stack([(x - centre) ** 2, 2 * (x - centre)]).astype(np.float32)

        def both(x):
            return jax.pure_callback(on_host, jax.ShapeDtypeStruct((2,), np.float32), x, vmap_method="sequential")

        loss = jax.custom_jvp(lambda x: both(x)[0])
        loss.defjvp(lambda x, dx: (both(*x)[0], both(*x)[1] * dx[0]))
        return gd.minimize(lambda x: loss(x), 0.0, gd.GradientDescent(0.25), steps=2, checkpoint=tmp_path).params

    assert solve(4.0) == solve(4.0) == 3
    with pytest.raises(ValueError, match="differs in its loss"):
        solve(-4.0)
