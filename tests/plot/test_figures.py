import io

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.cbook import is_math_text
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from matplotlib.text import Text

import gdjax as gd

RATES = [0.01, 0.1, 0.4, 30.0]
ODD = r"_$\nonsense$"


def bowl(p):
    return p[0] ** 2 / 2 + p[1] ** 2


@pytest.fixture(scope="module")
def runs():
    lr = gd.Axis("lr", RATES)
    rules = gd.Axis("rule", {"plain": gd.Momentum(lr, 0.0), ODD: gd.Momentum(lr, 0.5)})
    options = {"seeds": 3, "steps": 8, "record_every": 1, "record_params": True, "key": jax.random.key(0)}
    return gd.sweep(bowl, lambda key: jax.random.normal(key, (2,)), rules, **options)


@pytest.fixture
def ax():
    return Figure().subplots()


def line(ax, label):
    (found,) = [line for line in ax.lines if line.get_label() == label]
    return found


def marks(ax, marker):
    return [tuple(point) for line in ax.lines if line.get_marker() == marker for point in line.get_xydata()]


def test_against_draws_means_and_marks_failures(runs, ax):
    assert gd.plot.against(runs, "lr", by="rule", ax=ax) is ax
    means = [runs.sel(rule="plain", lr=lr).loss.mean() for lr in RATES[:3]]
    np.testing.assert_allclose(line(ax, "plain").get_xydata(), np.c_[RATES, [*means, np.nan]], rtol=1e-6)
    assert [x for x, _ in marks(ax, "x")] == [30, 30]
    assert (ax.get_xscale(), ax.get_yscale(), ax.get_xlabel(), ax.get_ylabel()) == ("log", "log", "lr", "loss")


def test_the_legend_hides_no_cross(runs, ax):
    gd.plot.against(runs, "lr", "steps", by="rule", ax=ax).figure.draw_without_rendering()
    crosses = [line.get_transform().transform(line.get_xydata()) for line in ax.lines if line.get_marker() == "x"]
    assert ax.get_legend().get_window_extent().y1 < np.concatenate(crosses)[:, 1].min() - 3


def test_an_axis_that_is_not_shown_is_taken_at_its_best(runs, ax):
    gd.plot.against(runs, "rule", "grad_norm", by=(), ax=ax)
    best = [runs.sel(rule=rule).best_setting() for rule in ("plain", ODD)]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), [runs.sel(**at).grad_norm.mean() for at in best], rtol=1e-6)
    assert ax.get_ylabel() == "grad_norm, at the best lr"


def test_curves_are_medians_in_bands(runs, ax):
    gd.plot.curves(runs, by="rule", ax=ax)
    history = runs.sel(rule="plain", lr=0.4).history["loss"]
    np.testing.assert_allclose(line(ax, "plain").get_xydata(), np.c_[range(9), np.median(history, axis=0)])
    band = ax.collections[0].get_paths()[0].vertices
    np.testing.assert_allclose(np.unique(band[band[:, 0] == 3, 1]), np.quantile(history[:, 3], [0.1, 0.9]), rtol=1e-6)


def test_a_run_that_blows_up_gets_a_cross_and_does_not_set_the_scale(runs, ax):
    gd.plot.curves(runs.sel(rule="plain"), ax=ax)
    assert [x for x, _ in marks(ax, "x")] == runs.sel(rule="plain", lr=30).steps.tolist()
    assert ax.get_ylim()[1] < 1e3 < runs.loss.max()


def test_a_result_gets_a_curve_on_a_new_figure(runs):
    ax = gd.plot.curves(runs[0], "grad_norm", label="first")
    pyplot.close(ax.figure)
    np.testing.assert_array_equal(line(ax, "first").get_ydata(), runs[0].history["grad_norm"])


def test_heatmap(runs, ax):
    gd.plot.heatmap(runs, "lr", "rule", ax=ax)
    grid = ax.images[0].get_array()
    assert grid[1, 1] == pytest.approx(runs.sel(rule=ODD, lr=0.1).loss.mean()) and grid.mask[:, 3].all()
    assert marks(ax, "x") == [(3, 0), (3, 1)] and marks(ax, "*") == [(2, 0)]


def test_paths_lie_on_the_contours_of_the_sweeps_own_loss(runs, ax):
    chosen = runs.sel(rule="plain", seed=0)
    gd.plot.paths(chosen, ax=ax)
    np.testing.assert_array_equal(line(ax, "lr=0.4").get_xydata(), chosen.history["params"][2])
    (contours,) = [artist for artist in ax.collections if isinstance(artist, ContourSet)]
    np.testing.assert_allclose(bowl(contours.get_paths()[8].vertices.T), contours.levels[8], rtol=1e-2)
    assert len(marks(ax, "x")) == 1 and np.ptp(ax.get_xlim()) < 10
    assert len(marks(ax, ".")) == np.isfinite(chosen.history["step"]).sum()
    assert not marks(gd.plot.paths(chosen, ax=Figure().subplots(), markers=False), ".")


def test_a_waterfall_sorts_each_settings_restarts_and_marks_failures(runs, ax):
    gd.plot.waterfall(runs.sel(rule="plain"), ax=ax)
    np.testing.assert_array_equal(line(ax, "lr=0.1").get_ydata(), np.sort(runs.sel(rule="plain", lr=0.1).loss))
    assert len(marks(ax, "x")) == 3 and len(marks(ax, "o")) == 9


def test_basins_on_a_grid_and_from_drawn_starts(ax):
    def well(p):
        return (p[0] ** 2 - 1) ** 2 + p[0] / 4 + p[1] ** 2

    rule, grid = gd.GradientDescent(0.05), (gd.Axis("x", [-1.0, -0.5, 0.5]), gd.Axis("y", [0.0, 1.0]))
    gd.plot.basins(gd.sweep(well, grid, rule), ax=ax)
    assert ax.collections[0].get_array().tolist() == [[0, 0, 1], [0, 0, 1]] and len(marks(ax, "*")) == 2
    options = {"seeds": 20, "key": jax.random.key(0), "record_params": True}
    drawn = gd.sweep(well, lambda key: jax.random.uniform(key, (2,), minval=-1), rule, **options)[::-2]
    dots = gd.plot.basins(drawn, ax=Figure().subplots()).collections[0]
    np.testing.assert_allclose(dots.get_offsets(), drawn.history["params"][:, 0], atol=1e-6)
    assert dots.get_array().tolist() == (drawn.params[:, 0] > 0).tolist()


@pytest.mark.parametrize(
    "draw",
    [
        lambda runs, ax: gd.plot.against(runs, "lr", ax=ax),
        lambda runs, ax: gd.plot.curves(runs, ax=ax),
        lambda runs, ax: gd.plot.heatmap(runs, "rule", "lr", ax=ax),
        lambda runs, ax: gd.plot.paths({ODD: runs[0]}, ax=ax),
    ],
    ids=["against", "curves", "heatmap", "paths"],
)
def test_a_label_is_shown_and_not_typeset(runs, ax, draw):
    draw(runs, ax).figure.savefig(io.BytesIO(), dpi=20)
    texts = [text.get_text() for text in ax.findobj(Text) if "nonsense" in text.get_text()]
    assert texts and not any(map(is_math_text, texts))


def test_runs_that_all_failed_can_be_drawn(runs, ax):
    failed = runs.sel(lr=30)
    for draw in (gd.plot.curves, gd.plot.paths, lambda runs, ax: gd.plot.against(runs, "lr", ax=ax)):
        assert marks(draw(failed, ax=Figure().subplots()), "x")
    gd.plot.heatmap(failed, "lr", "rule", ax=ax).figure.savefig(io.BytesIO(), dpi=20)


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda runs: gd.plot.against(runs, "rate"), "no axis 'rate', only 'rule', 'lr', 'seed'"),
        (lambda runs: gd.plot.against(runs, "lr", by="size"), "no axis 'size'"),
        (lambda runs: gd.plot.against(runs, "lr", "accuracy"), "no metric 'accuracy'"),
        (lambda runs: gd.plot.against(runs[0], "lr"), "needs the table"),
        (lambda runs: gd.plot.against(runs, "lr", ax=Figure()), "one matplotlib Axes"),
        (lambda runs: gd.plot.curves(runs[:0]), "no runs"),
        (lambda runs: gd.plot.curves(runs, "val_loss"), "holds no 'val_loss'"),
        (lambda runs: gd.plot.heatmap(runs, "lr", "lr"), "move together"),
        (lambda runs: gd.plot.paths(runs[0].replace(history={})), "record_params=True"),
        (lambda runs: gd.plot.paths(runs[0].replace(history={"params": jnp.ones((2, 3))})), "this one has 3"),
        (lambda runs: gd.plot.paths(runs[0], box=(1, 0)), "low below high"),
        (lambda runs: gd.plot.basins(runs), r"sel\(rule="),
    ],
)
def test_bad_input_is_named_before_a_figure_opens(runs, draw, message):
    before = pyplot.get_fignums()
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        draw(runs)
    assert pyplot.get_fignums() == before


@pytest.fixture(scope="module")
def grid():
    args = {"lr": gd.Axis("lr", [0.001, 0.01, 0.1, 1.0]), "wd": gd.Axis("wd", [0, 0.01, 1])}
    return gd.sweep(lambda x, lr, wd: x * x + jnp.where(lr < 1, 0.1 + lr / 4 + wd / 50, 2.3), 0.0, args=args)


def test_a_hopeless_column_does_not_take_the_colours_and_cells_show_numbers(grid, ax):
    gd.plot.heatmap(grid, "lr", "wd", "loss", ax=ax)
    assert ax.images[0].norm.vmax == pytest.approx(0.145)
    assert [text.get_text() for text in ax.texts][:4] == ["0.1", "0.102", "0.125", "2.3"]


def test_zero_has_a_place_of_its_own_on_a_log_grid(grid, ax):
    gd.plot.against(grid, "wd", "loss", ax=ax)
    zero, small, large = ax.transData.transform([[0, 1], [0.01, 1], [1, 1]])[:, 0]
    assert small - zero > (large - zero) / 4


def test_curves_of_restarts_show_the_worse_minimum_too(ax):
    starts = gd.Axis("x", np.linspace(-1.5, 1.5, 100))
    gd.plot.curves(gd.sweep(lambda x: (x * x - 1) ** 2 + x / 4, starts, gd.GradientDescent(0.05)), ax=ax)
    assert 12 < sum(line.get_ydata()[-1] > 0 for line in ax.lines) < 20
    assert ax.get_legend().get_title().get_text() == "11 of 32 lines"


def test_a_result_shows_its_validation_loss_too(ax):
    result = gd.minimize(
        lambda x, y: jnp.mean((x - y) ** 2), 0.0, gd.Adam(0.1), data=np.ones(4), val_data=np.zeros(4), steps=20
    )
    gd.plot.curves(result, ax=ax)
    for name in ("loss", "val_loss"):
        np.testing.assert_array_equal(line(ax, name).get_ydata(), result.history[name])


def test_the_best_curves_of_a_pruned_sweep_are_those_that_got_furthest(ax):
    rule = gd.GradientDescent(gd.Axis("lr", np.geomspace(1e-5, 1e-2, 128)))
    runs = gd.sweep(lambda x: x**2, 1.0, rule, steps=640, record_every=10, prune=gd.SuccessiveHalving())
    lines = gd.plot.curves(runs, ax=ax).lines
    assert sorted(line.get_xdata()[-1] for line in lines) == sorted(runs.steps)[-32:]
    paused = sorted(line.get_ydata()[-1] for line in lines if line.get_xdata()[-1] == 10)
    assert paused and paused == pytest.approx(np.sort(runs.loss[runs.steps == 10])[: len(paused)])
