"""Reads format 1, which gdjax 0.1 wrote. What this file says of that release is frozen.

Format 1 stored leaves by position, and classes by name. Those names are the tags in `schema`, which also lists the
fields of each rule's state in their old order.
"""

from __future__ import annotations

import functools
import hashlib
import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gdjax.data.source import Order, Source
from gdjax.pytree import Column, PyTree, Record, is_key
from gdjax.run.job import Job
from gdjax.run.packing import Packed
from gdjax.storage import schema
from gdjax.storage.digests import ADDRESS, raw_bytes, step_options, streamed_rows
from gdjax.storage.schema import Arrays

MARKS = {"clock": "clock", "status": "status", "pruned": "suspended", "concluded": "finalized"}
SPACING = ("stride", "density")
OPTIONAL = ("run.value", "run.step_size", "run.idle")  # a later release may have no use for these
PRUNING_FIELDS = ("metric", "over", "share", "first", "at_least")
# Where successive halving stood, by the number of rungs that it had passed.
SEARCHES: Sequence[dict[str, Any]] = (
    {},
    {"rung": 1, "until": 0.5},
    {"rung": 2, "until": 1.0},
    {"rung": 2, "until": 1.0, "done": True},
)
# What each criterion read at a check, and the number of scalars that it remembered.
CRITERIA = {
    "GradNorm": (("grad_norm",), 0),
    "LossBelow": (("loss",), 0),
    "Plateau": ((), 2),
    "Stationary": (("steepness", "loss"), 5),
    "StepSize": (("step_size",), 0),
}


def table_manifest(old: dict[str, Any]) -> dict[str, Any]:
    """A table's manifest as format 2 has it."""

    def part(old: dict[str, Any]) -> dict[str, Any]:
        plan = {"version": 1, "fields": dict(zip(old["plan"]["keys"], old["plan"]["items"]))}
        spacing = {"is": "record", "tag": "Spacing", "fields": dict(zip(SPACING, old["spacing"]))}
        return old | {"plan": plan, "spacing": spacing, "result": _values(old["result"])}

    digests = {"format": 1, "parts": old["digests"]}
    return old | {"parts": [*map(part, old["parts"])], "call": _values(old["call"]), "digests": digests}


def steps_in(folder: Path) -> list[Path]:
    """Orbax's folders, the latest last."""
    steps = {path.parent for item in ("about", "runs") for path in folder.glob(f"*/{item}/")}
    return sorted((path for path in steps if path.name.isdecimal()), key=lambda path: int(path.name))


def remove_steps(folder: Path) -> None:
    for path in [*steps_in(folder), *folder.glob("*.orbax-checkpoint-tmp*")]:
        shutil.rmtree(path, ignore_errors=True)


def read_checkpoint(folder: Path, label: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's manifest as format 2 has it, except that each group's arrays are by position."""
    import orbax.checkpoint as ocp
    from etils import epath

    step, rank = steps_in(folder)[-1], jax.process_index()
    about = json.loads((step / "about" / "metadata").read_text())
    alone = ocp.options.MultiprocessingOptions(rank, {rank}, f"gdjax{rank}")
    arrays = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone).restore(epath.Path(step / "runs"))
    groups = []
    for index, group in enumerate(about["groups"]):
        saved, spacing = arrays[str(index)], schema.record_from("Spacing", dict(zip(SPACING, group["spacing"])))
        groups.append({"arrays": saved, "spacing": spacing, "budget": int(saved["clock"].max())})  # as far as is known
    known = {"format": 1, "versions": label.get("versions", {}), "problem": dict(label["problem"])}
    return known | {"search": SEARCHES[int(about["rungs"])], "groups": groups}


def named_arrays(job: Job, run: Any, history: PyTree, saved: Arrays) -> Arrays:
    """A group's arrays by their names in format 2. `run` is a current `RunState`, and supplies the user's own trees."""
    state = list(_state_names(job, schema.fields_of(run)))
    if len(state) != 1 + max(int(key[5:]) for key in saved if key.startswith("state")):
        raise ValueError("its runs have another layout")
    old_names: dict[str, Any] = dict(MARKS)
    old_names |= {f"record{i}": name for i, name in enumerate(_names(history, "history"))}
    old_names |= {f"state{i}": name for i, name in enumerate(state) if name}
    arrays: Arrays = {}
    for old, name in old_names.items():
        if isinstance(name, tuple):
            arrays |= schema.named_leaves(name[1].replace(vector=saved[old]).tree(), name[0])
        elif old in saved:  # empty arrays were left out
            arrays[name] = saved[old]
    if job.problem.config.keep:  # the best point had no state of its own, and was returned with the last
        arrays |= {
            name.replace("run.", "run.best.", 1): a for name, a in arrays.items() if name.startswith("run.memory")
        }
    return arrays


def in_common(arrays: Arrays, saved: Arrays) -> tuple[Arrays, Arrays]:
    """Leaves out today's arrays that format 1 lacked, and the old ones that are optional."""
    saved = {name: array for name, array in saved.items() if name in arrays or name not in OPTIONAL}
    return {name: array for name, array in arrays.items() if name in saved}, saved


def row_dims(job: Job) -> list[str]:
    """The dimensions along which a group's runs were ordered, slowest first."""
    problem, sampler = job.problem, job.problem.config.sampler
    seeds = problem.rngs.seed if problem.rngs and sampler and sampler.sampling != "ordered" else None
    leaves = schema.named_leaves((problem.data, problem.val_data, seeds, problem.rule, problem.stop), "")
    return list(dict.fromkeys([*(leaf.dim for _, leaf in leaves if isinstance(leaf, Column)), *job.choices]))


def identity(jobs: Sequence[Job]) -> dict[str, str]:
    """The old digests of the parts that are not traced. They cover no structure."""
    streamed = functools.cache(_streamed_digest)
    parts = [_parts(job, streamed(job.source, job.pass_order) if job.source else job.problem.data) for job in jobs]
    return {name: _digest([part[name] for part in parts]) for name in parts[0]}


def pruning_text(policy: Any) -> str:
    fields = ", ".join(f"{name}={getattr(policy, name, None)!r}" for name in PRUNING_FIELDS) if policy else ""
    return f"SuccessiveHalving({fields})" if policy else "None"


def _values(node: Any) -> Any:
    if isinstance(node, list):
        return [*map(_values, node)]
    if not isinstance(node, dict):
        return node
    node = {key: _values(value) for key, value in node.items()}
    if node.get("is") != "node" or not node["module"].startswith("gdjax.") or node["name"] not in schema.RECORDS:
        return node
    pairs = zip(node["keys"] + node["statics"]["keys"], node["items"] + node["statics"]["items"])
    return {"is": "record", "tag": node["name"], "fields": dict(pairs)}


def _names(tree: PyTree, path: str) -> list[Any]:
    """The name of each leaf. A vector that held many leaves is a pair of its path and its `Packed`."""
    boxed = jax.tree.map(lambda node: _Box(node), tree, is_leaf=lambda node: isinstance(node, Packed))
    leaves = schema.named_leaves(boxed, path)
    return [(name, box.node) if isinstance(box.node, Packed) else name for name, box in leaves]


class _Box:
    def __init__(self, node: Any) -> None:
        self.node = node


def _state_names(job: Job, run: dict[str, Any]) -> Iterator[Any]:
    """A name for each leaf of the old `Run`, in the order of its 17 fields, or None for one that is dropped."""
    problem, config, traits = job.problem, job.problem.config, job.problem.rule.traits
    tags = [schema.tag_of(criterion) or "" for criterion in problem.stop]
    needs = {name for tag, c in zip(tags, problem.stop) for name in (CRITERIA[tag][0] if tag in CRITERIA else c.needs)}
    for field in ("x", "riders", "memory", "grad"):
        yield from _names(run[field], f"run.{field}")
    if traits.needs_value:
        yield "run.value"
    yield from _names(run["point"], "run.point")
    yield "run.loss"
    if not config.noisy:
        yield "run.sizes['grad_norm']"
        if "steepness" in needs:
            yield None
    if traits.searches and "steepness" in needs:  # steepest
        yield from (None for _ in jax.tree.leaves(run["x"]))
    if "step_size" in needs:
        yield "run.step_size"
    yield from ("run.first_loss", "run.steps", "run.status")
    if problem.stop and not config.noisy and not traits.searches:
        yield "run.idle"
    for index, tag in enumerate(tags):
        if tag in ("Stationary", "StepSize"):
            yield from (None for _ in range(CRITERIA[tag][1]))
        elif tag in CRITERIA:
            yield from (f"run.watch[{index}][{i}]" for i in range(CRITERIA[tag][1]))
        else:
            yield from _names(run["watch"][index], f"run.watch[{index}]")
    if config.keep:
        yield from (*_names(run["x"], "run.best.x"), "run.best.cost", "run.best.step")
    if config.noisy and "loss" in config.recorded:
        yield from ("run.tally[0]", "run.tally[1]")


def _parts(job: Job, data: PyTree) -> dict[str, Any]:
    problem, config, sampler = job.problem, job.problem.config, job.problem.config.sampler
    batches = (
        sampler and f"Sampler(rows={sampler.rows}, batch_size={sampler.batch_size}, sampling={sampler.sampling!r})"
    )
    return {
        "axes": job.choices,
        "data": (data, problem.val_data),
        "batch_size or sampling": (str(batches), job.source and job.source.block_bytes, step_options(job)),
        "args": [loss.args for loss in (problem.loss, problem.reported_loss) if loss is not None],
        "start": (job.origin.arrays, job.origin.state, job.origin.model_state),
        "rule": problem.rule,
        "stop or keep": (problem.stop, config.keep, config.check_every),
        "key or seeds": problem.rngs and (problem.rngs.key_data, problem.rngs.seed),
        "history": (config.recorded, job.record_every),
    }


def _streamed_digest(source: Source, order: Order) -> str:
    digest = hashlib.sha256()
    for block in streamed_rows(source, order):
        for rows in block:
            digest.update(raw_bytes(rows))
    return digest.hexdigest()


def _digest(tree: Any) -> str:
    digest = hashlib.sha256()

    def add(tree: Any) -> None:
        for leaf in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, Record) or bool(schema.tag_of(node))):
            if isinstance(leaf, Record):
                add((schema.tag_of(leaf) or type(leaf).__name__, schema.defining_fields(leaf)))
            elif isinstance(leaf, tuple):
                add(list(schema.defining_fields(leaf).values()))
            elif isinstance(leaf, Column):
                add((leaf.dim, leaf.index, leaf.values))
            elif isinstance(leaf, jax.Array | np.ndarray | np.generic):
                array = np.asarray(jax.random.key_data(leaf) if is_key(leaf) else leaf)
                digest.update(f"{array.dtype}{array.shape}".encode())
                digest.update(raw_bytes(array))
            else:
                digest.update(ADDRESS.sub("", repr(leaf)).encode())

    add(tree)
    return digest.hexdigest()[:32]
