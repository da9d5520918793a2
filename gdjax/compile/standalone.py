"""Compiles a function that is no stage of a run, such as those of `minima` and `analysis`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax

from gdjax.compile.cache import cached
from gdjax.compile.cpu.kernel import wrapper_options
from gdjax.compile.executables import Executables, Source
from gdjax.compile.hardware import threads
from gdjax.compile.options import COMPILER_OPTIONS, for_backend
from gdjax.core.tracing import Code, trace
from gdjax.core.unstable import eval_jaxpr
from gdjax.pytree import PyTree


def compiled(function: Callable[..., PyTree], *like: PyTree) -> Callable[..., PyTree]:
    """`function` for arguments like these. It is traced anew, and an earlier program is found by what it computes."""
    leaves, treedef = jax.tree.flatten(like)  # JAX would keep the tree, and so the user's functions in it
    traced = trace(lambda *leaves: function(*treedef.unflatten(leaves)), *leaves)
    consts = jax.device_put(traced.consts)
    arrays = [*consts, *leaves]
    outputs = jax.tree.structure([0] * traced.code.out_tree.num_leaves)  # its own tree may hold the user's functions

    def source() -> Source:
        closed: Any = jax.make_jaxpr(lambda arrays: eval_jaxpr(traced.code.jaxpr, *arrays))(arrays)
        closed = for_backend(closed, jax.default_backend())
        return Source(closed, arrays, outputs, COMPILER_OPTIONS | wrapper_options())  # quicker to compile

    executables = cached(Code(traced.code.jaxpr, outputs).fingerprint, Executables)
    types = tuple((jax.typeof(array), getattr(array, "sharding", None)) for array in arrays)
    program = executables.get(types, source, threads()).result()
    return lambda *arguments: traced.code.out_tree.unflatten(program([*consts, *jax.tree.leaves(arguments)]))
