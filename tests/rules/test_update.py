"""Odd numbers, odd trees and bad calls, through `update`. Q is x^2 / 2."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax as gd
from tests.rules.helpers import loop, quick_jit

ADAPTIVE = [gd.Adagrad, gd.RMSProp, gd.Adam, gd.AdamW, gd.AMSGrad, gd.NAdam, gd.Lion, gd.Muon, gd.Prodigy]


def q(params):
    return sum(jnp.sum(leaf**2).astype(jnp.float32) for leaf in jax.tree.leaves(params)) / 2


def once(rule, params, grad, value=None):
    return rule.update(params, rule.init(params), grad, value)[0]


@pytest.mark.parametrize(("lr", "end"), [(0.1, 0.729), (0.5, 0.125), (1, 0)])
def test_three_steps_on_q(lr, end):
    assert loop(gd.GradientDescent(lr), q, jnp.float32(1), 3)[0] == pytest.approx(end)


def test_momentum_without_beta_is_gradient_descent_exactly():
    start = np.float32([0.3, -7])
    assert np.array_equal(loop(gd.Momentum(0.1, 0), q, start, 9)[0], loop(gd.GradientDescent(0.1), q, start, 9)[0])


def test_integers_become_floats():
    assert once(gd.GradientDescent(0.002), 100, 100) == pytest.approx(99.8)
    assert once(gd.GradientDescent(0.5), np.array([1, 2]), np.ones(2)).tolist() == [0.5, 1.5]
    moved = once(gd.GradientDescent(0.5), {"w": jnp.ones(3), "b": 0}, {"w": jnp.ones(3), "b": 1.0})
    assert moved["w"].tolist() == [0.5] * 3 and moved["b"] == -0.5


def test_it_takes_the_gradient_of_a_tree_with_integers_as_jax_gives_it():
    params = {"w": jnp.ones(2), "n": jnp.arange(2)}
    moved = once(gd.GradientDescent(0.5), params, jax.grad(lambda p: q(p["w"]), allow_int=True)(params))
    assert moved["w"].tolist() == [0.5, 0.5] and moved["n"] is params["n"]


@pytest.mark.parametrize("kind", ADAPTIVE)
def test_a_zero_gradient_leaves_float16_unchanged(kind):
    params = {"vector": jnp.ones(2, jnp.float16), "matrix": jnp.ones((2, 2), jnp.float16)}
    rule = kind(1e-3)
    moved, state = quick_jit(lambda p: rule.update(p, rule.init(p), jax.tree.map(jnp.zeros_like, p)))(params)
    assert all(np.all(np.asarray(leaf) == 1) for leaf in jax.tree.leaves(moved))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_steps_below_a_16_bit_parameters_spacing_add_up(dtype):
    def run(rule, x):
        return loop(rule, lambda x: x, x, 100, lambda _, state: state)

    end, states = jax.jit(run)(gd.Adam(1e-4), dtype(1))  # fully optimized, since XLA may then drop casts
    assert end.dtype == dtype and float(end) == pytest.approx(0.99, abs=float(jnp.finfo(dtype).eps) / 4)
    assert float(end) + float(states.residual[-1]) == pytest.approx(0.99, abs=1e-5)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(states)} == {"int32", "float32"}
    assert float(loop(gd.Adam(1e-3), lambda x: x, dtype(1), 100)[0]) == pytest.approx(0.9, abs=2e-3)


def test_prodigy_leaves_a_start_that_its_first_step_is_too_short_to_move():
    ends = quick_jit(jax.vmap(lambda x: loop(gd.Prodigy(), q, x, 600)[0] / x))(np.float32([100, 1e4, 1e7]))
    assert np.abs(ends).max() < 1e-3


def test_a_complex_gradient_is_taken_as_jax_gives_it():
    assert once(gd.GradientDescent(0.25), 0j, jax.grad(lambda z: abs(z - (1 + 2j)) ** 2)(0j)) == pytest.approx(0.5 + 1j)


def test_a_float64_run_keeps_every_digit_of_a_rate_made_outside_it():
    rule = gd.GradientDescent(gd.InverseTime(0.1))
    with jax.enable_x64(True):
        assert float(quick_jit(once)(rule, 0.0, -1.0)) == 0.1


@pytest.mark.parametrize(
    "wrap",
    [lambda r, m: gd.Clipped(gd.Frozen(r, m), 1), lambda r, m: gd.Frozen(gd.Clipped(r, 1), m)],
    ids=["inside", "outside"],
)
def test_a_frozen_leaf_keeps_its_bits_and_counts_in_no_norm(wrap):
    params, grad = {"ice": np.float32([0.1, -0.0]), "w": 1.0}, {"ice": np.float32([1e9, np.nan]), "w": 4.0}
    assert once(wrap(gd.GradientDescent(0.5), {"ice": True}), params, grad)["w"] == pytest.approx(0.5)
    rule = wrap(gd.AdamW(0.1, weight_decay=1), {"ice": True})
    assert np.asarray(once(rule, params, grad)["ice"]).tobytes() == params["ice"].tobytes()
    assert rule.slope(params, grad)["ice"].tolist() == [0, 0]


@pytest.mark.parametrize("max_norm", [1e-6, 1, 1e6])
def test_clipping_survives_a_gradient_whose_square_overflows(max_norm):
    rule = gd.Clipped(gd.GradientDescent(1), max_norm)
    step = jax.jit(lambda grad: once(rule, jnp.zeros(2), grad))  # as a constant, where XLA may regroup products
    for size in (1e-3, 10, 1e22, 1e30):
        wanted = max_norm * min(size, 1) * np.array([0.6, 0.8])
        np.testing.assert_allclose(-step(np.float32([0.6, 0.8]) * np.float32(max_norm * size)), wanted, rtol=1e-6)


def test_the_derivative_of_clipping_in_float32():
    def moved(max_norm, grad):
        return once(gd.Clipped(gd.GradientDescent(1), max_norm), jnp.zeros(2), grad)[0]

    derivative = quick_jit(jax.grad(moved, (0, 1)))
    for max_norm, wanted in ((4.0, [-0.6, -0.1024 * 5, 0.0768 * 5]), (np.inf, [0, -1, 0])):
        np.testing.assert_allclose(np.hstack(derivative(max_norm, np.float32([3, 4]))), wanted, rtol=1e-5)


def test_derivatives_through_steps():
    by_start = jax.jacobian(lambda x: once(gd.Adam(0.1), x, x))(jnp.array([0.0, 1.0]))
    assert np.isfinite(by_start).all()
    assert jax.grad(lambda a: loop(gd.GradientDescent(0.5), lambda x: q(x - a), jnp.float32(1), 3)[0])(2.0) == 0.875


@pytest.mark.parametrize(
    "rule",
    [gd.GradientDescent(10), gd.Nesterov(10), gd.Adam(10), gd.FastGradient(10), gd.Armijo(), gd.LBFGS()],
    ids=lambda rule: type(rule).__name__,
)
def test_a_bounded_loss_is_never_evaluated_outside(rule):
    end, points = loop(gd.Constrained(rule, gd.Box(2)), lambda x: x - jnp.log(x), jnp.float32(5), 20, lambda x, _: x)
    assert end == 2 == points.min()


def test_bounds_may_be_lists_with_gaps():
    rule = gd.Constrained(gd.GradientDescent(1), gd.Box([0, 3, None], np.array([1, 4, 5])))
    assert once(rule, np.zeros(3), np.array([-9, 9, 9.0])).tolist() == [1, 3, -9]


def test_a_search_that_starts_outside_its_box_finds_the_optimum_within():
    def loss(x):  # lower at the start than anywhere in the box
        return q(x) + x[0] * x[1] / 2

    end, _ = loop(gd.Constrained(gd.LBFGS(), gd.Box(np.array([2, -9]))), loss, jnp.array([0.1, 0.1]), 30)
    np.testing.assert_allclose(end, [2, -1], atol=1e-4)


def test_averages_with_a_burn_in_and_a_decay():
    def answer(**settings):  # of the iterates 1, 2, 3, 4
        return loop(gd.Averaged(gd.GradientDescent(1), **settings), jnp.negative, jnp.float32(0), 4)[0]

    assert [answer(), answer(after=2), answer(after=9), answer(decay=0.5)] == [2.5, 3.5, 4, 3.125]


def test_the_count_stops_at_its_largest_value():
    rule, last = gd.Adam(0.1), np.iinfo(np.int32).max
    x, state = rule.update(1.0, rule.init(1.0)._replace(count=jnp.int32(last)), 1.0)
    assert state.count == last and np.isfinite(x)


def test_a_subclass_that_reads_the_step_is_given_it():
    class Slowing(gd.GradientDescent):
        def move(self, x, memory, g, t):
            return x - self.lr / t * g, memory

    assert gd.GradientDescent(1).init(0.0).count is None
    assert loop(Slowing(1), jnp.negative, jnp.float32(0), 2)[0] == 1.5


ADAM, PAIR = gd.Adam(0.1), {"a": np.ones(2), "b": np.ones(3)}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gd.Adam(-0.1), "Adam's lr must be finite and at least 0, but is -0.1"),
        (lambda: gd.GradientDescent(np.nan), "lr .* is nan"),
        (lambda: gd.Momentum(0.1, 1), "beta must be at least 0 and below 1, but is 1"),
        (lambda: gd.Adam("0.1"), "lr must be a real number"),
        (lambda: gd.Adam(gd.Silver), "class Silver. Call it"),
        (lambda: gd.Adam(np.array([0.1, 0.2])).init(np.ones(2)), r"lr .* shape \(2,\).*Axis"),
        (lambda: once(gd.Adam(lambda k: jnp.ones(2)), np.ones(2), np.ones(2)), r"lr .* shape \(2,\)"),
        (lambda: gd.WarmupCosine(0.1, steps=10, warmup=10), "warmup must be below steps"),
        (lambda: gd.OptimizedGradient(1, 2.5), "steps must be a fixed whole number"),
        (lambda: gd.Box(1, 0), "lo must not exceed hi"),
        (lambda: gd.Box({"w": np.array([0, 2])}, 1), "lo must not exceed hi"),
        (lambda: gd.Constrained(ADAM, gd.L1(1)), "use Penalized"),
        (lambda: gd.Penalized(ADAM, gd.Box(0)), "use Constrained"),
        (lambda: gd.Clipped(gd.LBFGS(), 1), "cannot wrap LBFGS"),
        (lambda: gd.Averaged(gd.Armijo()), "cannot wrap Armijo"),
        (lambda: gd.Grouped({0: gd.Polyak(0)}, 0), "cannot hold Polyak"),
        (lambda: gd.Constrained(gd.Frozen(ADAM, {"a": True}), gd.Ball()), "inside Frozen"),
        (
            lambda: gd.Penalized(ADAM, gd.L1(1), {"a": np.array([True, False])}),
            "one fixed True or False for a whole array",
        ),
        (lambda: gd.Frozen(ADAM, True).init(PAIR), "leaves nothing to train"),
        (lambda: gd.Frozen(ADAM, {"c": True}).init(PAIR), r"mask has the entries \['c'\]"),
        (lambda: gd.Grouped({0: ADAM}, {"a": 0}).init(PAIR), r"params\['b'\] has no label"),
        (lambda: gd.Penalized(ADAM, gd.L1(np.ones(2))).init(PAIR), r"weight has shape \(2,\)"),
        (lambda: gd.Penalized(ADAM, gd.L1(1), only=False).init(PAIR), "marks no leaf"),
        (lambda: gd.Constrained(ADAM, gd.Box(0)).init(1j), "complex"),
        (lambda: gd.Constrained(gd.Momentum(1), jnp.sum).init(np.ones(2)), "must return the shapes"),
        (lambda: ADAM.init({"name": "text"}), "no number that can train"),
        (lambda: once(ADAM, PAIR, {"a": np.ones(2)}), "gradient's tree does not match"),
        (lambda: once(ADAM, PAIR, PAIR | {"b": np.ones(1)}), r"grad\['b'\] has shape \(1,\)"),
        (lambda: once(gd.Polyak(0), 1.0, 1.0), "value=loss"),
        (lambda: once(gd.Polyak(0), 1.0, 1.0, np.ones(2)), r"value .* shape \(2,\)"),
        (lambda: ADAM.update(PAIR, ADAM.init(PAIR)), "not optax's"),
        (lambda: ADAM.update(PAIR, PAIR, ADAM.init(PAIR)), "state from init"),
        (lambda: ADAM.update(PAIR, optax.adam(0.1).init(PAIR), PAIR), "state from init"),
        (lambda: ADAM.update([1.0, None], ADAM.init([1.0, abs]), [1.0, abs]), "not optax's"),
        (lambda: ADAM.update([1.0], ADAM.init(PAIR), [1.0]), "state was made for"),
        (lambda: ADAM.update(np.ones(2), ADAM.init(1.0), np.ones(2)), "state was made for other"),
        (lambda: gd.Momentum(gd.Silver(1)).update(1.0, gd.Momentum(1).init(1.0), 1.0), "reads the step count"),
    ],
)
def test_a_bad_call_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
