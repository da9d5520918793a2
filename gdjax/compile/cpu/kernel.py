"""CPU compiler settings, given to one program at a time and never set globally."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from gdjax.compile.options import LIBRARY_FUSIONS
from gdjax.compile.plan import Plan
from gdjax.core.jaxpr import ALONG_AXES, CALLS, CONTROL, ELEMENTWISE, REARRANGING, TRANSCENDENTAL, is_plain_product
from gdjax.core.tracing import equations
from gdjax.core.unstable import as_one_kernel, eval_jaxpr, opened
from gdjax.pytree import PyTree

TUNED = {
    "xla_cpu_enable_platform_dependent_math": False,  # its rsqrt runs one number at a time
    "xla_cpu_copy_insertion_use_region_analysis": True,  # avoids copying the optimizer state at each step
}
# With this order a step's operations are not handed to threads that must first wake. Leave xla_cpu_multi_thread_eigen
# on: without it XLA emits small products itself, and LLVM exhausts memory on some, such as 16 x 30 by 30 x 4.
ONE_CORE = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
PRODUCTS = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"  # Eigen's convolutions are quicker than this library's
LEVEL, NEW_EMITTERS = "xla_backend_optimization_level", "xla_cpu_use_fusion_emitters"
KERNEL_SIZE = 3000  # operations; a larger kernel takes too long to compile
KERNEL_OPERATIONS = ELEMENTWISE | ALONG_AXES | REARRANGING | CALLS | CONTROL


def compiler_options(plan: Plan, jaxpr: Any, hot: bool = True) -> dict[str, Any]:
    """XLA's options for a program. One that is not `hot` does little of the work, so it is set to compile quickly."""
    # Where library routines do the work, LLVM's costly passes gain nothing.
    libraries = {LIBRARY_FUSIONS: PRODUCTS, LEVEL: 1} if plan.libraries else {LIBRARY_FUSIONS: ""}
    options: dict[str, Any] = TUNED | libraries | (ONE_CORE if plan.one_core else {})
    if not _may_crash_in_atan(jaxpr):
        options["xla_cpu_prefer_vector_width"] = 512
    return _known(options if hot else options | {LEVEL: 1, NEW_EMITTERS: False})


def wrapper_options() -> dict[str, Any]:
    """XLA's options for a program that only moves arrays to and from its kernel."""
    return _known({NEW_EMITTERS: False})


def fuse(loop: Callable[[PyTree], PyTree], plan: Plan, fused: Callable[[], None]) -> Callable[[PyTree], PyTree]:
    """`loop` as one kernel, if XLA can emit all of it that way. It then calls `fused`.

    Otherwise XLA's runtime dispatches each operation of each step, which costs more than a small step's arithmetic.
    """
    if not plan.fused or plan.libraries:
        return loop

    def whole(carry: PyTree) -> PyTree:
        closed, shapes = jax.make_jaxpr(loop, return_shape=True)(carry)
        given = closed.consts, jax.tree.leaves(carry)
        operations = list(equations(opened(closed)))
        if len(operations) > KERNEL_SIZE or not all(map(_fits_kernel, operations)):
            return jax.tree.structure(shapes).unflatten(eval_jaxpr(closed, *given[1]))

        # XLA aborts on a kernel with an argument that it does not read. Handing back those that the loop does not
        # carry, between barriers that keep them from being dropped, makes it read them all.
        def kernel(consts: list[Any], leaves: list[Any]) -> PyTree:
            consts, leaves = lax.optimization_barrier((consts, leaves))
            return eval_jaxpr(closed, *leaves, consts=consts), consts

        fused()
        (*others, last), consts = jax.jit(kernel)(*given)
        last, _ = lax.optimization_barrier((as_one_kernel(last), consts))
        return jax.tree.structure(shapes).unflatten([*others, last])

    return whole


def _may_crash_in_atan(jaxpr: Any) -> bool:
    """Before JAX 0.12, XLA's arctangent of a 512-bit vector reads a misaligned argument. Other functions call it."""
    if jax.__version_info__ >= (0, 12):
        return False
    return any(
        eqn.primitive.name in ("atan", "atan2", "asin", "acos")
        or (eqn.primitive.name in TRANSCENDENTAL and eqn.outvars[0].aval.dtype.kind == "c")
        for eqn in equations(jaxpr)
    )


def _fits_kernel(eqn: Any) -> bool:
    if eqn.primitive.name == "scatter-add":  # with a single index, XLA makes it a plain update
        return eqn.invars[1].aval.ndim == 1
    if not is_plain_product(eqn):
        return eqn.primitive.name in KERNEL_OPERATIONS
    # Within a kernel only matrix-vector products get a tiled loop.
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    return not batch and (not summed or (len(summed) == 1 and eqn.outvars[0].aval.ndim <= 1))


def _known(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if _accepted(name, value)}


@functools.cache
def _accepted(name: str, value: Any) -> bool:
    """Whether this version of XLA has the option."""
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True
