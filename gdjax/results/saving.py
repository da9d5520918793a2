"""Turns a table into the plain records that `storage` keeps, and back."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from gdjax.prepare.axis import Axis
from gdjax.prepare.call import keywords_of
from gdjax.prepare.coordinates import Coordinates
from gdjax.results.replay import Part, Recipe
from gdjax.results.table import Table, rows_at
from gdjax.rules.selection import is_function
from gdjax.storage.archive import FilePath
from gdjax.storage.codec import Encoder, Unsaved
from gdjax.storage.tables import AXIS_MAPS, AXIS_SETS, StoredPart, StoredTable, encoded_table, read_table, write_table
from gdjax.storage.template import Template

NEVER_SAVED = ("data", "val_data")


def save_table(table: Table, path: FilePath) -> None:
    write_table(path, *encoded(table, table._recipe.digests))


def encoded(table: Table, digests: dict[str, Any]) -> tuple[dict[str, Any], Encoder]:
    recipe, starts = table._recipe, table._starts
    kept, index = np.unique(table._index, return_inverse=True)
    chosen = np.split(kept, np.searchsorted(kept, starts[1:-1]))
    unsaved = [name for name in (*NEVER_SAVED, *recipe.missing) if recipe.call[name] is not None]
    stored = StoredTable(
        provenance=table.provenance,
        seconds=table.seconds,
        signs=table.signs,
        coords={name: getattr(table.coords, name) for name in (*AXIS_MAPS, *AXIS_SETS)},
        index=index,
        parts=[_stored(part, rows - start) for part, rows, start in zip(table._parts, chosen, starts)],
        call=recipe.call | {name: Unsaved(name) for name in unsaved},
        digests=digests,
        sizes=recipe.sizes,
    )
    return encoded_table(stored, Axis)


def load_table(path: FilePath, like: Any) -> tuple[Any, ...]:
    """The arguments of a table's constructor."""
    stored = read_table(path, [] if like is None else _templates_of(like), Axis)
    parts = list(map(Part._make, stored.parts))
    call = keywords_of(stored.call)
    recipe = Recipe(call, [], stored.sizes, stored.provenance, stored.digests, stored.missing)
    coords = Coordinates(**stored.coords, runs=len(stored.index))
    return coords, stored.seconds, stored.signs, parts, stored.index, recipe


def _stored(part: Part, rows: np.ndarray) -> StoredPart:
    """A part as stored: only the chosen rows, so that a small selection makes a small file."""
    whole = len(rows) == len(part.result.loss)
    in_job = None if whole and part.rows is None else part.in_job(rows)
    result = part.result if whole else rows_at(part.result, rows)
    return StoredPart(result, part.plan, part.spacing, part.limits[rows], in_job, part.steps_per_epoch)


def _templates_of(like: Any) -> list[Template]:
    """The templates for any start of a sweep: parameters, a function that draws them, or an axis of either."""
    if isinstance(like, Axis):
        entries = [like.entry(0)] if like.entries is None else like.entries
        return [template for entry in entries for template in _templates_of(entry)]
    return [Template(like(jax.random.key(0)) if is_function(like) else like)]
