"""What a saved table holds, in format 1."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import numpy as np

from gdjax.engine.plan import Plan
from gdjax.run.history import Spacing
from gdjax.run.result import Remarks, Result
from gdjax.solve.call import Call
from gdjax.solve.coordinates import Coordinates
from gdjax.solve.recipe import LoadedRecipe
from gdjax.solve.replay import Layout
from gdjax.solve.saving import archive
from gdjax.solve.saving.codec import Decoder, Encoder, Unsaved
from gdjax.solve.saving.template import Template, fitting, templates_of
from gdjax.solve.table import Part, Table, rows_at

NEVER_SAVED = ("data", "val_data")
AXIS_MAPS = ("labels", "codes", "dims")
AXIS_SETS = ("objective", "numbered", "restarts")


def save_table(table: Table, path: archive.FilePath) -> None:
    encode, recipe, coords = Encoder(), table._recipe, table.coords
    kept, index = np.unique(table._index, return_inverse=True)
    starts = table._starts
    chosen = np.split(kept, np.searchsorted(kept, starts[1:-1]))
    parts = [_encoded(encode, part, rows - start) for part, rows, start in zip(table._parts, chosen, starts)]
    encode.template = Template(table._parts[0].result.params, run_axes=1)
    unsaved = [name for name in (*NEVER_SAVED, *recipe.missing) if getattr(recipe.call, name) is not None]
    call = recipe.call._replace(**{name: Unsaved(name) for name in unsaved})
    axes = {name: encode(getattr(coords, name)) for name in AXIS_MAPS}
    manifest = {
        "provenance": table.provenance,
        "seconds": table.seconds,
        "signs": table.signs,
        "coords": axes | {name: sorted(getattr(coords, name)) for name in AXIS_SETS},
        "index": encode(index),
        "parts": parts,
        "call": {name: encode(value) for name, value in call._asdict().items()},
        "digests": recipe.digests,
        "sizes": recipe.sizes,
    }
    archive.write(path, manifest, encode.arrays)


def load_table(path: archive.FilePath, like: Any) -> tuple[Any, ...]:
    """The arguments of a table's constructor."""
    templates = [] if like is None else templates_of(like)
    with archive.opened(path) as (manifest, read), jax.enable_x64(manifest["provenance"]["x64"]):
        decode, axes = Decoder(read), manifest["coords"]
        parts = [_decoded(decode, part, templates) for part in manifest["parts"]]
        index = decode(manifest["index"])
        sets: dict[str, Any] = {name: frozenset(axes[name]) for name in AXIS_SETS}
        coords = Coordinates(**{name: decode(axes[name]) for name in AXIS_MAPS}, **sets, runs=len(index))
        # A start that holds several models cannot borrow its classes from one of them.
        alike = len({(str(part["outline"]), part["statics"]) for part in manifest["parts"]}) == 1
        decode.template = decode.template if alike else None
        call, missing = dict.fromkeys(Call._fields), []
        for name in filter(manifest["call"].__contains__, Call._fields):
            decode.whole = True
            call[name] = decode(manifest["call"][name])
            missing += [name] * (not decode.whole)
        facts = {name: manifest[name] for name in ("digests", "sizes", "provenance")} | {"missing": missing}
        recipe = LoadedRecipe(Call(**call), [], manifest["provenance"]["x64"], facts)
        return coords, manifest["seconds"], manifest["signs"], parts, index, recipe


def _encoded(encode: Encoder, part: Part, rows: np.ndarray) -> dict[str, Any]:
    """Only the chosen rows, so that a small selection makes a small file."""
    layout, whole = part.layout, len(rows) == len(part.result.loss)
    result = part.result if whole else rows_at(part.result, rows)
    template = encode.template = Template(result.params, run_axes=1)
    return {
        "result": {name: encode(getattr(result, name)) for name in Result.child_names},
        "remarks": {"limits": result.remarks.limits, "note": result.remarks.note},
        "outline": template.outline,
        "statics": template.statics,
        "plan": encode(dataclasses.asdict(layout.plan)),
        "spacing": encode(list(layout.spacing)),
        "limits": encode(layout.limits[rows]),
        "rows": None if whole and part.rows is None else encode(part.in_job(rows)),
    }


def _as_plan(saved: dict[str, Any]) -> Plan:
    """A field that is newer than the file takes its default, or None. If that changes any bits, `rerun` says so."""
    defaults = {f.name: None if f.default is dataclasses.MISSING else f.default for f in dataclasses.fields(Plan)}
    fields: dict[str, Any] = {name: saved.get(name, default) for name, default in defaults.items()}
    return Plan(**fields)


def _decoded(decode: Decoder, part: dict[str, Any], templates: list[Template]) -> Part:
    decode.template = fitting(templates, part["outline"], part["statics"]) if templates else None
    fields = {name: decode(value) for name, value in part["result"].items()}
    layout = Layout(_as_plan(decode(part["plan"])), Spacing(*decode(part["spacing"])), decode(part["limits"]))
    return Part(Result(**fields, remarks=Remarks(**part["remarks"])), layout, decode(part["rows"]))
