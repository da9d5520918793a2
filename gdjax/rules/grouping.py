"""Wrappers that treat the leaves differently: some frozen, or each group under its own rule."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gdjax.pytree import Deferred, PyTree, field, static
from gdjax.rules.base import Evaluation, Objective, Rule, Tick, Traits
from gdjax.rules.optax_bridge import as_rule
from gdjax.rules.prox.constraints import Box
from gdjax.rules.prox.sums import TermSum
from gdjax.rules.prox.term import Term
from gdjax.rules.selection import (
    Pinned,
    as_mask,
    chosen,
    filled,
    is_deferred,
    is_function,
    pinned,
    resolved,
    select,
    spread,
)
from gdjax.rules.wrapper import Restricted, Wrapper, innermost_name, total_penalty, traits_of

MASK = "Frozen's mask"


class Frozen(Wrapper):
    """Leaves what `mask` marks True exactly as it is. Frozen leaves count in no norm, penalty or constraint.

    `mask` is a tree of True and False like the parameters or their upper levels, or a function that returns one.
    A dict need name only what is frozen. An array of True and False marks single entries of its leaf.

    >>> import gdjax as gd
    >>> rule, x = gd.Frozen(gd.GradientDescent(0.5), {"b": True}), {"b": 1.0, "w": 1.0}
    >>> x, state = rule.update(x, rule.init(x), grad={"b": 1.0, "w": 1.0})
    >>> print(x["b"], x["w"])
    1.0 0.5
    """

    mask: Pinned = static()
    entries: PyTree = field(None)  # the mask's arrays, which are leaves so that new ones compile nothing

    def __post_init__(self) -> None:
        super().__post_init__()
        mask = self.mask
        if is_deferred(mask):
            return
        if not (isinstance(mask, Pinned) or is_function(mask)):
            if any(map(np.ndim, jax.tree.leaves(mask))):
                self.__dict__["entries"] = jax.tree.map(lambda a: _as_entries(a) if np.ndim(a) else None, mask)
            mask = jax.tree.map(lambda a: False if np.ndim(a) else a, mask)
        self.__dict__["mask"] = as_mask(MASK, mask)

    def visible(self, tree: PyTree) -> PyTree:
        return select(jax.tree.map(lambda _, mark: mark is not True, tree, self._marks(tree)), tree)

    def start(self, x: PyTree) -> PyTree:
        if not jax.tree.leaves(self.visible(x)):
            raise ValueError(f"{MASK}, {self.mask!r:.200}, leaves nothing to train. True means frozen.")
        if self._has_entries(x):
            try:
                super().check_term(Box())
            except ValueError as error:
                raise ValueError(f"Frozen holds single entries as a Box with equal bounds would. {error}") from None
        return super().start(x)

    def inward(self, x: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, Tick]:
        if not self._has_entries(x):
            return g, tick
        # The bounds hold the entries against weight decay and penalties too.
        lo, hi = (self._where_marked(x, _full_like(x, edge)) for edge in (-np.inf, np.inf))
        box = Box().replace(lo=self.visible(lo), hi=self.visible(hi))
        return self._where_marked(_full_like(g, 0), g), tick._replace(term=TermSum.of(box, tick.term))

    def slope_under(self, x: PyTree, g: PyTree, term: Term | None) -> PyTree:
        slope = super().slope_under(x, g, term)
        return self._where_marked(_full_like(g, 0), slope) if self._has_entries(x) else slope

    def check_term(self, term: Term) -> None:
        _require_leafwise(self, term)
        super().check_term(term)

    def _marks(self, tree: PyTree) -> PyTree:
        """A tree like `tree`. Each leaf is True, False, or an array of those."""
        if is_function(self.mask.tree):
            return chosen(MASK, self.mask, tree)

        def mark(leaf: Array, fixed: Any, entries: Any) -> Any:
            mark = np.array(fixed) if isinstance(fixed, list | tuple) else fixed or entries
            if np.ndim(mark) and np.shape(mark) != np.shape(leaf):
                raise ValueError(f"{MASK} has shape {np.shape(mark)} where a parameter has {np.shape(leaf)}.")
            return mark

        return jax.tree.map(mark, tree, *(spread(MASK, given, tree, False) for given in (self.mask.tree, self.entries)))

    def _has_entries(self, x: PyTree) -> bool:
        return any(map(np.ndim, jax.tree.leaves(self._marks(x))))

    def _where_marked(self, marked: PyTree, others: PyTree) -> PyTree:
        return jax.tree.map(jnp.where, self._marks(others), marked, others)


def _as_entries(mask: Any) -> Any:
    if mask.dtype != bool:
        raise TypeError(f"{MASK} must hold True and False, but holds an array of {mask.dtype}.")
    return mask


def _full_like(tree: PyTree, value: float) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.full_like(leaf, value), tree)


def _as_rules(name: str, rules: Any) -> dict[Any, Rule]:
    if not isinstance(rules, Mapping) or not rules:
        raise TypeError(f"{name} must be a dict from label to rule, but is {rules!r:.80}.")
    return {label: as_rule(rule, f"{name}[{label!r}]") for label, rule in rules.items()}


class Grouped(Rule):
    """Gives each leaf to the rule that its label names.

    `labels` is a tree of keys of `rules` like the parameters or their upper levels, or a function that returns one.

    >>> import gdjax as gd
    >>> rules = {"slow": gd.GradientDescent(0.25), "fast": gd.Momentum(0.5)}
    >>> rule, x = gd.Grouped(rules, {"b": "slow", "w": "fast"}), {"b": 1.0, "w": 1.0}
    >>> x, state = rule.update(x, rule.init(x), grad={"b": 1.0, "w": 1.0})
    >>> print(x["b"], x["w"])
    0.75 0.5
    """

    rules: dict[Any, Rule] = field(convert=_as_rules)
    labels: Pinned = static(convert=pinned)

    def __post_init__(self) -> None:
        super().__post_init__()
        for label, rule in self._known().items():
            if traits_of(rule).needs_value or traits_of(rule).searches:
                raise ValueError(
                    f"Grouped cannot hold {innermost_name(rule)} (rules[{label!r}]), which sizes its steps by the loss "
                    "while the other groups change that too. Use it for all the parameters, or under Frozen."
                )
        if self._known() and isinstance(self.labels, Pinned) and not is_function(self.labels.tree):
            self._check(self.labels.tree, "labels")

    @property
    def traits(self) -> Traits:
        each = [traits_of(rule) for rule in self._known().values()]
        budgets = [traits.budget for traits in each if traits.budget is not None]
        return Traits(
            looks_ahead=any(traits.looks_ahead for traits in each),
            budget=budgets[0] if budgets else None,
            evaluations=1 + sum(traits.evaluations for traits in each if traits.evaluations > 1),
        )

    def start(self, x: PyTree) -> PyTree:
        return {label: rule.start(part(x)) for label, rule, part in self._groups(x)}

    def evaluate(self, objective: Objective, x: PyTree, memory: PyTree, tick: Tick) -> Evaluation:
        shared = objective.value_and_grad(x)
        own = {
            label: rule.evaluate(Restricted(objective, x, part), part(x), memory[label], tick)
            for label, rule, part in self._groups(x)
            if rule.traits.evaluations > 1
        }
        grad = _joined([*(found.grad for found in own.values()), shared.grad])
        return shared._replace(grad=grad, extras={label: found.extras for label, found in own.items()} or None)

    def step(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, PyTree]:
        extras = tick.extras or {}
        steps = {
            label: rule.step(part(x), memory[label], part(g), tick._replace(extras=extras.get(label)))
            for label, rule, part in self._groups(x)
        }
        return _joined([moved for moved, _ in steps.values()]), {label: new for label, (_, new) in steps.items()}

    def answer(self, x: PyTree, memory: PyTree) -> PyTree:
        return _joined([rule.answer(part(x), memory[label]) for label, rule, part in self._groups(x)])

    def resume(self, answer: PyTree, memory: PyTree) -> PyTree:
        return _joined([rule.resume(part(answer), memory[label]) for label, rule, part in self._groups(answer)])

    def feasible(self, x: PyTree) -> PyTree:
        return _joined([rule.feasible(part(x)) for _, rule, part in self._groups(x)])

    def penalty(self, x: PyTree) -> Any:
        return total_penalty([rule.penalty(part(x)) for _, rule, part in self._groups(x)])

    def moving(self, tree: PyTree) -> PyTree:
        return _joined([rule.moving(part(tree)) for _, rule, part in self._groups(tree)])

    def slope(self, x: PyTree, g: PyTree) -> PyTree:
        return self.slope_under(x, g, None)

    def slope_under(self, x: PyTree, g: PyTree, term: Term | None) -> PyTree:
        return _joined([rule.slope_under(part(x), part(g), term) for _, rule, part in self._groups(x)])

    def solved_by(self, other: Rule) -> Rule:
        return self.replace(rules={label: rule.solved_by(other) for label, rule in self.rules.items()})

    def check_term(self, term: Term) -> None:
        _require_leafwise(self, term)
        for rule in self._known().values():
            if not isinstance(rule, Deferred):
                rule.check_term(term)

    def _groups(self, x: PyTree) -> list[tuple[Any, Rule, Callable[[PyTree], PyTree]]]:
        """Each group that has leaves: its label, its rule, and a function that takes its part of a tree."""
        labels = spread("Grouped's labels", resolved(self.labels, x), x, _Unlabelled())
        self._check(labels, "params")
        used = set(jax.tree.leaves(labels))
        flags = {label: jax.tree.map(lambda own, label=label: own == label, labels) for label in used}
        return [(k, rule, functools.partial(select, flags[k])) for k, rule in self.rules.items() if k in used]

    def _known(self) -> dict[Any, Rule]:
        return {} if isinstance(self.rules, Deferred) else self.rules

    def _check(self, labels: PyTree, root: str) -> None:
        for path, label in jax.tree.leaves_with_path(labels):
            if label not in list(self.rules):
                found = "no label" if isinstance(label, _Unlabelled) else f"the label {label!r}"
                where = root + jax.tree_util.keystr(path)
                raise ValueError(f"In Grouped, {where} has {found}. Give it one of {list(self.rules)}.")


class _Unlabelled:
    pass


def _joined(parts: list[PyTree]) -> PyTree:
    return functools.reduce(filled, parts)


def _require_leafwise(rule: Rule, term: Term) -> None:
    if not term.properties.leafwise:
        name = type(rule).__name__
        raise ValueError(
            f"{term.name} ties the leaves together, and {name} takes them apart. Put the Constrained or Penalized "
            f"rule inside {name}, where it acts on the leaves that it is given."
        )
