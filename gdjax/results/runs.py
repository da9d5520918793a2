"""The table that a sweep returns."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from gdjax.data.arrays import holds_numbers, is_listed_array
from gdjax.engine.mesh import without_mesh
from gdjax.prepare.axis import Swept, as_labels
from gdjax.prepare.call import Keywords
from gdjax.prepare.coordinates import Coordinates
from gdjax.pytree import PyTree
from gdjax.results.continuing import refit, resume
from gdjax.results.evaluation import evaluate
from gdjax.results.frames import history_frame, runs_frame
from gdjax.results.minima.finding import find_minima
from gdjax.results.minima.listing import Minima
from gdjax.results.replay import replay
from gdjax.results.saving import load_table, save_table
from gdjax.results.summary import summary_html, summary_text
from gdjax.results.table import Table, one_result, rows_at
from gdjax.results.uncertainty.report import Uncertainty, of_runs
from gdjax.run.result import Result
from gdjax.search.hopping import descents_of
from gdjax.storage.archive import FilePath
from gdjax.storage.digests import digest

if TYPE_CHECKING:
    import pandas


class Runs(Table):
    """A flat table with one entry a run. `runs[i]` is a `Result`, and the other columns are NumPy arrays."""

    def __repr__(self) -> str:
        return summary_text(self)

    def _repr_html_(self) -> str:
        return summary_html(self)

    @without_mesh()
    def minima(
        self, tol: float | None = None, invariant: Callable[[PyTree], PyTree] | None = None, **again: Any
    ) -> Minima:
        """The distinct minima that the runs settled in, best first. Saddles and unfinished runs are left out.

        Minima that have flat directions, as under a continuous symmetry, are told apart by their loss alone. After
        `BasinHopping`, each descent counts as a run.

        >>> import gdjax as gd
        >>> runs = gd.sweep(lambda x: (x * x - 1) ** 2 + x / 4, gd.Axis("start", [-1.5, -0.5, 1.25]))
        >>> [(round(float(minimum.params), 2), minimum.count) for minimum in runs.minima()]
        [(-1.03, 2), (0.97, 1)]

        Args:
            tol: Points are one minimum if every coordinate agrees to `tol * |x|`, or to within what remains
                of their descent. The default is 1e-3, or 1e-6 in float64.
            invariant: A JAX function from the parameters to arrays that a symmetry leaves unchanged. Runs are
                then compared by those, and by their losses.
            again: For a loaded table, its functions and data, as in `rerun`.
        """
        with jax.enable_x64(self.provenance["x64"]):
            return find_minima(self._descents(), tol, invariant, again)

    def _descents(self) -> Table:
        """The table with a run for each descent of its chains, if it has any."""
        if not len(self) or any(part.recipe.call["search"] is None for part in self._parts):
            return self
        parts, places = [], []
        for part, runs, rows in self._pieces():
            chains, result = descents_of(rows_at(part.result, rows))
            parts.append(part._replace(result=result, rows=part.in_job(rows[chains]), limits=part.limits[rows[chains]]))
            places.append(runs[chains])
        coords = self.coords.take(np.concatenate(places))
        return dataclasses.replace(self, coords=coords, _parts=parts, _index=np.arange(coords.runs))

    @without_mesh()
    def uncertainty(self, *, reduction: str | None = None, sandwich: bool = False, **again: Any) -> Uncertainty:
        """Each run's standard errors and covariance, as `gd.analysis.uncertainty` gives them for one fit.

        Args:
            reduction: Whether a likelihood is a "sum" or a "mean". It can be left out if the sweep was given
                "sum", or if the loss proves to be the mean of its rows' losses.
            sandwich: Gives errors that stay valid if the noise is not as the loss assumes.
            again: For a loaded table, its functions and data, as in `rerun`.
        """

        @functools.cache
        def calls() -> list[Keywords]:
            prepared = functools.cache(lambda recipe: recipe.prepared(again)[1])
            return [prepared(part.recipe)[part.job].call for part, _, _ in self._pieces()]

        with jax.enable_x64(self.provenance["x64"]):
            return of_runs(self, self.by_job(**again), lambda index: calls()[index], reduction, sandwich)

    @without_mesh()
    def rerun(
        self, index: int | Result, *, record_every: int | None = None, record_params: bool = False, **again: Any
    ) -> Result:
        """A run again, by its index or its result, with the same bits; if asked, with a finer history or its path.

        A loaded table is given its functions and data `again`, under their names in `sweep`. Of a resumed run, only
        the last stretch is made again.
        """
        if isinstance(index, Result):
            if index.index is None or index.index >= len(self) or self.coords.at(index.index) != index.coords:
                raise ValueError("That result was not taken from this table. Call rerun on the table that gave it.")
            index = index.index
        original, (part, row) = self[index], self._locate(index)
        with jax.enable_x64(part.recipe.x64):
            columns = replay(part.recipe.jobs(again)[part.job], part, row, record_every, record_params)
        result = one_result(columns, 0, original.coords, original.index)
        as_long = result.steps == original.steps or "picks" in part.recipe.call
        if np.asarray(result.loss).tobytes() != np.asarray(original.loss).tobytes() or not as_long:
            changes = "".join(f"; {change}" for change in part.recipe.changes())
            raise RuntimeError(
                f"Run {index} ended at loss {result.loss} after {result.steps:,} steps, and not at {original.loss} "
                f"after {original.steps:,} as before. The loss, the data, a library's version or the hardware "
                f"differs{changes}."
            )
        original.remarks.failure = result.failure
        return result.replace(status=original.status, remarks=original.remarks)

    @without_mesh()
    def evaluate(self, function: Callable[..., PyTree], data: PyTree = None, **again: Any) -> PyTree:
        """`function` where each run ended, as an array with one entry a run, or a tree of them if it returns a tree.

        It is called as a metric is, on all of `data`: with the run's model state if there is one, and with those of
        the loss's keywords that it names, for which a loaded table needs its functions and data `again`. Runs and
        rows are taken a few at a time, where that gives the same value.

        >>> import gdjax as gd
        >>> runs = gd.sweep(lambda x, c: (x - c) ** 2, 0.0, args={"c": gd.Axis("c", [1.0, 2.0])})
        >>> runs.evaluate(lambda x, rows: abs(rows - x).max(), np.array([0.0, 5.0])).round(3).tolist()
        [4.0, 3.0]
        """
        with jax.enable_x64(self.provenance["x64"]):
            return evaluate(self, function, data, again)

    @without_mesh()
    def resume(self, *, steps: int | None = None, epochs: float | None = None, **again: Any) -> Self:
        """The table after up to this many more steps, or epochs, of each run that had not ended by itself.

        Each goes on with its own settings, seed and state, as in `minimize` with `state=`. Its `steps` and its history
        go on too. Runs that converged, stalled, reached their target or failed stay as they are.

        >>> import gdjax as gd
        >>> runs = gd.sweep(lambda x: x * x, 1.0, gd.GradientDescent(gd.Axis("lr", [0.01, 0.25])), steps=1, stop=())
        >>> best = runs.top(1).resume(steps=2)[0]
        >>> best.steps, float(best.params)
        (3, 0.125)

        Args:
            again: `progress`, `callback`, `checkpoint`, `devices`, `width` and `plan`, as in `sweep`; and for a
                loaded table, its functions and data, as in `rerun`.
        """
        if (steps is None) == (epochs is None):
            raise ValueError("resume takes either steps or epochs: how much further each run may go.")
        if any(isinstance(budget, Swept) for budget in (steps, epochs)):
            raise TypeError("resume gives every run the same budget, so it cannot be an Axis.")
        return resume(self, {"steps": steps, "epochs": epochs}, again)

    @without_mesh()
    def refit(self, starts: PyTree, **again: Any) -> Self:
        """The table after each run that did not succeed is tried from other starts, and replaced by its best try.

        The best try has the lowest loss, and may be the first. `again` is as in `resume`.

        Args:
            starts: A start, or an `Axis` of them. All are tried, unless the axis's `dim=` is one of the sweep's: each
                run then gets its own.
        """
        return refit(self, starts, again)

    def to_pandas(self, *, params: bool = False) -> pandas.DataFrame:
        """A row for each run: its axes, status, steps and final values, and if asked a column for each parameter."""
        return runs_frame(self, params)

    def history_to_pandas(self, *, params: bool = False) -> pandas.DataFrame:
        """A row for each point of each run's history: the run's index, its axes, the step and what was recorded."""
        return history_frame(self, params)

    def save(self, path: FilePath) -> None:
        """Writes the table to one file, for `load`. If that fails, a file already there is left as it was."""
        save_table(self, path)


def concat(tables: Sequence[Runs] | Mapping[Any, Runs], name: str = "table") -> Runs:
    """One table with the runs of each in turn. Axes of one name are joined, and so are their equal labels.

    A new axis `name` tells the tables apart if they are given as a dict, if two runs would have the same labels, or
    if their `args` or data differ. Their losses then do not compare.

    >>> import gdjax as gd
    >>> a, b = (gd.sweep(lambda x: x * x, 1.0, gd.Adam(gd.Axis("lr", lr)), steps=1) for lr in ([0.1, 0.2], [0.4]))
    >>> concat([a, b]).best_setting()
    {'lr': 0.4}
    """
    named = isinstance(tables, Mapping)
    by_label = dict(tables) if isinstance(tables, Mapping) else dict(enumerate(tables))
    listed = list(by_label.values())
    if not listed or not all(isinstance(table, Runs) for table in listed):
        raise TypeError(f"concat takes a list or a dict of the tables that sweep returns, but got {tables!r:.80}.")
    for table in listed:
        if table.signs != listed[0].signs:
            raise ValueError(f"The tables must report the same metrics, but have {listed[0].signs} and {table.signs}.")
        if table.provenance["x64"] != listed[0].provenance["x64"]:
            raise ValueError("The tables must all have been made with 64-bit numbers enabled, or all without.")
    coords = Coordinates.joined([table.coords for table in listed])
    differing = _differing(listed)
    if named or differing or len(np.unique(coords.groups(coords))) < coords.runs:
        if name in coords:
            raise ValueError(f"The tables have an axis {name!r} already. Pass another name=, for the new one.")
        coords = coords.with_axis(name, as_labels(list(by_label)), np.repeat(range(len(listed)), [*map(len, listed)]))
        coords = coords if named else dataclasses.replace(coords, numbered=coords.numbered | {name})
        objective, rivals = (
            {name} if differing & keywords else set() for keywords in ({"args", "data"}, {"args", "val_data"})
        )
        coords = dataclasses.replace(coords, objective=coords.objective | objective, rivals=coords.rivals | rivals)
    firsts = np.cumsum([0, *(table._starts[-1] for table in listed)])
    index = np.concatenate([first + table._index for first, table in zip(firsts, listed)])
    parts = [part for table in listed for part in table._parts]
    return Runs(coords, sum(table.seconds for table in listed), listed[0].signs, parts, index)


def _differing(tables: Sequence[Runs]) -> set[str]:
    """The keywords that define the losses, and whose fixed values are not the same in all the tables."""
    seen: dict[tuple[str, str], set[str]] = {}
    for recipe in {part.recipe for table in tables for part in table._parts}:
        for keyword in {"args", "data", "val_data"}.difference(recipe.missing):
            for path, leaf in jax.tree.leaves_with_path(recipe.call[keyword], is_listed_array):
                if holds_numbers(leaf) or isinstance(leaf, int | float):
                    seen.setdefault((keyword, jax.tree_util.keystr(path)), set()).add(digest(np.asarray(leaf)))
    return {keyword for (keyword, _), values in seen.items() if len(values) > 1}


@without_mesh()
def load(path: FilePath, like: PyTree = None) -> Runs:
    """The table that `Runs.save` wrote, or that of a checkpoint's folder, live or finished.

    Nothing in the file is imported or run, and nothing is written.

    Args:
        like: The sweep's start, or anything of its structure, to lend the parameters their classes and functions.
            Without it a model object comes back as nested dicts.
    """
    return Runs(*load_table(path, like))
