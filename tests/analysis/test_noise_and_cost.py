import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax as gd
from gdjax import analysis, problems

KEY = np.array([0, 1], np.uint32)
RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(40, 3)).astype("float32"), RNG.normal(size=40).astype("float32")
W = np.ones(3, "float32")
EACH = X * (X @ W - Y)[:, None]  # one gradient a row
ROW_VARIANCE, SIGNAL = EACH.var(axis=0).sum(), np.sum(EACH.mean(axis=0) ** 2)


@pytest.mark.parametrize(("sampling", "shares"), [("replacement", [1, 1 / 30, 1 / 50]), ("shuffle", [1, 1 / 117, 0])])
def test_noise_matches_the_variance_of_the_rows(sampling, shares):
    options = {"batch_sizes": [1, 30, 50], "sampling": sampling, "draws": 4000}
    noise = analysis.gradient_noise(problems.squared_error, W, (X, Y), key=KEY, **options)
    expected = ROW_VARIANCE * np.array(shares)
    assert (abs(noise.variance - expected) <= 4 * noise.error + 1e-9).all() and (noise.error < 0.05 * expected[0]).all()
    assert noise.predicted([1, 30, 50]) == pytest.approx(expected, rel=0.06)
    assert noise.critical_batch_size == pytest.approx(ROW_VARIANCE / SIGNAL, rel=0.06)


def test_a_summed_loss_has_the_same_critical_batch_size_at_any_scale():
    def summed(w, batch):
        return 1e-25 * len(batch[1]) * problems.squared_error(w, batch)

    options = {"key": KEY, "batch_sizes": [2]}
    mean = analysis.gradient_noise(problems.squared_error, W, (X, Y), **options)
    total = analysis.gradient_noise(summed, W, (X, Y), reduction="sum", **options)
    assert total.critical_batch_size == pytest.approx(mean.critical_batch_size, rel=1e-4)
    with pytest.raises(ValueError, match="Pass reduction='sum'"):
        analysis.gradient_noise(summed, W, (X, Y), **options)


@pytest.mark.parametrize(
    "changes", [{"data": None}, {"batch_sizes": []}, {"batch_sizes": [4, 0]}, {"sampling": "ordered"}, {"draws": 1}]
)
def test_bad_arguments_are_named(changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        analysis.gradient_noise(problems.squared_error, W, **{"data": (X, Y), "key": KEY} | changes)


BIG = np.broadcast_to(np.float32(1), (10**9, 200)), np.broadcast_to(np.float32(1), (10**9,))  # takes no memory


@pytest.mark.parametrize(("batch_size", "chunk_size"), [(100, None), (None, None), (10**6, 1000)])
def test_least_squares_costs_two_products_and_is_never_run(batch_size, chunk_size):
    cost = analysis.step_cost(problems.squared_error, np.ones(200), BIG, batch_size=batch_size, chunk_size=chunk_size)
    rows = batch_size or 10**9
    assert cost.flops == pytest.approx(4 * rows * 200, rel=0.02)
    assert (cost.rows, cost.batch_bytes) == (rows, 4 * rows * 201)
    assert 4 * (chunk_size or rows) <= cost.scratch_bytes <= 3 * 4 * 201 * (chunk_size or rows)


def test_a_rules_state_is_counted():
    plain, *adams = (
        analysis.step_cost(lambda x: x @ x, np.ones(1000), rule=rule) for rule in (None, gd.Adam(0.1), optax.adam(0.1))
    )
    for adam in adams:
        assert adam.state_bytes == pytest.approx(3 * plain.state_bytes, rel=0.01) and adam.flops > 2 * plain.flops


@pytest.mark.parametrize("unroll", [1, 3, True])
def test_every_iteration_of_a_scan_is_counted(unroll):
    def loss(w):
        return jnp.sum(jax.lax.scan(lambda h, _: (h @ w, None), w, length=8, unroll=unroll)[0] ** 2)

    assert analysis.step_cost(loss, np.ones((64, 64))).flops == pytest.approx(8 * 3 * 2 * 64**3, rel=0.03)


def test_a_while_loop_makes_the_count_a_lower_bound():
    def loss(x):
        return x * jax.lax.while_loop(lambda a: a < 9, lambda a: 2 * a, jax.lax.stop_gradient(x))

    assert "at least" in repr(analysis.step_cost(loss, 1.0))
