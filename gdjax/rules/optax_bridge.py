"""optax's optimizers as rules, and rules as optax optimizers."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from gdjax.core.partition import Partition
from gdjax.core.weak import memoized, weakened
from gdjax.pytree import (
    Deferred,
    PyTree,
    Record,
    as_number,
    field,
    is_key,
    one_run,
    real_dtype,
    static,
    tree_add_scaled,
    tree_sub,
)
from gdjax.rules.base import PlainRule, Rule, State, Tick, Traits, uphill
from gdjax.rules.prox.term import Term
from gdjax.rules.schedule import Schedule, as_rate, lenient
from gdjax.rules.selection import Pinned, is_deferred, leaves_of, map_known, pinned


class OptaxRule(PlainRule):
    """An optax optimizer, or `factory(**numbers, **options)` built afresh at each step. Made by `from_optax`."""

    factory: Any = static()
    numbers: dict[str, Any] = field(None)
    options: Any = static(None)

    def __post_init__(self) -> None:
        # Sorted here, and not in from_optax, because a sweep may fill a placeholder with either kind of value.
        options = self.options.tree if isinstance(self.options, Pinned) else self.options
        given, numbers, options = {**(self.numbers or {}), **(options or {})}, {}, {}
        for key, value in given.items():
            if _is_number(self.factory, key, value):
                numbers[key] = value if isinstance(value, Schedule) else map_known(_checker(key), value)
            else:
                options[key] = value
        self.__dict__.update(numbers=numbers, options=pinned("from_optax's options", options))
        _ = self.traits  # refuses now what cannot work

    @property
    def traits(self) -> Traits:
        if isinstance(self.factory, Deferred) or not isinstance(self.options, Pinned):
            return Traits()
        return self._probe()[0]

    def _probe(self) -> tuple[Traits, bool]:
        sizes = {key: 0.5 if isinstance(v, Schedule | Deferred) else v for key, v in self.numbers.items()}
        treedef = jax.tree.structure(sizes, is_leaf=lambda node: isinstance(node, Deferred | Record))
        return _probed(self.factory, self.options, treedef)

    def start(self, x: PyTree) -> PyTree:
        with lenient():
            state = self._built(jnp.zeros((), jnp.int32), x).init(x)
        return jax.tree.map(lambda leaf: jnp.array(leaf, jnp.result_type(leaf)), state)  # unshared, and not weak

    def advance(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, PyTree]:
        extras = {} if tick.value is None else {"value": tick.value}
        with lenient():
            updates, state = self._built(tick.count, x).update(g, memory, x, **extras)
            return _typed_like(optax.apply_updates(x, updates), x), _typed_like(state, memory)

    def answer(self, x: PyTree, memory: PyTree) -> PyTree:
        free = _schedule_free(memory, x)
        return x if free is None else tree_add_scaled(free.z, 1 / free.b1, tree_sub(x, free.z))

    def resume(self, answer: PyTree, memory: PyTree) -> PyTree:
        free = _schedule_free(memory, answer)
        return answer if free is None else tree_add_scaled(free.z, free.b1, tree_sub(answer, free.z))

    def check_term(self, term: Term) -> None:
        if self.traits.looks_ahead:
            raise ValueError(
                f"A schedule-free optimizer cannot be combined with {term.name}: its answer is an average of points "
                "that gdjax cannot reach. Use Averaged round a rule that takes the term."
            )
        super().check_term(term)

    def _built(self, count: Array, x: PyTree) -> optax.GradientTransformationExtraArgs:
        numbers = {key: value(count) if isinstance(value, Schedule) else value for key, value in self.numbers.items()}
        return _build(self.factory, self.options, jax.tree.map(lambda v: jnp.asarray(v, real_dtype(x)), numbers))

    def __repr__(self) -> str:
        options = self.options.tree if isinstance(self.options, Pinned) else self.options
        shown = (
            f", {k}={v:g}" if isinstance(v, float) else f", {k}={v!r}" for k, v in (self.numbers | options).items()
        )
        return f"from_optax({_name(self.factory)}{''.join(shown)})"


class OptaxRuleWithValue(OptaxRule):
    """An optax rule whose need of the loss showed only on the real parameters."""

    @property
    def traits(self) -> Traits:
        return super().traits._replace(needs_value=True)


def fitted_to(x: PyTree, rule: Rule) -> Rule:
    """`rule`, told whether its optax optimizers need the loss. A partition or a mask works only on the real `x`."""

    def is_optax(node: Any) -> bool:
        return isinstance(node, OptaxRule)

    def is_unknown(node: Any) -> bool:
        return is_optax(node) and not node._probe()[1]

    def step(rule: Rule, x: PyTree, value: Any) -> None:
        rule.step(x, rule.start(x), x, Tick(jnp.zeros((), jnp.int32), value))

    def marked(node: Any) -> Any:
        return OptaxRuleWithValue(node.factory, node.numbers, node.options) if is_unknown(node) else node

    if not any(map(is_unknown, jax.tree.leaves(rule, is_optax))) or not _failure(step, one_run(rule), x, None):
        return rule
    if error := _failure(step, one_run(rule), x, jax.ShapeDtypeStruct((), real_dtype(x))):
        _refuse_own_evaluations(error, "optax")
        raise error
    rule = jax.tree.map(marked, rule, is_leaf=is_optax)
    if not rule.traits.needs_value:
        raise ValueError("Grouped cannot hold an optax optimizer that needs the loss. Use optax.partition for it all.")
    return rule


def from_optax(factory: Any, /, **arguments: Any) -> Rule:
    """A rule from an optax optimizer, or from a function that makes one and that function's arguments.

    Real numbers and schedules among the arguments become leaves: they can be swept and differentiated, and new
    values do not compile again. The numbers inside a ready-made optimizer are fixed.

    >>> from_optax(optax.yogi, learning_rate=0.01)
    from_optax(yogi, learning_rate=0.01)
    """
    if _is_optimizer(factory) and arguments:
        raise TypeError(
            f"from_optax cannot change {', '.join(arguments)} in a ready-made optimizer. Pass the function that makes "
            "it, as in from_optax(optax.adam, learning_rate=1e-3)."
        )
    if not (callable(factory) or _is_optimizer(factory) or isinstance(factory, Deferred)):
        raise TypeError(f"from_optax takes an optax optimizer or a function that makes one, but got {factory!r:.80}.")
    if isinstance(arguments.get("key"), jax.Array):  # neither a real number nor hashable
        factory = functools.partial(factory, key=arguments.pop("key"))
    return OptaxRule(factory, arguments)


def as_rule(rule: Any, name: str = "rule") -> Rule:
    """`rule` itself, or the rule for an optax optimizer. A sweep's placeholder passes through."""
    if isinstance(rule, Rule | Deferred):
        return rule  # type: ignore[return-value]
    if isinstance(rule, type) and issubclass(rule, Rule):
        raise TypeError(f"{name} is the class {rule.__name__}. Call it to make a rule, as in Adam(1e-3) or LBFGS().")
    if not _is_optimizer(rule):
        raise TypeError(
            f"{name} must be a rule such as gd.Adam(1e-3) or an optax optimizer such as optax.adam(1e-3), but is "
            f"{rule!r:.80}."
        )
    return OptaxRule(rule)


def to_optax(rule: Rule) -> optax.GradientTransformationExtraArgs:
    """`rule` as an optax optimizer. Its `update` needs the parameters, and `value=` if the rule needs the loss.

    Its state is the rule's own, so `rule.solution(params, state)` gives the answer of a rule that looks ahead.

    >>> import gdjax as gd
    >>> optimizer, x = gd.to_optax(gd.Momentum(0.25)), jnp.ones(2)
    >>> updates, state = optimizer.update(2 * x, optimizer.init(x), x)
    >>> print(optax.apply_updates(x, updates))
    [0.5 0.5]
    """
    rule = as_rule(rule)
    if is_deferred(rule):
        raise TypeError("to_optax takes one rule, but this one holds an Axis. Pass it to gd.sweep as it is.")

    def update(grad: PyTree, state: State, params: PyTree = None, *, value: Any = None, **_: Any) -> tuple[Any, State]:
        if params is None:
            raise TypeError("An optimizer from to_optax needs the parameters: call update(grad, state, params).")
        partition = Partition.of(params)
        # optax's users conjugate a complex gradient themselves, and `rule.update` is about to.
        conjugated = jax.tree.map(lambda g: uphill(g) if jnp.iscomplexobj(g) else g, grad)
        moved, state = rule.update(params, state, conjugated, value)
        change = partition.narrow(tree_sub(partition.trainable(moved), partition.trainable(params)))
        return jax.tree.map(_or_no_change, change, params, is_leaf=lambda node: node is None), state

    return optax.GradientTransformationExtraArgs(rule.init, update)


def _or_no_change(change: Any, leaf: Any) -> Any:
    is_buffer = change is None and isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.number)
    return jnp.zeros_like(leaf) if is_buffer else change


def _is_optimizer(value: Any) -> bool:
    return isinstance(value, optax.GradientTransformation | optax.MultiSteps)


def _schedule_free(state: PyTree, x: PyTree) -> Any:
    """The state of a schedule-free optimizer for all of `x`, wherever a chain holds it, or None."""
    kind = optax.contrib.ScheduleFreeState
    nodes = jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, kind))
    found = [node for node in nodes if isinstance(node, kind)]
    if any(len(jax.tree.leaves(node.z)) != len(jax.tree.leaves(x)) for node in found):
        raise ValueError("A schedule-free optimizer acts on only some of the parameters. Split them with gd.Grouped.")
    return found[0] if found else None


def _name(factory: Any) -> str:
    return "optax" if _is_optimizer(factory) else getattr(factory, "__name__", repr(factory))


def _is_number(factory: Any, key: str, value: Any) -> bool:
    """Whether an argument can be traced. An int can, unless the factory wants an int there, such as a size."""
    leaves = leaves_of(value)
    if isinstance(value, Schedule) or not leaves or key in ("key", "seed"):
        return isinstance(value, Schedule)
    if all(isinstance(leaf, Deferred) or _kind(leaf) in "iuf" for leaf in leaves):
        wanted = inspect.signature(factory).parameters.get(key) if callable(factory) else None
        whole = wanted and (isinstance(wanted.default, int | str) or re.search(r"\bint\b", _annotation(wanted)))
        return not whole or any(_kind(leaf) == "f" for leaf in leaves)
    return False


def _annotation(parameter: inspect.Parameter) -> str:
    """The annotation as text, unless it allows floats too."""
    return "" if "float" in (text := str(parameter.annotation)) else text


def _kind(leaf: Any) -> str:
    if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
        return "O"
    return np.dtype(getattr(leaf, "dtype", type(leaf))).kind if not is_key(leaf) else "O"


def _checker(key: str) -> Callable[[Any], Any]:
    name = f"from_optax's {key}"
    if key == "learning_rate":
        return functools.partial(as_rate, name)

    def check(value: Any) -> Any:  # an Axis may hold an option among its numbers, as in momentum=None
        return as_number(name, value, lambda v: ~np.isnan(v), "a number") if _kind(value) in "iuf" else value

    return check


def _build(factory: Any, options: Pinned, numbers: dict[str, Any]) -> optax.GradientTransformationExtraArgs:
    optimizer = factory if _is_optimizer(factory) else factory(**numbers, **options.tree)
    if not _is_optimizer(optimizer):
        raise TypeError(f"from_optax's {_name(factory)} must return an optax optimizer, but gave {optimizer!r:.80}.")
    return optimizer if isinstance(optimizer, optax.MultiSteps) else optax.with_extra_args_support(optimizer)


def _probe_key(factory: Any, options: Pinned, numbers: Any) -> Any:
    functions = factory if isinstance(factory, tuple) else (factory,)
    return tuple(map(weakened, (*functions, *options.leaves))), options.treedef, numbers


@memoized(_probe_key)
def _probed(factory: Any, options: Pinned, numbers: Any) -> tuple[Traits, bool]:
    """What an optimizer needs, which optax does not declare, from a step on a small matrix; and whether that worked."""
    x, scalar = jax.ShapeDtypeStruct((2, 2), np.float32), jax.ShapeDtypeStruct((), np.float32)
    states: list[Any] = []

    def step(numbers: dict[str, Any], x: Array, **extras: Array) -> None:
        optimizer = _build(factory, options, numbers)
        states.append(None)
        states.append(optimizer.init(x))
        optimizer.update(x, states[-1], x, **extras)

    def failure(**extras: Any) -> Exception | None:
        return _failure(step, numbers.unflatten([scalar] * numbers.num_leaves), x, **extras)

    error = failure(value=scalar)
    if isinstance(error, jax.errors.ConcretizationTypeError):
        raise TypeError(
            f"{_name(factory)} branches in Python on one of its numbers, so that one cannot be traced. Fix it in the "
            "factory instead: from_optax(functools.partial(factory, name=value), learning_rate=...)."
        ) from error
    if error and not states:  # the factory itself refused its arguments
        raise error
    _refuse_own_evaluations(error, _name(factory))
    if isinstance(states[-1], optax.LookaheadState):
        raise ValueError("optax.lookahead needs two copies of the parameters, but a run has one. Use gd.Averaged.")
    # Any other failure may be the made-up parameters' fault, and will show with the real ones if it is not.
    looks_ahead = _schedule_free(states[-1], x) is not None
    return Traits(needs_value=error is None and failure() is not None, looks_ahead=looks_ahead), error is None


def _failure(function: Callable[..., Any], *args: Any, **keywords: Any) -> Exception | None:
    try:
        with lenient():
            jax.eval_shape(function, *args, **keywords)
    except Exception as error:
        return error
    return None


def _refuse_own_evaluations(error: Exception | None, name: str) -> None:
    if needed := re.search(r"value_fn|grad_fn|obj_fn", str(error)):
        raise ValueError(
            f"This optimizer ({name}) evaluates the loss itself, through {needed[0]}, but a rule is given one "
            "gradient a step. Use gd.LBFGS() or gd.Armijo() for a line search."
        )


def _typed_like(new: PyTree, old: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: a if is_key(b) else jnp.asarray(a, b.dtype), new, old)
