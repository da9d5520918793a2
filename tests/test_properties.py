"""Invariants over rules, wrappers, trees, dtypes, batches and axes.

Whatever compiles is a shape, and each property is tried on a few. Hypothesis draws the numbers, so that a shape's
examples share its programs. GDJAX_SHAPES=20 and GDJAX_EXAMPLES=200 search further.
"""

import dataclasses
import functools
import os
import tempfile
import zlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gdjax as gd
from tests.common import assert_same_bits, key

SIZE = 4
SHAPES, EXAMPLES = int(os.environ.get("GDJAX_SHAPES", 3)), int(os.environ.get("GDJAX_EXAMPLES", 25))
pytestmark = pytest.mark.filterwarnings("ignore:Nothing is random")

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
    "bare": lambda rule, _: rule,
    "clipped": lambda rule, size: gd.Clipped(rule, 2 * size),
    "averaged": lambda rule, _: gd.Averaged(rule),
    "box": lambda rule, size: gd.Constrained(rule, gd.Box(-size, size)),
    "l1": lambda rule, size: gd.Penalized(rule, gd.L1(size)),
    "l2": lambda rule, size: gd.Penalized(rule, gd.L2(size)),
}
STOPS = {
    "default": lambda _: None,
    "none": lambda _: (),
    "gradient": gd.GradNorm,
    "fine gradient": lambda level: gd.GradNorm(level / 1000),
    "loss": gd.LossBelow,
    "step": lambda level: gd.StepSize(level / 10),
    "plateau": lambda _: gd.Plateau(2),
}
TREES = {
    "dict": lambda v: {"b": v[0], "w": v[1:]},
    "vector": lambda v: v,
    "matrix": lambda v: v.reshape(2, 2),
    "nested": lambda v: ([v[:1], None], {"empty": v[:0], "w": v[1:].reshape(3, 1)}),
    "riders": lambda v: {"count": np.arange(2, dtype=np.int32), "w": v},
}
ROUNDING = {"float32": 1e-4, "float64": 1e-10, "bfloat16": 3e-2}


def examples(share=1):
    return settings(
        max_examples=max(1, int(EXAMPLES * share)),
        derandomize=True,
        database=None,
        deadline=None,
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
    keep: str
    validates: bool
    record_every: int | None
    criterion: str
    extra: object  # what else the property varies that compiles
    # The numbers, which compile nothing.
    steps: int = 30
    lr: float = 0.1
    size: float = 0.2  # of a bound, a penalty's weight or a clip
    level: float = 0.2  # at which a criterion fires
    seed: int = 0  # of the data and the key

    def __str__(self):
        return "-".join(map(str, dataclasses.astuple(self)[:12]))

    @property
    def data(self):
        return table(self.rows, self.seed)

    @property
    def val_data(self):
        return table(5, self.seed + 1) if self.validates else None

    @property
    def stop(self):
        return STOPS[self.criterion](self.level)

    def rates(self, count):
        return gd.Axis("lr", np.linspace(self.lr / 10, self.lr, count))

    def having(self, numbers):
        """A history has a slot for each point, so with one the budget is a shape."""
        return dataclasses.replace(self, **numbers | ({} if self.record_every == 0 else {"steps": self.steps}))

    def precision(self):
        return jax.enable_x64(self.dtype == "float64")

    def rule_at(self, lr):
        return WRAPPERS[self.wrapper]((RULES | SEARCHES)[self.rule](lr), self.size)

    def draw(self, key):
        return TREES[self.tree](jax.random.uniform(key, (SIZE,), minval=-1).astype(self.dtype))

    def solve(self, function=gd.minimize, lr=None, **changes):
        names = ("data", "val_data", "batch_size", "sampling", "steps", "keep", "record_every", "stop")
        options = {name: getattr(self, name) for name in names} | {"start": self.draw, "key": key(self.seed)}
        with self.precision():
            return function(
                squares, rule=self.rule_at(self.lr if lr is None else lr), has_aux=True, **options | changes
            )

    def loss_at(self, params, data):
        return 0.5 * np.mean((data[0] @ flat(params, np) - data[1]) ** 2)

    def penalty_at(self, params):
        w = flat(params, np)
        return self.size * {"l1": abs(w).sum(), "l2": 0.5 * w @ w}.get(self.wrapper, 0)

    def slope_at(self, params):
        """The smallest subgradient."""
        (x, y), w = self.data, flat(params, np)
        g = x.T @ (x @ w - y) / self.rows
        if self.wrapper == "box":
            return np.where((abs(w) >= self.size - 1e-6) & (g * w < 0), 0, g)
        if self.wrapper == "l1":
            return np.where(abs(w) < 1e-6, np.maximum(abs(g) - self.size, 0), g + self.size * np.sign(w))
        return g + self.size * w * (self.wrapper == "l2")

    def assert_close(self, a, b):
        a, b = (jax.tree.map(lambda leaf: np.asarray(leaf, float), tree) for tree in (a, b))
        tolerance = ROUNDING[self.dtype]
        jax.tree.map(lambda u, v: np.testing.assert_allclose(u, v, rtol=tolerance, atol=tolerance), a, b)

    def assert_alike(self, a, b):
        """The default history's spacing follows the plan, so only a chosen one is compared."""
        assert (a.status, a.steps) == (b.status, b.steps)
        names = ["params", "loss", "grad_norm", "val_loss", "aux"] + ["history"] * (self.record_every is not None)
        self.assert_close(*({name: getattr(result, name) for name in names} for result in (a, b)))


def draw_shape(rng, fixed):
    def pick(name, choices):
        choices = list(fixed.get(name, choices))
        return choices[rng.integers(len(choices))]

    rule, rows, dtype = pick("rule", RULES), pick("rows", range(12, 40)), pick("dtype", ROUNDING)
    batch_size = None if rule in SEARCHES else pick("batch_size", [None, None, 1, 4, 7, rows - 1, rows + 1])
    # Rounding in bfloat16 is coarse enough to change the step that a run stops at, or the point that it keeps.
    coarse = dtype == "bfloat16"
    case = Case(
        rule=rule,
        wrapper=pick("wrapper", WRAPPERS),
        tree=pick("tree", TREES),
        dtype=dtype,
        rows=rows,
        batch_size=batch_size,
        sampling=pick("sampling", ["shuffle", "ordered", *["replacement"] * bool(batch_size)]),
        keep=pick("keep", ["last"] if coarse else ["last", "last", "best"]),
        validates=pick("validates", [False, True]),
        record_every=pick("record_every", [None, 0, 0, 1, 4]),
        criterion=pick("criterion", ["none"] if coarse else ["none", "gradient", "loss"]),
        extra=pick("extra", [None]),
    )
    try:
        case.rule_at(0.1)
    except (TypeError, ValueError):  # a pair that gdjax refuses
        return draw_shape(rng, fixed)
    return case


def shapes(**fixed):
    """Runs a property on shapes of its own, which its name decides."""

    def parametrize(test):
        rng = np.random.default_rng(zlib.crc32(test.__name__.encode()))
        return pytest.mark.parametrize("shape", [draw_shape(rng, fixed) for _ in range(SHAPES)], ids=str)(test)

    return parametrize


numbers = st.fixed_dictionaries(
    {
        "steps": st.integers(0, 30),
        "lr": st.floats(0.01, 0.2),
        "size": st.floats(0.02, 0.8),
        "level": st.floats(0.05, 0.5),
        "seed": st.integers(0, 2**31 - 2),
    }
)
shares = st.floats(0, 1)


@shapes(extra=[(30, 2), (5, 1), (3, 9), (1, 1), (70, 1)])
@examples()
@given(numbers, shares)
def test_a_sweep_equals_its_runs_alone(shape, numbers, place):
    case, (rates, seeds) = shape.having(numbers), shape.extra
    runs = case.solve(gd.sweep, case.rates(rates), seeds=seeds)
    assert len(runs) == rates * seeds
    run = runs[round(place * (len(runs) - 1))]
    case.assert_alike(run, case.solve(lr=run.coords["lr"], seed=run.coords["seed"]))


@shapes(extra=[26, 3])
@examples()
@given(numbers, st.integers(0, 1), shares)
def test_a_sweep_over_starts_and_data_equals_its_runs_alone(shape, numbers, start, place):
    case, place = shape.having(numbers), round(place * (shape.extra - 1))
    starts = [TREES[case.tree](np.linspace(-1, end, SIZE).astype(jnp.dtype(case.dtype))) for end in (0, 1)]
    tables = [table(case.rows, case.seed + offset) for offset in range(case.extra)]
    runs = case.solve(gd.sweep, start=gd.Axis("start", starts), data=gd.Axis("table", tables))
    (run,) = runs.sel(start=start, table=place)
    case.assert_alike(run, case.solve(start=starts[start], data=tables[place]))


@shapes(extra=[16, 3, 7, 40])
@examples()
@given(numbers)
def test_the_width_changes_only_rounding(shape, numbers):
    case = shape.having(numbers)
    narrow, wide = (case.solve(gd.sweep, case.rates(3), seeds=2, width=width) for width in (1, case.extra))
    for a, b in zip(narrow, wide, strict=True):
        case.assert_alike(a, b)


@shapes(extra=[5, 1, 2, 3, 11])
@examples()
@given(numbers)
def test_chunks_change_only_rounding(shape, numbers):
    case = shape.having(numbers)
    case.assert_alike(case.solve(chunk_size=case.extra), case.solve())


@functools.partial(jax.jit, static_argnums=0)
def traced(shape, lr, size, level, data, val_data, key):
    return dataclasses.replace(shape, size=size, level=level).solve(lr=lr, data=data, val_data=val_data, key=key)


@shapes(record_every=[0, 1, 4])
@examples()
@given(numbers)
def test_a_traced_run_equals_the_eager_one(shape, numbers):
    case = shape.having(numbers | {"steps": shape.steps})
    with case.precision():
        found = traced(shape, case.lr, case.size, case.level, case.data, case.val_data, key(case.seed))
    case.assert_alike(found, case.solve())


@shapes(dtype=["float32", "float64"], sampling=["ordered"], record_every=[0], extra=[200, 1, 10**6])
@examples(1 / 2)
@given(numbers)
def test_streaming_changes_only_rounding(shape, numbers):
    case = shape.having(numbers)
    case.assert_alike(case.solve(data=gd.Stream(case.data, case.extra), chunk_size=5), case.solve())


@shapes(rule=RULES | SEARCHES, extra=[26, 1, 3])
@examples(1 / 3)
@given(numbers, shares)
def test_resuming_changes_nothing(shape, numbers, share):
    pytest.importorskip("orbax.checkpoint")
    case = shape.having(numbers)
    pause = round(share * case.steps) if case.record_every == 0 else 9
    with tempfile.TemporaryDirectory() as folder:
        case.solve(gd.sweep, seeds=case.extra, steps=pause, checkpoint=folder)
        resumed = case.solve(gd.sweep, seeds=case.extra, checkpoint=folder)
    for a, b in zip(resumed, case.solve(gd.sweep, seeds=case.extra), strict=True):
        assert_same_bits(a, b)


@shapes(criterion=["none"], keep=["last"], record_every=[0])
@examples()
@given(numbers, shares)
def test_continuing_from_a_state_changes_only_rounding(shape, numbers, share):
    case = shape.having(numbers)
    pause = round(share * case.steps)
    first, whole = case.solve(steps=pause), case.solve()
    rest = case.solve(start=first.params, state=first.state, steps=case.steps - pause)
    case.assert_close((rest.params, rest.loss, rest.state), (whole.params, whole.loss, whole.state))


@shapes(rows=range(2, 70), batch_size=range(1, 40), sampling=["shuffle"], extra=["few", "many", "streamed"])
@examples()
@given(st.integers(0, 2**31 - 1))
def test_each_row_is_used_once_an_epoch(shape, seed):
    """Under a rate of 1, each parameter counts the visits to its row."""
    rows, batch_size = shape.rows, shape.batch_size
    data = gd.Stream(np.arange(rows), block_bytes=64) if shape.extra == "streamed" else np.arange(rows)
    options = {"batch_size": batch_size, "reduction": "sum", "stop": (), "key": key(seed)}
    epoch = -(-rows // batch_size)
    runs = gd.sweep(
        lambda visits, batch: -jnp.sum(visits[batch]),
        jnp.zeros(rows),
        gd.GradientDescent(1),
        data=data,
        epochs=3,
        seeds=30 if shape.extra == "many" else 2,
        record_every=epoch,
        record_params=True,
        **options,
    )
    np.testing.assert_array_equal(runs.history["params"], np.broadcast_to(np.arange(4)[:, None], (len(runs), 4, rows)))


@shapes(
    rule=["GradientDescent", "Momentum", "FastGradient", "AMSGrad", "optax", *SEARCHES],
    dtype=["float32", "float64"],
    batch_size=[None],
    record_every=[0],
    criterion=["default", "default", "fine gradient", "gradient"],
)
@examples()
@given(numbers)
def test_converged_means_that_the_gradient_is_small(shape, numbers):
    case = shape.having(numbers | {"steps": 3000})
    runs = case.solve(gd.sweep, gd.Axis("lr", [1e-9, case.lr, 0.3, 30]), seeds=4)
    converged = runs[runs.status == gd.Status.CONVERGED]
    tolerance = {"float32": 1e-3, "float64": 1e-7}[case.dtype] if case.stop is None else case.stop.tol + 1e-6
    for run in converged:
        assert np.linalg.norm(case.slope_at(run.params)) <= tolerance


@shapes(rule=RULES | SEARCHES, criterion=["default", "none", "plateau", "step", "gradient"])
@examples()
@given(numbers, st.floats(1, 1e4))
def test_what_is_reported_belongs_to_the_params(shape, numbers, large):
    case = shape.having(numbers)
    for run in case.solve(gd.sweep, gd.Axis("lr", [0, case.lr, 5, large]), seeds=2):
        assert np.isfinite(flat(run.params, np)).all()
        case.assert_close(run.aux, flat(run.params, np))
        if (loss := case.loss_at(run.params, case.data) + case.penalty_at(run.params)) < 1e30:
            case.assert_close(run.loss, loss)
            case.assert_close(run.val_loss, case.val_data and case.loss_at(run.params, case.val_data))
