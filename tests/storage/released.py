"""Calls whose checkpoints gdjax 0.1.0 wrote to format-1-kinds.zip, after `STEPS` steps. Never write that file again."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gdjax as gd

STEPS = 25
# Eighths, so that every machine makes the same bytes.
X = (np.arange(309).reshape(103, 3) ** 2 % 17 - 8).astype(np.float32) / 8
Y = X[:, 0] - 2 * X[:, 1] + (np.arange(103) % 5).astype(np.float32) / 8
RATES = gd.Axis("lr", [0.01, 0.1, 30.0])


def squares(w, batch):
    return jnp.mean((batch[0] @ w - batch[1]) ** 2)


def ridge(w, batch):
    """Has the value and the gradient of `squares` at the start."""
    return squares(w, batch) + 0.01 * jnp.sum(w**2)


def tilted(w, batch):
    """Has the value of `squares` everywhere, and another gradient."""
    return squares(w, batch) + 0.05 * jnp.sum(w - jax.lax.stop_gradient(w))


def bowl(params):
    return sum(jnp.sum((leaf - 3) ** 2) for leaf in jax.tree.leaves(params))


class Counting(gd.Criterion):
    needs = ("step_size",)

    def start(self, zero):
        return {"checks": zero, "twice": zero}

    def check(self, memory, reading):
        return memory["checks"] >= 30, {"checks": memory["checks"] + 1, "twice": memory["twice"] + 2}


def boxed(**bounds):
    return {"rule": gd.Constrained(gd.Momentum(0.1), gd.Box(**bounds))}


def cases():
    """For each name: a call, and changes that make it another problem."""
    full = {"loss": squares, "start": np.zeros(3, np.float32), "data": (X, Y)}
    batches = full | {"batch_size": 20, "key": jax.random.key(0)}
    pair = {"loss": bowl, "start": {"a": 0.0, "b": 0.0}}
    stops = gd.StepSize(1e-9), gd.Stationary(), Counting(), gd.Plateau(5), gd.GradNorm(1e-3)
    ending = {"seeds": 2, "val_data": (X, Y), "stop": gd.Plateau(1), "check_every": 3}
    stream = {"data": gd.Stream((X, Y), block_bytes=700)}
    rows = np.tile(X, (300, 1)), np.tile(Y, 300)
    other, long_stream = (rows[0], np.append(rows[1][:-1], np.float32(9))), {"data": gd.Stream(rows, block_bytes=10**5)}
    leaves = {"loss": bowl, "start": [np.full((2, 2), i, np.float32) for i in range(13)]}
    return {
        "search": (full, [{"loss": ridge}, {"loss": tilted}]),
        "bound": (pair | boxed(hi=0.0), [boxed(lo=0.0)]),
        "leaf": (pair | boxed(hi={"a": 1.0}), [boxed(hi={"b": 1.0})]),
        "criteria": (full | {"rule": gd.Momentum(RATES), "stop": stops, "keep": "best"}, [{"loss": tilted}]),
        "ended": (batches | ending | {"rule": gd.Momentum(RATES, gd.Axis("beta", [0.1, 0.9]))}, [{"loss": ridge}]),
        "streamed-passes": (full | stream | {"chunk_size": 30, "rule": gd.Momentum(RATES)}, [{"loss": tilted}]),
        "streamed-batches": (batches | stream | {"rule": gd.Adam(0.1)}, [{"loss": tilted}]),
        "long-stream": (
            batches | long_stream | {"rule": gd.Adam(0.1)},
            [{"data": gd.Stream(other, block_bytes=10**5)}],
        ),
        "optax": (full | {"rule": optax.adam(0.01)}, [{"rule": optax.adam(0.02)}]),
        "packed": (leaves | {"rule": gd.Averaged(gd.Adam(0.1)), "keep": "best", "record_params": True}, []),
    }
