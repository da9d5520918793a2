"""The loops that an expert writes by hand with optax, optimistix and SciPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import optimistix
import scipy.optimize

from experiments.benchmarks.case import Peer

LOOPED_RUNS = 64


def descend(loss: Callable, optimizer: Any, carry: Any) -> tuple[Any, jax.Array]:
    """One step from (params, state), and the loss before it."""
    params, state = carry
    value, grad = jax.value_and_grad(loss)(params)
    updates, state = optimizer.update(grad, state, params)
    return (optax.apply_updates(params, updates), state), value


def for_steps(loss: Callable, optimizer: Any, start: Any, steps: int) -> jax.Array:
    carry = jax.lax.fori_loop(0, steps, lambda _, c: descend(loss, optimizer, c)[0], (start, optimizer.init(start)))
    return loss(carry[0])


def over_batches(loss: Callable, optimizer: Any, carry: Any, data: Any, order: jax.Array) -> tuple[Any, jax.Array]:
    """A step for each row of `order`, which holds a batch's indices."""

    def step(carry: Any, indices: jax.Array) -> tuple[Any, jax.Array]:
        batch = jax.tree.map(lambda array: array.at[indices].get(mode="promise_in_bounds"), data)
        return descend(lambda params: loss(params, batch), optimizer, carry)

    return jax.lax.scan(step, carry, order)


def device_order(key: jax.Array, rows: int, epochs: int, batch: int) -> jax.Array:
    """The usual shuffle, as (epochs, batches, rows of a batch)."""
    orders = jax.vmap(lambda key: jax.random.permutation(key, rows))(jax.random.split(key, epochs))
    return orders.reshape(epochs, -1, batch)


def host_order(seed: int, rows: int, epochs: int, batch: int) -> np.ndarray:
    """The same from NumPy, which on a CPU is much faster."""
    rng = np.random.default_rng(seed)
    return np.int32([rng.permutation(rows) for _ in range(epochs)]).reshape(epochs, -1, batch)


def to_tolerance(loss: Callable, optimizer: Any, start: Any, tol: float, steps: int) -> jax.Array:
    """Steps until the gradient is small or NaN, with one gradient a step."""

    def step(carry: Any) -> Any:
        count, params, state, grad = carry
        updates, state = optimizer.update(grad, state, params)
        params = optax.apply_updates(params, updates)
        return count + 1, params, state, jax.grad(loss)(params)

    first = 0, start, optimizer.init(start), jax.grad(loss)(start)
    return loss(jax.lax.while_loop(lambda c: (c[0] < steps) & (optax.tree.norm(c[3]) > tol), step, first)[1])


def optax_lbfgs(loss: Callable, start: Any, tol: float, steps: int) -> jax.Array:
    """Also stops when the loss no longer falls, since float32 may never reach `tol`."""
    optimizer = optax.lbfgs()

    def step(carry: Any) -> Any:
        count, params, state, value, grad, _ = carry
        updates, state = optimizer.update(grad, state, params, value=value, grad=grad, value_fn=loss)
        found = optax.tree.get(state, "value"), optax.tree.get(state, "grad")
        return count + 1, optax.apply_updates(params, updates), state, *found, found[0] < value

    def going(carry: Any) -> jax.Array:
        return (carry[0] < steps) & (optax.tree.norm(carry[4]) > tol) & carry[5]

    first = 0, start, optimizer.init(start), *jax.value_and_grad(loss)(start), True
    return jax.lax.while_loop(going, step, first)[3]


def optimistix_solve(loss: Callable, solver: Any, start: Any, steps: int) -> jax.Array:
    return loss(optimistix.minimise(lambda params, _: loss(params), solver, start, max_steps=steps, throw=False).value)


def scipy_lbfgs(loss: Callable, tol: float) -> Callable:
    """A function from a flat start, and the loss's other arguments, to the final loss."""
    both = jax.jit(jax.value_and_grad(loss))

    def solve(start: np.ndarray, *args: Any) -> float:
        def evaluate(x: np.ndarray) -> tuple[float, np.ndarray]:
            value, grad = both(np.float32(x), *args)
            return float(value), np.asarray(grad, np.float64)

        options = {"gtol": tol}  # on the largest entry, so no stricter than the others' test of the norm
        return scipy.optimize.minimize(evaluate, start, jac=True, method="L-BFGS-B", options=options).fun

    return solve


def compiled(function: Callable, *args: Any) -> Peer:
    function, args = jax.jit(function), jax.device_put(args)
    return Peer(lambda: function(*args))


def mapped(run: Callable, lanes: Any, chunk: int | None = None, shared: tuple = ()) -> Peer:
    return compiled(lambda lanes, *s: jax.lax.map(lambda x: run(x, *s), lanes, batch_size=chunk), lanes, *shared)


def looped(run: Callable, lanes: Any, shared: tuple = (), most: int = LOOPED_RUNS) -> Peer:
    count, shared = len(jax.tree.leaves(lanes)[0]), jax.device_put(shared)
    picks = np.sort(np.random.default_rng(0).permutation(count)[:most])
    each = [jax.tree.map(lambda leaf, pick=pick: np.asarray(leaf)[pick], lanes) for pick in picks]
    return Peer(lambda: [run(lane, *shared) for lane in each], picks)


def forms(run: Callable, lanes: Any, chunks: tuple[int, ...], shared: tuple = ()) -> dict[str, Peer]:
    """Each way to call `run(lane, *shared)` for every entry on the first axis of `lanes`."""
    return {
        "vmap": compiled(jax.vmap(run, (0, *[None] * len(shared))), lanes, *shared),
        "lax.map": mapped(run, lanes, None, shared),
        **{f"lax.map by {chunk}": mapped(run, lanes, chunk, shared) for chunk in chunks},
        "loop": looped(jax.jit(run), lanes, shared),
    }
