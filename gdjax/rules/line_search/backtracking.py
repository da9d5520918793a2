"""A backtracking line search with one evaluation a step: each step tests one trial and proposes the next."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree, dot, flatten, in_range, peak, root, unflatten
from gdjax.rules.base import Rule, Tick, Traits
from gdjax.rules.prox.term import Term

PATIENCE = 36  # the value of `doubt` at which a search is exhausted; it restarts halfway there
FIRST_MOVE = 0.1  # of a parameter's size; a bolder first step can land on a plateau and never leave


class Search(NamedTuple):
    """The state of a line search. Its vectors are flat."""

    point: Array  # the last accepted point
    value: Array  # the loss there; infinite until a point is accepted
    grad: Array
    trial: Array  # the point that awaits evaluation
    length: Array  # the multiple of the direction that gave the trial
    streak: Array  # rejections in a row
    mark: Array  # the objective when it last fell by more than rounding
    doubt: Array  # a stall count, which rises with each step that shows no progress
    model: Any  # the rule's model of the curvature


class Probe(NamedTuple):
    """What a trial revealed about the segment from the accepted point to it."""

    point: Array
    value: Array
    grad: Array
    objective: Array  # the value with any penalty
    blur: Array  # the rounding error that it may have
    s: Array  # the change of the point
    y: Array  # the change of the gradient
    slope: Array  # the change of the loss that the old gradient predicts
    bend: Array  # s . y
    rise: Array  # the change of the loss
    first: Array  # no point of this loss was accepted before


class Backtracking(Rule):
    """What the searches share: accepting or rejecting a trial, backtracking, and detecting a stall."""

    def blank(self, point: Array) -> Any:
        """The model before the first step."""
        raise NotImplementedError

    def last_pair(self, model: Any) -> tuple[Array, Array]:
        """The `s` and `y` of the latest step that the model holds."""
        raise NotImplementedError

    def allowance(self, memory: Search, probe: Probe) -> Array:
        """The largest `probe.rise` that is accepted."""
        return 1e-4 * jnp.minimum(probe.slope, 0)

    def retreat(self, memory: Search, probe: Probe) -> Array:
        """The fraction of a rejected step that looks best."""
        raise NotImplementedError

    def propose(self, x: PyTree, memory: Search, probe: Probe, accepted: Array, restart: Array, tick: Tick) -> Search:
        """Sets the model, length and trial. `memory` has its new point already, and a shorter length if rejected."""
        raise NotImplementedError

    @property
    def traits(self) -> Traits:
        return Traits(needs_value=True, searches=True, elementwise=True)

    def check_term(self, term: Term) -> None:
        if not term.properties.box:
            raise ValueError(
                f"{type(self).__name__} cannot be combined with {term.name}: its steps mix the parameters, so a "
                "proximal map after them would solve another problem. It takes a Box, L1 or ElasticNet; for the rest "
                "use Armijo or FastGradient."
            )

    def start(self, x: PyTree) -> Search:
        point = flatten(x)

        def full(value: float) -> Array:
            return jnp.full((), value, point.dtype)

        return Search(
            point=point,
            value=full(jnp.inf),
            grad=jnp.zeros_like(point),
            trial=point.copy(),  # no two leaves share a buffer, so that the state can be donated
            length=full(1),
            streak=full(0),
            mark=full(jnp.inf),
            doubt=full(0),
            model=self.blank(point),
        )

    def step(self, x: PyTree, memory: Search, g: PyTree, tick: Tick) -> tuple[PyTree, Search]:
        # A step made of rounding errors has a huge derivative, so such a step passes on that of the point instead.
        point, before = flatten(x), memory.point
        tiny = peak(point - before) <= epsilon(x) ** 0.75 * peak(point)
        noise = jnp.isfinite(memory.value) & (tiny | (memory.doubt >= PATIENCE // 2))
        inputs = x, memory, g, tick.value
        z, memory, g, value = derivative_from(noise, inputs, jax.lax.stop_gradient(inputs))
        memory = self._advance(z, memory, g, tick._replace(value=value))
        point, trial = derivative_from(noise, (memory.point, memory.trial), (before, before))
        return unflatten(trial, x), memory._replace(point=point, trial=trial)

    def answer(self, x: PyTree, memory: Search) -> PyTree:
        return unflatten(memory.point, x)

    def accepts(self, x: PyTree, memory: Search, g: PyTree, tick: Tick) -> Array:
        return self._judge(x, memory, g, tick)[0]

    def exhausted(self, memory: Search) -> Array:
        return memory.doubt >= PATIENCE

    def redirected(self, x: PyTree, memory: Search, inverse_diagonal: PyTree) -> Search:
        zero = jnp.zeros_like(memory.doubt)
        return memory._replace(trial=flatten(x), streak=zero, doubt=zero)

    def _advance(self, x: PyTree, memory: Search, g: PyTree, tick: Tick) -> Search:
        accepted, probe = self._judge(x, memory, g, tick)
        fell = accepted & (probe.first | (probe.objective + probe.blur < memory.mark))
        sound = accepted & self._above_noise(memory, probe, epsilon(x)) & ~self.exhausted(memory)
        doubt = jnp.where(fell, 0, jnp.clip(jnp.where(sound, memory.doubt - 2, memory.doubt + 1), 0, PATIENCE))
        restart = probe.first | (~sound & (doubt == PATIENCE // 2))
        # The floor drops with each rejection, so a step that is 1e20 times too long is not mistaken for a stall.
        floor, best = 0.1 / (1 + memory.streak**3), self.retreat(memory, probe)
        shorter = memory.length * jnp.where(best > floor, jnp.minimum(best, 0.5), floor)
        memory = memory._replace(
            point=jnp.where(accepted | probe.first, probe.point, memory.point),
            value=jnp.where(accepted, probe.value, memory.value),
            grad=jnp.where(accepted, probe.grad, memory.grad),
            length=jnp.where(accepted, memory.length, shorter),
            streak=jnp.where(accepted | restart, 0, memory.streak + 1),
            mark=jnp.where(fell, probe.objective, memory.mark),
            doubt=doubt,
        )
        memory = self.propose(x, memory, probe, accepted, restart, tick)
        # A second look at the point, just before the restart, shows whether the caller has changed the loss.
        stays = self.exhausted(memory) | (~sound & (doubt == PATIENCE // 2 - 1))
        trial = jnp.where(jnp.isfinite(memory.trial) & ~stays, memory.trial, memory.point)
        return memory._replace(trial=trial, length=in_range(memory.length))

    def _judge(self, x: PyTree, memory: Search, g: PyTree, tick: Tick) -> tuple[Array, Probe]:
        point, grad = flatten(x), flatten(g)
        value = jnp.asarray(tick.value).astype(point.dtype)
        objective = value if tick.term is None else value + jnp.asarray(tick.term.value(x)).astype(point.dtype)
        blur = epsilon(x) ** 0.6 * jnp.maximum(abs(value), abs(objective))
        s, y, rise = point - memory.point, grad - memory.grad, value - memory.value
        first = jnp.isinf(memory.value) | (jnp.all(s == 0) & (abs(rise) > blur))
        slope, bend, rise = dot(memory.grad, s), dot(s, y), jnp.where(first, 0, rise)
        # Where rounding may hide the change of the loss, the slopes at both ends give it (Hager and Zhang 2005).
        # Measuring from `mark` as well keeps such steps from adding up to an increase.
        rise = jnp.where((abs(rise) <= blur) & (objective - memory.mark <= blur), slope + bend / 2, rise)
        probe = Probe(point, value, grad, objective, blur, s, y, slope, bend, rise, first)
        finite = jnp.isfinite(value) & jnp.isfinite(bend)  # any NaN or infinity in x or g ends up in bend
        return finite & (first | (rise <= self.allowance(memory, probe))), probe

    def _above_noise(self, memory: Search, probe: Probe, eps: float) -> Array:
        """Whether the gradients still describe the loss, which is all there is to go by once its values are flat.

        Two short steps on a smooth loss fit one symmetric Hessian, and gradients made of rounding errors do not.
        A long step need not fit, since the Hessian changes along it.
        """
        s, y = self.last_pair(memory.model)
        symmetric = abs(dot(probe.s, y) - dot(s, probe.y)) < 0.1 * root(probe.bend) * root(dot(s, y))
        return symmetric | jnp.any(abs(probe.s) > eps ** (1 / 3) * size(probe.point))


def size(point: Array) -> Array:
    """The scale assumed for each parameter before anything is known of the loss."""
    return jnp.maximum(abs(point), 1)


def reach(memory: Search) -> Array:
    """How much longer a step may be than an accepted one. Faster while the steps are too short to show anything."""
    return 4 * (1 + memory.doubt)


def epsilon(x: PyTree) -> float:
    """The machine epsilon of the coarsest leaf."""
    return max(float(jnp.finfo(leaf.dtype).eps) for leaf in jax.tree.leaves(x))


@jax.custom_jvp
def derivative_from(when: Array, tree: PyTree, other: PyTree) -> PyTree:
    """`tree`, but with the derivative of `other` if `when`. It costs nothing unless it is differentiated."""
    return tree


@derivative_from.defjvp
def _chosen_derivative(primals: tuple[PyTree, ...], tangents: tuple[PyTree, ...]) -> tuple[PyTree, PyTree]:
    def choose(own: Array, other: Array) -> Array:
        return own if own.dtype == jax.dtypes.float0 else jnp.where(primals[0], other, own)

    return derivative_from(*primals), jax.tree.map(choose, *tangents[1:])
