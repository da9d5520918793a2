"""Limited-memory BFGS."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree, as_count, static
from gdjax.rules.base import Tick
from gdjax.rules.search.backtracking import K, PATIENCE, Backtracking, Probe, Search, retreat, symmetric
from gdjax.rules.search.flat import dot, flat_bounds, peak, ratio, unflatten
from gdjax.rules.term import Term

K.update(diag=1, scale=1, grow=4.0, trust=1e30, rscale=1, steep=1.0)


class Curvature(NamedTuple):
    s: Array
    y: Array
    rho: Array
    diagonal: Array


class LBFGS(Backtracking):
    """Limited-memory BFGS."""

    history: int = static(10, convert=as_count)

    def check_term(self, term: Term) -> None:
        pass

    def blank(self, point: Array) -> Curvature:
        s, y = (jnp.zeros((self.history, point.size), point.dtype) for _ in range(2))
        return Curvature(s, y, jnp.zeros(self.history, point.dtype), jnp.ones_like(point))

    def allowance(self, memory: Search, probe: Probe) -> Array:
        return 1e-4 * jnp.minimum(probe.slope, 0)

    def step(self, x: PyTree, memory: Search, g: PyTree, tick: Tick) -> tuple[PyTree, Search]:
        accepted, probe = self.judge(x, memory, g, tick)
        old, model = memory, memory.model
        memory = self.moved(x, memory, g, tick, accepted, symmetric(probe, model.s[0], model.y[0]))
        point, grad = memory.point, memory.grad
        box = flat_bounds(tick.term, x)
        s, y = probe.s, probe.y
        diagonal = rescaled(model.diagonal, s, y if box is None else jnp.where(s == 0, 0, y), probe.bend)
        curved = accepted & ~probe.first & (probe.bend > 1e-6 * abs(probe.slope)) & jnp.isfinite(jnp.sum(diagonal) + 1 / probe.bend)
        restart = probe.first | ((memory.doubt == PATIENCE // 2) & (old.doubt < memory.doubt))

        def push(new: Array, past: Array) -> Array:
            return jnp.where(curved, jnp.concatenate([new[None], past[:-1]]), past)

        mode = jnp.where(probe.first, K["scale"], K["rscale"])
        size = jnp.where(mode == 0, 1, jnp.where(mode == 1, jnp.maximum(abs(point), 1), jnp.where(point == 0, 1, abs(point))))
        fresh = size * ratio(K["first"] * size, peak(size * grad), 1)
        model = Curvature(
            push(s, model.s),
            push(y, model.y),
            jnp.where(restart, 0, push(ratio(1, probe.bend), model.rho)),
            jnp.where(restart, fresh, jnp.where(curved, diagonal, model.diagonal)),
        )
        length = old.length * jnp.where(accepted, K["grow"] * (1 + memory.doubt), retreat(probe, old.streak))
        length = jnp.where(restart | curved, 1, length)
        if box is None:
            d = newton(model, grad)
            cap = K["trust"] * jnp.sqrt(ratio(dot(s, s / model.diagonal), dot(d, d / model.diagonal), 1))
            length = jnp.where(curved & ~restart & (cap < 1), cap, length)
            trial = point - length * d
        else:
            plain = point - model.diagonal * grad
            free = (plain > box[0]) & (plain < box[1])
            ms, my = (jnp.where(free[None], a, 0) for a in model[:2])
            rho = jnp.where(model.rho > 0, ratio(1, jnp.sum(ms * my, axis=1)), 0)
            d = jnp.where(free, newton(Curvature(ms, my, rho, model.diagonal), jnp.where(free, grad, 0)), model.diagonal * grad)
            trial = jnp.clip(point - length * d, *box)
        trial = jnp.where(jnp.isfinite(trial) & ~self.exhausted(memory), trial, point)
        return unflatten(trial, x), memory._replace(trial=trial, length=length, model=model)


def rescaled(h: Array, s: Array, y: Array, bend: Array) -> Array:
    scaled = h * ratio(bend, dot(y, h * y), 1)
    share = s * (s / scaled)
    new = scaled / (jnp.maximum(1 - ratio(share, jnp.sum(share)), 0) + ratio(y * (scaled * y), bend))
    new = jnp.minimum(new, 1e3 * scaled)
    return jnp.where(K["diag"] == 0, scaled, new)


def newton(model: Curvature, g: Array) -> Array:
    def remove(q: Array, pair: tuple[Array, ...]) -> tuple[Array, Array]:
        s, y, rho = pair
        alpha = rho * dot(s, q)
        return q - alpha * y, alpha

    def restore(r: Array, pair: tuple[Array, ...]) -> tuple[Array, None]:
        s, y, rho, alpha = pair
        return r + (alpha - rho * dot(y, r)) * s, None

    q, alphas = jax.lax.scan(remove, g, model[:3])
    return jax.lax.scan(restore, model.diagonal * q, (*model[:3], alphas), reverse=True)[0]
