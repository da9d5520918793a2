import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tqdm import tqdm

import gdjax as gd
from gdjax import Axis, Status
from tests.common import assert_same_bits, himmelblau, key, quadratic, regression, squares

OPTIONS = {"data": regression(200), "val_data": regression(50, seed=1), "batch_size": 20, "steps": 320}


def rates(count):
    return gd.GradientDescent(Axis("lr", np.logspace(-4, 0.5, count)))


def test_settings_are_pruned_whole_and_survivors_are_untouched():
    options = OPTIONS | {"seeds": 2, "key": key()}
    full = gd.sweep(squares, np.zeros(3), rates(128), **options)
    pruned = gd.sweep(squares, np.zeros(3), rates(128), prune=gd.SuccessiveHalving(), **options)
    kept = pruned.steps == 320
    assert kept.any() and (pruned.steps[::2] == pruned.steps[1::2])[pruned.status[::2] == Status.PRUNED].all()
    assert pruned.steps.sum() <= full.steps.sum() / 5
    np.testing.assert_allclose(pruned.val_loss[kept], full.val_loss[kept], rtol=1e-4)
    np.testing.assert_allclose(pruned.history["val_loss"][kept], full.history["val_loss"][kept], rtol=1e-3)
    assert pruned.best_setting() == full.best_setting()


@pytest.mark.parametrize("share", [0.15, 0.4, 0.8])
def test_the_share_of_steps_is_spent_and_not_passed(share):
    rule, prune = gd.GradientDescent(Axis("lr", np.logspace(-4, 2, 400))), gd.SuccessiveHalving(share=share)
    runs = gd.sweep(quadratic, 1.0, rule, steps=640, stop=(), record_every=0, prune=prune)
    sound = (runs.status < Status.DIVERGED).sum()
    assert sound < 320 and 0.8 * share < runs.steps.sum() / (640 * sound) < 1.1 * share


def failing_at(edges, prune=None):
    def cliff(clock, edge):
        return jnp.where(clock < edge, -clock, jnp.nan)

    args = {"edge": Axis("edge", edges + np.arange(len(edges)) / len(edges))}
    return gd.sweep(cliff, 0.0, gd.GradientDescent(1.0), args=args, steps=128, stop=(), record_every=0, prune=prune)


@pytest.mark.parametrize("edge", [8, 100])
def test_rare_survivors_are_found_in_a_few_rounds(edge):
    rungs = []

    class Counted(gd.SuccessiveHalving):
        def act(self, population, state):
            rungs.append(population.rung)
            return super().act(population, state)

    runs = failing_at(np.where(np.isin(np.arange(3000), [2100, 2900]), 1e3, edge), Counted("loss"))
    assert runs.counts[Status.MAX_STEPS] == 2 and rungs == list(range(len(rungs))) and len(rungs) < 20


def test_a_slow_starter_wins():
    def noisy(x, noise, key):
        return jnp.sum(x**2 / 2 + noise * x * jax.random.normal(key, x.shape))

    # High rates reach their noise floor at once, and the floor rises with the rate.
    rule = gd.GradientDescent(Axis("lr", np.geomspace(1e-4, 1, 128)))
    options = {"args": {"noise": 1.0}, "eval_args": {"noise": 0.0}, "has_key": True, "key": key(), "record_every": 0}
    early, full = (gd.sweep(noisy, np.full(200, 3.0), rule, steps=steps, **options) for steps in (16, 256))
    assert (early.loss < early.loss[full.loss.argmin()]).sum() > 48
    runs = gd.sweep(noisy, np.full(200, 3.0), rule, steps=256, prune=gd.SuccessiveHalving(), **options)
    assert runs.best_setting() == full.best_setting()


def scripted(args, curve, direction=gd.Minimize, prune=None, policy=gd.SuccessiveHalving, **options):
    """A sweep whose metric at steps 1, 32 and 64 of 64 is `curve(**args)`."""

    def score(clock, **args):
        return jnp.interp(clock, jnp.array([1.0, 32.0, 64.0]), jnp.asarray(curve(**args), float))

    options |= {"args": args, "metrics": {"score": direction(score)}, "stop": (), "record_every": 0, "steps": 64}
    prune = policy("score", **prune or {})
    return gd.sweep(lambda clock, **_: -clock, 0.0, gd.GradientDescent(1.0), prune=prune, **options)


def bowl(scale=1, offset=0, **options):
    """The early scores follow `a` alone, and the last are least at a = 0.4 and b = 0.8."""

    def curve(a, b):
        last = (a - 0.4) ** 2 + (b - 0.8) ** 2
        return scale * jnp.stack([9 + a, 1 + last, last]) + offset

    return scripted({name: Axis(name, np.linspace(0, 1, 11)) for name in "ab"}, curve, **options)


@pytest.mark.parametrize(
    ("direction", "scale", "offset"), [(gd.Minimize, 1, 0), (gd.Minimize, 1e-2, -5), (gd.Maximize, -100, 7)]
)
def test_the_neighbours_of_good_settings_are_recalled(direction, scale, offset):
    runs = bowl(scale, offset, direction=direction)
    assert runs.best_setting("score") == pytest.approx({"a": 0.4, "b": 0.8})
    assert runs.steps.sum() <= 64 * len(runs) / 5


def test_a_kind_of_setting_that_starts_worse_can_win():
    def curve(a, late):
        return jnp.stack([a + 0.3 * late, 1 + a - late, (a - 0.2) ** 2 - late])

    runs = scripted({"a": Axis("a", np.linspace(0, 1, 51)), "late": Axis("kind", {"quick": 0.0, "slow": 1.0})}, curve)
    assert runs.best_setting("score") == {"a": pytest.approx(0.2), "kind": "slow"}


CURVES = {
    "leader": [1.0, 1.0, 1.0],
    "second": [1.0, 1.1, 1.1],
    "flat": [1.2, 1.2, 1.2],
    "rising": [1.0, 1.3, 1.3],
    "crawling": [1.41, 1.4, 1.4],
    "near": [2.0, 1.5, 0.9],
    "fast": [9.0, 4.0, 0.5],
    "fast but far": [99.0, 90.0, 70.0],
}


def past_the_halving(curves, **prune):
    prune |= {"recalls": 0, "at_least": 4}
    runs = scripted({"curve": Axis("curve", curves)}, lambda curve: curve, prune=prune)
    return list(dict.fromkeys(runs.coords["curve"][runs.steps == 64]))


def test_places_go_to_the_best_and_to_those_catching_up_soonest():
    curves = {name: np.float32(curve) for name, curve in CURVES.items()}
    assert past_the_halving(curves) == ["leader", "second", "near", "fast"]


def test_when_none_is_catching_up_the_best_go_on():
    curves = {str(level): np.float32([0, level, level]) for level in (5, 3, 8, 1, 7, 2, 6, 4)}
    assert past_the_halving(curves) == ["3", "1", "2", "4"]


def test_a_setting_that_fails_in_one_fold_is_not_saved_by_its_pace():
    fold = {name: [np.float32(curve)] * 2 for name, curve in CURVES.items()}
    fold["fast"][1] = np.full(3, np.nan, np.float32)
    curves = {name: Axis("fold", pair) for name, pair in fold.items()}
    assert past_the_halving(curves, over="fold") == ["leader", "second", "near", "fast but far"]


def test_nothing_is_pruned_by_a_metric_that_is_never_finite():
    runs = scripted({"a": Axis("a", np.arange(40.0))}, lambda a: jnp.full(3, jnp.nan))
    assert (runs.steps == 64).all()


def test_a_metric_may_be_nan_at_first():
    runs = scripted({"a": Axis("a", np.arange(12.0))}, lambda a: jnp.stack([jnp.where(a < 10, jnp.nan, a), a, a]))
    assert runs.best_setting("score") == {"a": 0}


def test_settings_that_fail_late_are_replaced():
    rule = gd.GradientDescent(Axis("lr", np.linspace(0.7, 3, 40)))
    solve = functools.partial(gd.sweep, lambda w: 0.01 * w[0] ** 2 + w[1] ** 2, [1.0, 1e-12], rule, steps=512)
    full, pruned = solve(), solve(prune=gd.SuccessiveHalving())
    assert pruned.best_setting() == full.best_setting()
    assert "lr >=" in str(full) and ("lr >=" in str(pruned)) == (Status.PRUNED not in pruned.counts)


def test_the_summary_claims_nothing_of_pruned_runs():
    draw = functools.partial(jax.random.normal, shape=(2,))
    runs = gd.sweep(quadratic, draw, gd.GradientDescent(0.02), seeds=40, key=key(), prune=gd.SuccessiveHalving())
    finished = 40 - runs.counts[Status.PRUNED]
    assert f"from {finished} of {finished} unpruned starts" in str(runs)
    runs = gd.sweep(
        quadratic, 1.0, gd.GradientDescent(Axis("lr", np.logspace(-5, 3, 80))), prune=gd.SuccessiveHalving()
    )
    assert "diverged" in str(runs) and "lr >=" not in str(runs)


def test_folds_that_were_pruned_apart_are_explained():
    runs = scripted({"a": Axis("a", np.arange(20.0)), "b": Axis("fold", np.arange(20.0))}, lambda a, b: jnp.full(3, b))
    with pytest.raises(ValueError, match=r"SuccessiveHalving\(over='fold'\)"):
        runs.best_setting("score", over="fold")


@pytest.mark.parametrize("rung", [1, 2, 3])
def test_a_sweep_whose_strategy_raised_resumes_to_the_same_choices(rung, tmp_path):
    failures = [ZeroDivisionError]

    class Failing(gd.SuccessiveHalving):
        def act(self, population, state):
            action = super().act(population, state)
            if population.rung == rung and failures:
                raise failures.pop()
            return action

    with pytest.raises(ZeroDivisionError) as caught:
        bowl(policy=Failing, checkpoint=tmp_path)
    assert_same_bits(caught.value.partial.steps, gd.load(tmp_path).steps)
    for _ in range(2):
        assert_same_bits(bowl(policy=Failing, checkpoint=tmp_path).steps, bowl().steps)
    with pytest.raises(ValueError, match="differs in its prune"):
        bowl(checkpoint=tmp_path)


@dataclasses.dataclass(frozen=True)
class Scripted(gd.Strategy):
    actions: tuple
    first: float = 0.25

    def act(self, population, state):
        return self.actions[min(population.rung, len(self.actions) - 1)]


def test_a_strategy_moves_the_runs_that_it_names():
    """The two rules are two groups, whose runs are interleaved in the table, and the budgets differ."""
    seen, rates = [], np.array([0.01, 0.02, 0.03])

    class Watching(Scripted):
        def act(self, population, state):
            seen.append((population.steps, population.costs(), population.waiting, population.coords["x"]))
            return super().act(population, state)

    def sweep(strategy):
        rules = Axis("rule", [gd.GradientDescent(Axis("lr", rates)), gd.Momentum(Axis("lr", rates), 0)], dim="kind")
        steps = Axis("steps", [8, 16], dim="kind")
        return gd.sweep(quadratic, Axis("x", [1.0, 2.0]), rules, steps=steps, stop=(), prune=strategy)

    runs = sweep(Watching((gd.Advance([1, 3, 7], 0.5), gd.Advance(np.arange(12) < 2))))
    shares = np.array([1, 1, 0.25, 0.5, 0.25, 0.25, 0.25, 0.5, 0.25, 0.25, 0.25, 0.25])
    np.testing.assert_array_equal(runs.steps, shares * runs.coords["steps"])
    np.testing.assert_array_equal(runs.status, np.where(shares == 1, Status.MAX_STEPS, Status.PRUNED))
    np.testing.assert_allclose(runs.params, runs["x"] * (1 - runs["lr"]) ** runs.steps, rtol=1e-5)
    assert_same_bits(seen[-1], (runs.steps, runs.loss, shares < 1, runs["x"]))
    assert (sweep(Scripted((None,))).status == Status.PRUNED).all()
    with pytest.raises(ValueError, match="Scripted's until"):
        sweep(Scripted((gd.Advance([0], 8),)))
    with pytest.raises(TypeError, match="must return a gd.Advance"):
        sweep(Scripted(([0],)))


def test_the_bar_never_goes_back(capsys, monkeypatch):
    monkeypatch.setattr("gdjax.engine.observers.BAR_INTERVAL", 0)
    monkeypatch.setattr("gdjax.engine.observers.tqdm", functools.partial(tqdm, mininterval=0))
    bowl(progress=True)
    shown = [int(share) for share in re.findall(r"(\d+)%", capsys.readouterr().err)]
    assert shown == sorted(shown) and shown[-1] == 100 and any(30 < share < 90 for share in shown)


@pytest.mark.parametrize(
    "bad", [{"share": 1}, {"first": 0.3}, {"share": 0.9, "first": 0.5}, {"at_least": 0}, {"recalls": -1}]
)
def test_bad_options(bad):
    with pytest.raises(ValueError, match=f"SuccessiveHalving's {list(bad)[-1]}"):
        gd.SuccessiveHalving(**bad)


def test_restarts_are_judged_one_by_one():
    def draw(key):
        return 4 * jax.random.normal(key, (2,))

    runs = gd.sweep(
        himmelblau, draw, gd.Adam(0.01), seeds=64, key=key(), steps=160, stop=(), prune=gd.SuccessiveHalving()
    )
    assert 32 < (runs.status == Status.PRUNED).sum() < 64


def test_a_run_that_has_ended_keeps_its_status():
    rule = gd.GradientDescent(Axis("lr", [1, 1e9, *np.logspace(-6, -5, 14)]))
    runs = gd.sweep(quadratic, 1.0, rule, steps=160, prune=gd.SuccessiveHalving(first=1 / 16, at_least=1))
    assert runs.status[:2].tolist() == [Status.CONVERGED, Status.DIVERGED]
    assert set(runs.status[2:]) == {Status.MAX_STEPS, Status.PRUNED}


def test_a_pruned_setting_never_wins():
    rule = gd.GradientDescent(Axis("lr", np.linspace(0.1, 0.3, 12)))
    metrics = {"size": gd.Maximize(lambda x: abs(x))}
    runs = gd.sweep(quadratic, 1.0, rule, steps=32, metrics=metrics, prune=gd.SuccessiveHalving(at_least=1))
    assert runs.status[runs.metrics["size"].argmax()] == Status.PRUNED
    assert runs.best_setting("size") == runs.best("size").coords and runs.best("size").steps == 32


def test_different_objectives_are_refused_before_compiling(compilations):
    rule = gd.Penalized(gd.GradientDescent(0.1), gd.L1(Axis("weight", [0.1, 1])))
    with pytest.raises(ValueError, match="'weight'"):
        gd.sweep(quadratic, 1.0, rule, prune=gd.SuccessiveHalving())
    assert not compilations


def test_rerun_gives_pruned_and_recalled_runs_again():
    runs = gd.sweep(squares, np.zeros(3), rates(32), key=key(), prune=gd.SuccessiveHalving(at_least=2), **OPTIONS)
    for index in [*np.unique(runs.steps, return_index=True)[1], *np.flatnonzero(runs.steps == 320)]:
        again = runs.rerun(index)
        assert_same_bits(
            (again.params, again.val_loss, again.status), (runs[index].params, runs.val_loss[index], runs[index].status)
        )


def valley(p):
    return jnp.sum(100 * (p[1:] - p[:-1] ** 2) ** 2 + (1 - p[:-1]) ** 2)


ADAM_RATES = gd.log_range(1e-3, 1, 60)


@pytest.mark.parametrize(
    "rules",
    [
        [gd.Adam(Axis("lr", ADAM_RATES)), gd.LBFGS()],
        [*map(gd.Adam, ADAM_RATES), gd.LBFGS()],
        [gd.Adam(Axis("lr", ADAM_RATES)), gd.Armijo(), gd.Adam(Axis("lr", [1e-6, 2e-6]), b1=0)],
    ],
)
def test_every_rule_finishes_a_setting(rules):
    runs = gd.sweep(valley, np.full(6, -1.2), Axis("rule", rules), steps=200, prune=gd.SuccessiveHalving())
    assert runs.counts[Status.PRUNED] > 30
    for label in np.unique(runs["rule"])[-2 if len(rules) == 3 else -1 :]:
        assert (runs.sel(rule=label).status != Status.PRUNED).any()


def test_a_rule_whose_early_leader_fails_gets_another_chance():
    def cliff(clock):
        return jnp.where(clock < 100, -clock, jnp.nan)

    # In 128 steps, a rate above 100 / 128 goes over the edge.
    few = gd.Momentum(Axis("lr", [1e-3, 2e-3, 1.0, 1.2]), 0)
    rules = Axis("rule", {"many": gd.GradientDescent(Axis("lr", np.linspace(0.3, 0.7, 60))), "few": few})
    runs = gd.sweep(cliff, 0.0, rules, steps=128, stop=(), prune=gd.SuccessiveHalving())
    assert Status.MAX_STEPS in runs.sel(rule="few").counts
