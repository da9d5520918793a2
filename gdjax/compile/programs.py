"""Compiles the stages of a run for a tile set."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax.compile import accelerator
from gdjax.compile.cpu import rewrites
from gdjax.compile.cpu.flipping import Flipped, flipping, is_flipped, unflip
from gdjax.compile.cpu.kernel import compiler_options, fuse, wrapper_options
from gdjax.compile.cpu.runs_last import Lanes, is_lanes, lift, runs_last
from gdjax.compile.executables import Executables, OnDemand, Source
from gdjax.compile.hardware import threads
from gdjax.compile.options import for_backend
from gdjax.compile.plan import Plan
from gdjax.compile.signature import LeafSpec, Signature, Varies
from gdjax.compile.stages import BEGIN, Controls, Stacked, Stage, Tile
from gdjax.core.tracing import Code, is_traced
from gdjax.core.unstable import opened
from gdjax.data.source import Streamed
from gdjax.pytree import PyTree
from gdjax.run.loop import Loop
from gdjax.run.problem import Problem

RECORD_BYTES = 2**19  # of history, that one call may return


class Arguments(NamedTuple):
    """What every program takes."""

    given: list[Any]  # the job's leaves
    state: list[Any]  # the runs' leaves
    controls: Any
    block: PyTree = None
    totals: PyTree = None
    verification: PyTree = None


@dataclasses.dataclass
class Kept:
    """What later calls reuse of one plan's programs. The timings size calls and rounds, and change no result."""

    executables: Executables = dataclasses.field(default_factory=Executables)
    shapes: dict[Stage, PyTree] = dataclasses.field(default_factory=dict)
    tile_step_seconds: float | None = None
    allowance: tuple[float, float] = 1.0, 1.0  # the steps and passes of tiles that one call may make


class Programs:
    """The compiled stages of one group under one plan."""

    def __init__(self, signature: Signature, plan: Plan) -> None:
        self.signature, self.plan = signature, plan
        self.kept: Kept = signature.kept.get(plan) or signature.kept.setdefault(plan, Kept())
        self._futures: dict[Hashable, Future[Any]] = {}
        self._sources: dict[Stage, Source] = {}  # so that one trace serves every device
        self._kernels: set[Stage] = set()  # the stages whose loop became one kernel
        self._rewritten: dict[int, Any] = {}
        point = signature.record_bytes
        self.marks = int(np.clip(RECORD_BYTES // (point * plan.tiles * plan.width), 1, 256)) if point else 0

    def by_tile(self, slot: LeafSpec) -> bool:
        return self.plan.shares and slot.varies == Varies.BY_COHORT

    def packed(self, controls: Controls) -> np.ndarray:
        array = np.zeros(4 + self.marks, np.int32)
        array[:4], array[4 : 4 + len(controls.marks)] = controls[:4], controls.marks
        return array

    def compile(self, stage: Stage, device: Any) -> Future[Any]:
        """Starts compiling. Without a device the arguments are sharded, and compiling waits until they are seen."""
        if device is None:
            if stage not in self.kept.shapes:
                self._trace(stage, self._arguments(stage, None))
            return threads().submit(lambda: None)

        def source() -> Source:
            arguments = self._arguments(stage, device)
            if stage not in self._sources:
                self._sources[stage] = self._trace(stage, arguments)
            return self._sources[stage]._replace(argument=arguments)

        return self._future((stage, device), source)

    def call(self, stage: Stage, device: Any, arguments: Arguments) -> PyTree:
        if device is not None:
            return self.compile(stage, device).result()(arguments)
        shardings = tuple(getattr(leaf, "sharding", None) for leaf in jax.tree.leaves(arguments))
        return self._future((stage, shardings), lambda: self._trace(stage, arguments)).result()(arguments)

    @property
    def on_demand(self) -> bool:
        """Whether there was no room to keep some program, so that coming back to it may mean compiling it again."""
        return any(
            future.done() and isinstance(future.result().compiled, OnDemand) for future in self._futures.values()
        )

    def shapes(self, stage: Stage) -> PyTree:
        """The shapes of a compiled stage's outputs, for one run."""
        return self.kept.shapes[stage]

    def _future(self, key: Hashable, source: Callable[[], Source]) -> Future[Any]:
        if key not in self._futures:
            self._futures[key] = self.kept.executables.get(key, source, threads())
        return self._futures[key]

    def _trace(self, stage: Stage, arguments: Arguments) -> Source:
        plan, problem = self.plan, self.signature.problem
        traced = jax.jit(functools.partial(self._tile_set, stage)).trace(arguments)
        skipped = len(plan.leading())
        shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[skipped:], a.dtype), traced.out_info)
        self.kept.shapes[stage] = shapes
        closed = for_backend(traced.jaxpr, plan.backend, plan.rewrites, problem.config.noisy and not problem.verifies)
        return Source(closed, arguments, jax.tree.structure(shapes), self._options(stage, closed))

    def _options(self, stage: Stage, closed: Any) -> dict[str, Any]:
        plan, problem = self.plan, self.signature.problem
        if plan.backend != "cpu":
            return accelerator.OPTIONS.get(plan.backend, {})
        light = stage == BEGIN or (stage.totals is not None and problem.val_data is None)
        light |= stage.verifies and stage.block is None and plan.width == 1
        options = compiler_options(plan, opened(closed), hot=not light)
        return options | wrapper_options() if stage in self._kernels and not _may_measure(problem) else options

    def blank_feed(self, stage: Stage) -> tuple[PyTree, PyTree]:
        """A block and totals of zeros, for a call that reads neither."""
        arguments = self._arguments(stage, None)
        return jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), (arguments.block, arguments.totals))

    def blank_verification(self) -> PyTree:
        leading = self.plan.leading()
        return jax.tree.map(lambda like: np.zeros((*leading, *like.shape), like.dtype), self.signature.verification)

    def _arguments(self, stage: Stage, device: Any) -> Arguments:
        sharding = device and jax.sharding.make_single_device_sharding(device)

        def shaped(tree: PyTree, leading: tuple[int, ...] = (), skipped: int = 0) -> PyTree:
            def one(like: Any) -> jax.ShapeDtypeStruct:
                return jax.ShapeDtypeStruct((*leading, *like.shape[skipped:]), like.dtype, sharding=sharding)

            return jax.tree.map(one, tree, is_leaf=lambda node: isinstance(node, LeafSpec))

        signature, leading = self.signature, self.plan.leading
        return Arguments(
            [
                shaped(slot, () if slot.varies == Varies.NEVER else leading(self.by_tile(slot)))
                for slot in signature.slots
            ],
            [] if stage == BEGIN else shaped(jax.tree.leaves(signature.run), leading()),
            shaped(self.packed(Controls(0))),
            stage.block and shaped(signature.data, stage.block, skipped=1),
            stage.totals and shaped(self.shapes(stage.totals), leading()),
            shaped(signature.verification, leading()) if stage.verifies else None,
        )

    def _rewrite(self, node: Any) -> Any:
        if not is_traced(node):
            return node
        if id(code := node.code) not in self._rewritten:
            jaxpr = rewrites.in_loss(code.jaxpr, self.plan.rewrites, self.plan.writes_out)
            self._rewritten[id(code)] = code if jaxpr is code.jaxpr else Code(jaxpr, code.out_tree)
        return node.replace(code=self._rewritten[id(code)])

    def _tile_set(self, stage: Stage, arguments: Arguments) -> PyTree:
        if self.plan.tiles == 1:
            return self._tile(stage, arguments)
        tile = jax.jit(functools.partial(self._tile, stage))

        def picked(index: Any) -> Arguments:
            def pick(array: Array) -> Array:
                return lax.dynamic_index_in_dim(array, index, keepdims=False, allow_negative_indices=False)

            given = [
                a if slot.varies == Varies.NEVER else pick(a) for a, slot in zip(arguments.given, self.signature.slots)
            ]
            own = {name: getattr(arguments, name) for name in ("state", "totals", "verification")}
            return arguments._replace(given=given, **jax.tree.map(pick, own))

        def next_tile(index: Array, outputs: PyTree) -> PyTree:
            put = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0, allow_negative_indices=False)
            return jax.tree.map(put, outputs, tile(picked(index)))

        shapes = tile.eval_shape(picked(np.int32(0)))
        blank = jax.tree.map(lambda like: lax.full((self.plan.tiles, *like.shape), 0, like.dtype), shapes)
        return lax.fori_loop(np.int32(0), arguments.controls[0], next_tile, blank)

    def _tile(self, stage: Stage, arguments: Arguments) -> PyTree:
        plan, signature = self.plan, self.signature

        def lanes(array: Array) -> Any:
            return array if plan.width == 1 else Lanes(runs_last(array) if plan.axis else array)

        def stored(array: Array) -> Any:
            is_matrix = array.ndim == 2 + (plan.width > 1)
            return Flipped(lanes(array.mT)) if plan.flipped and is_matrix else lanes(array)

        def leaf(slot: LeafSpec, array: Array) -> Any:
            shared = slot.varies == Varies.NEVER or self.by_tile(slot)
            return slot.restored(array) if shared else lanes(slot.restored(array))

        def runs_first(node: Any, run_axis: int = 0) -> PyTree:
            if isinstance(node, Stacked):
                return jax.tree.map(lambda lanes: runs_first(lanes, 1), node.records, is_leaf=is_lanes)
            return jnp.moveaxis(node.array, plan.axis or run_axis, 0) if is_lanes(node) else node

        given, state, numbers, block, totals, verification = arguments
        problem, origin = signature.treedef.unflatten(map(leaf, signature.slots, given))
        if plan.backend == "cpu":
            losses = {name: getattr(problem, name) for name in ("loss", "reported_loss", "metrics")}
            problem = problem.replace(**jax.tree.map(self._rewrite, losses, is_leaf=is_traced))
        if block is not None or totals is not None:
            fed = Streamed.like(problem.data).replace(block=block, totals=jax.tree.map(lanes, totals))
            problem = problem.replace(data=fed)
        run = jax.tree.structure(signature.run).unflatten(map(stored, state)) if state else None
        fusing = functools.partial(fuse, plan=plan, fused=lambda: self._kernels.add(stage))
        wrappers = (lambda function: lift(flipping(function), plan.axis), fusing)
        loop = Loop(problem, *wrappers, plan.gathered, plan.rows_ahead, plan.burst, resumable=True)
        controls = Controls(numbers[0], numbers[1], numbers[2], numbers[3], numbers[4:])
        tile = Tile(loop, origin, run, controls, jax.tree.map(stored, verification), lanes(jnp.zeros(plan.width, bool)))
        outputs = stage.function(tile, *stage.options)
        outputs = jax.tree.map(runs_first, outputs, is_leaf=lambda node: isinstance(node, Lanes | Stacked))
        return jax.tree.map(unflip, outputs, is_leaf=is_flipped)


def _may_measure(problem: Problem) -> bool:
    """Whether passes may be made between steps. `rerun` may record more, and must get the same compiler options."""
    config = problem.config
    return (
        config.check_every > 1
        or len(config.signs) > 1
        or problem.rule.traits.looks_ahead
        or bool(problem.reported_loss)
    )
