"""Many full-batch fits of a statistical or physical model."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gdjax as gd
from experiments.benchmarks import peers
from experiments.benchmarks.case import Case
from experiments.benchmarks.cases.restarts import adam_restarts, lbfgs_peers
from experiments.benchmarks.models import class_rows, logistic_loss, normal, rates

BATCHED = "vmap", "lax.map by 8"


def inner_scan() -> Case:
    def simulate(log_rates: jax.Array) -> jax.Array:
        infection, recovery, waning = jnp.exp(log_rates)

        def day(shares: Any, _: None) -> Any:
            well, ill = shares
            caught = 0.2 * infection * well * ill
            return (well - caught + 0.02 * waning * (1 - well - ill), ill + caught - 0.1 * recovery * ill), ill

        return jax.lax.scan(day, (0.98, 0.02), length=100)[1]

    seen = np.asarray(simulate(jnp.array([0.6, -0.2, -0.5]))) + 0.01 * normal(1, 100)

    def misfit(log_rates: jax.Array) -> jax.Array:
        return 100 * jnp.mean(jnp.square(simulate(log_rates) - seen))

    return adam_restarts("an epidemic simulated by a scan of 100 days", misfit, 0.3 * normal(0, 768, 3), 0.03, 500)


def factorization() -> Case:
    ratings = normal(1, 200, 8) @ normal(2, 8, 120) + 0.3 * normal(3, 200, 120)
    known = np.float32(normal(4, 200, 120) > 0.5)

    def misfit(factors: Any) -> jax.Array:
        return jnp.sum(known * jnp.square(factors[0] @ factors[1] - ratings)) / known.sum()

    starts = 0.1 * normal(5, 24, 200, 8), 0.1 * normal(6, 24, 8, 120)
    return adam_restarts("rank 8 of a 200 x 120 matrix with gaps", misfit, starts, 0.03, 500, (4,))


def mixture() -> Case:
    points = 3 * normal(1, 5, 2)[np.arange(600) % 5] + 0.7 * normal(2, 600, 2)

    def surprise(p: Any) -> jax.Array:
        scaled = (points[:, None] - p["means"]) * jnp.exp(-p["log_scales"])
        densities = -jnp.sum(jnp.square(scaled) / 2 + p["log_scales"], axis=-1) + jax.nn.log_softmax(p["logits"])
        return -jnp.mean(jax.nn.logsumexp(densities, axis=1))

    count = 48
    starts = {"means": 2 * normal(3, count, 5, 2), "log_scales": 0.1 * normal(4, count, 5, 2)}
    starts["logits"] = 0.1 * normal(5, count, 5)
    return adam_restarts("five Gaussians on 600 points", surprise, starts, 0.05, 200, (8,))


def many_data_sets() -> Case:
    count, lr, steps, start = 9600, 0.05, 300, np.float32([1, 0, 1])
    doses, truth = 2 * normal(1, count, 24), start + 0.3 * normal(2, count, 3)
    responses = truth[:, :1] / (1 + np.exp(truth[:, 2:] * (truth[:, 1:2] - doses))) + 0.05 * normal(3, count, 24)

    def misfit(p: jax.Array, rows: Any) -> jax.Array:
        return jnp.mean(jnp.square(p[0] * jax.nn.sigmoid(p[2] * (rows[0] - p[1])) - rows[1]))

    def run(rows: Any) -> jax.Array:
        return peers.for_steps(lambda p: misfit(p, rows), optax.adam(lr), start, steps)

    def ours() -> gd.Runs:
        data = gd.Axis.stacked("compound", (doses, responses))
        return gd.sweep(misfit, start, gd.Adam(lr), data=data, steps=steps, stop=(), record_every=0)

    about = f"{count:,} dose-response curves of 24 points x {steps} steps of Adam"
    return Case(about, ours, peers.forms(run, (doses, responses), (64,)), steps=count * steps)


def penalty_path() -> Case:
    data, start = jax.device_put(class_rows(4000, 100, 2)), np.zeros(100, np.float32)
    penalties, lr, steps = rates(1e-5, 1, 48), 0.5, 200

    def loss(weights: jax.Array, rows: Any, penalty: jax.Array) -> jax.Array:
        return logistic_loss(weights, rows) + penalty * jnp.sum(jnp.square(weights)) / 2

    def run(penalty: jax.Array, rows: Any) -> jax.Array:
        return peers.for_steps(lambda w: loss(w, rows, penalty), optax.sgd(lr, 0.9, nesterov=True), start, steps)

    def ours() -> gd.Runs:
        args = {"penalty": gd.Axis("penalty", penalties)}
        return gd.sweep(loss, start, gd.Nesterov(lr), data=data, args=args, steps=steps, stop=(), record_every=0)

    about = f"logistic regression on 4,000 x 100: {len(penalties)} penalties x {steps} full-batch steps"
    forms, total = peers.forms(run, penalties, (16,), (data,)), len(penalties) * steps
    return Case(about, ours, forms, steps=total, flops=4 * data[0].size * total)


def gaussian_process() -> Case:
    x, starts = normal(1, 64, 2), 0.7 * normal(0, 64, 4)
    y, gaps = np.sin(2 * x[:, 0]) + 0.5 * x[:, 1] + 0.2 * normal(2, 64), np.square(x[:, None] - x)

    def surprise(p: jax.Array) -> jax.Array:
        kernel = jnp.exp(p[2] - gaps @ jnp.exp(p[:2]) / 2) + (1e-3 + jnp.exp(p[3])) * jnp.eye(len(y))
        root = jnp.linalg.cholesky(kernel)
        whitened = jax.scipy.linalg.solve_triangular(root, y, lower=True)
        return jnp.mean(jnp.square(whitened) / 2 + jnp.log(jnp.diagonal(root)))

    about = f"a Gaussian process on 64 points: {len(starts)} starts of L-BFGS, with every default"
    # With jaxlib 0.10.2 on two cores, the forms that batch the factorization sometimes hang.
    forms = {name: peer for name, peer in lbfgs_peers(surprise, starts, 1e-4, 100, 8).items() if name not in BATCHED}
    return Case(about, lambda: gd.sweep(surprise, gd.Axis("start", starts)), forms)


CASES = inner_scan, factorization, mixture, many_data_sets, penalty_path, gaussian_process
