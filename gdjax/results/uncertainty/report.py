"""The uncertainty of one fit, or of every run of a sweep."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import Array

from gdjax.compile.standalone import compiled
from gdjax.engine.mesh import without_mesh
from gdjax.prepare.call import Keywords
from gdjax.pytree import PyTree, as_number, flatten, unflatten
from gdjax.results.curvature import Ends, EndSpace
from gdjax.results.table import JobRuns, Table, rows_at
from gdjax.results.uncertainty.estimate import FAR, Estimate, estimate
from gdjax.results.vectors import entry_names, from_vectors
from gdjax.results.wording import counted
from gdjax.run.packing import unpacked
from gdjax.run.status import FAILED, Status

SHOWN = 20  # parameters


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Uncertainty:
    """Standard errors, covariances and intervals. For a sweep, each array has a first axis of runs.

    NaN stands where there is no error to give, and the printed form says why.
    """

    _estimate: Estimate
    _unfinished: np.ndarray  # for each fit, whether it failed or stopped short of its minimum
    _ends: Sequence[tuple[np.ndarray, Ends]]  # for each job, its runs' places and where they ended
    _single: bool
    _x64: bool = dataclasses.field(default_factory=lambda: jax.enable_x64.value)

    @functools.cached_property
    def covariance(self) -> np.ndarray:
        """A matrix over every number of the parameters, in the order of `jax.tree.leaves`."""
        unknown = self._unknown[:, None] | self._unknown[..., None]
        return self._shown(np.where(unknown, np.nan, self._estimate.covariance))

    @property
    def correlation(self) -> np.ndarray:
        """`covariance`, with each parameter in units of its standard error."""
        stderr = self._shown(self._stderr)
        with np.errstate(invalid="ignore"):
            return self.covariance / stderr[..., None] / stderr[..., None, :]

    @property
    def stderr(self) -> PyTree:
        """A tree like the parameters, with None for what does not train."""
        return self._tree(self._stderr)

    @property
    def undetermined(self) -> PyTree:
        """A tree that is True for each number that the data cannot determine."""
        return jax.tree.map(lambda flags: flags != 0, self._tree(self._estimate.undetermined))

    @property
    def distance(self) -> np.ndarray:
        """How many standard errors away the minimum lies, by a Newton step."""
        return self._shown(self._estimate.distance)

    @property
    def degrees_of_freedom(self) -> np.ndarray:
        """Residuals less determined parameters for a `SumOfSquares`, and infinity for a likelihood."""
        return self._shown(self._estimate.degrees_of_freedom)

    def interval(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """The lower and the upper ends of intervals that are a quantile of Student's t times `stderr` each way."""
        half = self._quantiles(level)[:, None] * self._stderr
        return self._tree(self._estimate.point - half), self._tree(self._estimate.point + half)

    @without_mesh()
    def profile(self, level: float = 0.95) -> tuple[PyTree, PyTree]:
        """Like `interval`, from the loss itself: at each end the other parameters are fitted again.

        An end is infinite if the data sets none, and NaN if a constraint or the edge of the loss's domain comes first.
        """
        quantiles = self._quantiles(level)
        found = np.stack([np.where(self._unknown, np.nan, self._estimate.point)] * 2)
        with jax.enable_x64(self._x64):
            for places, ends in self._ends:
                evaluate = compiled(_evaluated, ends.space(0), flatten(ends.space(0).x))
                for row, place in enumerate(places):
                    at = functools.partial(evaluate, jax.device_put(ends.space(row)))
                    for index in np.flatnonzero(self._stderr[place] > 0).tolist():
                        fit, dtype = rows_at(self._estimate, place), ends.job.problem.config.dtype
                        for side, sign in enumerate((-1, 1)):
                            found[side, place, index] = _profile_end(at, fit, dtype, index, sign * quantiles[place])
        return self._tree(found[0]), self._tree(found[1])

    def __repr__(self) -> str:
        estimate, names = self._estimate, entry_names(self._like)
        reasons = {
            "the fit failed, or stopped short of its minimum": self._unfinished[:, None],
            "the loss curves down here, so this is no minimum": estimate.saddle[:, None],
            "held at a constraint": estimate.held,
            "not determined by the data, in working precision": estimate.undetermined,
        }
        reason = np.select(np.broadcast_arrays(*reasons.values()), list(reasons), "")
        lines, width = [], max(map(len, names[:SHOWN]))
        for name, values, errors, why in zip(names[:SHOWN], estimate.point.T, self._stderr.T, reason.T):
            known = why == ""
            words = [f"{np.median(values[known]):.6g} +- {np.median(errors[known]):.3g}"] if known.any() else []
            for text, count in zip(*np.unique(why[~known], return_counts=True)):
                words.append(text if self._single else f"in {counted(count, 'run')}: {text}")
            lines.append(f"{name:{width}}  {'; '.join(words)}")
        if len(names) > SHOWN:
            lines.append(f"and {len(names) - SHOWN:,} more")
        title = "Standard errors" if self._single else f"Median values and standard errors of {len(reason):,} runs"
        return "\n  ".join([title, *lines])

    @functools.cached_property
    def _unknown(self) -> np.ndarray:
        estimate = self._estimate
        return estimate.undetermined | estimate.held | (estimate.saddle | self._unfinished)[:, None]

    @functools.cached_property
    def _stderr(self) -> np.ndarray:
        return np.sqrt(np.where(self._unknown, np.nan, np.einsum("...ii->...i", self._estimate.covariance)))

    @property
    def _like(self) -> PyTree:
        return unpacked(rows_at(self._ends[0][1].x, 0))

    def _shown(self, array: np.ndarray) -> np.ndarray:
        return array[0] if self._single else array

    def _tree(self, vectors: np.ndarray) -> PyTree:
        return from_vectors(self._shown(vectors), self._like)

    def _quantiles(self, level: float) -> np.ndarray:
        from scipy.special import stdtrit  # slow to import

        level = as_number("level", level, lambda v: (v > 0) & (v < 1), "above 0 and below 1")
        return stdtrit(self._estimate.degrees_of_freedom, (1 + level) / 2)


def of_runs(
    table: Table, jobs: list[JobRuns], call_of: Callable[[int], Keywords], reduction: str | None, sandwich: bool
) -> Uncertainty:
    """`call_of` gives the keywords of one of `jobs`, by its index."""
    ends, parts = [(runs.places, Ends.of(runs)) for runs in jobs], []
    if len({str(jax.tree.map(lambda leaf: leaf.shape[1:], unpacked(end.x))) for _, end in ends}) != 1:
        raise ValueError("Standard errors need runs whose parameters have one shape. Select some with sel.")
    for index, (_, end) in enumerate(ends):
        swept = end.job.problem.loss.reduction  # "mean" may be only the default
        stated = reduction is not None or swept == "sum"
        parts.append(estimate(end, functools.partial(call_of, index), reduction or swept, sandwich, stated))
    order = np.argsort(np.concatenate([places for places, _ in ends]))
    found = jax.tree.map(lambda *arrays: np.concatenate(arrays)[order], *parts)
    short = (table.status != Status.CONVERGED) & ~(found.distance <= FAR)
    return Uncertainty(found, short | np.isin(table.status, FAILED), ends, False)


def _evaluated(space: EndSpace, vector: Array) -> tuple[Array, Array, Array]:
    """At a vector that includes the frozen leaves: the loss, its gradient and the nearest feasible point."""
    moving = space.flat(unflatten(vector, space.x))
    value, grad = space.value_and_grad(moving)
    return value, flatten(space.tangent(grad)), flatten(space.point(space.feasible(moving)))


def _profile_end(
    at: Callable[[np.ndarray], PyTree], fit: Estimate, dtype: np.dtype, index: int, quantile: float
) -> float:
    from gdjax.results.uncertainty.profile import TOLERANCE, profile_move  # SciPy's optimizers are slow to import

    least = float(at(fit.point.astype(dtype))[0])

    def deviance(move: np.ndarray) -> tuple[float, np.ndarray]:
        value, grad, _ = at((fit.point + move).astype(dtype))
        return 2 * (float(value) - least) / fit.scale, 2 * np.asarray(grad, float) / fit.scale

    with np.errstate(all="ignore"):
        end = fit.point + profile_move(deviance, fit.steps[fit.steps.any(1)], index, quantile)
        breach = abs(np.asarray(at(rounded := end.astype(dtype))[2]) - rounded)
    allowed = TOLERANCE * np.linalg.norm(fit.steps, axis=0) + 4 * np.finfo(dtype).eps * abs(end)
    return np.nan if (breach > allowed).any() else end[index]
