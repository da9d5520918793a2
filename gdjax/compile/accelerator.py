"""What a program needs on a GPU or a TPU to give the answers that it gives on a CPU."""

from __future__ import annotations

from typing import Any

from jax import lax

from gdjax.core.jaxpr import with_equations

# By default XLA picks among kernels by timing them, and adds a scatter's updates in whatever order they come.
OPTIONS: dict[str, dict[str, Any]] = {"gpu": {"xla_gpu_deterministic_ops": True}}


def at_full_precision(jaxpr: Any) -> Any:
    """The jaxpr with every bit used in the products whose precision the user has not chosen.

    An accelerator rounds their float32 factors to TF32 or bfloat16, which a line search or the default stop would take
    for a loss that cannot fall any further.
    """

    def precise(eqn: Any, _: Any) -> Any:
        if eqn.primitive.name not in ("dot_general", "conv_general_dilated") or eqn.params["precision"] is not None:
            return eqn
        return eqn.replace(params=eqn.params | {"precision": (lax.Precision.HIGHEST,) * 2})

    return with_equations(jaxpr, precise)
