"""Digests that tie a checkpoint, or a saved table, to its problem."""

from __future__ import annotations

import hashlib
import re
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from gdjax.engine.blueprint import drafted, has_user_code, rule_fingerprint
from gdjax.engine.job import Job
from gdjax.pytree import Column, Record, is_key
from gdjax.run.tracing import Traced

ADDRESS = re.compile(r" at 0x[0-9a-f]+")
LIBRARIES = ("gdjax", "jax", "jaxlib", "numpy", "optax")
TRACED = ("loss", "metrics", "start function", "rule's code")  # the digests that change with those libraries


def versions() -> dict[str, str]:
    return {name: str(getattr(sys.modules[name], "__version__", "unknown")) for name in LIBRARIES}


def identity(jobs: Sequence[Job]) -> dict[str, str]:
    """A digest for each part of the problem, so that a refusal can say which one differs. The budget is left out."""
    parts = [_parts(job) for job in jobs]
    return {name: _digest([part[name] for part in parts]) for name in parts[0]}


def _parts(job: Job) -> dict[str, Any]:
    problem, form = job.problem, job.problem.form
    losses = [loss for loss in (problem.loss, problem.reported_loss) if loss is not None]
    custom = has_user_code((problem.rule, problem.stop))
    return {
        "axes": job.choices,
        "data": (problem.data if job.source is None else job.source.digest(job.pass_order), problem.val_data),
        "batch_size or sampling": (repr(form.sampler), job.source and job.source.block_bytes),
        "loss": [([*loss.traces.values()][0], loss.reduction) for loss in losses],
        "args": [loss.args for loss in losses],
        "metrics": (problem.metrics, form.signs),
        "start": (job.origin.arrays, job.origin.state),
        "start function": job.origin.draw,
        "rule": problem.rule,
        "rule's code": repr(rule_fingerprint(drafted(job)[0])) if custom else None,
        "stop or keep": (problem.stop, form.keep, form.check_every),
        "key or seeds": problem.streams and (problem.streams.key_data, problem.streams.seed),
        "chunk_size": form.chunk,
        "history": (form.recorded, job.record_every),
    }


def _digest(tree: Any) -> str:
    digest = hashlib.sha256()

    def add(tree: Any) -> None:
        for leaf in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Record)):
            if isinstance(leaf, Traced):
                add((repr(leaf.code), leaf.consts))
            elif isinstance(leaf, Record):
                add((type(leaf).__name__, vars(leaf)))
            elif isinstance(leaf, Column):
                add((leaf.dim, leaf.index, leaf.values))
            elif isinstance(leaf, jax.Array | np.ndarray | np.generic):
                array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
                digest.update(f"{array.dtype}{array.shape}".encode())
                digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            else:
                digest.update(ADDRESS.sub("", repr(leaf)).encode())

    add(tree)
    return digest.hexdigest()[:32]
