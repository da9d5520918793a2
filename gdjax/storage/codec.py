"""Turns values into JSON and arrays, and back. Decoding imports nothing, and calls nothing that a file names.

A value is a JSON scalar, a list, or an object whose "is" says what it stands for.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gdjax.pytree import Record, is_key
from gdjax.rules.selection import Pinned, pinned
from gdjax.storage import schema
from gdjax.storage.schema import branches, is_leaf
from gdjax.storage.template import Template, name_of

SWEPT_FIELDS = {"axis": ("name", "dim", "entries", "stack", "labels"), "derived": ("function", "operands")}
MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": collections.OrderedDict}


@dataclasses.dataclass(frozen=True, repr=False)
class Unsaved:
    """Stands where a saved tree had a function or another object that is not data."""

    name: str

    def __repr__(self) -> str:
        return f"<{self.name}: not saved>"


class Encoder:
    def __init__(self, swept: Mapping[str, type]) -> None:
        """`swept` has the class for each key of `SWEPT_FIELDS`."""
        self._swept = {cls: kind for kind, cls in swept.items()}
        self.arrays: list[np.ndarray] = []
        self.template: Template | None = None  # the parameters that the next values belong to
        self._seen: dict[Any, tuple[Any, dict[str, Any]]] = {}  # holding each value keeps its place from being reused

    def __call__(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
            return value
        if type(value) is list:
            return [*map(self, value)]
        if isinstance(value, (np.ndarray, np.generic, jax.Array, *self._swept)):
            # Two views of the same memory are stored once.
            place = (
                (value.ctypes.data, value.shape, value.strides, value.dtype) if type(value) is np.ndarray else id(value)
            )
            if place not in self._seen:
                encoded = self._axis(value) if isinstance(value, tuple(self._swept)) else self._array(value)
                self._seen[place] = value, encoded | {"id": len(self._seen)}
            return self._seen[place][1]
        if type(value) in (float, complex):
            return {"is": type(value).__name__, "text": repr(value)}
        if type(value) is tuple:
            return {"is": "tuple", "items": self(list(value))}
        if type(value) in MAPPINGS.values():
            return {"is": type(value).__name__, "keys": self(list(value)), "items": self(list(value.values()))}
        if isinstance(value, Pinned):
            return {"is": "pinned", "tree": self(value.tree)}
        if tag := schema.tag_of(value):
            return {"is": "record", "tag": tag, "fields": {k: self(v) for k, v in schema.fields_of(value).items()}}
        like = self.template and self.template.path_of(value)
        if is_leaf(value):
            return {"is": "unsaved", "name": value.name if isinstance(value, Unsaved) else name_of(value), "like": like}
        keys, children = branches(value)[:2]
        node = {"is": "node", "module": type(value).__module__, "name": type(value).__qualname__, "like": like}
        statics = {name: vars(value)[name] for name in value.static_names} if isinstance(value, Record) else {}
        return node | {"keys": self(keys), "items": self(children), "statics": self(statics)}

    def _axis(self, axis: Any) -> dict[str, Any]:
        kind = next(kind for cls, kind in self._swept.items() if isinstance(axis, cls))
        return {"is": kind} | {name: self(getattr(axis, name)) for name in SWEPT_FIELDS[kind]}

    def _array(self, value: Any) -> dict[str, Any]:
        if is_key(value):
            return {"is": "key", "impl": str(jax.random.key_impl(value)), "data": self(jax.random.key_data(value))}
        array = np.asarray(value)
        if array.dtype == object:
            return {"is": "labels", "items": [self(_as_label(label)) for label in array.flat]}
        # NumPy's format lacks bfloat16 and similar dtypes, so their bits are stored as unsigned integers.
        exotic = array.dtype.isbuiltin == 2
        self.arrays.append(array.view(f"u{array.itemsize}") if exotic else array)
        kind = "jax" if isinstance(value, jax.Array) else "scalar" if isinstance(value, np.generic) else "numpy"
        about = {"dtype": array.dtype.name if exotic else None, "weak": getattr(value, "weak_type", False)}
        return {"is": "array", "file": len(self.arrays) - 1, "kind": kind} | about


class Decoder:
    def __init__(self, read: Callable[[int], np.ndarray], swept: Mapping[str, type] | None = None) -> None:
        self._swept = swept or {}
        self.template: Template | None = None
        self.whole = True  # becomes False when something could not be decoded as it was
        self._read = read
        self._seen: dict[int, tuple[Any, bool]] = {}

    def __call__(self, value: Any) -> Any:
        if not isinstance(value, dict):
            return [*map(self, value)] if isinstance(value, list) else value
        if "id" not in value:
            return self._made(value)
        if value["id"] not in self._seen:  # one axis in two places must stay one object
            before, self.whole = self.whole, True
            self._seen[value["id"]] = self._made(value), self.whole
            self.whole = before
        made, whole = self._seen[value["id"]]
        self.whole &= whole
        return made

    def _made(self, value: dict[str, Any]) -> Any:
        match kind := value["is"]:
            case "float" | "complex":
                return float(value["text"]) if kind == "float" else complex(value["text"])
            case "tuple":
                return tuple(self(value["items"]))
            case "dict" | "OrderedDict":
                return MAPPINGS[kind](zip(self(value["keys"]), self(value["items"]), strict=True))
            case "labels":
                return np.fromiter(self(value["items"]), object, len(value["items"]))
            case "key":
                return jax.random.wrap_key_data(self(value["data"]), impl=value["impl"])
            case "array":
                return self._array(value)
            case "pinned":
                return pinned("A saved mask", self(value["tree"]))
            case "axis" | "derived":
                axis: Any = object.__new__(self._swept[kind])
                vars(axis).update({name: self(value[name]) for name in SWEPT_FIELDS[kind]})
                return axis
            case "record":
                return schema.record_from(value["tag"], {k: self(v) for k, v in value["fields"].items()})
            case "unsaved" | "node":
                return self._object(value)
        raise ValueError(f"unknown kind of value, {kind!r}")

    def _array(self, value: dict[str, Any]) -> Any:
        array = self._read(value["file"])
        array = array.view(jnp.dtype(value["dtype"])) if value["dtype"] else array
        if value["kind"] == "jax":
            return jnp.asarray(array.item() if value["weak"] and not array.ndim else array)
        return array[()] if value["kind"] == "scalar" else array

    def _object(self, value: dict[str, Any]) -> Any:
        """Decodes an object: like the template's if there is one, else of a known class, else as a dict."""
        if self.template and value["like"] in self.template.nodes:
            like = self.template.nodes[value["like"]]
            return like if value["is"] == "unsaved" else branches(like)[2].unflatten(self(value["items"]))
        if value["is"] == "unsaved":
            self.whole = False
            return Unsaved(value["name"])
        fields = dict(zip(self(value["keys"]), self(value["items"]), strict=True))
        cls = getattr(sys.modules.get(value["module"]), "__dict__", {}).get(value["name"])  # only if already loaded
        made = schema.rebuilt(cls, fields | self(value["statics"])) if isinstance(cls, type) else None
        self.whole &= made is not None
        return fields if made is None else made


def _as_label(label: Any) -> Any:
    if type(label) is tuple:
        return tuple(map(_as_label, label))
    return (
        label
        if label is None or type(label) in (bool, int, float, str) or isinstance(label, np.generic)
        else str(label)
    )
