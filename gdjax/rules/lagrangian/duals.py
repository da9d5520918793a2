"""The outer iteration of the method of multipliers, on flat vectors (Hestenes 1969, Powell 1969, Rockafellar 1973).

Each condition is divided by its size at the start, so its multiplier and its weight have the units of the loss. Every
test compares like with like, and so none depends on units.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import dot, peak, ratio, tree_where
from gdjax.rules.lagrangian.conditions import ConditionValues

# On Hock and Schittkowski's problems, a tenfold change of either of the first two matters little.
STIFFNESS = 30  # a first weight, over the loss's own change. Each update divides the violation by about this
INEXACT = 1e-3  # a subproblem is solved when a step gains this share of what the update of the multipliers will
TOO_STIFF = 1e3  # times a fresh estimate, above which a weight slows the search and blurs the multiplier
LOWERINGS = 3  # of such a weight, after which it is taken to be needed
QUIET_STEPS = 2  # in a row, since one short step may only be a poor one
SLOW, STALLED = 0.25, 0.9  # shares of the violation left after an update. The first is Powell's
STALLS = 3  # in a row, each with ten times the weight, after which the violation is minimized by itself
RUNAWAY = 10  # times a condition's size at the start: the weight is too low to bound the subproblem
ROUNDING = 16  # machine epsilons of a condition's size, within which it holds
DIGITS = 0.7  # the share of them that will do when no update gains more


class Observation(NamedTuple):
    """What the outer iteration needs of a point."""

    values: ConditionValues
    loss: Array
    loss_change: Array  # if each parameter changed by its own size


class Duals(NamedTuple):
    """The subproblem minimizes loss + sum(multipliers * v + weights * v^2 / 2), where v is the `shifted` excess."""

    unit: Array
    multipliers: Array
    weights: Array  # 0 before the first step
    lowerings: Array  # of each weight
    last: Array  # |v| at the last update
    recent: Array  # |v| at the updates before, halved for each. It stands for the size of a condition that vanishes
    slack: Array  # a violation that no update could reduce, and that is within rounding
    least: Array  # the least sum of squared violations so far
    quiet: Array
    stalls: Array
    restoring: Array  # the subproblem is to minimize the violation alone

    @classmethod
    def empty(cls, size: int, dtype: np.dtype) -> Duals:
        return cls(
            unit=jnp.ones(size, dtype),
            multipliers=jnp.zeros(size, dtype),
            weights=jnp.zeros(size, dtype),
            lowerings=jnp.zeros(size, dtype),
            last=jnp.full(size, np.inf, dtype),
            recent=jnp.zeros(size, dtype),
            slack=jnp.zeros(size, dtype),
            least=jnp.full((), np.inf, dtype),
            quiet=jnp.zeros((), dtype),
            stalls=jnp.zeros((), dtype),
            restoring=jnp.asarray(False),
        )

    @property
    def unset(self) -> Array:
        return self.weights[0] == 0

    @property
    def largest(self) -> float:
        """A weight beside which any loss is lost in rounding, and whose products do not overflow."""
        return float(jnp.finfo(self.weights.dtype).max) ** 0.5

    @property
    def acting(self) -> Array:
        """The subproblem's weights."""
        return jnp.where(self.restoring, self.largest, self.weights)


class Outer(NamedTuple):
    """The outer iteration's state, with what it must know of the problem."""

    duals: Duals
    equality: np.ndarray
    eps: float

    def shifted(self, excess: Array) -> Array:
        """0 if a condition holds, and has no multiplier unless it is active."""
        duals, scaled = self.duals, excess / self.duals.unit
        return jnp.where(self.equality, scaled, jnp.maximum(scaled, -ratio(duals.multipliers, duals.acting)))

    def penalty(self, excess: Array) -> Array:
        shifted = self.shifted(excess)
        return dot(self.duals.multipliers + self.duals.acting * shifted / 2, shifted)

    def multipliers(self, excess: Array) -> Array:
        """The penalty's derivatives, which estimate the true multipliers, in the conditions' own units."""
        duals = self.duals
        moved = duals.multipliers + duals.acting * (excess / duals.unit)
        return jnp.where(~self.equality & (moved <= 0), 0, moved) / duals.unit

    def violation(self, excess: Array) -> Array:
        return jnp.where(self.equality, abs(excess), jnp.maximum(excess, 0))

    def holds(self, values: ConditionValues) -> Array:
        """Whether a minimum of the subproblem here is one of the problem."""
        return ~self.duals.restoring & jnp.all(abs(self.shifted(values.excess)) <= self._tolerance(values))

    def is_infeasible(self, values: ConditionValues) -> Array:
        """Whether a minimum of the subproblem here is one of the violation, and clearly above 0."""
        violation = self._scaled_violation(values)
        fell = dot(violation, violation) <= self.duals.least / 100
        return self.duals.restoring & ~fell & jnp.any(violation > self._loose_tolerance(values))

    def advanced(self, seen: Observation, gain: Array, exhausted: Array) -> tuple[Duals, Array, Array]:
        """After an accepted step: the new state, whether the subproblem has changed, and whether it is a new one.

        `gain` is what the next step predicts. A new subproblem begins at the least violated point so far.
        """
        duals, values = self.duals, seen.values
        shifted, violation = self.shifted(values.excess), self._scaled_violation(values)
        quiet = jnp.where(gain <= INEXACT * dot(duals.weights * shifted, shifted), duals.quiet + 1, 0)
        estimate, broken = self._estimate(seen), ~self.holds(values) & ~duals.restoring
        stiff = self._too_stiff(values, estimate) & ~duals.restoring
        ran_away = jnp.any(violation > RUNAWAY + self._size(values) / 100)
        least = jnp.minimum(duals.least, dot(violation, violation))
        restored = duals._replace(
            weights=jnp.maximum(duals.weights, estimate), least=least, restoring=jnp.asarray(False)
        )
        # By falling priority: when each case holds, the state that follows, and whether the subproblem is a new one.
        cases = [
            (duals.unset, self._first(seen), True),
            (duals.restoring & ~self.is_infeasible(values), restored, True),
            (broken & (ran_away | (duals.stalls >= STALLS)), self._retreated(restoring=~ran_away), True),
            (stiff.any(), self._lowered(stiff), False),
            (broken & ((quiet >= QUIET_STEPS) | exhausted), self._updated(values)._replace(least=least), False),
        ]
        following = duals._replace(quiet=quiet), jnp.asarray(False), jnp.asarray(False)
        for holds, state, is_new in reversed(cases):
            outcome = state._replace(quiet=jnp.zeros_like(quiet)), jnp.asarray(True), jnp.asarray(is_new)
            following = tree_where(holds, outcome, following)
        return following

    def _first(self, seen: Observation) -> Duals:
        """Where the loss is level its scale is unknown, so the violation is first reduced by itself."""
        size = seen.values.change + abs(seen.values.excess)
        duals = self.duals._replace(unit=jnp.where(size > 0, size, 1))
        violation, level = self.violation(seen.values.excess) / duals.unit, seen.loss_change == 0
        scale = jnp.where(level, jnp.where(seen.loss == 0, 1, abs(seen.loss)), seen.loss_change)
        weight = jnp.clip(STIFFNESS * scale, float(jnp.finfo(scale.dtype).tiny), duals.largest)
        return duals._replace(
            weights=jnp.full_like(size, weight), least=dot(violation, violation), restoring=level & violation.any()
        )

    def _updated(self, values: ConditionValues) -> Duals:
        """New multipliers, and higher weights for the conditions whose violation has hardly fallen."""
        duals, now = self.duals, abs(self.shifted(values.excess))
        tolerance, loose = self._tolerance(values), self._loose_tolerance(values)
        remaining = now * jnp.sqrt(duals.weights) / peak(duals.last * jnp.sqrt(duals.weights))
        clear = now > jnp.maximum(loose, tolerance)  # of rounding, which a higher weight would only magnify
        rounded, slow = (peak(remaining) > 0.5) & ~clear.any(), (remaining > SLOW) & clear
        return duals._replace(
            multipliers=self.multipliers(values.excess) * duals.unit,
            weights=jnp.minimum(duals.weights * jnp.where(slow, 10, 1), duals.largest),
            last=now,
            recent=jnp.maximum(duals.recent / 2, now),
            slack=jnp.where(rounded, jnp.minimum(loose, 4 * peak(now)), duals.slack),
            stalls=jnp.where((peak(remaining) > STALLED) & ~rounded, duals.stalls + 1, 0),
        )

    def _retreated(self, restoring: Array) -> Duals:
        duals = self.duals
        return duals._replace(
            multipliers=jnp.zeros_like(duals.multipliers),
            weights=jnp.minimum(10 * duals.weights, duals.largest),
            last=jnp.full_like(duals.last, np.inf),
            stalls=jnp.zeros_like(duals.stalls),
            restoring=restoring,
        )

    def _too_stiff(self, values: ConditionValues, estimate: Array) -> Array:
        """The active conditions that nearly hold, under far more weight than they seem to need."""
        near = abs(self.shifted(values.excess)) <= self._size(values) / TOO_STIFF
        most = min(TOO_STIFF, 2 * self.eps**-0.25) * estimate  # float32 has fewer digits to spare
        heavy = (self.duals.weights > most) & (estimate > 0) & (self.duals.lowerings < LOWERINGS)
        return near & heavy & (self.multipliers(values.excess) != 0)

    def _lowered(self, stiff: Array) -> Duals:
        weights, lowerings = self.duals.weights, self.duals.lowerings
        return self.duals._replace(
            weights=jnp.where(stiff, weights / 100, weights), lowerings=jnp.where(stiff, lowerings + 1, lowerings)
        )

    def _estimate(self, seen: Observation) -> Array:
        """The weights that a start at this point would get, or 0."""
        shrinkage = ratio(self.duals.unit, seen.values.change + abs(seen.values.excess))
        return jnp.minimum(STIFFNESS * seen.loss_change * shrinkage * shrinkage, self.duals.largest)

    def _scaled_violation(self, values: ConditionValues) -> Array:
        return self.violation(values.excess) / self.duals.unit

    def _size(self, values: ConditionValues) -> Array:
        return (values.change + values.limit) / self.duals.unit

    def _tolerance(self, values: ConditionValues) -> Array:
        """A condition whose terms all vanish at the solution counts as having an epsilon of its first size."""
        return jnp.maximum(ROUNDING * self.eps * (self._size(values) + self.eps), self.duals.slack)

    def _loose_tolerance(self, values: ConditionValues) -> Array:
        return self.eps**DIGITS * (self._size(values) + self.duals.recent)
