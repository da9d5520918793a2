"""The engine's own forms of an operation compute what JAX's do."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from gdjax.compile.cpu import rewrites
from gdjax.compile.cpu.trigonometry import sine_or_cosine
from gdjax.core.jaxpr import is_plain_product
from gdjax.core.unstable import eval_jaxpr
from tests.common import finished, python

NHWC, NCHW = ("NHWC", "HWIO", "NHWC"), ("NCHW", "OIHW", "CWNH")


def convolve(layout, strides, padding, spread=None, dilation=None, groups=1):
    return lambda a, b: lax.conv_general_dilated(a, b, strides, padding, spread, dilation, layout, groups)


def pool(fill, combine, *settings):
    return lambda a: lax.reduce_window(jnp.round(a) + a - lax.stop_gradient(a), fill, combine, *settings)  # with ties


CONVOLUTIONS = [
    (convolve(NHWC, (2, 1), "SAME"), [(2, 7, 6, 3), (3, 2, 3, 4)]),
    (convolve(NCHW, (1, 2), [(-1, 2), (0, 1)], None, (2, 1)), [(2, 3, 7, 6), (4, 3, 3, 2)]),
    (jax.jit(convolve(("NCW", "OIW", "NCW"), (3,), "VALID")), [(2, 3, 11), (4, 3, 5)]),
]
DEPTHWISE = [(convolve(NCHW, (2, 1), "SAME", groups=3), [(2, 3, 7, 6), (6, 1, 3, 2)])]
GROUPED = [
    (convolve(NHWC, (1, 2), [(1, 1), (2, 0)], (2, 1), groups=2), [(2, 4, 5, 6), (3, 2, 3, 4)]),
    (jax.vmap(convolve(NHWC, (1, 1), "SAME")), [(3, 2, 4, 5, 2), (3, 2, 2, 2, 4)]),
]
PRODUCTS = [
    (jnp.matmul, [(2, 5, 3), (3, 4)]),
    (lambda a, b: jnp.einsum("kij,lkm->mjli", a, b), [(3, 2, 5), (4, 3, 6)]),
    (lambda a, b: jnp.einsum("ibkj,jlbk->lbi", a, b), [(3, 2, 5, 4), (4, 6, 2, 5)]),
    (jax.vmap(jnp.matmul, (None, 0)), [(4, 3), (5, 3, 2)]),
    (lambda a, b: (square := a @ b) + square.T, [(4, 3), (3, 4)]),
]
POOLS = [
    (pool(-math.inf, lax.max, (1, 2, 2), (1, 2, 2), "VALID"), [(2, 7, 6)]),
    (pool(-math.inf, lax.max, (3, 1, 2), (2, 1, 1), "SAME"), [(6, 2, 5)]),
    (pool(0.0, lax.add, (1, 3, 2), (1, 2, 2), "SAME"), [(2, 7, 6)]),
]
REDUCTIONS = [
    (lambda a: a.sum(0), [(211, 16)]),
    (lambda a: a.max(1) + a.mean(1), [(3, 421)]),
    (lambda a: a.min((0, 2)) + a.sum((0, 2)), [(7, 3, 50)]),
]


def evaluated(closed, arrays):
    return jax.jit(lambda arrays: eval_jaxpr(closed, *arrays))(arrays)


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("patches", CONVOLUTIONS),
        ("depthwise", DEPTHWISE),
        ("convolutions", CONVOLUTIONS + DEPTHWISE + GROUPED),
        ("products", PRODUCTS),
        ("written out", PRODUCTS),
        ("pooling", POOLS),
        ("reductions", REDUCTIONS),
    ],
)
def test_a_rewrite_keeps_values_and_gradients(name, cases):
    rng = np.random.default_rng(0)
    for operation, shapes in cases:
        arrays = [rng.standard_normal(shape, np.float32) for shape in shapes]
        weights = rng.standard_normal(jax.eval_shape(operation, *arrays).shape, np.float32)

        def with_gradient(function, weights=weights):
            return lambda *given: ((found := jax.vjp(function, *given))[0], found[1](weights))

        loss = jax.make_jaxpr(operation)(*arrays)
        new_loss = rewrites.in_loss(loss, [name], lambda eqn: name == "written out" and is_plain_product(eqn))
        program = jax.make_jaxpr(with_gradient(lambda *given, loss=new_loss: eval_jaxpr(loss, *given)[0]))(*arrays)
        new_program = rewrites.in_program(program, [name])
        assert new_loss is not loss or new_program is not program
        wanted = jax.tree.leaves(jax.jit(with_gradient(operation))(*arrays))
        for a, b in zip(evaluated(new_program, arrays), wanted, strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reduce", ["sum", "max", "min"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_reduction_keeps_nan_and_infinity(reduce, axis):
    array = np.random.default_rng(0).standard_normal((101, 101), np.float32)
    array[3, 100], array[100, 7], array[20, 20] = np.nan, np.nan, np.inf
    closed = rewrites.in_program(jax.make_jaxpr(lambda a: getattr(a, reduce)(axis))(array), ["reductions"])
    np.testing.assert_allclose(evaluated(closed, [array])[0], getattr(array, reduce)(axis), atol=1e-4)


def test_picking_a_label_needs_no_scatter():
    scores = np.float32([[1, 2, -np.inf], [4, np.nan, 6], [7, 8, 9], [1, 1, 1], [2, 2, 2]])
    for labels in (np.int32([[1], [-1], [0], [3], [-4]]), np.ones((5, 1), np.uint8)):

        def picked(scores, labels=labels):
            return jnp.take_along_axis(scores, labels, axis=1)

        closed = rewrites.in_loss(jax.make_jaxpr(picked)(scores), ["picks"], lambda eqn: False)
        jacobian = jax.jacrev(lambda scores, closed=closed: eval_jaxpr(closed, scores)[0])
        assert "scatter" not in str(jax.make_jaxpr(jacobian)(scores))
        np.testing.assert_array_equal(eval_jaxpr(closed, scores)[0], picked(scores))
        np.testing.assert_array_equal(jacobian(scores), jax.jacrev(picked)(scores))


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sine_and_cosine(name):
    function, rng = jax.jit(lambda x: sine_or_cosine(name, x)), np.random.default_rng(0)
    for scale in (1e-6, 1, 30, 8000, 1e20):
        x = np.float32(scale * rng.uniform(-1, 1, 100_000))
        np.testing.assert_allclose(function(x), getattr(np, name)(np.float64(x)), rtol=2e-7, atol=1e-7 * min(scale, 1))
    x = np.float32(rng.uniform(-9, 9, 100_000))
    found = function(np.append(x[:-3], np.float32([1e9, np.inf, np.nan])))
    assert (found[:-3] == function(x)[:-3]).all() and np.isnan(found[-2:]).all()


def test_an_arctangent_in_float64_does_not_crash():
    code = """
import jax; jax.config.update("jax_enable_x64", True)
import jax.numpy as jnp, numpy as np, gdjax as gd
x = np.linspace(-4900, -460, 25)
def model(p):
    return p[0] - p[1] * x - jnp.arctan(p[2] / (x - p[3])) / np.pi
y = model([0.2, -6e-6, 1200, -180])
assert gd.minimize(lambda p: jnp.sum((model(p) - y) ** 2), np.array([0.1, -1e-5, 1000, -100])).loss < 1e-20
"""
    finished(python("-c", code))
