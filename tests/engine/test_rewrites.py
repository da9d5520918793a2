"""The engine's own forms of an operation compute what JAX's do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gdjax.compile.cpu.products import with_products
from gdjax.compile.cpu.trigonometry import sine_or_cosine
from gdjax.core.jaxpr import is_plain_product
from gdjax.core.tracing import equations, trace
from gdjax.run.objective import Loss


def convolve(layout, strides, padding, dilation=None):
    return lambda a, b: lax.conv_general_dilated(a, b, strides, padding, None, dilation, layout)


@pytest.mark.parametrize(
    ("operation", "shapes"),
    [
        (convolve(("NHWC", "HWIO", "NHWC"), (2, 1), "SAME"), [(2, 7, 6, 3), (3, 2, 3, 4)]),
        (convolve(("NCHW", "OIHW", "CWNH"), (1, 2), [(-1, 2), (0, 1)], (2, 1)), [(2, 3, 7, 6), (4, 3, 3, 2)]),
        (jax.jit(convolve(("NCW", "OIW", "NCW"), (3,), "VALID")), [(2, 3, 11), (4, 3, 5)]),
        (jnp.matmul, [(2, 5, 3), (3, 4)]),
        (jnp.matmul, [(20, 15), (15, 4)]),
        (lambda a, b: jnp.einsum("kij,lkm->ijlm", a, b), [(3, 2, 5), (4, 3, 6)]),
        (lambda a, b: jax.vmap(lambda row: a @ row)(b), [(4, 3), (5, 3)]),
        (lambda a, b: jnp.outer(a @ b, b) @ b[:, None], [(4, 3), (3,)]),
    ],
)
@pytest.mark.parametrize("written_out", [is_plain_product, lambda eqn: False])
def test_products_and_convolutions(operation, shapes, written_out):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
    weights = rng.standard_normal(jax.eval_shape(operation, *arrays).shape, np.float32)

    def loss(arrays):
        return jnp.sum(weights * jnp.sin(operation(*arrays)))

    (rewritten,) = with_products(Loss({"": trace(loss, arrays)}, [], "mean"), {}, written_out).traces.values()
    names = {eqn.primitive.name for eqn in equations(rewritten.code.jaxpr)}
    assert "conv_general_dilated" not in names and ("custom_vjp_call" in names or "dot_general" not in names)
    found, wanted = (jax.tree.leaves(jax.jit(jax.value_and_grad(f))(arrays)) for f in (lambda a: rewritten(a), loss))
    for a, b in zip(found, wanted):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


def test_picking_a_label_needs_no_scatter():
    scores = np.float32([[1, 2, -np.inf], [4, np.nan, 6], [7, 8, 9], [1, 1, 1], [2, 2, 2]])

    def picked(scores):
        return jnp.take_along_axis(scores, np.int32([[1], [-1], [0], [3], [-4]]), axis=1)

    (rewritten,) = with_products(Loss({"": trace(picked, scores)}, [], "mean"), {}, is_plain_product).traces.values()
    assert "gather" not in {eqn.primitive.name for eqn in equations(rewritten.code.jaxpr)}
    np.testing.assert_array_equal(rewritten(scores), [[2], [6], [7], [np.nan], [np.nan]])
    unsigned = trace(lambda a: jnp.take_along_axis(a, np.ones((5, 1), np.uint8), axis=1), scores)
    np.testing.assert_array_equal(
        with_products(Loss({"": unsigned}, [], "mean"), {}, is_plain_product).traces[""](scores), scores[:, 1:2]
    )
    np.testing.assert_array_equal(*(jax.jacrev(f)(scores) for f in (lambda a: rewritten(a), picked)))


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sine_and_cosine(name):
    function, rng = jax.jit(lambda x: sine_or_cosine(name, x)), np.random.default_rng(0)
    for scale in (1e-6, 1, 30, 8000, 1e20):
        x = np.float32(scale * rng.uniform(-1, 1, 100_000))
        np.testing.assert_allclose(function(x), getattr(np, name)(np.float64(x)), rtol=2e-7, atol=1e-7 * min(scale, 1))
    x = np.float32(rng.uniform(-9, 9, 100_000))
    found = function(np.append(x[:-3], np.float32([1e9, np.inf, np.nan])))
    assert (found[:-3] == function(x)[:-3]).all() and np.isnan(found[-2:]).all()
