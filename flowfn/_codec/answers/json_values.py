"""Python values as a JSON Schema sees them, which is all that a process without the types has."""

from __future__ import annotations

import datetime as dt
import enum
import json
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import partial
from pathlib import Path, PurePath
from typing import Any
from uuid import UUID

from flowfn._codec.classes import MISSING, fields_of
from flowfn._codec.preview import preview
from flowfn._model.durations import from_iso

# The class that a string of each format stands for, and how to read one.
FORMATS: dict[str, tuple[type, Callable[[str], Any]]] = {
    "date-time": (dt.datetime, partial(from_iso, dt.datetime)),
    "date": (dt.date, partial(from_iso, dt.date)),
    "time": (dt.time, partial(from_iso, dt.time)),
    "duration": (dt.timedelta, str),
    "uuid": (UUID, UUID),
    "decimal": (Decimal, Decimal),
    "path": (PurePath, Path),
    "binary": (bytes, str.encode),
}


def refusal(path: str, expected: str, value: object) -> str:
    return f"{path} must be {expected}, not {preview(value, 60)}"


def inside(path: str, key: object) -> str:
    return f"{path}.{key}" if isinstance(key, str) and key.isidentifier() else f"{path}[{key!r}]"


def plain(value: Any) -> Any:
    """The value as JSON sees it, one level deep."""
    cls = type(value)
    if isinstance(value, enum.Enum):
        return plain(value.value)
    if isinstance(value, tuple | set | frozenset):
        return list(value)
    if (fields := fields_of(cls)) is None:
        return dict(value) if isinstance(value, Mapping) else value
    held = {field.name: getattr(value, field.name, MISSING) for field in fields}
    if getattr(cls, "__pydantic_root_model__", False):
        return plain(held["root"])
    return {name: item for name, item in held.items() if item is not MISSING}


def same(left: Any, right: Any) -> bool:
    """Equality as in JSON, where True is not 1."""
    left, right = plain(left), plain(right)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(same, left, right))
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)
    return isinstance(left, bool) == isinstance(right, bool) and (left == right) is True


def value_json(value: Any, *, hiding: bool = False) -> Any:
    """A value as JSON. Dataclasses and models become objects, and what else it lacks, text.

    With `hiding`, a field with `repr=False` is only named, as it may hold a credential.
    """

    def one_level(part: Any) -> Any:
        if (flat := plain(part)) is not part:
            fields = fields_of(type(part)) if hiding and isinstance(flat, dict) else None
            hidden = {each.name: "<hidden>" for each in fields or () if not each.shown}
            return flat | hidden if hidden else flat
        return part.isoformat() if hasattr(part, "isoformat") else str(part)

    try:
        return json.loads(json.dumps(value, default=one_level), parse_constant=str)
    except (TypeError, ValueError, RecursionError):
        return preview(value)
