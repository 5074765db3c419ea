"""JSON that keeps types. What JSON lacks is written as `{"$flowfn": [tag, content]}`."""

from __future__ import annotations

import base64
import datetime as dt
import json
import math
import re
import sys
from collections.abc import Callable
from decimal import Decimal
from typing import Any
from uuid import UUID

from flowfn._codec import exceptions
from flowfn._codec.classes import name_of
from flowfn._codec.preview import preview_error
from flowfn._codec.references import (
    SCRIPT_MODULES,
    from_script,
    is_running_script,
    look_up,
    script_name,
)
from flowfn._model.errors import SerializationError
from flowfn._model.file import File

_TAG = "$flowfn"
_LONGEST_CAUSE_CHAIN = 50
# JSON would read two such code points back as one character.
_SURROGATE_PAIR = re.compile("[\ud800-\udbff][\udc00-\udfff]")


def dumps(value: object) -> bytes:
    try:
        return _encode(_flatten(value)).encode()
    except RecursionError:
        raise SerializationError(
            f"a value of type {name_of(type(value))} cannot be stored as JSON: it contains itself "
            f"or is nested too deeply"
        ) from None


def loads(data: bytes) -> Any:
    try:
        return _decode(str(data, "utf-8"))
    except MemoryError:
        raise
    except Exception as error:
        raise SerializationError(
            f"the stored value cannot be loaded as JSON: {preview_error(error)}"
        ) from error


def _flatten(value: Any) -> Any:
    cls = type(value)
    if value is None or cls is bool:
        return value
    if cls is str:
        return value if _is_plain_text(value) else _tagged("str", _base64(_utf8(value)))
    if cls is int:
        # Python refuses to read very long decimal numbers.
        return value if value.bit_length() < 2000 else _tagged("int", hex(value))
    if cls is float:
        return value if math.isfinite(value) else _tagged("float", repr(value))
    if cls is list:
        return _flatten_all(value)
    if cls is dict:
        if _TAG not in value and all(type(key) is str and _is_plain_text(key) for key in value):
            return {key: _flatten(item) for key, item in value.items()}
        return _tagged("dict", [_flatten_all(pair) for pair in value.items()])
    if cls not in _WRITERS:
        raise _refusal(cls, "it would not come back as the same type")
    return _tagged(cls.__name__, _WRITERS[cls](value))


def _refusal(cls: type, reason: str) -> SerializationError:
    return SerializationError(
        f"a value of type {name_of(cls)} cannot be stored as JSON: {reason}; convert it to plain "
        f"data, or use PickleSerializer"
    )


def _tagged(tag: str, content: object) -> dict[str, Any]:
    return {_TAG: [tag, content]}


def _flatten_all(items: Any) -> list[Any]:
    return [_flatten(item) for item in items]


def _is_plain_text(value: str) -> bool:
    return value.isascii() or not _SURROGATE_PAIR.search(value)


def _utf8(value: str) -> bytes:
    return value.encode("utf-8", "surrogatepass")


def _base64(value: bytes) -> str:
    return base64.b64encode(value).decode()


def _write_moment(value: Any) -> list[Any]:
    zone = value.tzinfo
    written: Any = None
    if type(zone) is dt.timezone:
        offset, *name = zone.__getinitargs__()  # type: ignore[attr-defined]
        written = [_flatten(offset), *name]
    elif type(zone) is getattr(sys.modules.get("zoneinfo"), "ZoneInfo", None) and zone.key:
        written = zone.key
    elif zone is not None:
        raise _refusal(type(zone), "a time zone must be a timezone or a ZoneInfo")
    return [value.replace(tzinfo=None).isoformat(), written, value.fold]


def _read_moment(cls: Any, content: list[Any]) -> Any:
    spelled, zone, fold = content
    if isinstance(zone, str):
        from zoneinfo import ZoneInfo  # slow to import, and seldom needed

        zone = ZoneInfo(zone)
    elif zone is not None:
        zone = dt.timezone(*zone)
    return cls.fromisoformat(spelled).replace(tzinfo=zone, fold=fold)


_WRITERS: dict[type, Callable[[Any], object]] = {
    tuple: _flatten_all,
    set: _flatten_all,
    frozenset: _flatten_all,
    bytes: _base64,
    bytearray: _base64,
    dt.datetime: _write_moment,
    dt.time: _write_moment,
    dt.date: dt.date.isoformat,
    dt.timedelta: lambda value: [value.days, value.seconds, value.microseconds],
    UUID: str,
    Decimal: str,
    File: str,
}
_READERS: dict[str, Callable[[Any], object]] = {
    "str": lambda content: base64.b64decode(content).decode("utf-8", "surrogatepass"),
    "int": lambda content: int(content, 16),
    "float": float,
    "dict": dict,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "bytes": base64.b64decode,
    "bytearray": lambda content: bytearray(base64.b64decode(content)),
    "datetime": lambda content: _read_moment(dt.datetime, content),
    "time": lambda content: _read_moment(dt.time, content),
    "date": dt.date.fromisoformat,
    "timedelta": lambda content: dt.timedelta(*content),
    "UUID": UUID,
    "Decimal": Decimal,
    "File": File,
}


def _revive(found: dict[str, Any]) -> Any:
    if _TAG not in found:
        return found
    tag, content = found[_TAG]
    return _READERS[tag](content)


_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_decode = json.JSONDecoder(object_hook=_revive).decode


def error_to_data(error: BaseException, *, whole: bool = True, depth: int = 0) -> dict[str, Any]:
    """An error as data that `dumps` accepts. It names the class and holds no code."""
    cls = exceptions.class_of(error)
    parts = exceptions.take_apart(error, _is_storable) if whole else exceptions.outline(error)
    cause = parts.pop("cause", None)
    if cause is not None and depth < _LONGEST_CAUSE_CHAIN:
        parts["cause"] = error_to_data(cause, depth=depth + 1)
    if group := exceptions.group_arguments(error):
        members = [error_to_data(each, whole=whole, depth=depth + 1) for each in group[1]]
        parts["group"] = [str(group[0]), members]
    return {**class_to_data(cls), **parts}


def class_to_data(cls: type) -> dict[str, Any]:
    script = script_name() if cls.__module__ in SCRIPT_MODULES else None
    return {"module": str(cls.__module__), "script": script, "class": cls.__qualname__}


def error_from_data(data: dict[str, Any]) -> BaseException:
    parts, group = dict(data), []
    if "cause" in data:
        try:
            parts["cause"] = error_from_data(data["cause"])
        except SerializationError:
            del parts["cause"]
    if "group" in data:
        group = [data["group"][0], [error_from_data(member) for member in data["group"][1]]]
        if len(data["args"]) == len(group):
            parts.update(args=group, lost_args=[])
    cls = _error_class(data["module"], data["script"], data["class"])
    try:
        error = exceptions.blank(cls, *group)
    except TypeError as reason:
        raise SerializationError(
            f"the stored error is a {data['class']}, which cannot be rebuilt without pickle"
        ) from reason
    exceptions.fill(error, parts)
    return error


def _error_class(module: str, script: str | None, qualname: str) -> type[Exception]:
    if script is not None:
        cls = from_script(script, qualname)
    elif module not in sys.modules and is_running_script(module):
        cls = look_up(sys.modules["__main__"], qualname)
    else:
        cls = look_up(sys.modules.get(module), qualname)
    if isinstance(cls, type) and issubclass(cls, Exception):
        return cls
    raise SerializationError(
        f"the stored error is a {module}.{qualname}, and without pickle an error is rebuilt only "
        f"from an Exception class at the top level of a module that is already imported"
    )


def _is_storable(value: object) -> bool:
    try:
        dumps(value)
    except SerializationError:
        return False
    return True
