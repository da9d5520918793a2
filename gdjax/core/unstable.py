"""Every interface of JAX that carries no promise of stability. A new JAX should need changes here and nowhere else."""

from __future__ import annotations

from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache
from jax.experimental.multihost_utils import live_devices, process_allgather
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, find_top_trace, jaxprs_in_params

__all__ = ["ClosedJaxpr", "Jaxpr", "Literal", "jaxprs_in_params", "live_devices", "process_allgather"]


def is_tracing() -> bool:
    """Whether the caller is inside the user's jit, vmap or grad."""
    return type(find_top_trace(())).__name__ != "EvalTrace"


def opened(closed: Any) -> Any:
    """The jaxpr of a closed jaxpr. From JAX 0.12 the two are one class."""
    return closed if isinstance(closed, Jaxpr) else closed.jaxpr


def eval_jaxpr(closed: Any, *arrays: Any, consts: Any = None) -> list[Any]:
    """Evaluates a jaxpr, with its own constants unless others are given."""
    return jax.core.eval_jaxpr(opened(closed), getattr(closed, "consts", ()) if consts is None else consts, *arrays)


def bound(eqn: Any, *arrays: Any, **changes: Any) -> list[Any]:
    """The equation's own operation on these arrays, with some of its parameters changed."""
    outputs = eqn.primitive.bind(*arrays, **eqn.primitive.get_bind_params(eqn.params | changes))
    return outputs if eqn.primitive.multiple_results else [outputs]


def reopen_compilation_cache() -> None:
    """JAX reads the settings of its persistent cache once, when it first compiles. This has it read them again."""
    compilation_cache.reset_cache()


def as_one_kernel(output: Any) -> Any:
    """Has XLA's CPU backend emit the jitted call that made `output` as one kernel."""
    return set_xla_metadata(output, xla_cpu_small_call="true", inlineable="false")
