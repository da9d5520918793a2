"""Keeps batches of factorizations off XLA's CPU threads.

jaxlib splits a large batch among those threads and blocks one of them until the parts are done. When every thread
is blocked that way, by one program or by several, none is left for the parts. Small batches are not split.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from jax import Array, lax

from gdjax.core.unstable import bound

FACTORIZATIONS = frozenset(
    {"cholesky", "eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu", "ormqr", "qr", "schur"}
    | {"svd", "triangular_solve", "tridiagonal", "tridiagonal_solve"}
)
# jaxlib splits from 200,000 operations, and counts at most 30 m n min(m, n) for a matrix. This leaves a margin.
UNSPLIT_SIZE = 2000  # of m n min(m, n), summed over a batch


def in_small_batches(eqn: Any) -> Callable[..., list[Array]] | None:
    """A large batch of factorizations as a loop."""
    if eqn.primitive.name not in FACTORIZATIONS:
        return None
    operands = [var.aval for var in eqn.invars]
    rank = max(aval.ndim for aval in operands)
    batch, matrices = operands[0].shape[: rank - 2], [aval.shape[-2:] for aval in operands if aval.ndim == rank]
    count = math.prod(batch)
    at_once = max(1, UNSPLIT_SIZE // max(1, max(map(math.prod, matrices)) * max(map(min, matrices))))
    if count <= at_once or any(any(aval.sharding.spec) for aval in operands):  # a loop cannot run along a mesh
        return None

    def loop(*arrays: Array) -> list[Array]:
        flat = [array.reshape(count, *array.shape[len(batch) :]) for array in arrays]
        found = lax.map(lambda each: bound(eqn, *each), flat, batch_size=at_once if at_once > 1 else None)
        return [array.reshape(*batch, *array.shape[1:]) for array in found]

    return loop
