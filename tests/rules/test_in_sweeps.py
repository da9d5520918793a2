"""Rules, schedules and wrappers inside `minimize` and `sweep` do what they do in a plain loop."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax as gd
from tests.rules.helpers import AdaBelief, descend

pytestmark = pytest.mark.usefixtures("x64")
START, STEPS = {"b": np.array([0.3, 1.0]), "w": np.array([[0.5, 0.2], [0.1, 0.9]])}, 12


def loss(p):
    return jnp.sum((p["w"] @ p["b"] - 2) ** 2) / 2 + jnp.sum((p["w"] + 1) ** 2) / 4


# Each has an axis on two numbers, at different depths.
RULES = {
    "schedule": lambda a, b: gd.Clipped(AdaBelief(gd.Warmup(gd.WarmupCosine(a, STEPS), 3), b1=b), 1),
    "optax": lambda a, b: gd.from_optax(optax.yogi, learning_rate=gd.InverseSqrt(a), b1=b),
    "terms": lambda a, b: gd.Penalized(gd.Constrained(gd.Adam(0.1), gd.Box(hi={"b": b})), gd.L1({"w": a})),
    "groups": lambda a, b: gd.Averaged(gd.Grouped({0: gd.Muon(a), 1: gd.FastGradient(0.1)}, {"w": 0, "b": 1}), decay=b),
    "search": lambda a, b: gd.Frozen(gd.Constrained(gd.Penalized(gd.Armijo(), gd.L2(a)), gd.Ball(b)), {"b": True}),
}


@pytest.mark.parametrize("make", RULES.values(), ids=RULES)
def test_each_run_of_a_sweep_equals_a_plain_loop(make):
    runs = gd.sweep(loss, START, make(gd.Axis("a", [0.05, 0.1]), gd.Axis("b", [0.5, 0.8])), steps=STEPS, stop=())
    assert len(set(np.asarray(runs.loss).tolist())) == 4
    for run in map(runs.__getitem__, range(4)):
        rule = make(run.coords["a"], run.coords["b"])
        # A run evaluates the point that its last update gave, and a plain loop needs one more update for that.
        chex.assert_trees_all_close(run.params, descend(rule, loss, START, STEPS + rule.traits.searches), atol=1e-10)


def test_axes_of_rules_and_terms_nest_inside_wrappers():
    def q(x):
        return (x - 3) ** 2 / 2

    inner = gd.Axis("rule", {"ours": gd.Momentum(gd.Axis("lr", [0.1, 0.2]), 0.5), "optax": optax.sgd(0.5)})
    term = gd.Axis("term", {"lasso": gd.L1(1), "ridge": gd.L2(1)})
    runs = gd.sweep(q, 0.0, gd.Penalized(inner, term))
    assert len(runs) == 6 and np.all(runs.status == gd.Status.CONVERGED)
    np.testing.assert_allclose(runs.sel(term="lasso").params, 2, atol=1e-5)
    np.testing.assert_allclose(runs.sel(term="ridge").params, 1.5, atol=1e-5)
    np.testing.assert_allclose(runs.sel(term="lasso").loss, 2.5)


def test_an_axis_in_from_optax_may_mix_numbers_and_options():
    rule = gd.from_optax(optax.sgd, learning_rate=1, momentum=gd.Axis("momentum", [None, 0.25, 0.5]))
    assert gd.sweep(jnp.negative, 0.0, rule, steps=2).params.tolist() == [2, 2.25, 2.5]


def test_a_continued_run_equals_an_unbroken_one():
    rule = gd.Averaged(gd.Constrained(gd.FastGradient(gd.InverseTime(0.1, 9)), gd.Ball(1)))
    half = gd.minimize(loss, START, rule, steps=6, stop=())
    both = gd.minimize(loss, half.params, rule, steps=6, stop=(), state=half.state)
    chex.assert_trees_all_close(both.params, descend(rule, loss, START, 12), atol=1e-12)


def test_a_run_continues_from_the_state_of_a_plain_loop():
    rule = gd.Momentum(0.05)
    params, state = rule.update(START, rule.init(START), jax.grad(loss)(START))
    result = gd.minimize(loss, params, rule, steps=3, stop=(), state=state)
    chex.assert_trees_all_close(result.params, descend(rule, loss, START, 4), atol=1e-12)


def test_a_function_as_a_schedule_is_read_afresh_in_each_call():
    setting = {"lr": 0.5}

    def schedule(count):
        return setting["lr"]

    assert gd.minimize(jnp.negative, 0.0, gd.GradientDescent(schedule), steps=1, stop=()).params == 0.5
    setting["lr"] = 0.25
    assert gd.minimize(jnp.negative, 0.0, gd.GradientDescent(schedule), steps=1, stop=()).params == 0.25


def boxed(highs, dim):
    return gd.Constrained(gd.GradientDescent(1), gd.Box(gd.Axis("lo", [0, 2], dim=dim), gd.Axis("hi", highs, dim=dim)))


def test_bounds_that_move_together_are_compared_run_by_run():
    assert gd.sweep(jnp.negative, 0.0, boxed([1, 3], "box"), steps=2).params.tolist() == [1, 3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: gd.Clipped(gd.Adam(0.1, b1=gd.Axis("b1", [0.5, 1])), 1), "b1 must be"),
        (lambda: gd.Adam(gd.WarmupCosine(0.1, 10, gd.Axis("warmup", [1, 20]))), "warmup must be below"),
        (lambda: gd.Constrained(gd.Adam(0.1), gd.Box(gd.Axis("lo", [0, 2]), 1)), "lo must not exceed"),
        (lambda: boxed([1, 3], None), "lo is 2.0 where hi is 1.0"),
        (lambda: boxed([3, 1], "box"), "lo is 2.0 where hi is 1.0"),
        (
            lambda: gd.Penalized(gd.Axis("rule", [gd.Adam(0.1), gd.LBFGS()]), gd.GroupLasso(1)),
            "LBFGS cannot be combined",
        ),
        (lambda: gd.from_optax(optax.adam, learning_rate=gd.Axis("lr", [0.1, -1])), "learning_rate must be"),
    ],
)
def test_one_bad_value_in_an_axis_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        gd.sweep(loss, START, make(), steps=1)
