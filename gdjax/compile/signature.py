"""What is known of a job from its shapes alone, cached so that an equivalent job compiles nothing."""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.compile.cache import cached
from gdjax.compile.cost import Cost
from gdjax.compile.cpu.flipping import suits_flipping
from gdjax.core.partition import Static
from gdjax.core.tracing import Code, closed_fingerprint, is_traced, primitives
from gdjax.core.unstable import opened
from gdjax.data.chunks import rows_of
from gdjax.data.source import whole
from gdjax.pytree import Column, PyTree, is_key, tree_bytes
from gdjax.rules.selection import has_user_code
from gdjax.run.history import record_shapes
from gdjax.run.job import Job
from gdjax.run.objective import batch_name
from gdjax.run.optimality.verification import unverified
from gdjax.run.problem import Origin, Problem
from gdjax.run.step import begin, dry_step

MOST_DERIVATIVES = 32  # about the most Hessian products that one step takes
GRADIENT_PASSES = 3  # a loss with its gradient costs about this many evaluations of the loss


class Varies(enum.Enum):
    NEVER = enum.auto()
    BY_COHORT = enum.auto()
    BY_RUN = enum.auto()


class LeafSpec(NamedTuple):
    """The shape and dtype of a leaf of a problem or an origin, for one run. A typed PRNG key is held as raw data."""

    shape: tuple[int, ...]
    dtype: np.dtype
    key_impl: Any
    varies: Varies

    @property
    def like(self) -> jax.ShapeDtypeStruct:
        raw = jax.ShapeDtypeStruct(self.shape, self.dtype)
        return raw if self.key_impl is None else jax.eval_shape(self.restored, raw)

    def restored(self, array: Any) -> Any:
        return array if self.key_impl is None else jax.random.wrap_key_data(array, impl=self.key_impl)


def kept(method: Callable[[Signature], Any]) -> Any:
    """A property that later calls reuse, so its value must hold no function or array of the user's."""

    def get(signature: Signature) -> Any:
        if method not in signature.kept:
            signature.kept[method] = method(signature)
        return signature.kept[method]

    return property(get, doc=method.__doc__)


class Signature:
    """A job's functions and shapes. Only `kept` is shared between calls, so each call traces its own functions."""

    def __init__(self, treedef: Any, slots: tuple[LeafSpec, ...]) -> None:
        self.treedef, self.slots = treedef, slots
        self.kept: dict[Hashable, Any] = {}

    def abstractly(self, function: Callable[[Problem, Origin], PyTree]) -> Any:
        """The trace of `function` for one run."""

        def flat(*arrays: Any) -> PyTree:
            return function(*self.treedef.unflatten(map(LeafSpec.restored, self.slots, arrays)))

        return jax.make_jaxpr(flat, return_shape=True)(*(jax.ShapeDtypeStruct(*slot[:2]) for slot in self.slots))

    @functools.cached_property
    def problem(self) -> Problem:
        return self.treedef.unflatten(self._leaf_shapes)[0]

    @kept
    def _leaf_shapes(self) -> list[jax.ShapeDtypeStruct]:
        return [slot.like for slot in self.slots]

    @functools.cached_property
    def data(self) -> PyTree:
        return whole(self.problem.data)

    @kept
    def run(self) -> Any:
        return self.abstractly(begin)[1]

    @kept
    def verification(self) -> Any:
        return self.abstractly(lambda problem, origin: unverified(problem, begin(problem, origin)))[1]

    @kept
    def state_bytes(self) -> int:
        return tree_bytes(self.run)

    @kept
    def cohort_bytes(self) -> int:
        return tree_bytes([jax.ShapeDtypeStruct(*slot[:2]) for slot in self.slots if slot.varies == Varies.BY_COHORT])

    @kept
    def record_bytes(self) -> int:
        return tree_bytes(record_shapes(self.problem, self.run))

    @kept
    def batch_bytes(self) -> int:
        sampler = self.problem.config.sampler
        return tree_bytes(self.data) // rows_of(self.data) * sampler.batch_size if sampler else 0

    @kept
    def pass_scratch(self) -> int:
        """The bytes that one run needs for the largest call of its loss or of a metric."""
        jaxprs = [node.code.jaxpr for node in jax.tree.leaves(self.problem, is_leaf=is_traced) if is_traced(node)]
        return max(Cost().add(jaxpr, [True] * len(jaxpr.invars)).scratch for jaxpr in jaxprs)

    @kept
    def costs(self) -> tuple[Cost, Cost]:
        """The cost of a step when the runs of a tile share their batch, and when each has its own."""
        code, calls = self._step_loss
        first, count = len(jax.tree.leaves((self.run.x, self.run.buffers))), len(jax.tree.leaves(self.data))
        shared = code.flags(code.arguments[:first] + code.arguments[first + count :])
        traits, parameters = self.problem.rule.traits, sum(leaf.size for leaf in jax.tree.leaves(self.run.x))
        # A search with an evaluation of its own takes a derivative along each parameter.
        gradients = min(1 + parameters, MOST_DERIVATIVES) if traits.searches and traits.evaluations > 1 else 0
        times = GRADIENT_PASSES * calls * max(gradients, traits.evaluations)
        return Cost().add(code.jaxpr, shared, times), Cost().add(code.jaxpr, code.flags(code.arguments), times)

    @kept
    def pass_cost(self) -> Cost:
        """The cost of the loss over all the data, in chunks, and of reading that data."""
        rows = rows_of(self.data)
        chunk = min(rows, self.problem.config.pass_chunk or rows)
        jaxpr = (self.problem.reported_loss or self.problem.loss).code(self.data, chunk).jaxpr
        reading = Cost(collections.Counter(bytes_read=tree_bytes(self.data)))
        return reading.add(jaxpr, [True] * len(jaxpr.invars), rows // chunk)

    @kept
    def flips(self) -> bool:
        """Whether a step is quicker with its matrices transposed.

        With a line search or a loop over chunks it is not.
        """
        (code, calls), leaves = self._step_loss, jax.tree.leaves(self.run.x)
        matrices = [var for var, leaf in zip(code.arguments, leaves) if leaf.ndim == 2]
        shapes = {leaf.shape for leaf in jax.tree.leaves(self.run) if leaf.ndim == 2}
        alike = shapes == {var.aval.shape for var in matrices}
        return alike and calls == 1 and suits_flipping(code.jaxpr, code.flags(matrices))

    @property
    def calls_back(self) -> bool:
        return any("callback" in name or name == "ffi_call" for name in self.user_primitives)

    @property
    def irregular(self) -> bool:
        """Whether the time of a step or a pass depends on more than shapes."""
        return self.calls_back or not self.user_primitives.isdisjoint({"while", "cond"})

    @kept
    def user_primitives(self) -> frozenset[str]:
        """The operations in the user's functions, custom derivatives included."""
        problem = self.problem
        nodes = jax.tree.leaves(problem, is_leaf=is_traced)
        traces = [each for node in nodes if is_traced(node) for each in (node, node.gradient) if each]
        names = frozenset().union(*(traced.code.primitives for traced in traces))
        if not has_user_code((problem.rule, problem.stop)):
            return names
        return names | primitives(opened(rule_trace(self)[0])) - {"cond"}  # the default stop has one of its own

    @functools.cached_property
    def _step_loss(self) -> tuple[Code, int]:
        """The loss that a step calls, and how many times."""
        config = self.problem.config
        rows = 1 if self.data is None else config.sampler.batch_size if config.sampler else rows_of(self.data)
        at_once = min(rows, config.chunk or rows)
        return self.problem.loss.traces[batch_name(self.data, at_once)].code, -(-rows // at_once)


def new_signature(job: Job) -> tuple[Signature, list[Any]]:
    """A new signature for the job, and the leaves that its `LeafSpec`s describe."""
    leaves, treedef = jax.tree.flatten((job.problem, job.origin))
    pairs = [_with_spec(leaf, job.cohort_dims) for leaf in leaves]
    return Signature(treedef, tuple(slot for slot, _ in pairs)), [leaf for _, leaf in pairs]


def signature_of(job: Job) -> tuple[Signature, list[Any]]:
    """Like `new_signature`, but it shares what was cached for earlier equivalent jobs."""
    signature, leaves = new_signature(job)
    problem, rule = job.problem, None
    if has_user_code((problem.rule, problem.stop)):
        problem, rule = problem.replace(rule=None, stop=()), rule_fingerprint(signature)
    signature.kept = cached((_structure(problem, job.origin), rule, signature.slots), dict)
    return signature, leaves


def _structure(problem: Problem, origin: Origin) -> Hashable:
    """The treedef of both, without the user's functions, which reach a program only through what was traced."""
    partition = problem.config.partition
    if any(isinstance(role, Static) for role in partition.roles):
        roles = tuple(Static(None) if isinstance(role, Static) else role for role in partition.roles)
        config = dataclasses.replace(problem.config, partition=dataclasses.replace(partition, roles=roles))
        problem = problem.replace(config=config)
    nodes, treedef = jax.tree.flatten((problem, origin), is_leaf=is_traced)
    return treedef, tuple(node.fingerprint if is_traced(node) else None for node in nodes)


def rule_fingerprint(signature: Signature) -> Hashable:
    """A fingerprint of what the rule and the criteria compute."""
    closed, shapes = rule_trace(signature)
    return closed_fingerprint(closed), jax.tree.structure(shapes), signature.problem.rule.traits[:3]


def rule_trace(signature: Signature) -> Any:
    return signature.abstractly(lambda problem, origin: dry_step(problem, begin(problem, origin)))


def _with_spec(leaf: Any, cohort_dims: list[str]) -> tuple[LeafSpec, Any]:
    if isinstance(leaf, Column):
        slot, values = _with_spec(leaf.values, [])
        varies = Varies.BY_COHORT if leaf.dim in cohort_dims else Varies.BY_RUN
        return slot._replace(shape=slot.shape[1:], varies=varies), leaf.converted(lambda _: np.asarray(values))
    impl = None
    if not isinstance(leaf, jax.Array):
        leaf = np.asarray(leaf)
        leaf = leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype), copy=False)
    elif is_key(leaf):
        leaf, impl = jax.random.key_data(leaf), jax.random.key_impl(leaf)
    return LeafSpec(leaf.shape, leaf.dtype, impl, Varies.NEVER), leaf
