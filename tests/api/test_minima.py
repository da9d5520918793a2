import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax.results.minima.clustering import leaders
from gdjax.results.minima.finding import SADDLE, SHORT

KEY = jax.random.key(0)


def starts(*points):
    return gd.Axis("start", np.array(points, float))


def well(p):
    """Minima at (-1, 0) and (1, 0), and a saddle between them."""
    return (p[0] ** 2 - 1) ** 2 + p[1] ** 2


@pytest.mark.parametrize("name", ["himmelblau", "six_hump_camel", "branin", "styblinski_tang"])
def test_restarts_find_each_known_minimum_once(name):
    problem = getattr(gd.problems, name)()
    runs = gd.sweep(problem.loss, gd.starts_in_box(KEY, 128, *problem.box, like=problem.start))
    minima = runs.minima()
    lowest = np.asarray(minima.params)[minima.loss < problem.minimum + 1e-4]
    distances = np.linalg.norm(lowest[:, None] - np.array(problem.minimizers)[None], axis=2)
    assert (distances < 5e-3).sum(axis=0).tolist() == [1] * len(problem.minimizers)
    assert len(minima) == {"himmelblau": 4, "six_hump_camel": 6, "styblinski_tang": 4}.get(name, len(minima))
    assert (np.diff(minima.loss) >= 0).all() and not minima.flat.any()
    assert sum(minimum.count for minimum in minima) + sum(minima.left_out.values()) == 128
    kept = minima.of_run >= 0
    np.testing.assert_allclose(runs.params[kept], minima.params[minima.of_run[kept]], atol=0.01)


@pytest.fixture(scope="module")
def cluster():
    problem = gd.problems.lennard_jones(7)
    return gd.sweep(problem.loss, lambda key: 0.6 * jax.random.normal(key, (7, 3)), seeds=100, key=KEY)


def test_rotated_copies_of_a_cluster_are_one_minimum(cluster):
    minima = cluster.minima()
    assert minima[0].loss == pytest.approx(-16.505384, abs=1e-4) and minima[0].flat
    assert minima[0].count == (cluster.loss < -16.5).sum() > 3
    assert (minima.loss < -15).sum() == 4  # the isomers of seven atoms


def test_an_invariant_groups_the_copies_too(cluster):
    minima = cluster.minima(invariant=lambda x: jnp.sort(jnp.sum((x[:, None] - x[None]) ** 2, axis=2).ravel()))
    assert minima.counts[:4].tolist() == cluster.minima().counts[:4].tolist()


@pytest.fixture(scope="module")
def wells():
    return gd.sweep(
        well, starts([-2, 1], [-0.5, 0], [0, 1], [3, 3], [np.nan, 0]), stop=gd.GradNorm(1e-5)
    )  # which a saddle passes


def test_a_saddle_is_left_out_and_the_list_says_so(wells):
    assert wells.status[2] == gd.Status.CONVERGED
    minima = wells.minima()
    assert sorted(minima.counts) == [1, 2] and minima.of_run[[2, 4]].tolist() == [-1, -1]
    assert minima.left_out == {"nonfinite": 1, SADDLE: 1}
    lines = repr(minima).splitlines()
    assert lines[0] == "2 minima from 5 runs" and lines[1].split() == ["loss", "count", "params"]
    assert lines[-1] == "  left out 2 runs: 1 nonfinite, 1 at a saddle or a maximum"
    assert minima._repr_html_().count("<tr>") == 3


def test_an_invariant_or_a_wide_tolerance_joins_mirror_images(wells):
    assert wells.minima(invariant=jnp.abs).counts.tolist() == [3]
    assert wells[[0, 1, 3]].minima(tol=3).counts.tolist() == [3]
    assert sorted(wells.minima(tol=1e-9).counts) == [1, 2]


def test_minima_compiles_once(wells, compilations):
    wells.minima(invariant=lambda p: p**2)
    compilations.clear()
    assert len(wells.minima(invariant=lambda p: p**2)) == 1 and not compilations


def test_no_minima(wells):
    assert not wells[:0].minima() and repr(wells[4:].minima()).startswith("0 minima from 1 run\n")
    with pytest.raises(IndexError, match="left out 1 run: 1 at a saddle"):
        wells[2:3].minima()[0]


def test_bad_arguments(wells):
    with pytest.raises(ValueError, match="tol must be"):
        wells.minima(tol=0)
    with pytest.raises(TypeError, match="invariant must be a function"):
        wells.minima(invariant=3)
    with pytest.raises(TypeError, match="'tolerance' is not an argument"):
        wells.minima(tolerance=1)


def test_a_stall_counts_only_at_working_precision():
    rule, stop = gd.GradientDescent(gd.Axis("lr", [1e-9, 0.05])), (gd.GradNorm(1e-12), gd.StepSize(1e-8))
    runs = gd.sweep(lambda x: (x * x - 2) ** 2, 1.0, rule, stop=stop)
    assert (runs.status == gd.Status.STALLED).all()
    minima = runs.minima()
    assert minima.left_out == {SHORT: 1} and minima.params == pytest.approx([2**0.5])


def test_runs_that_stop_early_on_a_flat_bottom_are_one_minimum():
    runs = gd.sweep(lambda x: x**4, gd.Axis("x", np.linspace(-2, 2, 8)), stop=gd.GradNorm(1e-4))
    assert np.ptp(runs.params) > 0.02
    assert runs.minima().counts.tolist() == [8]


def test_a_ring_is_one_minimum_and_its_centre_none(x64):
    points = np.vstack([np.random.default_rng(0).normal(size=(30, 2)), [0, 0]])
    minima = gd.sweep(lambda p: (p @ p - 1) ** 2, starts(*points), stop=gd.GradNorm(1e-4)).minima()
    assert minima.counts.tolist() == [30] and minima[0].flat and minima.left_out == {SADDLE: 1}


@pytest.mark.parametrize(
    ("rule", "expected", "saddles"),
    [
        (gd.Constrained(gd.GradientDescent(0.1), gd.Box(-1, 1)), [[-1, 0], [1, 0]], 1),
        (gd.Constrained(gd.GradientDescent(0.1), gd.Ball(1)), [[-1, 0], [1, 0]], 1),
        (gd.Penalized(gd.GradientDescent(0.1), gd.L1(4)), [[0, 0]], 0),
        (gd.Penalized(gd.GradientDescent(0.1), gd.L2(4)), [[0, 0]], 0),
    ],
    ids=["box", "ball", "l1", "l2"],
)
def test_a_constraint_or_penalty_can_make_a_minimum_where_the_loss_curves_down(rule, expected, saddles):
    minima = gd.sweep(lambda p: p[1] ** 2 - p[0] ** 2, starts([-0.5, 0.5], [0.5, 0.5], [0, 0.5]), rule).minima()
    np.testing.assert_allclose(sorted(np.asarray(minima.params).tolist()), expected, atol=1e-3)
    assert minima.left_out.get(SADDLE, 0) == saddles and not minima.flat.any()


def test_a_frozen_leaf_is_no_way_down():
    start = {"free": gd.Axis("start", [1.0, -1.0]), "held": 0.0, "name": "model"}
    runs = gd.sweep(lambda p: p["free"] ** 2 - p["held"] ** 2, start, gd.Frozen(gd.Momentum(0.2, 0.3), {"held": True}))
    (minimum,) = runs.minima()
    assert minimum.count == 2 and not minimum.flat and minimum.params["name"] == "model"


def test_a_saddle_among_many_parameters_is_found_without_the_whole_hessian():
    points = np.ones((3, 1000))
    points[:, 0] = [-2, 0, 2]
    scales = np.geomspace(1, 30, 999, dtype=np.float32)

    def loss(x):
        return (x[0] ** 2 - 1) ** 2 + jnp.sum(scales * x[1:] ** 2)

    minima = gd.sweep(loss, starts(*points), stop=gd.GradNorm(1e-5)).minima()
    assert len(minima) == 2 and minima.of_run[1] == -1 and minima.left_out == {SADDLE: 1}


def test_different_objectives_are_refused_and_each_is_judged_as_its_own():
    def loss(z, sign):
        return z.real**4 + sign * z.real**2 + z.imag**2

    runs = gd.sweep(loss, 0j, args={"sign": gd.Axis("sign", [1.0, -1.0])}, stop=gd.GradNorm(1e-5))
    with pytest.raises(ValueError, match=r"another function at each value of 'sign'.*sel\(sign="):
        runs.minima()
    assert len(runs.sel(sign=1).minima()) == 1 and runs.sel(sign=-1).minima().left_out == {SADDLE: 1}


def test_groups_do_not_chain_or_merge_where_every_projection_overlaps():
    line = np.arange(100.0)[:, None]
    assert leaders(line, np.full_like(line, 0.6)).tolist() == np.repeat(np.arange(0, 100, 2), 2).tolist()
    lattice = np.stack([np.arange(400) / 400, np.arange(400) * 0.618034 % 1], axis=1)
    twice = np.vstack([lattice, lattice + 1e-3])
    assert leaders(twice, np.full_like(twice, 4e-3)).tolist() == [*range(400)] * 2


def test_streamed_data_is_refused():
    data = gd.Stream(np.arange(8, dtype=np.float32))
    runs = gd.sweep(lambda x, y: jnp.mean((x - y) ** 2), gd.Axis("x", [0.0, 9.0]), data=data, chunk_size=4)
    with pytest.raises(ValueError, match="this data is streamed"):
        runs.minima()


@pytest.mark.parametrize("boxed", [False, True], ids=["free", "box"])
@pytest.mark.parametrize("units", [(1e-9, 1e-9), (1e-9, 1e9), (1e9, 1e-9)], ids=str)
def test_minima_and_saddles_are_the_same_in_any_units(units, boxed):
    def loss(p):
        x, y = p / np.float32(units)
        return (x**2 - 1) ** 2 + (y - x / 2) ** 2

    points = np.array([[-1, -0.5], [1, 0.5], [1.0001, 0.5], [0, 0]]) * units
    rule = gd.Constrained(gd.LBFGS(), gd.Box(-2 * np.array(units), 2 * np.array(units))) if boxed else gd.LBFGS()
    minima = gd.sweep(loss, starts(*points), rule, stop=gd.GradNorm(1e10)).minima()
    assert sorted(minima.counts) == [1, 2] and minima.left_out == {SADDLE: 1} and not minima.flat.any()


def test_runs_whose_losses_differ_are_never_one_minimum():
    runs = gd.sweep(lambda x: (x * x - 1) ** 2 + 0.3 * x, gd.Axis("x", [-1.2, -0.9, 0.9, 1.2]))
    assert runs.minima(tol=10).counts.tolist() == runs.minima(invariant=jnp.ones_like).counts.tolist() == [2, 2]


def test_two_peaks_in_si_units(x64):
    def model(p):
        return sum(p["a"][i] / (1 + ((np.linspace(2.8e9, 2.95e9, 200) - p["f"][i]) / p["w"][i]) ** 2) for i in (0, 1))

    true = {"a": np.array([3e-6, 1.5e-6]), "f": np.array([2.85e9, 2.89e9]), "w": np.array([6e6, 9e6])}
    seen = model(true) + 5e-8 * np.random.default_rng(0).normal(size=200)
    low, high = {"a": 0, "f": 2.8e9, "w": 1e6}, {"a": 1e-5, "f": 2.95e9, "w": 5e7}
    rule, box = gd.Constrained(gd.LBFGS(), gd.Box(low, high)), gd.starts_in_box(KEY, 32, low, high, like=true)
    runs = gd.sweep(lambda p: jnp.sum(((model(p) - seen) / 5e-8) ** 2), box, rule, steps=3000)
    minima = runs.minima()
    kept = minima.of_run >= 0
    np.testing.assert_allclose(runs.loss[kept], minima.loss[minima.of_run[kept]], rtol=1e-6)
    assert (minima.loss < 300).sum() == 2 < len(minima) and not minima.flat[:2].any()  # the fit, and its swap
    assert minima.counts[:2].sum() == (runs.loss < 300).sum() and "f=[2.8" in repr(minima)


def test_many_parameters_are_printed_in_short_and_flat_minima_are_marked(cluster):
    assert repr(cluster.minima()).splitlines()[2].endswith(", ...] (21 numbers)  (flat)")


def test_rounding_along_flat_directions_makes_no_saddle():
    problem = gd.problems.thomson(12)
    assert gd.sweep(problem.loss, problem.init, seeds=256, key=KEY).minima().counts.tolist() == [256]
