"""Lifts the maths for one real array to trees, dtypes, complex numbers, schedules, penalties and constraints."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from gdjax.pytree import PyTree, real_dtype
from gdjax.rules.base import PlainRule, Tick, Traits, counted
from gdjax.rules.prox.term import Term
from gdjax.rules.schedule import Schedule


class ElementwiseRule(PlainRule):
    """A rule that treats every number alike. Subclasses write `move`, and `zero` if they remember anything.

    That is enough for every wrapper, with Box, L1, L2 and ElasticNet. The terms that couple entries need `stride` too.
    """

    even: ClassVar[bool] = False  # whether `stride` is one number for all entries; it is then given no memory
    timeless: ClassVar[bool] = False  # whether `move` ignores `t`
    _strides: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "move" in vars(cls) or "stride" in vars(cls):  # a parent's stride says nothing of a new move
            cls._strides = "stride" in vars(cls)
        if "move" in vars(cls):
            cls.timeless = vars(cls).get("timeless", False)

    @property
    def traits(self) -> Traits:
        return super().traits._replace(elementwise=True)

    @property
    def counts(self) -> bool:
        return not self.timeless or any(isinstance(getattr(self, name), Schedule) for name in self.child_names)

    def zero(self, x: Array) -> Any:
        """The memory for one array before the first step: an array like `x`, or a tuple of them."""
        return ()

    def move(self, x: Array, memory: Any, g: Array, t: Array) -> tuple[Array, Any]:
        """Step number `t` (1, 2, ...) for one array. The rule's numbers and `t` have the dtype of `x`."""
        raise NotImplementedError

    def stride(self, memory: Any, t: Array) -> Array:
        """The s for which step `t` is x <- x - s * g if g has never changed. `memory` is what that step returned."""
        raise NotImplementedError

    def overrides(self, x: PyTree) -> list[dict[str, Any]]:
        """For each leaf of `x`, the fields that `move` sees changed."""
        return [{}] * len(jax.tree.leaves(x))

    def start(self, x: PyTree) -> PyTree:
        now = self._now(x, jnp.zeros((), jnp.int32))
        return _gathered(x, [now[real_dtype(leaf)][0].zero(as_real(leaf)) for leaf in jax.tree.leaves(x)])

    def advance(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, PyTree]:
        now = self._now(x, tick.count)

        def move(leaf: Array, remembered: Any, slope: Array, changes: dict[str, Any]) -> tuple[Array, Any]:
            rule, t = now[real_dtype(leaf)]
            moved, following = rule.replace(**changes).move(as_real(leaf), remembered, as_real(slope), t)
            before, after = (jax.tree.map(_type, pair) for pair in ((as_real(leaf), remembered), (moved, following)))
            if jax.tree.leaves(before) != jax.tree.leaves(after):
                raise ValueError(
                    f"{type(self).__name__}'s move turned (x, memory) from {before} into {after}. Either the state was "
                    "made for other parameters, or move must keep shapes and dtypes."
                )
            return like(leaf, moved), following

        pairs = list(map(move, jax.tree.leaves(x), _scattered(x, memory), jax.tree.leaves(g), self.overrides(x)))
        return jax.tree.unflatten(jax.tree.structure(x), [a for a, _ in pairs]), _gathered(x, [b for _, b in pairs])

    def step(self, x: PyTree, memory: PyTree, g: PyTree, tick: Tick) -> tuple[PyTree, PyTree]:
        if tick.term is None or not self._strides:
            return super().step(x, memory, g, tick)
        moved, memory = self.advance(x, memory, g, tick)
        now = self._now(x, tick.count)

        def stride(leaf: Array, remembered: Any) -> Array:
            rule, t = now[real_dtype(leaf)]
            return like(leaf, jnp.broadcast_to(rule.stride(remembered, t), as_real(leaf).shape))

        if self.even:
            rule, t = now[real_dtype(x)]
            return tick.term.prox(moved, rule.stride(None, t)), memory
        strides = map(stride, jax.tree.leaves(x), _scattered(x, memory))
        return tick.term.prox(moved, jax.tree.unflatten(jax.tree.structure(x), strides)), memory

    def check_term(self, term: Term) -> None:
        if not self._strides:
            super().check_term(term)
        elif not (self.even or term.properties.weighted):
            raise ValueError(
                f"{type(self).__name__} cannot be combined with {term.name}, which takes one step size for all "
                "entries: the pair would settle away from the optimum. Use GradientDescent, Momentum or FastGradient."
            )

    def _now(self, x: PyTree, count: Array) -> dict[Any, tuple[Self, Array]]:
        dtypes = dict.fromkeys(map(real_dtype, jax.tree.leaves(x)))
        return {dtype: (self.at(count, dtype), counted(count).astype(dtype)) for dtype in dtypes}


def _gathered(x: PyTree, memories: list[Any]) -> PyTree:
    """Each leaf's memory as one memory of trees: a pair of trees, not a tree of pairs, which jit would pay for."""
    if not memories:
        return ()
    inner: Any = jax.tree.structure(memories[0])
    outer: Any = jax.tree.structure(x)
    return inner.unflatten(map(outer.unflatten, zip(*map(inner.flatten_up_to, memories))))


def _scattered(x: PyTree, memory: PyTree) -> list[Any]:
    """Undoes `_gathered`."""
    outer: Any = jax.tree.structure(x)
    trees, inner = jax.tree.flatten(memory, is_leaf=lambda node: jax.tree.structure(node) == outer)
    if any(jax.tree.structure(tree) != outer for tree in trees):
        raise ValueError(f"The state was made for parameters of another structure than {outer}. Call init again.")
    columns = list(map(jax.tree.leaves, trees))
    return [jax.tree.unflatten(inner, [column[i] for column in columns]) for i in range(outer.num_leaves)]


def _type(leaf: Array) -> str:
    return f"{jnp.result_type(leaf)}{list(jnp.shape(leaf))}"


def as_real(leaf: Array) -> Array:
    return jnp.stack([leaf.real, leaf.imag]) if jnp.iscomplexobj(leaf) else leaf


def like(leaf: Array, real: Array) -> Array:
    """Undoes `as_real`."""
    return jax.lax.complex(*real) if jnp.iscomplexobj(leaf) else real
