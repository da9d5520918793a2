"""Turns a table into the plain records that `storage` keeps, and back."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from gdjax.prepare.axis import Axis, Derived
from gdjax.prepare.call import keywords_of
from gdjax.prepare.coordinates import Coordinates
from gdjax.results.replay import Part, Recipe
from gdjax.results.table import Table, rows_at
from gdjax.rules.selection import is_function
from gdjax.storage.archive import FilePath
from gdjax.storage.codec import Encoder, Unsaved
from gdjax.storage.tables import (
    AXIS_MAPS,
    AXIS_SETS,
    StoredCall,
    StoredPart,
    StoredTable,
    encoded_table,
    read_table,
    write_table,
)
from gdjax.storage.template import Template

NEVER_SAVED = ("data", "val_data")
SWEPT = {"axis": Axis, "derived": Derived}


def save_table(table: Table, path: FilePath) -> None:
    write_table(path, *encoded(table))


def encoded(table: Table, digests: dict[str, Any] | None = None) -> tuple[dict[str, Any], Encoder]:
    """`digests` are those of the table's one call, if they are known already."""
    starts, recipes = table._starts, list(dict.fromkeys(part.recipe for part in table._parts))
    kept, index = np.unique(table._index, return_inverse=True)
    chosen = np.split(kept, np.searchsorted(kept, starts[1:-1]))
    stored = StoredTable(
        seconds=table.seconds,
        signs=table.signs,
        coords={name: getattr(table.coords, name) for name in (*AXIS_MAPS, *AXIS_SETS)},
        index=index,
        parts=[_stored_part(part, rows - start, recipes) for part, rows, start in zip(table._parts, chosen, starts)],
        calls=[_stored_call(recipe, digests or recipe.digests) for recipe in recipes],
    )
    return encoded_table(stored, SWEPT)


def load_table(path: FilePath, like: Any) -> tuple[Any, ...]:
    """The arguments of a table's constructor."""
    stored = read_table(path, [] if like is None else _templates_of(like), SWEPT)
    recipes = [
        Recipe(keywords_of({}) | call.keywords, [], call.sizes, call.provenance, call.digests, call.missing)
        for call in stored.calls
    ]
    parts = [Part._make([*part[:-1], recipes[part.call]]) for part in stored.parts]
    return Coordinates(**stored.coords, runs=len(stored.index)), stored.seconds, stored.signs, parts, stored.index


def _stored_call(recipe: Recipe, digests: dict[str, Any]) -> StoredCall:
    unsaved = {name: Unsaved(name) for name in (*NEVER_SAVED, *recipe.missing) if recipe.call[name] is not None}
    return StoredCall(recipe.call | unsaved, recipe.provenance, digests, recipe.sizes)


def _stored_part(part: Part, rows: np.ndarray, recipes: list[Recipe]) -> StoredPart:
    """Only the chosen rows, so that a small selection makes a small file."""
    if len(rows) < len(part.result.loss):
        part = part._replace(result=rows_at(part.result, rows), limits=part.limits[rows], rows=part.in_job(rows))
    return StoredPart._make([*part[:-1], recipes.index(part.recipe)])


def _templates_of(like: Any) -> list[Template]:
    """The templates for any start of a sweep: parameters, a function that draws them, or an axis of either."""
    if isinstance(like, Axis):
        entries = [like.entry(0)] if like.entries is None else like.entries
        return [template for entry in entries for template in _templates_of(entry)]
    return [Template(like(jax.random.key(0)) if is_function(like) else like)]
