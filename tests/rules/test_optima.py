"""Each pair of rule and term reaches the true optimum, or is refused."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from jax.tree_util import Partial

import gdjax as gd
from tests.rules.helpers import AdaBelief, coupled, descend, quadratic, quick_jit

pytestmark = pytest.mark.usefixtures("x64")
HESSIAN, CENTER = coupled()
STEPS, WEIGHT, GROUPS = 6000, 0.03, np.array([0, 0, 1, 1, 2, 2])


def decaying(lr):
    return gd.ExponentialDecay(lr, 1e-6, STEPS)


def soft(x, by):
    return jnp.sign(x) * jnp.maximum(abs(x) - by, 0)


def l1_norm(x):
    return abs(x).sum()


def floored(x):
    return jnp.maximum(x, 0)


def groups(x, u):
    return sum(np.sqrt((x[k == GROUPS] ** 2).sum() + 1e-20) for k in range(3))


# Each term: its wrapper, and for SciPy its penalty and inequalities in terms of x and u >= |x|.
TERMS = {
    "L1": (lambda r: gd.Penalized(r, gd.L1(WEIGHT)), lambda x, u: u.sum(), None),
    "L2": (lambda r: gd.Penalized(r, gd.L2(WEIGHT)), lambda x, u: x @ x / 2, None),
    "ElasticNet": (
        lambda r: gd.Penalized(r, gd.ElasticNet(WEIGHT, 0.8)),
        lambda x, u: 0.8 * u.sum() + x @ x / 10,
        None,
    ),
    "GroupLasso": (lambda r: gd.Penalized(r, gd.GroupLasso(WEIGHT, groups=GROUPS)), groups, None),
    "Proximal": (lambda r: gd.Penalized(r, gd.Proximal(l1_norm, soft, WEIGHT)), lambda x, u: u.sum(), None),
    "Box": (lambda r: gd.Constrained(r, gd.Box(-0.2, 0.7)), None, lambda x: np.r_[x + 0.2, 0.7 - x]),
    "Ball": (lambda r: gd.Constrained(r, gd.Ball(1)), None, lambda x: np.r_[1 - x @ x]),
    "Simplex": (lambda r: gd.Constrained(r, gd.Simplex(2)), None, lambda x: np.r_[x, x.sum() - 2, 2 - x.sum()]),
    "capped Simplex": (
        lambda r: gd.Constrained(r, gd.Simplex(2, cap=0.6)),
        None,
        lambda x: np.r_[x, 0.6 - x, x.sum() - 2, 2 - x.sum()],
    ),
    "Projection": (lambda r: gd.Constrained(r, floored), None, lambda x: x),
}
RULES = {
    "GradientDescent": gd.GradientDescent(1),
    "Momentum": gd.Momentum(0.3),
    "Nesterov": gd.Nesterov(0.3),
    "FastGradient": gd.FastGradient(0.9, restart=True),
    "Armijo": gd.Armijo(),
    "Adagrad": gd.Adagrad(1),
    "RMSProp": gd.RMSProp(decaying(0.3)),
    "Adam": gd.Adam(decaying(0.3)),
    "NAdam": gd.NAdam(decaying(0.3)),
    "AMSGrad": gd.AMSGrad(0.1),
    "AdamW": gd.AdamW(decaying(0.3)),
    "Lion": gd.Lion(decaying(0.3)),
    "Prodigy": gd.Prodigy(decaying(1)),
    "user": AdaBelief(decaying(0.1)),
    "optax": gd.from_optax(optax.sgd, learning_rate=0.3, momentum=0.9),
    "Muon": gd.Muon(decaying(0.3)),
    "LBFGS": gd.LBFGS(),
    "Polyak": gd.Polyak(0),
    "OptimizedGradient": gd.OptimizedGradient(0.9, 100),
}
COUPLED, USERS = {"GroupLasso", "Ball", "Simplex", "capped Simplex"}, {"Proximal", "Projection"}
REFUSED = {
    **dict.fromkeys(["Adagrad", "RMSProp", "Adam", "NAdam", "AMSGrad"], USERS),
    **dict.fromkeys(["AdamW", "Lion", "Prodigy", "Muon", "user", "optax"], COUPLED | USERS),
    "LBFGS": COUPLED | USERS,
    "Polyak": TERMS.keys() - {"L2", "Box"},
    "OptimizedGradient": TERMS.keys() - {"L2"},
}


@functools.cache
def optimum(*names):
    """By SLSQP, which knows nothing of proximal maps."""
    _, penalties, inequalities = zip(*(TERMS[name] for name in names))

    def objective(v):
        x, u = v[:6], v[6:]
        return quadratic(HESSIAN, CENTER, x) + WEIGHT * sum(p(x, u) for p in penalties if p)

    def slack(v):
        return np.concatenate([v[6:] - v[:6], v[6:] + v[:6], *(c(v[:6]) for c in inequalities if c)])

    def solve(start, bounds=None):
        settings = {"constraints": {"type": "ineq", "fun": slack}, "options": {"ftol": 1e-16, "maxiter": 1000}}
        return scipy.optimize.minimize(objective, start, method="SLSQP", jac="3-point", bounds=bounds, **settings).x

    v = solve(np.r_[np.full(6, 1 / 3), np.ones(6)])
    if "GroupLasso" in names:  # SLSQP stops short at a group's kink, so it finishes with that group held there
        v = solve(v, [(0, 0) if abs(x) < 1e-4 else (None, None) for x in v[:6]] + [(None, None)] * 6)
    return v[:6]


def solved(rule):
    return descend(rule, Partial(quadratic, HESSIAN, CENTER), np.full(6, 0.3), STEPS)


def slope(rule, x):
    return np.abs(quick_jit(type(rule).slope)(rule, x, HESSIAN @ (x - CENTER))).max()


@pytest.mark.parametrize(("rule", "term"), list(itertools.product(RULES, TERMS)))
def test_every_pair_reaches_the_optimum_or_is_refused(rule, term):
    wrap = TERMS[term][0]
    if term in REFUSED.get(rule, ()):
        with pytest.raises(ValueError, match=f"cannot be combined with {term.split()[-1]}.*(Use|use) "):
            wrap(RULES[rule])
        return
    best, rule = optimum(term), RULES[rule]
    if isinstance(rule, gd.Polyak):
        rule = gd.Polyak(quadratic(HESSIAN, CENTER, best) + (WEIGHT * best @ best / 2 if term == "L2" else 0))
    np.testing.assert_allclose(solved(wrap(rule)), best, atol=2e-5)


@pytest.mark.parametrize("term", TERMS)
def test_the_slope_vanishes_at_the_optimum_and_not_beside_it(term):
    rule = TERMS[term][0](RULES["GradientDescent"])
    x = solved(rule)
    assert slope(rule, x) < 1e-12 and np.abs(HESSIAN @ (x - CENTER)).max() > 1e-2
    for nudge in 1e-5 * np.random.default_rng(0).normal(size=(5, 6)):
        assert slope(rule, rule.feasible(x + nudge)) > 1e-9


@pytest.mark.parametrize(
    ("rule", "terms"),
    [
        ("Momentum", ("L1", "Box")),
        ("Adam", ("Box", "L1")),
        ("optax", ("Box", "L2", "ElasticNet")),
        ("Armijo", ("L2", "Box", "L1")),
        ("Adam", ("GroupLasso", "L1")),
        ("FastGradient", ("L1", "Ball")),
        ("Nesterov", ("Simplex", "L2")),
        ("LBFGS", ("L2", "Box")),
        ("LBFGS", ("L1", "Box")),
        ("LBFGS", ("Box", "ElasticNet", "L1")),
        ("Momentum", ("L1", "clip", "Box")),
        ("GradientDescent", ("clip", "L2", "clip", "GroupLasso")),
        ("Adam", ("L2", "ElasticNet", "clip")),
        ("optax", ("L1", "clip")),
    ],
    ids=str,
)
def test_stacked_terms_and_clipping_keep_the_optimum(rule, terms):
    rule = RULES[rule]
    for term in terms:
        rule = gd.Clipped(rule, 0.02) if term == "clip" else TERMS[term][0](rule)
    x = solved(rule)
    np.testing.assert_allclose(x, optimum(*(term for term in terms if term != "clip")), atol=2e-5)
    assert slope(rule, x) < 1e-6 < 1e-3 < slope(rule, 0.9 * x)


@pytest.mark.parametrize("terms", [("Box", "Ball"), ("Simplex", "L1"), ("GroupLasso", "Box"), ("Proximal", "Box")])
def test_terms_whose_maps_do_not_compose_are_refused(terms):
    inner = gd.Clipped(TERMS[terms[0]][0](gd.Momentum(0.1)), 1)
    with pytest.raises(ValueError, match="cannot act on the same leaves"):
        TERMS[terms[1]][0](inner)


def test_muon_reaches_a_sparse_bounded_matrix():
    rule = gd.Penalized(gd.Constrained(gd.Muon(decaying(0.3)), gd.Box(-0.2, 0.7)), gd.L1(WEIGHT))
    x = descend(rule, lambda x: quadratic(HESSIAN, CENTER, x.ravel()), np.zeros((2, 3)), STEPS)
    np.testing.assert_allclose(x.ravel(), optimum("L1", "Box"), atol=2e-5)


@pytest.mark.parametrize("kind", [gd.Momentum, gd.Nesterov, gd.Adam, gd.NAdam, gd.AMSGrad, gd.RMSProp, gd.Adagrad])
def test_a_run_that_starts_at_the_optimum_stays_there(kind):
    """This holds only if the stride is right from the first step on."""
    rule, x = gd.Penalized(kind(0.1), gd.L1(1)), jnp.float64(2)
    state = rule.init(x)
    for _ in range(3):
        x, state = rule.update(x, state, x - 3)
        assert x == pytest.approx(2, abs=1e-12)


def test_the_derivative_of_a_lasso_solution_by_its_weight():
    def step(weight):
        penalized, x = gd.Penalized(gd.GradientDescent(1), gd.L1(weight)), jnp.zeros(2)
        return penalized.update(x, penalized.init(x), x - jnp.array([3, 0.5]))[0]

    assert jax.jacrev(step)(1.0).tolist() == [-1, 0]


@pytest.mark.parametrize("scale", [1e-3, 1, 1e12])
def test_the_capped_simplex_is_the_nearest_point_with_any_steps(scale):
    rng = np.random.default_rng(0)
    x, steps = scale * rng.normal(size=(40, 7)), rng.uniform(0.1, 1, (40, 7))
    x[0], x[1, :3] = 0, x[1, 3]  # ties
    for cap in (1 / 7, 0.25, 0.4, 3):
        term = gd.Simplex(axis=1, cap=cap)
        for step in (1.0, steps) if scale <= 1 else (1.0,):
            z = np.asarray(quick_jit(gd.Simplex.prox)(term, x, step))
            np.testing.assert_allclose(z.sum(1), 1, rtol=1e-12)
            # No mass can move from an entry that has some to one that has room, and come nearer.
            pull = (x - z) / step
            wanted, spare = np.where(z < cap, pull, -np.inf).max(1), np.where(z > 0, pull, np.inf).min(1)
            assert (z >= 0).all() and (z <= cap).all() and (wanted <= spare + 1e-12 * max(scale, 1)).all()
    with pytest.raises(ValueError, match="7 entries of at most cap cannot add up"):
        gd.Constrained(gd.Armijo(), gd.Simplex(axis=1, cap=0.1)).init(x)


def test_a_sphere_gives_the_lowest_eigenvector():
    result = gd.minimize(lambda x: x @ HESSIAN @ x, np.zeros(6), gd.Constrained(gd.Armijo(), gd.Sphere(2)))
    values, vectors = np.linalg.eigh(HESSIAN)
    assert result.status == gd.Status.CONVERGED and result.loss == pytest.approx(4 * values[0], rel=1e-10)
    np.testing.assert_allclose(abs(result.params), 2 * abs(vectors[:, 0]), atol=1e-6)


@pytest.mark.parametrize("shape", [(2, 4, 3), (2, 3)])
def test_orthogonal_matrices_solve_procrustes_with_its_derivative(shape):
    target, change, start = np.random.default_rng(0).normal(size=(3, *shape))

    def solved(target):
        rule = gd.Constrained(gd.Armijo(), gd.Orthogonal())
        result = gd.minimize(lambda q: jnp.sum((q - target) ** 2), start, rule, diff="implicit", record_every=0)
        return result.params, result.status

    def nearest(target):
        u, _, vt = np.linalg.svd(target, full_matrices=False)
        return u @ vt

    found, derivative, status = quick_jit(lambda: jax.jvp(solved, (target,), (change,), has_aux=True))()
    assert status == gd.Status.CONVERGED
    np.testing.assert_allclose(found, nearest(target), atol=1e-7)
    differences = (nearest(target + 1e-6 * change) - nearest(target - 1e-6 * change)) / 2e-6
    np.testing.assert_allclose(derivative, differences, atol=1e-5)


@pytest.mark.parametrize(
    ("inner", "ridge"),
    [(gd.Penalized(gd.LBFGS(), gd.L2(WEIGHT)), WEIGHT), (gd.AdamW(decaying(0.3), weight_decay=1e-9), 0)],
    ids=["LBFGS", "AdamW"],
)
def test_frozen_entries_keep_their_bits_and_the_rest_reach_their_optimum(inner, ridge):
    start, masks = np.linspace(0.1, 0.7, 6), np.array([[1, 0, 0, 1, 0, 0], [0, 1, 1, 0, 0, 1]], bool)
    rule = gd.Frozen(inner, {"x": gd.Axis("mask", list(masks)), "y": True, "z": [True, False]})

    def loss(p):
        return quadratic(HESSIAN, CENTER, p["x"]) + p["y"] ** 2 + (p["z"] ** 2).sum()

    runs = gd.sweep(loss, {"x": start, "y": 1.0, "z": np.ones(2)}, rule, steps=STEPS)
    for run, mask in zip(runs, masks):
        wanted, hessian = start.copy(), HESSIAN + ridge * np.eye(6)
        pull = HESSIAN @ CENTER - hessian[:, mask] @ start[mask]
        wanted[~mask] = np.linalg.solve(hessian[~mask][:, ~mask], pull[~mask])
        assert run.params["x"][mask].tolist() == start[mask].tolist() and run.params["y"] == run.params["z"][0] == 1
        np.testing.assert_allclose(np.r_[run.params["x"], run.params["z"][1]], np.r_[wanted, 0], atol=2e-5)
        assert run.status == gd.Status.CONVERGED or not ridge


def test_frozen_entries_refuse_a_term_that_ties_them_to_others():
    mask = np.array([True, False])
    for rule in (gd.Frozen(gd.Constrained(gd.Armijo(), gd.Ball()), mask), gd.Frozen(gd.Armijo(), np.ones(3, bool))):
        with pytest.raises(ValueError, match=r"single entries|has shape \(3,\)"):
            rule.init(np.ones(2))
