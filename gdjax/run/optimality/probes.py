"""The second phase of the test: the loss's own values, which measure its rounding and look for a lower point."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from gdjax.pytree import Record, dot, ratio, root
from gdjax.run.optimality.expansion import Candidate, Expansion
from gdjax.run.optimality.prediction import NEWTON, Prediction

MARGIN = 8  # times the measured rounding, which a few samples underestimate
GROWTH = 8  # from one length along a line to the next


class Probes(Record):
    """Walks each line in both senses until the loss rises. A Newton step that promises a gain is shortened instead."""

    place: Array  # twice the line's row, and 1 more when going backward
    length: Array  # 0 before the first along a line
    noise: Array
    forward_noise: Array
    lowest: Array
    drop: Array  # of the loss there
    rose: Array
    done: Array

    @classmethod
    def empty(cls, like: Array) -> Probes:
        zero, no = jnp.zeros((), like.dtype), jnp.zeros((), bool)
        return cls(jnp.zeros((), jnp.int32), zero, zero, zero, jnp.zeros_like(like), zero, no, no)

    def rounding(self, candidate: Candidate, expansion: Expansion) -> Array:
        """The gain that working precision cannot resolve."""
        floor = 4 * float(jnp.finfo(self.noise.dtype).tiny)
        return MARGIN * (self.noise + candidate.space.eps * abs(expansion.value) / 2) + floor

    def resolution(self, candidate: Candidate, expansion: Expansion) -> Array:
        """The change between two points that may be rounding.

        Far points share none of their rounding, unlike the samples. A constraint's own meets the whole gradient.
        """
        size = 2 * abs(expansion.value) + dot(abs(expansion.grad), abs(expansion.point))
        return self.rounding(candidate, expansion) + MARGIN * candidate.space.eps * size

    def request(self, candidate: Candidate, expansion: Expansion, prediction: Prediction) -> Array:
        """Where the loss is needed next."""
        lines, space = prediction.lines, candidate.space
        length = self._length(candidate, expansion, prediction)
        length = jnp.where(self.place == 2 * len(lines.last) - 2, length / (1 + length), length)  # it ends at 0
        point = expansion.point + jnp.where(self.place % 2 == 0, length, -length) * self._row(lines.directions)
        if space.penalized:  # a step stops at the kink of an L1 penalty (Andrew and Gao 2007)
            point = jnp.where(jnp.sign(point) * jnp.sign(expansion.point) < 0, 0, point)
        return space.feasible(point)

    def updated(self, candidate: Candidate, expansion: Expansion, prediction: Prediction, value: Array) -> Probes:
        lines, point = prediction.lines, self.request(candidate, expansion, prediction)
        drop = expansion.value - (value + candidate.space.penalty(point))
        sampling, forward = self.place < 2 * NEWTON, self.place % 2 == 0
        smooth = expansion.value - candidate.space.penalty(expansion.point)
        error = abs(value - smooth - dot(expansion.grad, point - expansion.point))
        # The lesser of a pair, so that a jump or a wall on one side is not taken for rounding.
        lesser = jnp.nan_to_num(jnp.fmin(error, self.forward_noise), posinf=0)
        noise = jnp.where(sampling & ~forward, jnp.maximum(self.noise, lesser), self.noise)

        length, resolution = self._length(candidate, expansion, prediction), self.resolution(candidate, expansion)
        bend = jnp.where(self.place // 2 > NEWTON, self._row(lines.curvatures) * length * length, 0)
        # Rounding alone must not carry a search along a flat direction.
        lower = ~sampling & (drop > self.drop + jnp.where(self.place // 2 > NEWTON, resolution / 2, 0))
        rose = ~(drop >= self.drop - resolution - bend)
        found = jnp.where(lower, drop, self.drop) > resolution
        shortens = self._shortens(candidate, expansion, prediction)
        worth_shortening = (length * prediction.gain > resolution) & (length > GROWTH**-8.0)
        stays = ~sampling & jnp.where(shortens, ~found & worth_shortening, ~rose & (length < self._row(lines.last)))
        following = jnp.where(shortens, length / 4, jnp.minimum(GROWTH * length, self._row(lines.last)))

        places = jnp.arange(2 * len(lines.last), dtype=jnp.int32)
        one_way = (places == 2 * NEWTON + 1) | (places == len(places) - 1)
        upcoming = jnp.repeat(lines.wanted, 2) & ~one_way & (places > self.place)
        # A lower point along the Newton step may be all that rounding has left, so the other lines are still tried.
        return Probes(
            place=jnp.where(stays, self.place, jnp.min(jnp.where(upcoming, places, len(places)))),
            length=jnp.where(stays, following, 0),
            noise=noise,
            forward_noise=error,
            lowest=jnp.where(lower, point, self.lowest),
            drop=jnp.where(lower, drop, self.drop),
            rose=self.rose | (~sampling & rose),
            done=~stays & (~upcoming.any() | (found & (self.place // 2 > NEWTON))),
        )

    def _length(self, candidate: Candidate, expansion: Expansion, prediction: Prediction) -> Array:
        """The first along a line is where its curvature would just show."""
        lines, resolution = prediction.lines, self.resolution(candidate, expansion)
        shows = root(ratio(16 * resolution, self._row(lines.curvatures), jnp.inf))
        first = jnp.minimum(jnp.minimum(shows, self._row(lines.first)), self._row(lines.last))
        first = jnp.where(self.place == 2 * NEWTON, jnp.maximum(first, 1), first)
        whole = (self.place < 2 * NEWTON) | self._shortens(candidate, expansion, prediction)
        return jnp.where(self.length > 0, self.length, jnp.where(whole, 1, first))

    def _shortens(self, candidate: Candidate, expansion: Expansion, prediction: Prediction) -> Array:
        return (self.place == 2 * NEWTON) & (prediction.gain > self.resolution(candidate, expansion))

    def _row(self, rows: Array) -> Array:
        chosen = jnp.arange(len(rows), dtype=jnp.int32) == self.place // 2
        return jnp.sum(jnp.where(chosen.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0), 0)
