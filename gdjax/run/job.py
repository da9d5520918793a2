"""The runs that share one compiled program."""

from __future__ import annotations

import dataclasses
import functools
import math

import jax
import numpy as np

from gdjax.data.sampling import Sampler
from gdjax.data.source import Order, Source
from gdjax.pytree import Column, PyTree
from gdjax.run.objective import Loss
from gdjax.run.problem import Origin, Problem


@dataclasses.dataclass(frozen=True)
class Job:
    """One run for each combination of `choices`. The leaves that differ between them are `Column`s."""

    problem: Problem
    origin: Origin
    choices: dict[str, np.ndarray]  # for each dimension of the sweep, the places along it that this job covers
    budget: int
    record_every: int | None  # None leaves the spacing to the engine
    seconds: float  # the time limit of the whole call
    source: Source | None = None  # of the data, if it is streamed
    untraced: Loss | None = None  # under `jax.debug_nans`, so that a failed step can raise in the user's own code

    @property
    def runs(self) -> int:
        return math.prod(map(len, self.choices.values()))

    @functools.cached_property
    def cohort_dims(self) -> list[str]:
        """The dimensions that define cohorts. Runs that agree on them see the same batches."""
        problem, sampler = self.problem, self.problem.config.sampler
        drawn = sampler is not None and sampler.sampling != "ordered"
        return dims_of((problem.data, problem.val_data, problem.rngs if drawn else None))

    @property
    def cohort(self) -> int:
        return self.runs // math.prod(len(self.choices[dim]) for dim in self.cohort_dims)

    @functools.cached_property
    def places(self) -> dict[str, np.ndarray]:
        """Each run's place along each dimension.

        Cohorts are contiguous, and within them runs under one rule setting, which tend to end at about one time.
        """
        dims = dict.fromkeys([*self.cohort_dims, *dims_of((self.problem.rule, self.problem.stop)), *self.choices])
        grids = np.meshgrid(*(self.choices[dim].astype(np.int32) for dim in dims), indexing="ij")
        return {dim: grid.ravel() for dim, grid in zip(dims, grids)}

    @functools.cached_property
    def order(self) -> Order:
        """The order in which the steps take streamed data."""
        sampler, rngs = self.problem.config.sampler, self.problem.rngs
        if sampler is None or rngs is None or sampler.sampling == "ordered":
            return Order(sampler) if sampler else self.pass_order
        return Order(sampler, (*np.asarray(rngs.key_data).tolist(), int(rngs.seed)))

    @functools.cached_property
    def pass_order(self) -> Order:
        """The order in which a full pass takes streamed data."""
        assert self.source is not None and self.problem.config.pass_chunk is not None
        return Order(Sampler(self.source.rows, min(self.source.rows, self.problem.config.pass_chunk), "ordered"), (0,))

    def only(self, row: int) -> Job:
        return dataclasses.replace(self, choices={dim: at[row : row + 1] for dim, at in self.places.items()})


def dims_of(tree: PyTree) -> list[str]:
    return list(dict.fromkeys(leaf.dim for leaf in jax.tree.leaves(tree) if isinstance(leaf, Column)))
