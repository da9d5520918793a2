"""Replaces operations by equal ones that XLA runs faster on a CPU. A plan names the rewrites that it uses."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any

import jax

from gdjax.compile.cpu import factorizations, products, reductions, trigonometry, windows
from gdjax.core.jaxpr import with_equations

# Given an equation, a rewrite returns the function of its operands that replaces it, or None.
Rewrite = Callable[[Any], Callable[..., Any] | None]

# These are made in the loss, so that its derivatives follow from the new form.
IN_LOSS: dict[str, Rewrite] = {
    "patches": windows.as_patches,
    "depthwise": windows.as_depthwise_sum,
    "picks": products.as_mask,
}
# These are made in the finished program, where the shapes are those of a tile.
IN_PROGRAM: dict[str, Rewrite] = {
    "reductions": reductions.in_blocks,
    "products": products.as_matrices,
    "convolutions": windows.channels_last,
    "pooling": windows.pooled_by_slices,
    "trigonometry": trigonometry.by_series,
}


def in_loss(jaxpr: Any, names: Collection[str], writes_out: Callable[[Any], bool]) -> Any:
    """`writes_out` picks the products that become a multiply and a sum."""

    def written_out(eqn: Any) -> Callable[..., Any] | None:
        return (lambda *operands: products.multiply_and_sum(eqn, *operands)) if writes_out(eqn) else None

    return _rewritten(jaxpr, [written_out, *(rewrite for name, rewrite in IN_LOSS.items() if name in names)])


def in_program(jaxpr: Any, names: Collection[str] = ()) -> Any:
    """Batches of factorizations are always rewritten, since they could hang."""
    chosen = [rewrite for name, rewrite in IN_PROGRAM.items() if name in names]
    return _rewritten(jaxpr, [factorizations.in_small_batches, *chosen], folds="products" in names)


def _rewritten(jaxpr: Any, rewrites: Iterable[Rewrite], folds: bool = False) -> Any:
    calls: dict[Hashable, Any] = {}  # equal operations share a trace, which is then lowered once

    def change(original: Any, within: Any) -> Any:
        eqn = products.with_its_product(original, within) if folds else original
        replacement = next(filter(None, (rewrite(eqn) for rewrite in rewrites)), None)
        if replacement is None:
            return original
        operands = [var.aval for var in eqn.invars]
        if (key := (eqn.primitive, repr(eqn.params), *operands)) not in calls:
            (calls[key],) = jax.make_jaxpr(jax.jit(replacement))(*operands).eqns
        return calls[key].replace(invars=eqn.invars, outvars=eqn.outvars)

    return with_equations(jaxpr, change)
