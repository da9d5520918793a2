"""What JAX's primitives do with the axes of their operands. A new primitive is taught to the split here."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from gdjax.core.jaxpr import ELEMENTWISE
from gdjax.core.tracing import closed_fingerprint


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Operations that treat each position along an axis alike, and apart from the others, unless a parameter names it.
POINTWISE = ELEMENTWISE | _names(
    "bessel_i0e bessel_i1e bitcast_convert_type broadcast_in_dim clz device_put dynamic_slice dynamic_update_slice "
    "igamma igamma_grad_a igammac le_to lt_to name optimization_barrier polygamma population_count random_bits "
    "random_clone random_fold_in random_gamma random_seed random_split random_unwrap random_wrap "
    "polynomial regularized_incomplete_beta reshape reshard sharding_constraint squeeze stack tile transpose zeta"
)
AXES_PARAMETER = {
    **dict.fromkeys(_names("argmax argmin reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum"), "axes"),
    **dict.fromkeys(_names("cumlogsumexp cummax cummin cumprod cumsum split top_k unstack"), "axis"),
    **dict.fromkeys(_names("concatenate sort"), "dimension"),
    **dict.fromkeys(_names("reduce rev"), "dimensions"),
}
ON_MATRICES = _names("cholesky eig eigh geqrf householder_product lu qr svd")
# The operands in which an operation is jointly linear.
LINEAR = {
    **dict.fromkeys(
        _names(
            "add add_any broadcast_in_dim concatenate convert_element_type copy cumsum name neg pad reduce_sum "
            "reshape rev slice split squeeze stack stop_gradient sub transpose unstack"
        ),
        slice(None),
    ),
    "select_n": slice(1, None),
    "dynamic_slice": slice(1),
    "dynamic_update_slice": slice(2),
    "scatter-add": slice(0, 3, 2),
}
PRODUCTS = _names("conv_general_dilated dot_general mul")
CALLED = {
    **dict.fromkeys(_names("checkpoint jit remat2"), "jaxpr"),
    **dict.fromkeys(_names("closed_call custom_jvp_call custom_vjp_call"), "call_jaxpr"),
}
# Parameters that only repeat the shapes, which are checked by themselves.
SHAPE_PARAMETERS = _names("limit_indices new_sizes reps shape sharding slice_sizes")


def same_parameters(eqn: Any, other: Any) -> bool:
    """Whether two equations differ in nothing but their shapes."""

    def comparable(value: Any) -> Any:
        if hasattr(value, "eqns"):
            return closed_fingerprint(value)
        return None if callable(value) else repr(value)  # NaN differs from itself

    names = eqn.params.keys() - SHAPE_PARAMETERS
    return all(comparable(eqn.params[name]) == comparable(other.params[name]) for name in names)


def is_uniform(eqn: Any, axis: int) -> bool:
    """Whether an operation that makes a row axis out of none treats every position along it alike."""
    if eqn.primitive.name == "tile":
        return eqn.invars[0].aval.shape[axis] == 1
    return eqn.primitive.name in ("broadcast_in_dim", "iota", "random_bits", "random_split")


def mixed_axes(eqn: Any, place: int) -> Collection[int] | None:
    """The axes of an operand along which the operation moves or combines entries, if they are known."""
    name, params, axes = eqn.primitive.name, eqn.params, range(eqn.invars[place].aval.ndim)
    if name in POINTWISE or name == "slice":  # a slice that keeps an axis's length keeps all of it
        return ()
    if name in AXES_PARAMETER:
        return [axes[axis] for axis in np.ravel(params[AXES_PARAMETER[name]]).astype(int)]
    if name == "dot_general":
        return params["dimension_numbers"][0][place]
    if name == "conv_general_dilated" and place == 0 and params["batch_group_count"] == 1:
        return params["dimension_numbers"].lhs_spec[1:]
    if name == "pad":
        return [axis for axis in axes if any(params["padding_config"][axis])]
    if name.startswith("reduce_window"):
        sizes = [params[key] for key in ("window_dimensions", "window_strides", "base_dilation")]
        return [axis for axis in axes if any(params["padding"][axis]) or any(size[axis] != 1 for size in sizes)]
    if name == "fft":
        return axes[-len(params["fft_lengths"]) :]
    if name == "triangular_solve" and place == 1:
        return [axes[-2 if params["left_side"] else -1]]
    if name == "lu_pivots_to_permutation":
        return axes[-1:]
    if name in ON_MATRICES or name == "triangular_solve":
        return axes[-2:]
    return None
