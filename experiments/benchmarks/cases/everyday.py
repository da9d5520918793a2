"""Everyday models and fits with every option at its default. Nothing in gdjax was tuned on these."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix
import scipy.optimize
from jax import lax

import gdjax as gd
from experiments.benchmarks import peers
from experiments.benchmarks.case import Case, Peer
from experiments.benchmarks.models import Rows, class_rows, normal, rates


def drawn(**shapes: tuple[int, ...]) -> Callable[[jax.Array], dict[str, jax.Array]]:
    def init(key: jax.Array) -> dict[str, jax.Array]:
        pairs = zip(shapes.items(), jax.random.split(key, len(shapes)))
        return {name: jax.random.normal(key, shape) * np.prod(shape[:-1]) ** -0.5 for (name, shape), key in pairs}

    return init


def label_loss(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def trained(about: str, init: Callable, loss: Callable, rows: Rows, count: int, epochs: int, batch: int) -> Case:
    """Adam at `count` rates, with a ninth of the rows held out. The peers measure nothing but the final loss."""
    split = len(rows[0]) * 8 // 9
    data, val_data = jax.device_put([tuple(a[part] for a in rows) for part in (slice(split), slice(split, None))])
    lrs, key = rates(5e-4, 5e-3, count), jax.random.key(0)
    order = peers.host_order(0, split, epochs, batch).reshape(-1, batch)

    def begin() -> Any:
        return (start := init(key)), optax.adam(0.0).init(start)

    def run(lr: jax.Array, data: Rows, val_data: Rows, order: jax.Array) -> jax.Array:
        return loss(peers.over_batches(loss, optax.adam(lr), begin(), data, order)[0][0], val_data)

    def step(carry: Any, lr: jax.Array, data: Rows, indices: jax.Array) -> Any:
        return peers.descend(lambda params: loss(params, [a[indices] for a in data]), optax.adam(lr), carry)[0]

    first, advance, final = jax.jit(begin), jax.jit(step, donate_argnums=0), jax.jit(loss)

    def stepwise(lr: float) -> jax.Array:
        carry = first()
        for indices in order:
            carry = advance(carry, lr, data, indices)
        return final(carry[0], val_data)

    def ours() -> gd.Runs:
        options = {"data": data, "val_data": val_data, "batch_size": batch, "epochs": epochs, "key": key}
        return gd.sweep(loss, init, gd.Adam(gd.Axis("lr", lrs)), **options)

    forms = {"Python loop": Peer(lambda: [stepwise(lr) for lr in lrs])}
    # Inside a loop XLA's convolutions are too slow to time.
    if "conv_general" not in str(jax.make_jaxpr(loss)(init(key), val_data)):
        forms |= peers.forms(run, lrs, (), (data, val_data, order))
    about = f"{about}: {count} rates, {epochs} x {split:,} rows in batches of {batch}"
    return Case(about, ours, forms, steps=count * len(order), rtol=0.3, atol=0.02, metric="val_loss")


def restarted(about: str, loss: Callable, starts: Any, lr: float, steps: int) -> Case:
    count = len(jax.tree.leaves(starts)[0])
    return Case(
        f"{about}: {count:,} starts x {steps:,} steps of Adam",
        lambda: gd.sweep(loss, gd.Axis.stacked("start", starts), gd.Adam(lr), steps=steps),
        peers.forms(lambda start: peers.for_steps(loss, optax.adam(lr), start, steps), starts, (16,)),
        rtol=0.1,
    )


def lstm() -> Case:
    signals = normal(1, 2304, 30, 6)

    def loss(p: Any, rows: Rows) -> jax.Array:
        def cell(state: Any, inputs: jax.Array) -> Any:
            write, keep, read, new = jnp.split(inputs @ p["input"] + state[0] @ p["hidden"], 4, axis=-1)
            memory = jax.nn.sigmoid(keep + 1) * state[1] + jax.nn.sigmoid(write) * jnp.tanh(new)
            return (jax.nn.sigmoid(read) * jnp.tanh(memory), memory), None

        blank = jnp.zeros((len(rows[0]), 48))
        return label_loss(lax.scan(cell, (blank, blank), rows[0].swapaxes(0, 1))[0][0] @ p["out"], rows[1])

    init, labels = drawn(input=(6, 192), hidden=(48, 192), out=(48, 6)), np.int32(signals.sum(1).argmax(1))
    return trained("an LSTM over 30 steps", init, loss, (signals, labels), 6, 2, 32)


def residual_convolutions() -> Case:
    def convolved(x: jax.Array, kernel: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    def loss(p: Any, rows: Rows) -> jax.Array:
        x = jax.nn.relu(convolved(rows[0], p["stem"]))
        x = lax.reduce_window(x, -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
        x += convolved(jax.nn.gelu(convolved(jax.nn.standardize(x), p["first"])), p["second"])
        return label_loss(x.mean((1, 2)) @ p["out"], rows[1])

    labels = np.arange(1152, dtype=np.int32) % 5
    images = normal(1, 1152, 24, 24, 3) + 0.3 * normal(2, 5, 1, 1, 3)[labels]
    init = drawn(stem=(3, 3, 3, 24), first=(3, 3, 24, 24), second=(3, 3, 24, 24), out=(24, 5))
    return trained("a residual block with pooling", init, loss, (images, labels), 4, 1, 64)


def gated_network() -> Case:
    def loss(p: Any, rows: Rows) -> jax.Array:
        x = rows[0] @ p["input"]
        for layer in "ab":
            gate, value = jnp.split(jax.nn.standardize(x) @ p[f"up {layer}"], 2, axis=-1)
            x += (jax.nn.silu(gate) * value) @ p[f"down {layer}"]
        return label_loss(x @ p["out"], rows[1])

    layers = {f"{name} {layer}": shape for layer in "ab" for name, shape in (("up", (40, 160)), ("down", (80, 40)))}
    init = drawn(input=(28, 40), out=(40, 7), **layers)
    return trained("a gated residual network on a table", init, loss, class_rows(9216, 28, 7), 10, 3, 128)


def word_vectors() -> Case:
    rng = np.random.default_rng(0)
    words = rng.integers(800, size=36_864, dtype=np.int32)
    others = np.int32(
        np.column_stack([words + rng.integers(-5, 6, len(words)), rng.integers(800, size=(len(words), 5))])
    )

    def loss(p: Any, rows: Rows) -> jax.Array:
        scores = jnp.einsum("bd,bkd->bk", p["words"][rows[0]], p["contexts"][rows[1]])
        return -jnp.mean(jax.nn.log_sigmoid(scores * np.float32([1, -1, -1, -1, -1, -1])))

    init = drawn(words=(800, 24), contexts=(800, 24))
    return trained("skip-gram with negative samples", init, loss, (words, others % 800), 8, 2, 256)


def tensor_factors() -> Case:
    tensor = np.einsum("ir,jr,kr->ijk", normal(1, 14, 4), normal(2, 12, 4), normal(3, 10, 4))

    def misfit(factors: Any) -> jax.Array:
        return jnp.mean((jnp.einsum("ir,jr,kr->ijk", *factors) - tensor) ** 2)

    starts = [0.5 * normal(seed, 300, size, 4) for seed, size in enumerate(tensor.shape, 4)]
    return restarted("a rank-4 tensor decomposition", misfit, starts, 0.01, 300)


def denoising() -> Case:
    noisy = np.float32(np.add.outer(np.arange(40) // 10, np.arange(40) // 14)) + 0.4 * normal(1, 40, 40)

    def energy(image: jax.Array) -> jax.Array:
        edges = jnp.diff(image, axis=0)[:, 1:] ** 2 + jnp.diff(image, axis=1)[1:] ** 2
        return jnp.sum(optax.huber_loss(image, noisy)) + 0.5 * jnp.sum(jnp.sqrt(edges + 0.01))

    return restarted("total variation on 40 x 40 pixels", energy, normal(0, 100, 40, 40), 0.02, 400)


def pulse_design() -> Case:
    detunings = np.linspace(-0.3, 0.3, 5, dtype=np.float32)

    def infidelity(pulse: jax.Array) -> jax.Array:
        def turn(state: Any, control: jax.Array) -> Any:
            cos, sin = jnp.cos(control[0] / 4), jnp.sin(control[0] / 4) * jnp.exp(1j * (control[1] + detunings))
            return (cos * state[0] - sin.conj() * state[1], sin * state[0] + cos * state[1]), None

        ground = jnp.ones(5, jnp.complex64), jnp.zeros(5, jnp.complex64)
        return jnp.mean(abs(lax.scan(turn, ground, pulse)[0][0]) ** 2) + 1e-3 * jnp.mean(pulse**2)

    return restarted("a qubit's pulse of 20 segments", infidelity, normal(0, 400, 20, 2), 0.01, 200)


def portfolios() -> Case:
    returns = 0.05 + 0.1 * normal(1, 500, 30) + 0.05 * normal(2, 500, 1)

    def shortfall(logits: jax.Array) -> jax.Array:
        return jax.nn.logsumexp(-20 * (returns @ jax.nn.softmax(logits))) / 20

    return restarted("the entropic risk of 30 assets in 500 scenarios", shortfall, normal(0, 600, 30), 0.01, 300)


def survival_fits() -> Case:
    count, rng = 2000, np.random.default_rng(0)
    covariates = normal(1, count, 200, 4)
    times = np.float32(rng.weibull(1.5, (count, 200)) * np.exp(0.4 * covariates @ normal(2, 4)))
    sets, start = (covariates, np.log(np.minimum(times, 2)), np.float32(times < 2)), np.zeros(6, np.float32)

    def surprise(p: jax.Array, rows: Any) -> jax.Array:
        scaled = jnp.exp(p[0]) * (rows[1] - p[1] - rows[0] @ p[2:])
        return jnp.mean(jnp.exp(scaled) - rows[2] * (scaled + p[0]))

    def run(rows: Any) -> jax.Array:
        return peers.optimistix_solve(lambda p: surprise(p, rows), optimistix.BFGS(1e-4, 1e-4), start, 200)

    forms, solve = peers.forms(run, sets, (16,)), peers.scipy_lbfgs(surprise, 1e-4)
    forms["SciPy"] = peers.looped(lambda rows: solve(start, rows), sets)
    about = f"{count:,} censored Weibull regressions of 200 rows"
    return Case(about, lambda: gd.sweep(surprise, start, data=gd.Axis.stacked("trial", sets)), forms)


def spectral_peaks() -> Case:
    count, places, start = 10_000, np.linspace(-5, 5, 40, dtype=np.float32), np.float32([50, 0, 1, 5])

    def peak(p: Any) -> Any:
        return p[0] / (1 + ((places - p[1]) / p[2]) ** 2) + p[3]

    spectra = peak((start + np.float32([10, 0.3, 0.1, 1]) * normal(1, count, 4)).T[..., None]) + normal(2, count, 40)

    def residuals(p: Any, spectrum: Any) -> Any:
        return peak(p) - spectrum

    def run(spectrum: jax.Array) -> jax.Array:
        solver = optimistix.LevenbergMarquardt(1e-4, 1e-4)
        found = optimistix.least_squares(residuals, solver, jnp.asarray(start), spectrum, max_steps=100, throw=False)
        return jnp.sum(residuals(found.value, spectrum) ** 2)

    def scipy_fit(spectrum: np.ndarray) -> float:
        return 2 * scipy.optimize.least_squares(residuals, np.float64(start), method="lm", args=(spectrum,)).cost

    def ours() -> gd.Runs:
        return gd.sweep(gd.SumOfSquares(residuals), start, data=gd.Axis.stacked("pixel", spectra))

    forms = peers.forms(run, spectra, (16,)) | {"SciPy": peers.looped(scipy_fit, spectra)}
    return Case(f"{count:,} Lorentzian peaks of 40 points", ours, forms)


CASES = (lstm, residual_convolutions, gated_network, word_vectors, tensor_factors, denoising, pulse_design, portfolios)
CASES += survival_fits, spectral_peaks
