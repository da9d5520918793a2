"""What a saved table holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gdjax.compile.plan import Plan
from gdjax.run.history import Spacing
from gdjax.run.job import Job
from gdjax.run.result import Remarks, Result
from gdjax.storage import archive, format1, schema
from gdjax.storage.codec import Decoder, Encoder
from gdjax.storage.digests import TRACED, identity
from gdjax.storage.folder import Folder
from gdjax.storage.template import Template, fitting

MANIFEST = "gdjax-runs.json"
AXIS_MAPS = ("labels", "codes", "dims")
AXIS_SETS = ("objective", "numbered", "restarts", "rivals")


class StoredPart(NamedTuple):
    """Runs that shared a compiled program."""

    result: Result  # whose arrays have one entry a run
    plan: Plan
    spacing: Spacing
    limits: np.ndarray  # the step that each run was allowed to reach
    rows: np.ndarray | None  # of the job, for each run; None if they are all here, in order
    steps_per_epoch: int  # or 0 if there is no data
    slots: int  # of history
    job: int  # its place among those of its call
    call: int  # its place among the table's


class StoredCall(NamedTuple):
    keywords: dict[str, Any]  # of `sweep`
    provenance: dict[str, Any]
    digests: dict[str, Any]  # their "format", and one for each of the problem's "parts"
    sizes: list[int]  # of the jobs
    missing: tuple[str, ...] = ()  # the keywords that could not be read back whole


class StoredTable(NamedTuple):
    seconds: float
    signs: dict[str, int]
    coords: dict[str, Any]  # `AXIS_MAPS` and `AXIS_SETS`
    index: np.ndarray  # type: ignore[assignment]  # of each run, among the runs of all parts in turn
    parts: list[StoredPart]
    calls: list[StoredCall]  # several if tables were joined, or some runs were resumed


def digests_of(jobs: Sequence[Job]) -> dict[str, Any]:
    return {"format": archive.FORMAT, "parts": identity(jobs)}


def differing_parts(digests: dict[str, Any], jobs: Sequence[Job], upgraded: bool) -> list[str]:
    """Where `jobs` are not what a table's digests stand for. After an upgrade, traced parts cannot be compared."""
    found = format1.identity(jobs) if digests["format"] == 1 else identity(jobs)
    compared = [name for name in found if name in digests["parts"] and not (upgraded and name in TRACED)]
    return [name for name in compared if found[name] != digests["parts"][name]]


def write_table(path: archive.FilePath, manifest: dict[str, Any], encode: Encoder) -> None:
    """Writes what `encoded_table` gave."""
    target = archive.local_path("path", path).resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Give the name of a file, such as runs.gdjax.")
    if target.exists() and not target.is_file():
        raise ValueError(f"{target} is not an ordinary file, so it cannot be replaced.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with archive.replacing(target) as file:
        archive.write(file, MANIFEST, manifest, encode.arrays)


def encoded_table(table: StoredTable, swept: Mapping[str, type]) -> tuple[dict[str, Any], Encoder]:
    """A table's manifest, and the encoder that holds its arrays."""
    encode = Encoder(swept)
    parts = [_encoded(encode, part) for part in table.parts]
    encode.template = Template(table.parts[0].result.params, run_axes=1)
    axes = {name: encode(table.coords[name]) for name in AXIS_MAPS}
    manifest = {
        "seconds": table.seconds,
        "signs": table.signs,
        "coords": axes | {name: sorted(table.coords[name]) for name in AXIS_SETS},
        "index": encode(table.index),
        "parts": parts,
    }
    first, *others = (
        {"call": {name: encode(value) for name, value in call.keywords.items()}}
        | {"provenance": call.provenance, "digests": call.digests, "sizes": call.sizes}
        for call in table.calls
    )
    return manifest | first | {"other_calls": others}, encode


def read_table(path: archive.FilePath, templates: list[Template], swept: Mapping[str, type]) -> StoredTable:
    source = archive.local_path("path", path)
    kind = "a table saved by gdjax's Runs.save"
    opened = Folder(source).opened_table() if source.is_dir() else archive.opened(source, MANIFEST, kind)
    with opened as (manifest, read), jax.enable_x64(manifest["provenance"]["x64"]):
        manifest = format1.table_manifest(manifest) if manifest["format"] == 1 else manifest
        decode, axes = Decoder(read, swept), manifest["coords"]
        parts = [_decoded(decode, {"job": job} | part, templates) for job, part in enumerate(manifest["parts"])]
        coords = {name: decode(axes[name]) for name in AXIS_MAPS} | {
            name: frozenset(axes.get(name, ())) for name in AXIS_SETS
        }
        # A start that holds several models cannot borrow its classes from one of them.
        alike = len({(str(part["outline"]), part["statics"]) for part in manifest["parts"]}) == 1
        decode.template = decode.template if alike else None
        calls = [_decoded_call(decode, call) for call in [manifest, *manifest.get("other_calls", ())]]
        return StoredTable(manifest["seconds"], manifest["signs"], coords, decode(manifest["index"]), parts, calls)


def _decoded_call(decode: Decoder, call: dict[str, Any]) -> StoredCall:
    keywords, missing = {}, []
    for name, value in call["call"].items():
        decode.whole = True
        keywords[name] = decode(value)
        if not decode.whole:
            missing.append(name)
    return StoredCall(keywords, call["provenance"], call["digests"], call["sizes"], tuple(missing))


def _encoded(encode: Encoder, part: StoredPart) -> dict[str, Any]:
    template = encode.template = Template(part.result.params, run_axes=1)
    fields = schema.fields_of(part.result)
    remarks = fields.pop("remarks")
    return {
        "result": {name: encode(value) for name, value in fields.items()},
        "remarks": {"limits": remarks.limits, "note": remarks.note},
        "outline": template.outline,
        "statics": template.statics,
        "plan": schema.stored_plan(part.plan),
        "spacing": encode(part.spacing),
        "limits": encode(part.limits),
        "rows": encode(part.rows),
        "steps_per_epoch": part.steps_per_epoch,
        "slots": part.slots,
        "job": part.job,
        "call": part.call,
    }


def _decoded(decode: Decoder, part: dict[str, Any], templates: list[Template]) -> StoredPart:
    decode.template = fitting(templates, part["outline"], part["statics"]) if templates else None
    remarks = Remarks(limits=part["remarks"]["limits"], note=part["remarks"]["note"])
    result = schema.record_from("Result", {k: decode(v) for k, v in part["result"].items()} | {"remarks": remarks})
    plan, spacing = schema.plan_from(part["plan"]), decode(part["spacing"])
    limits, rows, epoch = decode(part["limits"]), decode(part["rows"]), part.get("steps_per_epoch", 0)
    slots = part.get("slots", result.history["step"].shape[1] if result.history else 0)
    return StoredPart(result, plan, spacing, limits, rows, epoch, slots, part["job"], part.get("call", 0))
