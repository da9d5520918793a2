"""Parity with optax, and the bridge to it in both directions."""

import functools
import inspect

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, serialization
from flax.training.train_state import TrainState

import gdjax as gd
from gdjax.rules.optax_bridge import as_rule
from gdjax.rules.schedule import lenient
from tests.rules.helpers import Column, import_nnx, loop, quick_jit

RNG = np.random.default_rng(0)
INPUTS, TARGETS = RNG.normal(size=(30, 4)), RNG.normal(size=(30, 2))
START = {"tall": RNG.normal(size=(4, 3)), "wide": RNG.normal(size=(2, 3)), "bias": RNG.normal(size=3)}
COSINE = (gd.WarmupCosine(0.02, 150, warmup=20, end=1e-3), optax.warmup_cosine_decay_schedule(0, 0.02, 20, 150, 1e-3))


def network(p):
    return jnp.mean((jnp.tanh(INPUTS @ p["tall"] + p["bias"][None]) @ p["wide"].T - TARGETS) ** 2)


def optax_path(optimizer, loss, start, steps):
    optimizer = optax.with_extra_args_support(optimizer)

    def step(carry, _):
        value, grad = jax.value_and_grad(loss)(carry[0])
        updates, state = optimizer.update(jax.tree.map(jnp.conj, grad), carry[1], carry[0], value=value)
        params = optax.apply_updates(carry[0], updates)
        return (params, state), params

    with lenient():
        return jax.lax.scan(step, (start, optimizer.init(start)), length=steps)[1]


def assert_same_path(rule, optimizer, loss=network, start=START):
    def paths(rule, start):
        return loop(rule, loss, start, 200, lambda params, _: params)[1], optax_path(optimizer, loss, start, 200)

    ours, theirs = quick_jit(paths)(rule, start)
    chex.assert_trees_all_close(ours, theirs, rtol=0, atol=1e-9)
    assert loss(jax.tree.map(lambda leaf: leaf[-1], ours)) < 0.99 * loss(start)


def wide(schedule):
    """optax divides its int32 count into a float32, whatever the parameters' precision."""
    return lambda count: schedule(count.astype(float))


# The rates keep each descent stable: one that chatters would magnify a difference in the last bit.
PAIRS = {
    "GradientDescent": (gd.GradientDescent(0.05), optax.sgd(0.05)),
    "Momentum": (gd.Momentum(0.02, 0.8), optax.sgd(0.02, 0.8)),
    "Nesterov": (gd.Nesterov(0.02), optax.sgd(0.02, 0.9, nesterov=True)),
    "Adagrad": (gd.Adagrad(0.1), optax.adagrad(0.1)),
    "RMSProp": (gd.RMSProp(0.001), optax.rmsprop(0.001)),
    "Adam": (gd.Adam(0.01), optax.adam(0.01)),
    "AdamW": (gd.AdamW(0.01), optax.adamw(0.01)),
    "AdamW, other numbers": (gd.AdamW(2e-3, 0.7, 0.9, 1e-3, 0.1), optax.adamw(2e-3, 0.7, 0.9, 1e-3, weight_decay=0.1)),
    "AMSGrad": (gd.AMSGrad(0.01), optax.amsgrad(0.01)),
    "NAdam": (gd.NAdam(0.01), optax.nadam(0.01)),
    "Lion": (gd.Lion(0.003), optax.lion(0.003)),
    "Muon": (gd.Muon(0.003), optax.contrib.muon(0.003)),
    "Muon, other numbers": (
        gd.Muon(0.003, beta=0.8, weight_decay=0.1, ns_steps=3, adam_b1=0.7, adam_learning_rate=0.01),
        optax.contrib.muon(0.003, beta=0.8, weight_decay=0.1, ns_steps=3, adam_b1=0.7, adam_learning_rate=0.01),
    ),
    "Prodigy": (gd.Prodigy(0.2, weight_decay=0.01), optax.contrib.prodigy(0.2, weight_decay=0.01)),
    "WarmupCosine": (gd.Adam(COSINE[0]), optax.adam(wide(COSINE[1]))),
    "optax's schedule": (gd.Adam(wide(COSINE[1])), optax.adam(wide(COSINE[1]))),
    "ExponentialDecay": (
        gd.Adam(gd.ExponentialDecay(0.02, 0.5, 40)),
        optax.adam(wide(optax.exponential_decay(0.02, 40, 0.5))),
    ),
    "Clipped": (gd.Clipped(gd.Momentum(0.02), 0.3), optax.chain(optax.clip_by_global_norm(0.3), optax.sgd(0.02, 0.9))),
    "Grouped": (
        gd.Grouped({"a": gd.Adam(0.01), "b": optax.sgd(0.05)}, {"tall": "a", "wide": "b", "bias": "a"}),
        optax.partition({"a": optax.adam(0.01), "b": optax.sgd(0.05)}, {"tall": "a", "wide": "b", "bias": "a"}),
    ),
    "from_optax": (gd.from_optax(optax.lamb, learning_rate=COSINE[0], b1=0.8), optax.lamb(wide(COSINE[1]), 0.8)),
    "needs the loss": (gd.from_optax(optax.polyak_sgd, max_learning_rate=0.05), optax.polyak_sgd(0.05)),
    "to_optax in a chain": (
        gd.Clipped(gd.Adam(0.01), 0.3),
        optax.chain(optax.clip_by_global_norm(0.3), gd.to_optax(gd.Adam(0.01))),
    ),
    "to_optax with the loss": (gd.Polyak(0.0, max_lr=0.05), gd.to_optax(gd.Polyak(0.0, max_lr=0.05))),
}


@pytest.mark.parametrize(("rule", "optimizer"), PAIRS.values(), ids=PAIRS)
def test_follows_optax_for_200_steps(rule, optimizer, x64):
    assert_same_path(rule, optimizer)


def test_muon_scales_a_wide_matrix_and_takes_a_complex_one_as_optax_does(x64):
    start = RNG.normal(size=(2, 5)) + 1j * RNG.normal(size=(2, 5))
    assert_same_path(gd.Muon(0.003), optax.contrib.muon(0.003), lambda z: jnp.sum(abs(z - 1j) ** 4), start)


def test_complex_gradients_keep_each_librarys_convention(x64):
    def loss(z):
        return jnp.sum(abs(z - (1 + 2j)) ** 2)

    assert_same_path(as_rule(optax.sgd(0.01, 0.5)), gd.to_optax(gd.Momentum(0.01, 0.5)), loss, np.zeros(2, complex))


def test_numbers_are_leaves_and_sizes_and_flags_are_not():
    rule = gd.from_optax(optax.adafactor, learning_rate=1, min_dim_size_to_factor=4, factored=True, decay_rate=0.5)
    assert jax.tree.leaves(rule) == [0.5, 1.0]
    assert jax.tree.leaves(gd.from_optax(optax.contrib.prodigy, betas=(0.8, 0.9))) == [0.8, 0.9]


OTHERS = (
    "adabelief adadelta adafactor adamax adamaxw adan fromage lars nadamw noisy_sgd novograd optimistic_adam_v2 "
    "optimistic_gradient_descent radam rprop sign_sgd sm3 yogi"
)


@pytest.mark.filterwarnings("ignore:Specifying a key")
@pytest.mark.parametrize("name", OTHERS.split())
def test_every_number_of_optaxs_other_optimizers_can_be_traced(name):
    factory = getattr(optax, name)
    defaults = {key: p.default for key, p in inspect.signature(factory).parameters.items() if type(p.default) is float}
    rule = gd.from_optax(factory, **defaults | {"learning_rate": 0.1})
    assert len(jax.tree.leaves(rule)) == len(defaults.keys() | {"learning_rate"})
    moved = jax.eval_shape(lambda rule, x: rule.update(x, rule.init(x), x)[0], rule, START)
    chex.assert_trees_all_equal_shapes(moved, START)


def test_a_placeholder_may_become_an_option():
    waiting = gd.from_optax(optax.sgd, learning_rate=0.1, nesterov=Column(), momentum=Column())
    built = type(waiting)(waiting.factory, waiting.numbers | {"momentum": None}, {"nesterov": True})
    assert jax.tree.flatten(built) == jax.tree.flatten(
        gd.from_optax(optax.sgd, learning_rate=0.1, nesterov=True, momentum=None)
    )


@pytest.mark.parametrize("key", [7, jax.random.key(7)], ids=["seed", "key"])
def test_an_optimizer_with_a_key(key):
    rule = gd.from_optax(optax.noisy_sgd, learning_rate=0.1, key=key)
    path = optax_path(optax.noisy_sgd(0.1, key=7), jnp.square, jnp.float32(1), 3)
    assert loop(rule, jnp.square, jnp.float32(1), 3)[0] == pytest.approx(float(path[-1]))


def test_a_schedule_of_optaxs_is_a_rate_as_it_stands():
    rule = gd.GradientDescent(optax.cosine_decay_schedule(1.0, 2))
    assert loop(rule, jnp.negative, jnp.float32(0), 3)[0] == pytest.approx(1.5)


def test_multi_steps_accumulates():
    rule = as_rule(optax.MultiSteps(optax.sgd(0.25), 2))
    assert loop(rule, jnp.square, jnp.float32(1), 4, lambda x, _: x)[1].tolist() == [1, 0.5, 0.5, 0.25]


def test_a_schedule_free_optimizer_answers_with_its_average_even_in_a_chain():
    rule = as_rule(optax.chain(optax.clip(9), optax.contrib.schedule_free_sgd(0.1)))
    answer, (points, states) = loop(rule, jnp.square, jnp.float32(1), 5, lambda *carry: carry)
    memory = jax.tree.map(lambda leaf: leaf[-1], states.memory[1])
    assert rule.traits.looks_ahead and abs(answer - points[-1]) > 0.01
    assert answer == pytest.approx(float(optax.contrib.schedule_free_eval_params(memory, points[-1])), rel=1e-5)
    assert rule.resume(answer, memory) == pytest.approx(float(points[-1]), rel=1e-5)
    with pytest.raises(ValueError, match="schedule-free"):
        gd.Constrained(rule, gd.Box(0))


def branching(learning_rate, decay):
    return optax.adamw(learning_rate, weight_decay=decay) if decay > 0 else optax.adam(learning_rate)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: as_rule(optax.lbfgs()), "value_fn.*gd.LBFGS"),
        (lambda: as_rule(optax.lookahead(optax.sgd(0.1), 3, 0.5)), "two copies"),
        (lambda: as_rule(optax.adam), "such as optax.adam"),
        (lambda: as_rule(gd.Adam), "class Adam. Call it"),
        (lambda: as_rule("adam"), "but is 'adam'"),
        (lambda: gd.from_optax(optax.adam(0.1), b1=0.5), "cannot change b1"),
        (lambda: gd.from_optax(optax.adam, lr=0.1), "unexpected keyword argument 'lr'"),
        (lambda: gd.from_optax(optax.adam, learning_rate=-1), "learning_rate must be .* but is -1"),
        (lambda: gd.from_optax(branching, learning_rate=0.1, decay=0.1), "functools.partial"),
        (lambda: gd.from_optax(abs), "abs"),
        (lambda: gd.to_optax(gd.Adam(Column())), "holds an Axis"),
        (lambda: gd.to_optax(gd.Adam(0.1)).update(1.0, None), "needs the parameters"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_the_way_out_for_a_factory_that_branches_works():
    rule = gd.from_optax(functools.partial(branching, decay=0.0), learning_rate=0.25)
    assert rule.update(1.0, rule.init(1.0), 3.0)[0] == pytest.approx(0.75, abs=1e-5)


def test_to_optax_leaves_a_counter_alone_and_keeps_16_bits():
    params, optimizer = {"n": jnp.int32(3), "w": jnp.bfloat16(1)}, gd.to_optax(gd.GradientDescent(0.5))
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    chex.assert_trees_all_equal(updates, {"n": jnp.int32(0), "w": jnp.bfloat16(-0.5)}, strict=True)


def test_to_optax_trains_an_nnx_model_as_optax_does():
    nnx = import_nnx()

    @nnx.jit
    def step(model, optimizer):
        optimizer.update(model, nnx.grad(lambda model: jnp.mean((model(INPUTS) - TARGETS) ** 2))(model))

    def trained(tx):
        model = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(5):
            step(model, optimizer)
        return model.kernel[...], model.bias[...]

    ours = trained(gd.to_optax(gd.Frozen(gd.Averaged(gd.Adam(0.1)), {"bias": True})))
    with lenient():
        mask = nnx.State({"bias": True, "kernel": False})
        theirs = trained(optax.selective_transform(optax.adam(0.1), freeze_mask=mask))
    chex.assert_trees_all_close(ours, theirs, atol=1e-4)


def test_to_optax_trains_an_equinox_model_as_optax_does():
    def trained(tx):
        @eqx.filter_jit
        def step(model, state):
            grad = eqx.filter_grad(lambda model: jnp.mean((jax.vmap(model)(INPUTS) - TARGETS) ** 2))(model)
            updates, state = tx.update(grad, state, model)
            return eqx.apply_updates(model, updates), state

        model = eqx.nn.MLP(4, 2, 3, 1, key=jax.random.key(0))
        state = tx.init(eqx.filter(model, eqx.is_array))
        for _ in range(5):
            model, state = step(model, state)
        return eqx.filter(model, eqx.is_array)

    with lenient():
        theirs = trained(optax.adam(0.1))
    chex.assert_trees_all_close(trained(gd.to_optax(gd.Adam(0.1))), theirs, atol=1e-4)


def test_to_optax_drives_a_linen_train_state_that_can_be_saved():
    model = linen.Dense(2, use_bias=False)

    @quick_jit
    def step(state):
        return state.apply_gradients(
            grads=jax.grad(lambda params: jnp.mean((model.apply(params, INPUTS) - TARGETS) ** 2))(state.params)
        )

    def fresh(tx):
        return TrainState.create(apply_fn=model.apply, params={"params": {"kernel": jnp.ones((4, 2))}}, tx=tx)

    blank = fresh(gd.to_optax(gd.Clipped(gd.Adam(0.1), 100)))
    ours = step(serialization.from_bytes(blank, serialization.to_bytes(step(blank))))
    with lenient():
        theirs = step(step(fresh(optax.adam(0.1))))
    chex.assert_trees_all_close(ours.params, theirs.params, atol=1e-5)


HALVES = {"a": "a", "b": "b"}
NEEDING_THE_LOSS = {
    "partition": optax.partition({"a": optax.polyak_sgd(), "b": optax.sgd(0.1)}, HALVES),
    "masks": optax.chain(
        optax.masked(optax.polyak_sgd(), {"a": True, "b": False}), optax.masked(optax.sgd(0.1), {"a": False, "b": True})
    ),
    "plateau": optax.chain(
        optax.adamw(0.1, mask={"a": True, "b": False}), optax.contrib.reduce_on_plateau(rtol=0.5, patience=1)
    ),
    "guarded": optax.apply_if_finite(optax.partition({"a": optax.polyak_sgd(), "b": optax.sgd(0.1)}, HALVES), 3),
    "ours": optax.partition({"a": gd.to_optax(gd.Polyak(0.0)), "b": optax.sgd(0.1)}, HALVES),
}


def bowl(p):
    return p["a"] ** 2 + p["b"] ** 2


@pytest.mark.parametrize("name", NEEDING_THE_LOSS)
@pytest.mark.usefixtures("lenient")
def test_a_part_that_needs_the_loss_is_given_it(name):
    optimizer, start = NEEDING_THE_LOSS[name], {"a": jnp.float32(2), "b": jnp.float32(1)}
    params, state = start, optimizer.init(start)
    for _ in range(4):
        updates, state = optimizer.update(jax.grad(bowl)(params), state, params, value=bowl(params))
        params = optax.apply_updates(params, updates)
    rule = gd.Frozen(optimizer, {}) if name == "masks" else optimizer
    chex.assert_trees_all_close(gd.minimize(bowl, start, rule, steps=4).params, params, rtol=1e-4)


def test_a_partition_made_by_a_factory_is_swept():
    def halves(lr):
        return optax.partition({"a": optax.polyak_sgd(), "b": optax.sgd(lr)}, HALVES)

    runs = gd.sweep(bowl, {"a": 2.0, "b": 1.0}, gd.from_optax(halves, lr=gd.Axis("lr", [0.1, 0.2])), steps=1)
    np.testing.assert_allclose([runs.params["a"], runs.params["b"]], [[0.75, 0.75], [0.8, 0.6]], rtol=1e-5)


def test_what_a_partition_hides_is_still_refused():
    start = {"a": 2.0, "b": 1.0}
    with pytest.raises(ValueError, match="evaluates the loss itself"):
        gd.minimize(bowl, start, optax.partition({"a": optax.lbfgs(), "b": optax.sgd(0.1)}, HALVES))
    with pytest.raises(ValueError, match="Grouped cannot hold"):
        gd.minimize(bowl, start, gd.Grouped({0: NEEDING_THE_LOSS["partition"]}, {"a": 0, "b": 0}))


@pytest.mark.parametrize(("ours", "theirs"), [(gd.AdamW, optax.adamw), (gd.Lion, optax.lion)])
def test_weight_decay_under_a_mask(ours, theirs, x64, lenient):
    def matrices(params):
        return jax.tree.map(lambda leaf: leaf.ndim > 1, params)

    x, optimizer = {"b": jnp.ones(2), "w": jnp.ones((2, 2))}, theirs(0.1, weight_decay=0.5, mask=matrices)
    expected = optax.apply_updates(x, optimizer.update(x, optimizer.init(x), x)[0])
    for mask in matrices, {"w": True}:
        rule = ours(0.1, weight_decay=0.5, mask=mask)
        assert not rule.traits.elementwise
        chex.assert_trees_all_close(rule.update(x, rule.init(x), x)[0], expected)
