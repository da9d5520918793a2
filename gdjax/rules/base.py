"""What every rule shares: the public `init`, `update` and `solution`, over a few hooks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.core.partition import Partition, Trainable
from gdjax.pytree import PyTree, Record, real_dtype, tree_where
from gdjax.rules.placement import in_place, replicated
from gdjax.rules.prox.term import Term
from gdjax.rules.schedule import numbers_at

ORDER = "The order is update(params, state, grad), and not optax's update(grad, state, params)."


class State(NamedTuple):
    """What a rule carries from one update to the next."""

    # A named tuple, since jit takes one apart without calling Python, and Flax and Orbax can save one.
    count: Any  # type: ignore[assignment]  # updates made; None from the `init` of a rule that has no use for it
    memory: PyTree  # the rule's own
    residual: PyTree  # what rounding took from 16-bit parameters; None if there are none
    skipped: Any = None  # of those updates, the ones that `skip_nonfinite` left out; None without it


class Tick(NamedTuple):
    """What a step knows besides the gradient."""

    count: Array  # type: ignore[assignment]  # updates made before this one
    value: Any = None  # the loss at `x`, without any penalty
    term: Term | None = None  # a penalty or constraint that the step must respect
    gain: Any = None  # by which `g` is scaled, as a summed batch's is or a clipped one; None for 1
    extras: PyTree = None  # of the `Evaluation` at `x`
    inward: Callable[[PyTree, PyTree, Tick], tuple[PyTree, Tick]] | None = None  # in `evaluate`: all wrappers' `inward`
    epoch: int = 1  # in `evaluate`: the steps of one pass over the data


class Evaluation(NamedTuple):
    """What is known of the loss at one point."""

    value: Array  # without any penalty
    grad: PyTree  # points uphill
    extras: PyTree = None  # arrays that a rule's `evaluate` leaves for its `step` and `accepts`
    buffers: list[Array] | None = None  # the model's state after this pass, if the loss updates it
    stationary: Array | None = None  # the rule's model predicts no gain, so the default stop should test `x` now
    minimum: Array | None = None  # the exact Hessian shows that `x` is a strict minimum, and no test is needed


class Objective(Protocol):
    """The loss as a function of `x` alone: it is bound to one step's batch, key and buffers.

    Hessian-vector products are derivatives of `value_and_grad`.
    """

    def value_and_grad(self, x: PyTree) -> Evaluation: ...

    def value(self, x: PyTree) -> Array: ...

    def residuals(self, x: PyTree) -> Array:
        """The flat vector whose squares make up a `SumOfSquares`."""

    @property
    def whole(self) -> Objective:
        """The same loss over all the data."""


class Traits(NamedTuple):
    """What a solver must know about a rule before it compiles."""

    needs_value: bool = False  # `step` reads `tick.value`
    searches: bool = False  # evaluated points are trials, which `accepts` may reject; needs a loss without noise
    looks_ahead: bool = False  # `answer` is a point that is never evaluated
    budget: Any = None  # the number of steps that the rule was built for, if it depends on one
    elementwise: bool = False  # it ignores how `x` is divided into leaves, so they may be packed into one vector
    evaluations: int = 1  # a step's cost in gradients, roughly; above 1 if and only if the rule has its own `evaluate`


class Rule(Record):
    """An update rule. Users call `init`, `update` and `solution`; a new rule overrides the hooks below them.

    The hooks see `x`, the trainable part of the parameters in at least 32 bits, and a gradient `g` like it that
    points uphill, for complex numbers too.
    """

    def init(self, params: PyTree) -> State:
        """The state before the first update."""
        partition = Partition.of(params)
        x = jax.tree.map(jnp.asarray, partition.trainable(params))
        memory = self.start(replicated(x) if self.traits.searches else x)  # a search keeps flat vectors
        return State(jnp.zeros((), jnp.int32) if self.counts else None, memory, partition.residual(x))

    def update(self, params: PyTree, state: State, grad: PyTree = None, value: Any = None) -> tuple[PyTree, State]:
        """One step: the next point to evaluate, and the new state. `grad` is what `jax.grad` returns."""
        if not isinstance(state, State) or grad is None:
            raise TypeError(f"update needs the state from init, and a gradient. {ORDER}")
        if self.traits.evaluations > 1:
            raise TypeError(f"{self!r:.200} evaluates the loss itself, which update cannot do. Use gd.minimize.")
        if state.count is None and self.counts:
            raise ValueError(f"{self!r:.200} reads the step count, which this state lacks. Use its own init.")
        if value is None and self.traits.needs_value:
            raise TypeError(f"{type(self).__name__} needs the loss as well: call update(..., value=loss).")
        if np.ndim(value):
            raise ValueError(f"update's value must be the loss, one number, but has shape {np.shape(value)}.")
        partition = Partition.of(params)
        g = uphill(_checked_gradient(partition, params, grad))
        x = restored(partition.trainable(params), state.residual)
        count = jnp.zeros((), jnp.int32) if state.count is None else jnp.asarray(state.count)
        value = None if value is None else jnp.asarray(value).astype(real_dtype(x))
        x, memory = in_place(self._stepped, (x, state.memory), x, state.memory, g, Tick(count, value))
        following = None if state.count is None else counted(count)
        return partition.join(x, partition.buffers(params)), State(following, memory, partition.residual(x))

    def solution(self, params: PyTree, state: State) -> PyTree:
        """The answer so far. It differs from `params` when those are a trial, a look-ahead or not yet averaged."""
        partition = Partition.of(params)
        x = restored(partition.trainable(params), state.residual)
        return partition.join(in_place(self.answer, x, x, state.memory), partition.buffers(params))

    @property
    def traits(self) -> Traits:
        return Traits(evaluations=1 if type(self).evaluate is Rule.evaluate else 2)

    @property
    def counts(self) -> bool:
        """Whether `step` reads `tick.count`. If not, `init` spares each jitted `update` an array."""
        return True

    def start(self, x: PyTree) -> PyTree:
        """The memory before the first step."""
        raise NotImplementedError

    def evaluate(self, objective: Objective, x: PyTree, memory: PyTree, tick: Tick) -> Evaluation:
        """What the next `step` is given of the loss at `x`. `tick.count` is that step's."""
        return objective.value_and_grad(x)

    def step(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, PyTree]:
        """The next point to evaluate and the new memory, with unchanged structures and dtypes."""
        raise NotImplementedError

    def answer(self, x: PyTree, memory: PyTree) -> PyTree:
        """The solution, when `x` is the next point to evaluate."""
        return x

    def resume(self, answer: PyTree, memory: PyTree) -> PyTree:
        """The next point to evaluate, when a run continues from its solution and memory."""
        return answer

    def feasible(self, x: PyTree) -> PyTree:
        """The point that a run given the start `x` evaluates first."""
        return x

    def accepts(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> Array:
        """Whether the `step` with these same arguments makes the trial `x` the answer. For rules that search."""
        return jnp.asarray(True)

    def exhausted(self, memory: PyTree) -> Array:
        """Whether the search can find no better point in working precision. For rules that search."""
        return jnp.asarray(False)

    def redirected(self, x: PyTree, memory: PyTree, inverse_diagonal: PyTree) -> PyTree:
        """The memory when the solver makes `x` the next trial, and has measured the Hessian. For rules that search."""
        return self.start(x)

    def restarted(self, x: PyTree, memory: PyTree) -> PyTree:
        """The memory when the loss has changed a little, and `x` is to be evaluated again. For rules that search."""
        return self.start(x)

    def penalty(self, x: PyTree) -> Any:
        """What the rule adds to the loss at `x`, or None."""
        return None

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        """The tree that is zero at a solution: `g`, less what is frozen or held back by a term."""
        return g

    def slope_under(self, x: PyTree, g: PyTree, term: Term | None) -> PyTree:
        """`slope`, when a wrapper hands down this term."""
        return self.slope(x, g if term is None else term.slope(x, g))

    def moving(self, tree: PyTree) -> PyTree:
        """A tree like `x`, with None for the leaves that are frozen."""
        return tree

    def solved_by(self, other: Rule) -> Rule:
        """`other`, under the same constraints, penalties and masks as this rule."""
        return other

    def check_term(self, term: Term) -> None:
        """Raises unless `step` reaches the true optimum when given this `tick.term`."""
        raise ValueError(f"{type(self).__name__} cannot be combined with {term.name}. Use FastGradient or Momentum.")

    def at(self, count: Array, dtype: np.dtype) -> Self:
        """This rule with its schedules read at `count`, and its own numbers as arrays of `dtype`."""
        return numbers_at(self, count, dtype)

    def _stepped(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, PyTree]:
        """`step`, but a search that began outside its constraint starts again within, where no point may beat it."""
        moved, inside = self.step(x, memory, g, tick), self.feasible(x) if self.traits.searches else x
        strays = [jnp.any(a != b) for a, b in zip(jax.tree.leaves(inside), jax.tree.leaves(x)) if a is not b]
        if not strays:
            return moved
        return tree_where((tick.count == 0) & jnp.stack(strays).any(), (inside, self.start(inside)), moved)


def counted(count: Array) -> Array:
    """`count + 1`, short of overflow: the number of the step that is being made."""
    return jnp.minimum(count, np.iinfo(np.int32).max - 1) + 1


def uphill(grad: PyTree) -> PyTree:
    """The direction of steepest ascent, of which `jax.grad` returns the conjugate."""
    return jax.tree.map(lambda g: jnp.conj(g) if jnp.iscomplexobj(g) else jnp.asarray(g), grad)


def restored(x: PyTree, residual: PyTree) -> PyTree:
    """`x` with what rounding took from it added back."""
    if residual is None:
        return jax.tree.map(jnp.asarray, x)
    try:
        return jax.tree.map(lambda leaf, lost: jnp.asarray(leaf if lost is None else leaf + lost), x, residual)
    except ValueError as error:
        raise ValueError(f"The state was made for parameters of another structure: {error}") from None


def _checked_gradient(partition: Partition, params: PyTree, grad: PyTree) -> PyTree:
    try:
        given = partition.treedef.flatten_up_to(grad)
    except ValueError as error:
        raise ValueError(f"The gradient's tree does not match the parameters'. {ORDER} {error}") from None
    for index, (leaf, g, role) in enumerate(zip(jax.tree.leaves(params), given, partition.roles)):
        if isinstance(role, Trainable) and (g is None or np.shape(g) != np.shape(leaf)):
            path = jax.tree_util.keystr(jax.tree.leaves_with_path(params)[index][0])
            found = "is None" if g is None else f"has shape {np.shape(g)}"
            raise ValueError(f"The gradient does not match: grad{path} {found}, params{path} has {np.shape(leaf)}.")
    return partition.trainable(grad)


class PlainRule(Rule):
    """A descent method for smooth losses. Subclasses write `start` and `advance`.

    Under a term, `advance` is given the smallest subgradient of the whole objective, and its step is cut at the first
    kink or bound, as in the orthant-wise method (Andrew and Gao 2007). That can rest only at the true optimum,
    however the rule scales its steps.
    """

    def advance(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, PyTree]:
        """`step`, without regard to `tick.term`."""
        raise NotImplementedError

    def step(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, PyTree]:
        if tick.term is None:
            return self.advance(x, memory, g, tick)
        slope = tick.term.slope(x, g)
        moved, memory = self.advance(x, memory, slope, tick)
        return tick.term.confine(x, slope, moved), memory

    def check_term(self, term: Term) -> None:
        if not term.properties.piecewise:
            other = "Adam, Momentum" if term.properties.weighted else "Momentum"
            raise ValueError(
                f"{type(self).__name__} cannot be combined with {term.name}: its step is no known multiple of the "
                f"gradient, so the pair would settle away from the optimum. Use {other} or FastGradient."
            )
