"""Keeps the mesh of `jax.set_mesh` away from gdjax's own programs, which choose their devices themselves."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import jax
from jax.sharding import Mesh

from gdjax.core.unstable import is_tracing


@contextlib.contextmanager
def without_mesh() -> Iterator[Mesh | None]:
    """Unsets the caller's mesh, and yields it. It serves as a decorator too."""
    if jax.sharding.get_abstract_mesh().empty or is_tracing():
        yield None
        return
    mesh = jax.sharding.get_mesh()
    with jax.set_mesh(None):
        try:
            yield mesh
        except (ValueError, RuntimeError) as error:
            if "mesh" in str(error):
                error.add_note("Only gd.minimize lets a loss name a mesh's axes. A sweep keeps each run on one device.")
            raise
