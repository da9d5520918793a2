"""The second phase of the test: the loss's own values, which measure its rounding and look for a lower point."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.core.derivatives import scattered
from gdjax.pytree import Record, dot, ratio, root, tree_where
from gdjax.run.optimality.expansion import Candidate, Expansion, Prediction
from gdjax.run.optimality.space import Space

SAMPLES = 3  # pairs of points that measure the loss's rounding (More and Wild 2011)
FLAT_LINES = 4  # through the parameters that have no curvature at all
NEWTON = SAMPLES  # the row of the Newton step
GROWTH = 8  # from one length along a line to the next
FARTHEST = 2.0**32  # a line through parameters that have never had a size spans lengths from its reciprocal to it


class Lines(NamedTuple):
    """One row each: the samples of rounding, the Newton step, and every direction that is flat or curves down."""

    directions: Array
    wanted: Array
    curvatures: Array  # a bound on each one's size
    first: Array  # the longest length to begin with
    last: Array


def lines_through(space: Space, candidate: Candidate, expansion: Expansion, prediction: Prediction) -> Lines:
    point, sizes, flat, gain = expansion.point, candidate.sizes, prediction.flat, prediction.gain
    span, model = prediction.height + abs(expansion.value), expansion.model.quadratic
    patterns = jax.vmap(lambda index: scattered(index, point))(jnp.arange(FLAT_LINES))
    ulps = space.eps * point[None] * (jnp.sign(patterns) + patterns)[:SAMPLES]
    sizeless = jnp.any(flat & (sizes == 0))
    # A walk along a flat direction stays near the parameters' sizes. Far out, rounding would excuse any loss.
    reach = ratio(16, jnp.max(jnp.where(sizes[None] > 0, abs(model.directions), 0), 1), FARTHEST)
    reach = jnp.where(span > 0, jnp.minimum(prediction.radii, reach), reach)

    def group(rows: Array, wanted: Array | bool, *numbers: Array | float) -> Lines:
        columns = (jnp.full(len(rows), number, point.dtype) for number in numbers)
        return Lines(rows, jnp.full(len(rows), wanted), *columns)

    bends = jnp.maximum(-model.curvatures, prediction.flatness)
    flat_rows = jnp.where(flat, jnp.where(sizes > 0, sizes, 1), 0)[None] * patterns
    flat_lengths = jnp.where(sizeless, 1 / FARTHEST, jnp.inf), jnp.where(sizeless, FARTHEST, 4)
    groups = [
        group(ulps, True, 0, 1, 1),
        group(prediction.newton[None], jnp.any(prediction.newton != 0), 2 * gain, jnp.inf, root(ratio(span, gain, 1))),
        group(expansion.scales[None] * model.directions, prediction.doubtful, bends, reach / 64, reach),
        group(flat_rows, flat.any(), 0, *flat_lengths),
        group(jnp.where(flat, -point, 0)[None], jnp.any(flat & (point != 0)), 0, jnp.inf, FARTHEST),  # off a plateau
    ]
    lines = jax.tree.map(lambda *parts: jnp.concatenate(parts), *groups)
    # A first move is a small share of each parameter's size.
    first = ratio(1 / 16, jnp.max(ratio(abs(lines.directions), sizes[None]), 1), jnp.inf)
    return lines._replace(
        directions=jax.vmap(lambda row: space.along_face(point, expansion.grad, row))(lines.directions),
        first=jnp.minimum(jnp.minimum(first, lines.first), lines.last),
    )


class Walk(Record):
    """Walks each line in both senses until the loss rises. A Newton step that promises a gain is shortened instead."""

    place: Array  # twice the line's row, and 1 more when going backward
    # XLA may round one expression differently in each of its uses, so only `place` depends on whether the walk stays.
    last_place: Array
    repeats: Array  # of that place, which are limited so that no such rounding can keep the walk there
    length: Array  # the next, if it does
    noise: Array
    forward_noise: Array
    lowest: Array
    drop: Array  # of the loss there
    rose: Array
    done: Array

    @classmethod
    def empty(cls, like: Array) -> Walk:
        place, zero, no = jnp.zeros((), jnp.int32), jnp.zeros((), like.dtype), jnp.zeros((), bool)
        return cls(place, place, place, zero, zero, zero, jnp.zeros_like(like), zero, no, no)

    def request(self, space: Space, expansion: Expansion, prediction: Prediction, lines: Lines) -> tuple[Array, Array]:
        """Where the loss is needed next, and how far along its line that is."""
        # The first length is where the line's curvature would just show.
        shows = root(ratio(16 * prediction.resolution(self.noise), self._row(lines.curvatures), jnp.inf))
        first = jnp.minimum(shows, self._row(lines.first))
        first = jnp.where(self.place == 2 * NEWTON, jnp.maximum(first, 1), first)
        length = jnp.where(self.place == self.last_place, self.length, jnp.where(self._shortens(prediction), 1, first))
        length = jnp.where(self.place < 2 * NEWTON, 1, length)
        step = jnp.where(self.place == 2 * len(lines.last) - 2, length / (1 + length), length)  # the last ends at 0
        point = expansion.point + jnp.where(self._forward, step, -step) * self._row(lines.directions)
        if space.penalized:  # a step stops at the kink of an L1 penalty (Andrew and Gao 2007)
            point = jnp.where(jnp.sign(point) * jnp.sign(expansion.point) < 0, 0, point)
        return space.feasible(point), length

    def advanced(self, space: Space, expansion: Expansion, prediction: Prediction, lines: Lines, wanted: Array) -> Walk:
        """After one more evaluation, if that is `wanted`."""
        point, length = self.request(space, expansion, prediction, lines)
        value = space.value(point)
        drop = expansion.value - (value + space.penalty(point))
        sampling, past_newton = self.place < 2 * NEWTON, self.place > 2 * NEWTON + 1
        smooth = expansion.value - space.penalty(expansion.point)
        error = abs(value - smooth - dot(expansion.grad, point - expansion.point))
        # The lesser of a pair, so that a jump or a wall on one side is not taken for rounding.
        lesser = jnp.fmin(error, self.forward_noise)
        noise = jnp.where(sampling & ~self._forward & (lesser < jnp.inf), jnp.maximum(self.noise, lesser), self.noise)

        resolution, shortens, last = (
            prediction.resolution(self.noise),
            self._shortens(prediction),
            self._row(lines.last),
        )
        bend = jnp.where(past_newton, self._row(lines.curvatures) * length * length, 0)
        # Rounding alone must not carry a search along a flat direction.
        lower = ~sampling & (drop > self.drop + jnp.where(past_newton, resolution / 2, 0))
        rose = ~(drop >= self.drop - resolution - bend)
        deepest = jnp.where(lower, drop, self.drop)
        found = deepest > resolution
        worth_shortening = (length * prediction.gain > resolution) & (length > GROWTH**-8.0)
        stays = ~sampling & jnp.where(shortens, ~found & worth_shortening, ~rose & (length > 0) & (length < last))
        repeats = jnp.where(self.place == self.last_place, self.repeats + 1, 0)
        stays &= repeats < 2 * jnp.finfo(point.dtype).maxexp  # enough to cross the dtype's whole range

        end = 2 * len(lines.last)
        places = jnp.arange(end, dtype=jnp.int32)
        upcoming = jnp.repeat(lines.wanted, 2) & (places != 2 * NEWTON + 1) & (places != end - 1)  # two go one way
        following = jnp.min(jnp.where(upcoming & (places > self.place), places, end))
        # A lower point along the Newton step may be all that rounding has left, so the other lines are still tried.
        walked = Walk(
            place=jnp.where(stays, self.place, following),
            last_place=self.place,
            repeats=repeats,
            length=jnp.where(shortens, length / 4, jnp.minimum(GROWTH * length, last)),
            noise=noise,
            forward_noise=error,
            lowest=jnp.where(lower, point, self.lowest),
            drop=deepest,
            rose=self.rose | (~sampling & rose),
            done=~stays & ((following == end) | (found & past_newton)),
        )
        return tree_where(wanted, walked, self)

    @property
    def _forward(self) -> Array:
        return self.place & 1 == 0

    def _shortens(self, prediction: Prediction) -> Array:
        return (self.place == 2 * NEWTON) & (prediction.gain > prediction.resolution(self.noise))

    def _row(self, rows: Array) -> Array:
        chosen = jnp.arange(len(rows), dtype=jnp.int32) == self.place >> 1
        return jnp.sum(jnp.where(chosen.reshape(-1, *[1] * (rows.ndim - 1)), rows, 0), 0)
