"""Invariants over rules, wrappers, trees, dtypes, batches and axes.

Each example compiles, so there are few. GDJAX_EXAMPLES=200 tries that many of each.
"""

import dataclasses
import os
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import HealthCheck, Phase, assume, given, settings
from hypothesis import strategies as st

import gdjax as gd
from tests.common import assert_same_bits, key

SIZE, BOUND, WEIGHT = 4, 0.4, 0.2

RULES = {
    "Adam": gd.Adam,
    "GradientDescent": gd.GradientDescent,
    "Momentum": lambda lr: gd.Momentum(lr, 0.5),
    "Nesterov": lambda lr: gd.Nesterov(lr, 0.5),
    "Adagrad": gd.Adagrad,
    "AMSGrad": gd.AMSGrad,
    "AdamW": gd.AdamW,
    "FastGradient": gd.FastGradient,
    "scheduled": lambda lr: gd.GradientDescent(gd.WarmupCosine(lr, steps=40, warmup=3, end=0.02)),
    "optax": lambda lr: gd.from_optax(optax.sgd, learning_rate=lr, momentum=0.5),
}
SEARCHES = {"LBFGS": lambda _: gd.LBFGS(), "Armijo": lambda _: gd.Armijo()}
WRAPPERS = {
    "bare": lambda rule: rule,
    "clipped": lambda rule: gd.Clipped(rule, 0.7),
    "averaged": gd.Averaged,
    "box": lambda rule: gd.Constrained(rule, gd.Box(-BOUND, BOUND)),
    "l1": lambda rule: gd.Penalized(rule, gd.L1(WEIGHT)),
    "l2": lambda rule: gd.Penalized(rule, gd.L2(WEIGHT)),
}
TREES = {
    "dict": lambda v: {"b": v[0], "w": v[1:]},
    "vector": lambda v: v,
    "matrix": lambda v: v.reshape(2, 2),
    "nested": lambda v: ([v[:1], None], {"empty": v[:0], "w": v[1:].reshape(3, 1)}),
    "riders": lambda v: {"count": np.arange(2, dtype=np.int32), "w": v},
}
ROUNDING = {"float32": 1e-4, "float64": 1e-10, "bfloat16": 3e-2}


def examples(count):
    return settings(
        max_examples=int(os.environ.get("GDJAX_EXAMPLES", count)),
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def flat(params, xp=jnp):
    trained = [leaf for leaf in jax.tree.leaves(params) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return xp.concatenate([xp.ravel(leaf).astype(float) for leaf in trained])


def squares(params, batch):
    residual = batch[0] @ flat(params) - batch[1]
    return 0.5 * jnp.mean(residual**2), flat(params)


def table(rows, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (rows, SIZE))
    return x, x @ np.array([1, -0.7, 0.1, 0.3]) + 0.3 * rng.standard_normal(rows)


@dataclasses.dataclass(frozen=True)
class Case:
    """A least-squares fit, stable under every rule, whose loss and gradient NumPy can check."""

    rule: str
    wrapper: str
    tree: str
    dtype: str
    rows: int
    batch_size: int | None
    sampling: str
    steps: int
    keep: str
    validates: bool
    record_every: int | None
    stop: gd.Criterion | tuple[()] | None

    @property
    def data(self):
        return table(self.rows, 0)

    @property
    def val_data(self):
        return table(5, 1) if self.validates else None

    def precision(self):
        return jax.enable_x64(self.dtype == "float64")

    def rule_at(self, lr):
        return WRAPPERS[self.wrapper]((RULES | SEARCHES)[self.rule](lr))

    def draw(self, key):
        return TREES[self.tree](jax.random.uniform(key, (SIZE,), minval=-1).astype(self.dtype))

    def solve(self, function=gd.minimize, lr=0.1, **changes):
        names = ("data", "val_data", "batch_size", "sampling", "steps", "keep", "record_every", "stop")
        options = {name: getattr(self, name) for name in names} | {"start": self.draw, "key": key()} | changes
        with self.precision():
            return function(squares, rule=self.rule_at(lr), has_aux=True, **options)

    def loss_at(self, params, data):
        return 0.5 * np.mean((data[0] @ flat(params, np) - data[1]) ** 2)

    def penalty_at(self, params):
        w = flat(params, np)
        return WEIGHT * {"l1": abs(w).sum(), "l2": 0.5 * w @ w}.get(self.wrapper, 0)

    def slope_at(self, params):
        """The smallest subgradient."""
        (x, y), w = self.data, flat(params, np)
        g = x.T @ (x @ w - y) / self.rows
        if self.wrapper == "box":
            return np.where((abs(w) >= BOUND - 1e-6) & (g * w < 0), 0, g)
        if self.wrapper == "l1":
            return np.where(abs(w) < 1e-6, np.maximum(abs(g) - WEIGHT, 0), g + WEIGHT * np.sign(w))
        return g + WEIGHT * w * (self.wrapper == "l2")

    def assert_close(self, a, b):
        a, b = (jax.tree.map(lambda leaf: np.asarray(leaf, float), tree) for tree in (a, b))
        tolerance = ROUNDING[self.dtype]
        jax.tree.map(lambda u, v: np.testing.assert_allclose(u, v, rtol=tolerance, atol=tolerance), a, b)

    def assert_alike(self, a, b):
        """The default history's spacing follows the plan, so only a chosen one is compared."""
        assert (a.status, a.steps) == (b.status, b.steps)
        names = ["params", "loss", "grad_norm", "val_loss", "aux"] + ["history"] * (self.record_every is not None)
        self.assert_close(*({name: getattr(result, name) for name in names} for result in (a, b)))


@st.composite
def cases(draw, **fixed):
    """Hypothesis starts with its simplest examples, so the choices come from a generator that it only seeds."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32 - 1)))

    def pick(name, choices):
        choices = list(fixed.get(name, choices))
        return choices[rng.integers(len(choices))]

    rule, rows = pick("rule", RULES), pick("rows", range(12, 40))
    case = Case(
        rule=rule,
        wrapper=pick("wrapper", WRAPPERS),
        tree=pick("tree", TREES),
        dtype=pick("dtype", ROUNDING),
        rows=rows,
        batch_size=None if rule in SEARCHES else pick("batch_size", [None, None, 1, 4, 7, rows - 1, rows + 1]),
        sampling=pick("sampling", ["shuffle", "replacement", "ordered"]),
        steps=pick("steps", range(30)),
        keep=pick("keep", ["last", "last", "best"]),
        validates=pick("validates", [False, True]),
        record_every=pick("record_every", [None, 0, 1, 4]),
        stop=pick("stop", [(), gd.GradNorm(0.2), gd.LossBelow(0.2)]),
    )
    try:
        case.rule_at(0.1)
    except (TypeError, ValueError):  # a pair that gdjax refuses
        assume(False)
    return case


# Rounding in bfloat16 is coarse enough to change the step that a run stops at, or the point that it keeps.
comparable = st.one_of(cases(dtype=["float32", "float64"]), cases(dtype=["bfloat16"], stop=[()], keep=["last"]))


@examples(3)
@given(comparable, st.sampled_from([(30, 2), (5, 1), (3, 9), (1, 1), (70, 1)]))
def test_a_sweep_equals_its_runs_alone(case, counts):
    lr = gd.Axis("lr", np.linspace(0.02, 0.2, counts[0]))
    runs = case.solve(gd.sweep, lr, seeds=counts[1])
    assert len(runs) == np.prod(counts)
    for run in (runs[0], runs[len(runs) // 2], runs[-1]):
        case.assert_alike(run, case.solve(lr=run.coords["lr"], seed=run.coords["seed"]))


@examples(2)
@given(comparable, st.sampled_from([26, 3]))
def test_a_sweep_over_starts_and_data_equals_its_runs_alone(case, count):
    starts = [TREES[case.tree](np.linspace(-1, end, SIZE).astype(jnp.dtype(case.dtype))) for end in (0, 1)]
    tables = [table(case.rows, seed) for seed in range(count)]
    runs = case.solve(gd.sweep, start=gd.Axis("start", starts), data=gd.Axis("table", tables))
    for start, place in [(0, 1), (1, count - 1)]:
        (run,) = runs.sel(start=start, table=place)
        case.assert_alike(run, case.solve(start=starts[start], data=tables[place]))


@examples(2)
@given(comparable, st.sampled_from([16, 3, 7, 40]))
def test_the_width_changes_only_rounding(case, width):
    lr = gd.Axis("lr", np.linspace(0.02, 0.2, 9))
    narrow, wide = (case.solve(gd.sweep, lr, seeds=2, width=each) for each in (1, width))
    for a, b in zip(narrow, wide, strict=True):
        case.assert_alike(a, b)


@examples(2)
@given(comparable, st.sampled_from([5, 1, 2, 3, 11]))
def test_chunks_change_only_rounding(case, chunk_size):
    case.assert_alike(case.solve(chunk_size=chunk_size), case.solve())


@examples(2)
@given(comparable)
def test_a_traced_run_equals_the_eager_one(case):
    case = dataclasses.replace(case, record_every=case.record_every or 0)
    with case.precision():
        traced = jax.jit(lambda lr: case.solve(lr=lr))(0.1)
    case.assert_alike(traced, case.solve())


@examples(2)
@given(cases(dtype=["float32", "float64"], sampling=["ordered"], record_every=[0]), st.sampled_from([200, 1, 10**6]))
def test_streaming_changes_only_rounding(case, block_bytes):
    streamed = case.solve(data=gd.Stream(case.data, block_bytes), chunk_size=5)
    case.assert_alike(streamed, case.solve())


@examples(2)
@given(cases(rule=RULES | SEARCHES, steps=range(10, 40)), st.sampled_from([9, 0, 1, 4]), st.sampled_from([26, 1, 3]))
def test_resuming_changes_nothing(case, pause, seeds):
    pytest.importorskip("orbax.checkpoint")
    with tempfile.TemporaryDirectory() as folder:
        case.solve(gd.sweep, seeds=seeds, steps=pause, checkpoint=folder)
        resumed = case.solve(gd.sweep, seeds=seeds, checkpoint=folder)
    for a, b in zip(resumed, case.solve(gd.sweep, seeds=seeds), strict=True):
        assert_same_bits(a, b)


@examples(2)
@given(cases(stop=[()], keep=["last"], record_every=[0], steps=range(10, 30)), st.integers(0, 10))
def test_continuing_from_a_state_changes_only_rounding(case, pause):
    first, whole = case.solve(steps=pause), case.solve()
    rest = case.solve(start=first.params, state=first.state, steps=case.steps - pause)
    case.assert_close((rest.params, rest.loss, rest.state), (whole.params, whole.loss, whole.state))


@examples(3)
@given(st.integers(2, 70), st.integers(1, 80), st.sampled_from(["shuffle", "ordered"]), st.booleans(), st.booleans())
@pytest.mark.filterwarnings("ignore:Nothing is random")
def test_each_row_is_used_once_an_epoch(rows, batch_size, sampling, many, streamed):
    """Under a rate of 1, each parameter counts the visits to its row."""
    data = gd.Stream(np.arange(rows), block_bytes=64) if streamed else np.arange(rows)
    options = {"batch_size": batch_size, "sampling": sampling, "reduction": "sum", "stop": (), "key": key()}
    epoch = -(-rows // batch_size)
    runs = gd.sweep(
        lambda visits, batch: -jnp.sum(visits[batch]),
        jnp.zeros(rows),
        gd.GradientDescent(1),
        data=data,
        epochs=3,
        seeds=30 if many and not streamed else 2,
        record_every=epoch,
        record_params=True,
        **options,
    )
    np.testing.assert_array_equal(runs.history["params"], np.broadcast_to(np.arange(4)[:, None], (len(runs), 4, rows)))


@examples(4)
@given(
    cases(
        rule=["GradientDescent", "Momentum", "FastGradient", "AMSGrad", "optax", *SEARCHES],
        dtype=["float32", "float64"],
        batch_size=[None, None, None, 11],
        steps=[3000],
        stop=[None, gd.GradNorm(1e-4), gd.GradNorm(0.05)],
    )
)
def test_converged_means_that_the_gradient_is_small(case):
    runs = case.solve(gd.sweep, gd.Axis("lr", [1e-9, 0.05, 0.3, 30]), seeds=8)
    converged = runs[runs.status == gd.Status.CONVERGED]
    assume(len(converged))
    tolerance = {"float32": 1e-3, "float64": 1e-7}[case.dtype] if case.stop is None else case.stop.tol + 1e-6
    for run in converged:
        assert np.linalg.norm(case.slope_at(run.params)) <= tolerance


@examples(4)
@given(cases(rule=RULES | SEARCHES, stop=[None, (), gd.Plateau(2), gd.StepSize(0.02), gd.GradNorm(0.1)]))
def test_what_is_reported_belongs_to_the_params(case):
    for run in case.solve(gd.sweep, gd.Axis("lr", [0, 0.1, 5, 1e3]), seeds=7):
        assert np.isfinite(flat(run.params, np)).all()
        case.assert_close(run.aux, flat(run.params, np))
        if (loss := case.loss_at(run.params, case.data) + case.penalty_at(run.params)) < 1e30:
            case.assert_close(run.loss, loss)
            case.assert_close(run.val_loss, case.val_data and case.loss_at(run.params, case.val_data))
