"""The compiler options that every program of gdjax gets."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax

from gdjax.compile.cpu.rewrites import in_program
from gdjax.core.unstable import eval_jaxpr, is_tracing

LIBRARY_FUSIONS = "xla_cpu_experimental_ynn_fusion_type"
# XLA's CPU backend hands large reductions to YNNPACK, which gets some wrong. This leaves it lone products and
# convolutions. LIBRARY_FUSION_TYPE_DOT would not do: it also takes the sums that follow a product.
COMPILER_OPTIONS: dict[str, Any] = {
    LIBRARY_FUSIONS: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
}


def jit(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """`jax.jit` with `COMPILER_OPTIONS` and no factorization that could deadlock.

    Inside another trace it is plain `jax.jit`, and the outermost one decides.
    """

    @functools.wraps(function)
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        closed, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        closed = in_program(closed) if jax.default_backend() == "cpu" else closed
        return jax.tree.structure(shapes).unflatten(eval_jaxpr(closed))

    outermost, nested = jax.jit(rewritten, compiler_options=COMPILER_OPTIONS, **settings), jax.jit(function, **settings)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (nested if is_tracing() else outermost)(*args, **kwargs)

    return call
