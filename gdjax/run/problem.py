"""Everything that defines one run, as a pytree whose static part fixes its compiled program."""

from __future__ import annotations

import dataclasses
import enum
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.core.partition import Partition
from gdjax.core.tracing import Traced
from gdjax.data.sampling import Sampler, fold
from gdjax.data.source import Streamed, whole
from gdjax.pytree import PyTree, Record, Scalar, static
from gdjax.rules.base import Rule, State
from gdjax.rules.lagrangian.augmented import AugmentedLagrangian
from gdjax.run.objective import AccumulatedLoss, Accumulation, BoundLoss, Inputs, Loss
from gdjax.run.stopping import Criterion, Stationary

KEY_KIND = "threefry2x32"


class Purpose(enum.IntEnum):
    START = 0
    ORDER = 1
    NOISE = 2
    REPORT = 3


class RngStreams(Record):
    """A run's randomness, which depends on the user's key and the run's seed and on nothing else."""

    key_data: Array
    seed: Any

    def key(self, purpose: Purpose) -> Array:
        key = jax.random.wrap_key_data(self.key_data, impl=KEY_KIND)
        return jax.random.fold_in(jax.random.fold_in(key, int(purpose)), self.seed)

    def order_word(self) -> Array:
        """The seed of the batch order, from a hash that compiles much faster than jax.random."""
        return fold(self.seed.astype(np.uint32) + np.uint32(Purpose.ORDER), *self.key_data)


@dataclasses.dataclass(frozen=True)
class StaticConfig:
    """The static choices that shape a run's compiled program."""

    partition: Partition
    dtype: np.dtype  # of losses
    sampler: Sampler | None  # None when every step uses all the data
    chunk: int | None  # rows at a time in a step
    pass_chunk: int | None  # rows at a time in a pass over all the data
    val_chunk: int | None
    has_key: bool
    has_aux: bool
    signs: tuple[tuple[str, int], ...]  # every reported metric, and the sign that makes it a cost
    needs: frozenset[str]  # what criteria and `keep` read at a check
    check_every: int
    keep: str | None  # the metric whose best point is kept; None keeps the last
    may_pause: bool  # the rule may stand still for a while and then move again, as under a schedule
    recorded: tuple[str, ...]  # what history holds
    last_only: tuple[str, ...] = ()  # those of them that are measured only at the end
    persists: bool = False  # criteria are checked, but end nothing
    model_state: Partition | None = None  # its buffers follow those of the parameters
    stateful: bool = False  # the loss updates the buffers
    scheduled: bool = False  # an argument of the loss follows a schedule, and the last buffer holds the step
    accumulation: Accumulation | None = None
    skip_nonfinite: int = 0  # the most batches in a row that may be skipped

    @property
    def noisy(self) -> bool:
        """Whether each step sees another loss."""
        return self.sampler is not None or self.has_key or self.moves_buffers

    @property
    def moves_buffers(self) -> bool:
        return self.stateful or self.scheduled

    def model_state_in(self, buffers: list[Array]) -> PyTree:
        return self.model_state and self.model_state.join(None, buffers[self.partition.buffer_count :])


class Problem(Record):
    loss: Loss
    reported_loss: Loss | None  # under eval_args, if there are any
    metrics: dict[str, Loss]  # each returns its value as aux, and takes the reported loss's args
    rule: Rule
    stop: tuple[Criterion, ...]
    data: PyTree
    val_data: PyTree
    rngs: RngStreams | None
    offset: Scalar  # updates made before this call
    config: StaticConfig = static()

    @property
    def knows_gradient(self) -> bool:
        """Whether the step itself finds the exact gradient at the solution."""
        return not (self.config.noisy or self.rule.traits.looks_ahead)

    @property
    def knows_loss(self) -> bool:
        return self.knows_gradient and self.reported_loss is None

    @property
    def steps_on_totals(self) -> bool:
        """Whether one gradient, added up over chunks, is all that a step needs of the loss."""
        plain = not (self.config.stateful or self.config.accumulation or self.loss.forward)
        return plain and self.rule.traits.evaluations == 1

    @property
    def verifies(self) -> bool:
        """Whether runs pause for the second-order test."""
        return any(isinstance(criterion, Stationary) for criterion in self.stop)

    @property
    def constrained(self) -> bool:
        """Whether it has constraints with multipliers."""
        return isinstance(self.rule, AugmentedLagrangian)

    def subproblem(self, memory: PyTree) -> Problem:
        """The problem without multipliers that a run with this memory is solving."""
        return self.replace(rule=self.rule.subproblem(memory)) if isinstance(self.rule, AugmentedLagrangian) else self

    @property
    def streamed(self) -> bool:
        return isinstance(self.data, Streamed)

    @property
    def reviews_by_pass(self) -> bool:
        """Whether a check needs a pass over streamed data, which only the engine can make."""
        unknown = {"loss"} if self.knows_gradient else {"loss", "grad_norm"}
        return self.streamed and not self.knows_loss and not unknown.isdisjoint(self.config.needs)

    @property
    def batch_shapes(self) -> PyTree:
        """Of a step's rows."""
        sampler = self.config.sampler
        return whole(Streamed.like(self.data, sampler.batch_size if sampler else None))

    def batch_share(self, step: Array) -> Array:
        """This step's mean batch as a fraction of the data."""
        sampler, dtype = self.config.sampler, self.config.dtype
        if sampler is None:
            return jnp.ones((), dtype)
        short = sampler.is_short(self.offset + step) & (sampler.short_size > 0)
        averaged = self.config.accumulation.batches if self.config.accumulation else 1
        return jnp.where(short, sampler.short_size, sampler.batch_size).astype(dtype) / float(sampler.rows * averaged)

    def objective(self, buffers: list[Array], batch: PyTree, step: Array) -> BoundLoss:
        """The loss as this step sees it."""
        config = self.config
        given = self.loss, self.inputs(buffers, step), batch, config.chunk, self.data, config.pass_chunk
        return AccumulatedLoss(*given, config.accumulation) if config.accumulation else BoundLoss(*given)

    def inputs(self, buffers: list[Array], step: Array | None = None) -> Inputs:
        """The loss's inputs at `step`, or with None those for reports, which all share one key."""
        if self.rngs is None or not self.config.has_key:
            return Inputs(buffers, None)
        if step is None:
            return Inputs(buffers, self.rngs.key(Purpose.REPORT))
        return Inputs(buffers, jax.random.fold_in(self.rngs.key(Purpose.NOISE), self.offset + step))


class Origin(Record):
    """Where a run begins: given arrays, or a function that draws them."""

    arrays: tuple[PyTree, list[Array]] | None  # (x, buffers)
    draw: Traced | None
    state: State | None
    model_state: list[Array] | Traced | None = None  # the buffers that follow those of the parameters
