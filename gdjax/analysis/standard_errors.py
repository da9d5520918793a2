"""The uncertainty of one fit."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, Unpack

import jax
import numpy as np

from gdjax.analysis.flat_loss import FlatLoss, Options
from gdjax.engine.mesh import without_mesh
from gdjax.pytree import PyTree
from gdjax.results.curvature import Ends
from gdjax.results.uncertainty.estimate import FAR, estimate
from gdjax.results.uncertainty.report import Uncertainty


@without_mesh()
def uncertainty(
    loss: Callable[..., Any], params: PyTree, data: PyTree = None, *, sandwich: bool = False, **options: Unpack[Options]
) -> Uncertainty:
    """The standard errors and covariance of the fitted `params`.

    A `SumOfSquares` is scaled by its residual variance. Any other loss is a negative log-likelihood, and `reduction`
    must say whether it is the "sum" or the "mean" over its observations. With `sandwich`, the errors stay valid if the
    noise is not as the loss assumes (White 1980). `args`, `has_aux` and `chunk_size` mean what they do in `minimize`.

    >>> import gdjax as gd
    >>> uncertainty(gd.SumOfSquares(lambda p, y: p["mean"] - y), {"mean": 2.0}, np.array([1.0, 2.0, 3.0]))
    Standard errors
      mean  2 +- 0.577
    """
    flat = FlatLoss.of(loss, params, data, options)
    row = np.zeros(1, int)
    ends = Ends(flat.job, row, *jax.tree.map(lambda array: np.asarray(array)[None], (flat.trainable, flat.buffers)))
    found = estimate(ends, lambda: flat.keywords, options.get("reduction"), sandwich, stated=True)
    if not np.isfinite(found.distance).all() or found.undetermined.all():
        flat.finite_gradient()
    if found.distance[0] > FAR and not found.saddle[0]:
        distance = f"{found.distance[0]:.3g} standard errors"
        warnings.warn(f"params is about {distance} from the minimum. Errors are valid only there.", stacklevel=3)
    return Uncertainty(found, np.zeros(1, bool), [(row, ends)], True)
