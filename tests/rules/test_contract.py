"""What holds for every rule and wrapper."""

import dataclasses
import itertools
import pickle

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gdjax as gd
from gdjax.rules.base import Tick
from tests.rules.helpers import AdaBelief, Column, import_nnx, loop, quick_jit


def first(params):
    order = itertools.count()
    return jax.tree.map(lambda _: next(order) == 0, params)


def real(params):
    return jax.tree.map(lambda leaf: not jnp.iscomplexobj(leaf), params)


def capped(params):
    return jax.tree.map(lambda leaf: jnp.minimum(leaf, 9), params)


def ridge(params):
    return sum(jnp.sum(leaf**2).astype(jnp.float32) for leaf in jax.tree.leaves(params)) / 2


def ridge_prox(params, step):
    return jax.tree.map(lambda leaf: leaf / (1 + step.astype(leaf.dtype)), params)


RULES = {
    "GradientDescent": gd.GradientDescent,
    "Momentum": gd.Momentum,
    "Nesterov": gd.Nesterov,
    "Adagrad": gd.Adagrad,
    "RMSProp": gd.RMSProp,
    "Adam": gd.Adam,
    "AdamW": gd.AdamW,
    "AMSGrad": gd.AMSGrad,
    "NAdam": gd.NAdam,
    "Lion": gd.Lion,
    "Muon": gd.Muon,
    "Prodigy": lambda a: gd.Prodigy(estim_lr0=a),
    "FastGradient": lambda a: gd.FastGradient(a, restart=True),
    "OptimizedGradient": lambda a: gd.OptimizedGradient(a, 3),
    "LBFGS": lambda a: gd.Penalized(gd.LBFGS(), gd.L2(a)),
    "Armijo": lambda a: gd.Frozen(gd.Penalized(gd.Armijo(), gd.L1(a)), first),
    "Polyak": lambda a: gd.Polyak(a),
    "user": AdaBelief,
    "optax": lambda a: gd.from_optax(optax.yogi, learning_rate=a),
    "schedule": lambda a: gd.Adam(gd.Warmup(gd.WarmupCosine(a, 10), 2)),
    "Clipped": lambda a: gd.Clipped(gd.Penalized(gd.Momentum(0.1), gd.L1(0.1)), a),
    "Frozen": lambda a: gd.Frozen(gd.AdamW(a), first),
    "Grouped": lambda a: gd.Grouped({True: gd.Adam(a), False: gd.FastGradient(a)}, first),
    "Averaged": lambda a: gd.Averaged(gd.FastGradient(a), after=1),
    "Constrained": lambda a: gd.Constrained(gd.Lion(a), gd.Box(-9, 9), only=real),
    "Ball": lambda a: gd.Constrained(gd.Momentum(a), gd.Ball(1.5)),
    "Simplex": lambda a: gd.Constrained(gd.Adam(a), gd.Simplex(1.3), only=first),
    "Projection": lambda a: gd.Constrained(gd.Nesterov(a), capped, only=real),
    "Penalized": lambda a: gd.Penalized(gd.RMSProp(a), gd.GroupLasso(0.1), only=real),
    "Proximal": lambda a: gd.Penalized(gd.GradientDescent(0.1), gd.Proximal(ridge, ridge_prox, a), only=real),
    "stacked": lambda a: gd.Penalized(gd.Constrained(gd.Adam(0.1), gd.Box(0), only=real), gd.ElasticNet(a), only=real),
}
each_rule = pytest.mark.parametrize("make", RULES.values(), ids=RULES)
START = {"b": np.array([0.3, 1.0, 0.0], np.float32), "w": np.array([[0.5, 0.2], [0.1, 0.9]], np.float32)}


def bowl(params):
    """Its gradient at START has a zero entry."""
    return sum(jnp.sum((leaf - 1) ** 2 * (1 + leaf**2 / 4)) for leaf in jax.tree.leaves(params))


def types(tree):
    return jax.tree.structure(tree), [jax.typeof(leaf) for leaf in jax.tree.leaves(tree)]


def test_the_suite_covers_every_public_rule():
    def classes(rule):
        inner = [rule.rule] if isinstance(rule, gd.Wrapper) else []
        return {type(rule)}.union(*map(classes, inner))

    public = {c for c in vars(gd).values() if isinstance(c, type) and issubclass(c, gd.Rule)}
    covered = set().union(*(classes(make(0.1)) for make in RULES.values()))
    without_update = {gd.LevenbergMarquardt, gd.Newton, gd.SVRG}  # they have tests of their own
    assert public - covered == {gd.Rule, gd.PlainRule, gd.ElementwiseRule, gd.Wrapper} | without_update


def test_treedefs_differ_between_rules_and_not_between_numbers():
    structures = [jax.tree.structure(make(0.1)) for make in RULES.values()]
    assert structures == [jax.tree.structure(make(1)) for make in RULES.values()]
    assert all(a != b for a, b in itertools.combinations(structures, 2))
    assert len(set(structures)) == len(RULES)


@each_rule
def test_eager_jit_vmap_and_grad_agree(make, x64):
    def final_loss(a, start):
        end, path = loop(make(a), bowl, start, 4, lambda params, _: params)
        return bowl(end), path

    start, h = jax.tree.map(np.float64, START), 1e-6
    mapped = quick_jit(jax.vmap(jax.value_and_grad(final_loss, (0, 1), has_aux=True), (0, None)))
    (losses, paths), (by_number, by_start) = mapped(np.array([0.1 - h, 0.1, 0.1 + h]), start)
    chex.assert_tree_all_finite(by_start)
    assert losses[1] < bowl(start)
    assert by_number[1] == pytest.approx(float(losses[2] - losses[0]) / (2 * h), rel=1e-4, abs=1e-7)

    rule, start = make(0.1), jax.tree.map(jnp.asarray, start)
    state = rule.init(start)
    buffers = [leaf.unsafe_buffer_pointer() for leaf in jax.tree.leaves((start, state))]
    assert len(set(buffers)) == len(buffers), "a buffer that appears twice cannot be donated"
    moved, _ = rule.update(start, state, jax.grad(bowl)(start), bowl(start))
    chex.assert_trees_all_close(moved, jax.tree.map(lambda path: path[1, 0], paths), rtol=1e-12, atol=1e-14)


@each_rule
def test_a_mixed_tree_trains_and_new_numbers_do_not_trace_again(make):
    trained = {dtype: jnp.array([[3, 2]], dtype) for dtype in ("bfloat16", "float16", "float32")}
    trained |= {"z": jnp.array([3 + 2j, 1j]), "matrix": jnp.array([[3 + 2j, 1j]]), "scalar": jnp.float32(3)}
    params = trained | {"counter": jnp.arange(3), "key": jax.random.key(0), "none": None}
    grad = params | {name: leaf.conj() for name, leaf in trained.items()}  # of |x|^2 / 2
    chex.clear_trace_counter()

    @quick_jit
    @chex.assert_max_traces(1)
    def update(rule, params, state):
        return rule.update(params, state, grad, 30.0)

    state = quick_jit(lambda rule: rule.init(params))(make(0.1))
    moved, after = update(make(0.1), params, state)
    for number in (1, np.float32(0.2), jnp.asarray(0.3)):
        update(make(number), moved, after)  # would also trace again if the state had changed its types
    chex.assert_trees_all_equal_shapes_and_dtypes(moved, params)
    assert np.array_equal(moved["counter"], params["counter"]) and moved["key"] == params["key"]
    for name in trained.keys() - {"bfloat16"}:  # the first leaf is frozen, or on a simplex, in some
        assert np.linalg.norm(np.asarray(moved[name], complex)) < np.linalg.norm(np.asarray(params[name], complex))


def traced_update(rule, params, check):
    """Gives `check` the next parameters, and the solution, in a trace, where only what trains is a tracer."""

    def traced(rule):
        state = rule.init(params)
        moved, after = rule.update(params, state, params, 1.0)
        assert types(after) == types(state)
        for tree in (moved, rule.solution(moved, after)):
            assert jax.tree.structure(tree) == jax.tree.structure(params)
            check(tree)

    jax.eval_shape(traced, rule)


@each_rule
def test_only_the_weights_of_an_odd_dict_and_an_equinox_model_train(make):
    plain = {"a": jnp.ones(2), "f": jnp.tanh, "n": jnp.arange(2), "none": None, "text": "hi", "z": 0}
    layers = [eqx.nn.Linear(2, 3, key=jax.random.key(0)), eqx.nn.Lambda(jnp.tanh), eqx.nn.Dropout(0.25)]

    def check(tree):
        assert tree[0]["f"] is jnp.tanh and tree[0]["text"] == "hi" and tree[0]["n"] is plain["n"]
        assert tree[1].layers[2].p == 0.25
        assert isinstance(tree[1].layers[0].weight, jax.core.Tracer)

    traced_update(make(0.1), [plain, eqx.nn.Sequential(layers)], check)


@pytest.fixture(scope="module")
def nnx_state():
    nnx = import_nnx()
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(2, 3, rngs=rngs), nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    return nnx.state(nnx.Sequential(*layers))


@each_rule
def test_only_the_params_of_an_nnx_state_train(make, nnx_state):
    def check(state):
        assert state["layers"][1]["mean"].get_value() is nnx_state["layers"][1]["mean"].get_value()
        assert isinstance(state["layers"][0]["kernel"].get_value(), jax.core.Tracer)

    traced_update(make(0.1), nnx_state, check)


@each_rule
def test_the_hooks_keep_each_leafs_precision(make, x64):
    def traced(rule, x):
        memory, tick = rule.start(rule.feasible(x)), Tick(jnp.int32(0), jnp.float64(1))
        moved, after = rule.step(x, memory, x, tick)
        assert types(after) == types(memory)
        for tree in (moved, rule.feasible(x), rule.answer(x, after), rule.resume(x, after), rule.slope(x, x)):
            chex.assert_trees_all_equal_shapes_and_dtypes(tree, x)
        chex.assert_shape([rule.accepts(x, memory, x, tick), rule.exhausted(after)], ())
        assert rule.penalty(x) is None or rule.penalty(x).shape == ()

    jax.eval_shape(traced, make(0.1), [np.ones(2, np.float32), np.ones((2, 2)), np.ones(2, np.complex64)])


@each_rule
def test_a_sweep_can_rebuild_it_round_a_placeholder(make):
    def rebuilt(node):
        if isinstance(node, Column):
            return 0.1
        if dataclasses.is_dataclass(node) and hasattr(node, "replace"):
            return type(node)(**{f.name: rebuilt(getattr(node, f.name)) for f in dataclasses.fields(node)})
        return {key: rebuilt(value) for key, value in node.items()} if isinstance(node, dict) else node

    for column in (Column(), Column([0.1, 0.2])):
        assert jax.tree.flatten(rebuilt(make(column))) == jax.tree.flatten(make(0.1))
    with pytest.raises(ValueError, match="but is nan"):
        make(Column([0.1, np.nan]))


@each_rule
def test_it_survives_pickling(make):
    assert jax.tree.flatten(pickle.loads(pickle.dumps(make(0.1)))) == jax.tree.flatten(make(0.1))
