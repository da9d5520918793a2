"""The table that a sweep returns."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from gdjax.engine.mesh import without_mesh
from gdjax.prepare.call import Keywords
from gdjax.prepare.expand import jobs_of
from gdjax.pytree import PyTree
from gdjax.results.frames import history_frame, runs_frame
from gdjax.results.minima.finding import find_minima
from gdjax.results.minima.listing import Minima
from gdjax.results.replay import replay
from gdjax.results.saving import load_table, save_table
from gdjax.results.summary import summary_html, summary_text
from gdjax.results.table import Table, one_result
from gdjax.results.uncertainty.report import Uncertainty, of_runs
from gdjax.run.result import Result
from gdjax.storage.archive import FilePath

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

        Minima that have flat directions, as under a continuous symmetry, are told apart by their loss alone.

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
        with jax.enable_x64(self._recipe.x64):
            return find_minima(self, tol, invariant, again)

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
            cells = jobs_of({**self._recipe.call, **again}, not self.loaded or self._recipe.digests["format"] > 1)[0]
            return [cells[part].call for part, _, _ in self._pieces()]

        with jax.enable_x64(self._recipe.x64):
            return of_runs(self, self.by_job(**again), calls, reduction, sandwich)

    @without_mesh()
    def rerun(
        self, index: int | Result, *, record_every: int | None = None, record_params: bool = False, **again: Any
    ) -> Result:
        """A run again, by its index or its result, with the same bits; if asked, with a finer history or its path.

        A loaded table is given its functions and data `again`, under their names in `sweep`.
        """
        if isinstance(index, Result):
            if index.index is None or index.index >= len(self) or self.coords.at(index.index) != index.coords:
                raise ValueError("That result was not taken from this table. Call rerun on the table that gave it.")
            index = index.index
        original, (part, row) = self[index], self._locate(index)
        with jax.enable_x64(self._recipe.x64):
            columns = replay(self._recipe.jobs(again)[part], self._parts[part], row, record_every, record_params)
        result = one_result(columns, 0, original.coords, original.index)
        if np.asarray(result.loss).tobytes() != np.asarray(original.loss).tobytes() or result.steps != original.steps:
            changes = "".join(f"; {change}" for change in self._recipe.changes())
            raise RuntimeError(
                f"Run {index} ended at loss {result.loss} after {result.steps:,} steps, and not at {original.loss} "
                f"after {original.steps:,} as before. The loss, the data, a library's version or the hardware "
                f"differs{changes}."
            )
        return result.replace(status=original.status, remarks=original.remarks)

    def to_pandas(self, *, params: bool = False) -> pandas.DataFrame:
        """A row for each run: its axes, status, steps and final values, and if asked a column for each parameter."""
        return runs_frame(self, params)

    def history_to_pandas(self, *, params: bool = False) -> pandas.DataFrame:
        """A row for each point of each run's history: the run's index, its axes, the step and what was recorded."""
        return history_frame(self, params)

    def save(self, path: FilePath) -> None:
        """Writes the table to one file, for `load`. If that fails, a file already there is left as it was."""
        save_table(self, path)


@without_mesh()
def load(path: FilePath, like: PyTree = None) -> Runs:
    """The table that `Runs.save` wrote, or that of a checkpoint's folder, live or finished.

    Nothing in the file is imported or run, and nothing is written.

    Args:
        like: The sweep's start, or anything of its structure, to lend the parameters their classes and functions.
            Without it a model object comes back as nested dicts.
    """
    return Runs(*load_table(path, like))
