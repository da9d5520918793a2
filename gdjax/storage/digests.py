"""Digests that tie a checkpoint, or a saved table, to its problem."""

from __future__ import annotations

import functools
import hashlib
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from gdjax.compile.signature import new_signature, rule_fingerprint
from gdjax.core.tracing import Traced
from gdjax.data.source import Order, Source
from gdjax.pytree import Column, PyTree, Record, is_key
from gdjax.rules.selection import Pinned, has_user_code
from gdjax.run.job import Job
from gdjax.storage import schema

ADDRESS = re.compile(r" at 0x[0-9a-f]+")
NUMBER = np.ndarray | np.number | int | float
LIBRARIES = ("gdjax", "jax", "jaxlib", "numpy", "optax")
# The parts whose digests can change with those libraries, although the problem does not.
TRACED = ("loss", "metrics", "start function", "rule's code", "chunk_size")


def versions() -> dict[str, str]:
    return {name: str(getattr(sys.modules[name], "__version__", "unknown")) for name in LIBRARIES}


def identity(jobs: Sequence[Job]) -> dict[str, str]:
    """A digest for each part of the problem, so that a refusal can say which one differs. The budget is left out."""
    return part_digests(parts_of(jobs))


def parts_of(jobs: Sequence[Job]) -> list[dict[str, Any]]:
    """What defines each job, by the names of the arguments. Streamed data is read through once for it."""
    streamed = functools.cache(_streamed_digests)
    return [_parts(job, streamed(job.source, job.pass_order) if job.source else job.problem.data) for job in jobs]


def part_digests(parts: Sequence[dict[str, Any]]) -> dict[str, str]:
    return {name: digest([part[name] for part in parts]) for name in parts[0]}


def fingerprints(job: Job, parts: dict[str, Any]) -> np.ndarray:
    """A 64-bit hash of each run's own problem, whatever other runs there are. Its metrics are left out.

    It is a sum over the numbers in the problem, so it does not matter which of them come from an axis.
    """
    recorded = sorted(set(job.problem.config.recorded) - job.problem.metrics.keys())
    own = parts | {
        "axes": None,
        "metrics": None,
        "metrics' names or signs": None,
        "history": (recorded, job.record_every),
    }
    leaves, treedef = jax.tree.flatten(own)
    numbers = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, Column | jax.Array | NUMBER)}
    outline = digest(treedef.unflatten("a number" if place in numbers else leaf for place, leaf in enumerate(leaves)))
    total = np.full(job.runs, int(outline[:16], 16), np.uint64)
    for place, leaf in numbers.items():
        if isinstance(leaf, Column):
            used, of_run = np.unique(leaf.index[job.places[leaf.dim]], return_inverse=True)
            total += _hashes(place, _canonical(leaf.values), used)[of_run]
        else:
            total += _hashes(place, _canonical(leaf)[None], [0])
    return total


def metric_digests(parts: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    """For each metric, a digest of each form that it has among the jobs."""
    signs = parts[0]["metrics' names or signs"]
    return {
        name: sorted({digest((part["metrics"][name], signs[name])) for part in parts}) for name in parts[0]["metrics"]
    }


def other_traces(jobs: Sequence[Job]) -> list[str]:
    """Digests of the loss on every shape of batch that it meets. `identity` covers the first."""
    return sorted({digest([ADDRESS.sub("", repr(t.code)) for t in job.problem.loss.traces.values()]) for job in jobs})


def of_strategy(strategy: object) -> str:
    """A digest of a strategy's class name and attributes."""
    return digest(strategy and (type(strategy).__name__, vars(strategy)))


def digest(tree: Any) -> str:
    """A digest of the structure and the leaves. It depends on stored names, and not on the order of any fields."""
    found = hashlib.sha256()
    for token in _tokens(tree):
        content = token.encode(errors="surrogatepass") if isinstance(token, str) else token
        found.update(len(content).to_bytes(8))
        found.update(content)
    return found.hexdigest()[:32]


def step_options(job: Job) -> dict[str, Any]:
    """The options in use that change what a step computes, and show in no other part of the problem."""
    config, loss = job.problem.config, job.problem.loss
    drops = config.sampler and config.sampler.drop_last
    options = {"accumulate": config.accumulation, "skip": config.skip_nonfinite, "drop": drops, "forward": loss.forward}
    return {name: value for name, value in options.items() if value}


def raw_bytes(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def streamed_rows(source: Source, order: Order) -> Iterator[list[np.ndarray]]:
    """The leaves of each block of one pass, without their padding."""
    for first, block in source.blocks(order):
        yield [leaf.reshape(-1, *leaf.shape[2:])[: source.rows - first] for leaf in jax.tree.leaves(block)]


def _parts(job: Job, data: PyTree) -> dict[str, Any]:
    problem, config, sampler = job.problem, job.problem.config, job.problem.config.sampler
    losses = [loss for loss in (problem.loss, problem.reported_loss) if loss is not None]
    custom = has_user_code((problem.rule, problem.stop))
    batches = sampler and (sampler.batch_size, sampler.sampling)
    draws_state = isinstance(job.origin.model_state, Traced)
    return {
        "axes": job.choices,
        "data": (data, problem.val_data),
        "batch_size or sampling": (batches, job.source and job.source.block_bytes),
        "loss": [next(iter(loss.traces.values())) for loss in losses],
        "reduction, has_key or has_aux": (problem.loss.reduction, config.has_key, config.has_aux),
        "args": [loss.args for loss in losses],
        "metrics": {name: metric.traces[metric.first] for name, metric in problem.metrics.items()},
        "metrics' names or signs": dict(config.signs),
        "start": (job.origin.arrays, job.origin.state),
        "start function": (job.origin.draw, job.origin.model_state if draws_state else None),
        "model_state": None if draws_state else job.origin.model_state,
        "accumulate, skip_nonfinite, drop_last or grad": step_options(job),
        "rule": problem.rule,
        "rule's code": ADDRESS.sub("", repr(rule_fingerprint(new_signature(job)[0]))) if custom else None,
        "stop or keep": (problem.stop, config.keep, config.check_every),
        "key or seeds": problem.rngs and (problem.rngs.key_data, problem.rngs.seed),
        "chunk_size": config.chunk,
        "history": (sorted(config.recorded), job.record_every),
    }


def _canonical(value: Any) -> np.ndarray:
    """As a run is given it."""
    array = np.asarray(jax.random.key_data(value) if is_key(value) else value)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)


def _hashes(place: int, values: np.ndarray, rows: Iterable[int]) -> np.ndarray:
    start = hashlib.sha256(f"{place}{values.dtype}{values.shape[1:]}".encode())

    def of_row(row: int) -> bytes:
        found = start.copy()
        found.update(raw_bytes(values[row]))
        return found.digest()[:8]

    return np.frombuffer(b"".join(map(of_row, rows)), "<u8")


def _streamed_digests(source: Source, order: Order) -> PyTree:
    """A digest for each leaf, so that they do not depend on the size of a block."""
    leaves, treedef = jax.tree.flatten(source.sample)
    digests = [hashlib.sha256(f"{leaf.dtype}{leaf.shape[1:]}".encode()) for leaf in leaves]
    for block in streamed_rows(source, order):
        for found, rows in zip(digests, block):
            found.update(raw_bytes(rows))
    return treedef.unflatten(found.hexdigest() for found in digests)


def _tokens(node: Any) -> Iterator[str | memoryview]:
    if isinstance(node, jax.Array | np.ndarray | np.generic):
        array = np.asarray(jax.random.key_data(node) if is_key(node) else node)
        yield f"{array.dtype}{array.shape}"
        yield raw_bytes(array)
    elif branch := _branch(node):
        kind, children = branch
        yield f"{kind} of {len(children)}"
        for key in sorted(children, key=repr):
            yield repr(key)
            yield from _tokens(children[key])
    elif isinstance(node, str):
        yield repr(node)
    else:
        yield ADDRESS.sub("", repr(sorted(node, key=repr) if isinstance(node, frozenset) else node))


def _branch(node: Any) -> tuple[str, Mapping[Any, Any]] | None:
    """The kind of a node and its children, or None for a leaf."""
    if isinstance(node, Traced):
        code = ADDRESS.sub("", repr(node.code))
        return "traced", {"code": code, "consts": node.consts, "gradient": node.gradient}
    if isinstance(node, Column):
        return "column", {"dim": node.dim, "index": node.index, "values": node.values}
    if isinstance(node, Pinned):
        return "pinned", {"tree": node.tree}
    if schema.tag_of(node) or isinstance(node, Record):
        return schema.tag_of(node) or f"class {type(node).__name__}", schema.defining_fields(node)
    if schema.is_leaf(node):
        return None
    # The class of a user's container shows in the traces, if it matters.
    return "container", dict(zip(*schema.branches(node)[:2]))
