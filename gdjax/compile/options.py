"""The compiler options that every program of gdjax gets."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax

from gdjax.compile.accelerator import at_full_precision
from gdjax.compile.cpu.rewrites import in_program
from gdjax.core.unstable import eval_jaxpr, is_tracing

LIBRARY_FUSIONS = "xla_cpu_experimental_ynn_fusion_type"
# XLA's CPU backend hands large reductions to YNNPACK, which gets some wrong. This leaves it lone products and
# convolutions. LIBRARY_FUSION_TYPE_DOT would not do: it also takes the sums that follow a product.
COMPILER_OPTIONS: dict[str, Any] = {
    LIBRARY_FUSIONS: "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT,LIBRARY_FUSION_TYPE_INDIVIDUAL_CONVOLUTION"
}


def for_backend(jaxpr: Any, backend: str, rewrites: Collection[str] = (), noisy: bool = False) -> Any:
    """A finished program with the changes that its backend needs. A `noisy` run has no use for precise products."""
    if backend == "cpu":
        return in_program(jaxpr, rewrites)
    return jaxpr if noisy else at_full_precision(jaxpr)


def jit(function: Callable[..., Any], **settings: Any) -> Callable[..., Any]:
    """`jax.jit` with `COMPILER_OPTIONS` and no factorization that could deadlock.

    Inside another trace it is plain `jax.jit`, and the outermost one decides.
    """

    @functools.wraps(function)
    def rewritten(*args: Any, **kwargs: Any) -> Any:
        closed, shapes = jax.make_jaxpr(lambda: function(*args, **kwargs), return_shape=True)()
        closed = for_backend(closed, jax.default_backend())
        return jax.tree.structure(shapes).unflatten(eval_jaxpr(closed))

    outermost, nested = jax.jit(rewritten, compiler_options=COMPILER_OPTIONS, **settings), jax.jit(function, **settings)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (nested if is_tracing() else outermost)(*args, **kwargs)

    return call
