"""These now live in `gdjax.pytree`."""

from gdjax.pytree import dot, flatten, peak, ratio, root, unflatten

__all__ = ["dot", "flatten", "peak", "ratio", "root", "unflatten"]
