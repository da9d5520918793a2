"""A sweep's results as columns, to select from and to rank."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from gdjax.compile.mapping import at_rows
from gdjax.compile.plan import Plan
from gdjax.engine.group import RunGroup
from gdjax.prepare.call import Keywords
from gdjax.prepare.coordinates import Coordinates, Names, as_names
from gdjax.pytree import PyTree, as_count
from gdjax.results.replay import Part, Recipe, with_slots
from gdjax.results.wording import counted
from gdjax.run.job import Job
from gdjax.run.problem import Problem
from gdjax.run.result import Remarks, Result
from gdjax.run.status import Status
from gdjax.search.ranking import Standings, comparable_metric, costs_of, standings


class JobRuns(NamedTuple):
    """The runs of a table that belong to one job."""

    job: Job
    rows: np.ndarray  # of the job
    places: np.ndarray  # in the table
    result: Result  # whose arrays have one entry for each of them


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Table:
    """A flat table with one entry a run. `runs[i]` is a `Result`, and the other columns are NumPy arrays."""

    coords: Coordinates
    seconds: float  # that the sweep took
    signs: dict[str, int]  # of each reported value: 1 if lower is better, -1 if higher, 0 if it cannot rank
    _parts: Sequence[Part]
    _index: np.ndarray  # of each run, among the runs of all parts in turn

    @classmethod
    def of(
        cls, call: Keywords, coords: Coordinates, groups: Sequence[RunGroup], results: Sequence[Result], seconds: float
    ) -> Self:
        """The table of a call. `coords` are those of the runs of each group in turn."""
        jobs, order = [group.job for group in groups], np.argsort(coords.groups(coords), kind="stable")
        recipe = Recipe.of(call, jobs, groups[0].workers.devices[0].platform)
        parts = [Part.of(group, result, job, recipe) for job, (group, result) in enumerate(zip(groups, results))]
        return cls(coords.take(order), seconds, dict(jobs[0].problem.config.signs), parts, order)

    def __len__(self) -> int:
        return len(self._index)

    def __iter__(self) -> Iterator[Result]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        """One run's `Result`; or, for a slice, a mask or an array of indices, a smaller table."""
        if isinstance(index, str):
            return self.coords[index] if index in self.coords else self.metric(index)
        if isinstance(index, slice) or np.ndim(index):
            chosen = np.arange(len(self))[index if isinstance(index, slice) else _as_indices(index)]
            return dataclasses.replace(self, coords=self.coords.take(chosen), _index=self._index[chosen])
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no run {index}: the table has {counted(len(self), 'run')}.")
        part, row = self._locate(index)
        columns = rows_at(part.result, slice(row, row + 1))
        columns = columns.replace(history=with_slots(columns.history, part.slots))
        return one_result(columns, 0, self.coords.at(index), int(index) % len(self))

    @functools.cached_property
    def loss(self) -> np.ndarray:
        return self._column(lambda result: result.loss)

    @functools.cached_property
    def status(self) -> np.ndarray:
        """Integers that compare with the members of `Status`."""
        return self._column(lambda result: result.status)

    @functools.cached_property
    def steps(self) -> np.ndarray:
        return self._column(lambda result: result.steps)

    @functools.cached_property
    def grad_norm(self) -> np.ndarray:
        return self._column(lambda result: result.grad_norm)

    @functools.cached_property
    def val_loss(self) -> np.ndarray | None:
        return self._column(lambda result: result.val_loss)

    @functools.cached_property
    def metrics(self) -> dict[str, np.ndarray]:
        return self._column(lambda result: result.metrics)

    @functools.cached_property
    def params(self) -> PyTree:
        """The parameters' tree, with a first axis of runs on each array."""
        return self._column(lambda result: result.params)

    @functools.cached_property
    def model_state(self) -> PyTree:
        return self._column(lambda result: result.model_state)

    @property
    def success(self) -> np.ndarray:
        """Which runs converged, or reached their target."""
        return self._column(lambda result: result.success)

    @functools.cached_property
    def multipliers(self) -> list[np.ndarray | None] | None:
        return self._column(lambda result: result.multipliers)

    @functools.cached_property
    def violation(self) -> np.ndarray | None:
        return self._column(lambda result: result.violation)

    @functools.cached_property
    def aux(self) -> PyTree:
        return self._column(lambda result: result.aux)

    @functools.cached_property
    def history(self) -> dict[str, PyTree]:
        """Arrays with a line for each run. Slots that a run never reached hold NaN."""
        return {name: self.curve(name) for name in self.recorded}

    @property
    def recorded(self) -> list[str]:
        """The names in `history`."""
        return [name for name in self._parts[0].result.history if all(name in p.result.history for p in self._parts)]

    def curve(self, name: str) -> PyTree:
        """One entry of `history`, without gathering the others; or "epoch", the steps in passes over the data."""
        if name == "epoch" and name not in self.recorded:
            steps_per_epoch = np.repeat([part.steps_per_epoch for part in self._parts], np.diff(self._starts))
            if not steps_per_epoch[self._index].all():
                raise ValueError("These runs have no epochs: they had no data, or were saved by gdjax 0.1.")
            return self.curve("step") / steps_per_epoch[self._index, None]
        require_recorded(name, self.recorded)
        slots = max(part.slots for part in self._parts)
        return self._column(lambda result: result.history[name], lambda curves: with_slots(curves, slots))

    @property
    def counts(self) -> dict[Status, int]:
        """How many runs ended in each way."""
        return {Status(status): count for status, count in enumerate(np.bincount(self.status).tolist()) if count}

    @property
    def plan(self) -> str:
        """How the runs were laid out, a line for each compiled group."""
        groups = ((len(runs), part.plan) for part, runs, _ in self._pieces())
        return "\n".join(f"{counted(runs, 'run')} on {plan}" for runs, plan in groups)

    @property
    def plans(self) -> tuple[Plan, ...]:
        """The plan of each compiled group, in the order of the lines of `plan`."""
        return tuple(part.plan for part, _, _ in self._pieces())

    @property
    def provenance(self) -> dict[str, Any]:
        """The versions, the device and the precision that made these runs."""
        return self._parts[0].recipe.provenance

    def metric(self, name: str) -> np.ndarray:
        """The column of "loss", "val_loss", "grad_norm", "steps", "status" or a metric."""
        if name not in (*self.signs, "grad_norm", "steps", "status"):
            raise KeyError(f"There is no metric {name!r}, only {', '.join(map(repr, self.signs))}.")
        return self.metrics[name] if name in self.metrics else getattr(self, name)

    def sel(self, **coords: Any) -> Self:
        """The runs with these labels. A list selects several, and floats match to one part in a million."""
        masks = [self.coords.matching(name, wanted) for name, wanted in coords.items()]
        return self[functools.reduce(operator.and_, masks, np.ones(len(self), bool))]

    def best(self, metric: str | None = None) -> Result:
        """The best single run, by `val_loss` if there is one and else `loss`. A failed or pruned run never wins."""
        costs = np.where(self.status == Status.PRUNED, np.nan, self._costs(metric, []))
        if np.isnan(costs).all():
            raise self._no_winner()
        return self[int(np.nanargmin(costs))]

    def best_setting(self, metric: str | None = None, over: Names = "seed", *, by: Names = None) -> dict[Any, Any]:
        """The labels of the setting with the best mean over the axes `over`, among those that fail least often.

        With `by`, it is a dict of those: one for each label on that axis, or each tuple of labels on those axes.
        A label at which no setting can win has None.
        """
        table, leaders = self._leaders(1, metric, over, by)
        averaged, winners = self.coords.named(over), map(self.coords.at, table.first_run[leaders])
        settings = [{name: label for name, label in run.items() if name not in averaged} for run in winners]
        if by is None:
            return settings[0]

        def key(run: int) -> Any:
            labels = self.coords.at(run)
            return labels.get(by) if isinstance(by, str) else tuple(map(labels.get, by))

        firsts = np.unique(self.coords.families(as_names(by)), return_index=True)[1]
        return dict.fromkeys(map(key, firsts)) | dict(zip(map(key, table.first_run[leaders]), settings))

    def top(self, k: int = 1, metric: str | None = None, over: Names = "seed", *, by: Names = None) -> Self:
        """The runs of the `k` best settings, best first; or with `by`, of the `k` best at each label of those axes.

        Settings are ranked as by `best_setting`, so there may be fewer than `k` that can win.
        """
        table, leaders = self._leaders(as_count("k", k), metric, over, by)
        place = np.full(len(table.mean), len(leaders))
        place[leaders] = np.arange(len(leaders))
        order = np.argsort(place[table.setting], kind="stable")
        return self[order[: np.count_nonzero(place[table.setting] < len(leaders))]]

    def standings(self, metric: str | None = None, over: Names = "seed", by: Names = None) -> Standings:
        """Every setting's mean cost, and their order. A cost is the metric, negated if higher is better.

        The order need mean nothing between settings that differ on the axes `by`.
        """
        averaged = self.coords.named(over)
        groups = self.coords.groups(name for name in self.coords if name not in averaged or name in as_names(by))
        costs = self._costs(metric, averaged + self.coords.named(by))
        return standings(costs, self.status == Status.PRUNED, groups)

    def by_job(self, **again: Any) -> list[JobRuns]:
        """The runs with the jobs that made them, for analyses. A loaded table needs its functions and data `again`."""
        jobs = functools.cache(lambda recipe: recipe.jobs(again))
        with jax.enable_x64(self.provenance["x64"]):
            return [
                JobRuns(jobs(part.recipe)[part.job], part.in_job(rows), places, rows_at(part.result, rows))
                for part, places, rows in self._pieces()
            ]

    def problem(self, index: int, **again: Any) -> Problem:
        """One run's traced loss, data and rule, for analyses. `again` is as in `by_job`."""
        (runs,) = self[[index]].by_job(**again)
        return at_rows(runs.job, runs.job.problem, runs.rows[0])

    @property
    def loaded(self) -> bool:
        """Whether the table came from a file, and so lacks its functions and data."""
        return not all(part.recipe.traced for part in self._parts)

    def _leaders(self, count: int, metric: str | None, over: Names, by: Names) -> tuple[Standings, np.ndarray]:
        """The standings, and the `count` best settings for each label of `by` in turn."""
        table = self.standings(metric, over, by)
        if not len(table.order) and Status.PRUNED in self.counts and (table.failed < 1).any():
            raise ValueError(
                f"Every setting had a run pruned. To prune settings whole, sweep with SuccessiveHalving(over={over!r})."
            )
        if not len(table.order):
            raise self._no_winner()
        family = self.coords.families(as_names(by))[table.first_run[table.order]]
        grouped = np.argsort(family, kind="stable")
        rank = np.arange(len(family)) - np.searchsorted(family[grouped], family[grouped])
        return table, table.order[grouped[rank < count]]

    def _costs(self, metric: str | None, over: Sequence[str]) -> np.ndarray:
        if not len(self):
            raise self._no_winner()
        name = comparable_metric(metric, self.signs, self.coords, over)
        costs, converged = costs_of(self.metric(name), self.signs[name], self.status), self.status == Status.CONVERGED
        if self.violation is None or not converged.any():
            return costs
        return np.where(converged | (self.violation == 0), costs, np.nan)  # breaking a constraint can lower the loss

    def _no_winner(self) -> ValueError:
        endings = ", ".join(f"{count:,} {status.words}" for status, count in self.counts.items()) or "no runs"
        notes = "".join(f" {note}." for note in self._notes)
        return ValueError(
            f"No run can win: each failed, was pruned or has a metric that is not finite ({endings}).{notes}"
        )

    @property
    def _notes(self) -> list[str]:
        """What in the data made some of these runs fail."""
        failed = _spoilt(self.status, self.val_loss)
        notes = (part.result.remarks.note for part, runs, _ in self._pieces() if failed[runs].any())
        return list(dict.fromkeys(filter(None, notes)))

    @functools.cached_property
    def _starts(self) -> np.ndarray:
        return np.cumsum([0, *(len(part.result.loss) for part in self._parts)])

    def _replaced(self, places: np.ndarray, other: Table) -> Self:
        """The table with the runs of `other` in these places, and without the parts that this leaves unused."""
        index, parts = self._index.copy(), [*self._parts, *other._parts]
        index[places] = self._starts[-1] + other._index
        sizes = np.array([len(part.result.loss) for part in parts])
        of_run = np.searchsorted(np.cumsum(sizes), index, "right")
        used = np.isin(np.arange(len(parts)), of_run)
        index -= np.cumsum(np.where(used, 0, sizes))[of_run]
        return dataclasses.replace(self, _parts=list(itertools.compress(parts, used)), _index=index)

    def _locate(self, index: int) -> tuple[Part, int]:
        part = int(np.searchsorted(self._starts, self._index[index], "right")) - 1
        return self._parts[part], int(self._index[index] - self._starts[part])

    def _pieces(self) -> Iterator[tuple[Part, np.ndarray, np.ndarray]]:
        """Each part that has runs here, their places in the table, and their rows in the part."""
        parts = np.searchsorted(self._starts, self._index, "right") - 1
        order = np.argsort(parts, kind="stable")
        for part, runs in enumerate(np.split(order, np.searchsorted(parts[order], range(1, len(self._parts))))):
            if len(runs):
                yield self._parts[part], runs, self._index[runs] - self._starts[part]

    def _column(self, get: Callable[[Result], PyTree], fit: Callable[[PyTree], PyTree] = lambda tree: tree) -> PyTree:
        if len(self._parts) == 1 or not len(self):
            return fit(rows_at(get(self._parts[0].result), self._index))
        return joined_columns([(places, fit(rows_at(get(part.result), rows))) for part, places, rows in self._pieces()])


def joined_columns(pieces: Sequence[tuple[np.ndarray, PyTree]]) -> PyTree:
    """One tree for all the runs, from trees for some of them, each with their places."""
    places, trees = zip(*pieces)
    try:
        return rows_at(jax.tree.map(_joined, *trees), np.argsort(np.concatenate(places)))
    except ValueError:
        raise ValueError("These runs differ in shape, so they form no column. Use sel first, or runs[i].") from None


def require_recorded(name: str, recorded: Sequence[str]) -> None:
    if name not in recorded:
        others = f"only {', '.join(map(repr, recorded))}" if recorded else "nor anything else, as record_every was 0"
        hint = " Pass record_params=True, to the call or to rerun." if name == "params" else ""
        raise ValueError(f"The history holds no {name!r}, {others}.{hint}")


def _as_indices(index: Any) -> np.ndarray:
    array = np.asarray(index)
    return array if array.size else array.astype(int)  # NumPy makes floats of an empty list


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, np.ndarray | jax.Array)


def rows_at(tree: PyTree, index: Any) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[index] if _is_array(leaf) else leaf, tree)


def _joined(*leaves: Any) -> Any:
    join = np.concatenate if isinstance(leaves[0], np.ndarray) else jax.numpy.concatenate
    return join(leaves) if _is_array(leaves[0]) else leaves[0]


def _spoilt(status: Any, val_loss: Any) -> Any:
    return (status == Status.NONFINITE) | (False if val_loss is None else ~np.isfinite(val_loss))


def _on_device(leaf: Any) -> Any:
    """A leaf as a JAX array. A float64 array stays in NumPy while JAX would round it to 32 bits."""
    fits = isinstance(leaf, np.ndarray | np.number) and jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype
    return jax.numpy.array(leaf) if fits else leaf


def one_result(columns: Result, row: int, coords: dict[str, Any], index: int | None = None) -> Result:
    result = rows_at(columns, row)
    status, remarks = Status(int(result.status)), columns.remarks
    note = remarks.note if _spoilt(status, result.val_loss) else ""
    return result.replace(
        params=jax.tree.map(_on_device, result.params),
        status=status,
        steps=int(result.steps),
        remarks=Remarks(coords, remarks.limits, note, index, remarks.failure),
    )
