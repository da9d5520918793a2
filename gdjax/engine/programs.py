"""Compiles the stages of a run for a slab of tiles."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gdjax.engine.blueprint import Blueprint, Slot, Varies
from gdjax.engine.kernel import compiler_options, fuse
from gdjax.engine.lanes import Lanes, is_lanes, lift
from gdjax.engine.plan import Plan
from gdjax.engine.site import threads
from gdjax.pytree import PyTree, tree_bytes
from gdjax.run.loop import Loop
from gdjax.run.outcome import conclude
from gdjax.run.problem import Origin
from gdjax.run.step import Run, begin

RECORD_BYTES = 2**21  # that one call may return


class Controls(NamedTuple):
    """The whole numbers that steer a call. They travel as one array, which costs less than several."""

    tiles: Any  # of the slab that are in use
    clock: Any = -1
    until: Any = 0
    count: Any = 0  # of marks in use
    marks: Any = ()


class Call(NamedTuple):
    """What a stage is given."""

    loop: Loop
    origin: Origin
    run: Run
    controls: Controls
    spread: Any  # a `Lanes` whenever the tile has several runs, even if they are all alike


def beginning(call: Call) -> PyTree:
    return call.loop.lift(lambda problem, origin, _: begin(problem, origin))(
        call.loop.problem, call.origin, call.spread
    )


def advancing(call: Call) -> PyTree:
    """The runs, their records, and the number of steps taken."""
    _, clock, until, count, marks = call.controls
    (run, reached), records = call.loop.advance(call.run, clock, until, marks, count)
    return run, _Stacked(records), reached - clock


def concluding(call: Call) -> PyTree:
    return call.loop.lift(conclude)(call.loop.problem, call.run)


Stage = Callable[[Call], PyTree]


class _Stacked(NamedTuple):
    """Arrays with an axis of marks in front of everything, even of a leading run axis."""

    records: PyTree


class Programs:
    """One blueprint's stages under one plan. Each takes (leaves of the job, leaves of the runs, controls)."""

    def __init__(self, blueprint: Blueprint, plan: Plan) -> None:
        self.blueprint, self.plan = blueprint, plan
        self.tile_step_seconds: float | None = None  # as last measured; it sizes calls, which changes no result
        self._compiled: dict[tuple[Stage, Any], Future[Any]] = {}
        self._jitted: dict[Stage, Any] = {}
        recorded = blueprint.problem.form.recorded
        point = 4 * len(recorded) + tree_bytes(blueprint.run.x) * ("params" in recorded)
        self.marks = int(np.clip(RECORD_BYTES // (point * plan.tiles * plan.width), 1, 256)) if recorded else 0

    @classmethod
    def of(cls, blueprint: Blueprint, plan: Plan) -> Programs:
        return blueprint.programs.get(plan) or blueprint.programs.setdefault(plan, cls(blueprint, plan))

    @functools.cached_property
    def outcome(self) -> PyTree:
        """The shapes of one run's outcome."""
        skipped = len(self.plan.leading())
        shapes = self._jitted[concluding].eval_shape(*self._arguments(concluding, jax.local_devices()[0]))
        return jax.tree.map(lambda like: jax.ShapeDtypeStruct(like.shape[skipped:], like.dtype), shapes)

    def by_tile(self, slot: Slot) -> bool:
        return self.plan.shares and slot.varies == Varies.BY_COHORT

    def packed(self, controls: Controls) -> np.ndarray:
        array = np.zeros(4 + self.marks, np.int32)
        array[:4], array[4 : 4 + len(controls.marks)] = controls[:4], controls.marks
        return array

    def compile(self, stage: Stage, device: Any) -> Future[Any]:
        """Traces in this thread, under the caller's JAX settings, and compiles in another."""
        if (stage, device) not in self._compiled:
            if stage not in self._jitted:
                slab = functools.partial(self._slab, stage)
                self._jitted[stage] = jax.jit(slab, compiler_options=compiler_options(self.plan))
            jitted = self._jitted[stage]
            # Without a device the arguments are sharded, and jit must see them to know how.
            make = (lambda: jitted) if device is None else jitted.lower(*self._arguments(stage, device)).compile
            self._compiled[stage, device] = threads().submit(make)
        return self._compiled[stage, device]

    def _arguments(self, stage: Stage, device: Any) -> tuple[list[Any], list[Any], Any]:
        def shaped(like: Any, leading: tuple[int, ...]) -> jax.ShapeDtypeStruct:
            sharding = jax.sharding.SingleDeviceSharding(device)
            return jax.ShapeDtypeStruct((*leading, *like.shape), like.dtype, sharding=sharding)

        leading = self.plan.leading
        given = [shaped(s, () if s.varies == Varies.NEVER else leading(self.by_tile(s))) for s in self.blueprint.slots]
        state = [] if stage is beginning else [shaped(leaf, leading()) for leaf in jax.tree.leaves(self.blueprint.run)]
        return given, state, shaped(self.packed(Controls(0)), ())

    def _slab(self, stage: Stage, given: list[Array], state: list[Array], controls: Array) -> PyTree:
        if self.plan.tiles == 1:
            return self._tile(stage, given, state, controls)
        tile = jax.jit(functools.partial(self._tile, stage))

        def arguments(index: Any) -> tuple[list[Array], list[Array], Array]:
            pick = functools.partial(
                lax.dynamic_index_in_dim, index=index, keepdims=False, allow_negative_indices=False
            )
            slots = self.blueprint.slots
            return (
                [a if s.varies == Varies.NEVER else pick(a) for a, s in zip(given, slots)],
                [*map(pick, state)],
                controls,
            )

        def next_tile(index: Array, outputs: PyTree) -> PyTree:
            put = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=0, allow_negative_indices=False)
            return jax.tree.map(put, outputs, tile(*arguments(index)))

        shapes = tile.eval_shape(*arguments(np.int32(0)))
        blank = jax.tree.map(lambda like: lax.full((self.plan.tiles, *like.shape), 0, like.dtype), shapes)
        return lax.fori_loop(np.int32(0), controls[0], next_tile, blank)

    def _tile(self, stage: Stage, given: list[Array], state: list[Array], controls: Array) -> PyTree:
        plan, blueprint = self.plan, self.blueprint

        def lanes(array: Array) -> Any:
            return array if plan.width == 1 else Lanes(jnp.moveaxis(array, 0, plan.axis))

        def leaf(slot: Slot, array: Array) -> Any:
            shared = slot.varies == Varies.NEVER or self.by_tile(slot)
            return slot.restored(array) if shared else lanes(slot.restored(array))

        def runs_first(node: Any, run_axis: int = 0) -> PyTree:
            if isinstance(node, _Stacked):
                return jax.tree.map(lambda lanes: runs_first(lanes, 1), node.records, is_leaf=is_lanes)
            return jnp.moveaxis(node.array, plan.axis or run_axis, 0) if is_lanes(node) else node

        problem, origin = blueprint.treedef.unflatten(map(leaf, blueprint.slots, given))
        run = jax.tree.structure(blueprint.run).unflatten(map(lanes, state)) if state else None
        wrappers = (functools.partial(lift, axis=plan.axis), functools.partial(fuse, plan=plan))
        loop = Loop(problem, *wrappers, gathered=plan.gathered, burst=plan.burst)
        spread = lanes(jnp.zeros(plan.width, bool))
        outputs = stage(Call(loop, origin, run, Controls(*(controls[i] for i in range(4)), controls[4:]), spread))
        return jax.tree.map(runs_first, outputs, is_leaf=lambda node: isinstance(node, Lanes | _Stacked))
