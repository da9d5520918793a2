"""What a rule may ask of the loss: several gradients, residuals, and all the data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gdjax as gd
from gdjax.rules.base import Evaluation, PlainRule

RNG = np.random.default_rng(0)
A = RNG.normal(size=(50, 3)).astype(np.float32)
Y = (A @ [1, -2, 3] + RNG.normal(size=50)).astype(np.float32)


def ridge(w, batch, weight):
    return {"fit": batch[0] @ w - batch[1], "prior": weight * w}


class GaussNewton(PlainRule):
    """Leaves the full step, found from all the data, in `extras`."""

    def start(self, x):
        return ()

    def evaluate(self, objective, x, memory, tick):
        jacobian, residuals = jax.jacfwd(objective.whole.residuals)(x), objective.whole.residuals(x)
        move = jnp.linalg.solve(jacobian.T @ jacobian, jacobian.T @ residuals)
        return Evaluation(objective.value(x), objective.value_and_grad(x).grad, extras=move)

    def advance(self, x, memory, g, tick):
        return x - tick.extras, memory


@pytest.mark.parametrize("rows", [{}, {"chunk_size": 16}, {"batch_size": 16, "sampling": "ordered"}])
def test_a_rule_gets_the_residuals_of_all_the_data(rows):
    weights = gd.Axis("weight", [0.5, 4.0])
    options = {"data": (A, Y), "val_data": (A[:9], Y[:9]), "args": {"weight": weights}, "steps": 1, "stop": ()}
    runs = gd.sweep(gd.SumOfSquares(ridge), np.zeros(3), GaussNewton(), **options, **rows)
    for run, weight in zip(runs, [0.5, 4.0]):
        w = np.linalg.solve(A.T @ A + weight**2 * np.eye(3), A.T @ Y)
        squares = (A @ w - Y) ** 2
        np.testing.assert_allclose(run.params, w, rtol=1e-4)
        np.testing.assert_allclose(run.loss, squares.sum() + weight**2 * w @ w, rtol=1e-4)
        np.testing.assert_allclose(run.val_loss, squares[:9].sum() + weight**2 * w @ w, rtol=1e-4)


def test_a_sum_of_squares_is_a_loss_for_any_rule():
    loss = gd.SumOfSquares(lambda z: (z - (1 + 2j), z.real))
    result = gd.minimize(loss, 0j, gd.GradientDescent(0.25), steps=1, has_aux=True, stop=())
    assert (result.params, result.loss, result.aux) == (0.5 + 1j, 1.25, 0.5)


def test_what_cannot_be_right_is_refused():
    loss, options = gd.SumOfSquares(ridge), {"data": gd.Stream((A, Y)), "args": {"weight": 1.0}}
    with pytest.raises(ValueError, match="more than once a step"):
        gd.minimize(loss, np.zeros(3), GaussNewton(), chunk_size=16, **options)
    with pytest.raises(ValueError, match="cannot be streamed"):
        gd.minimize(loss, np.zeros(3), GaussNewton(), batch_size=16, sampling="ordered", **options)
    with pytest.raises(TypeError, match="SumOfSquares"):
        gd.minimize(lambda w: w @ w, np.zeros(3), GaussNewton())
    with pytest.raises(TypeError, match="array or a tree"):
        gd.minimize(gd.SumOfSquares(lambda w: None), np.zeros(3))
