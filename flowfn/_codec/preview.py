"""Short texts that show a value in listings and messages."""

from __future__ import annotations

import enum
from collections import deque
from collections.abc import Iterable
from typing import Any

from flowfn._codec.classes import MISSING, fields_of, lineage

_ERROR_LIMIT = 500
_SHORT_SCALARS = frozenset({type(None), bool, float})
_BRACKETS: dict[type, tuple[str, str]] = {
    list: ("[", "]"),
    tuple: ("(", ")"),
    set: ("{", "}"),
    frozenset: ("frozenset({", "})"),
    deque: ("deque([", "])"),
}
# Any other `__repr__` may take long, query a database or show a password, so it is not called.
_SHORT_REPRS = {
    *("builtins.complex", "builtins.range", "builtins.float", "builtins.ellipsis"),
    *("datetime.date", "datetime.time", "datetime.timedelta", "decimal.Decimal", "uuid.UUID"),
    *("pathlib.PurePath", "posix.DirEntry", "nt.DirEntry", "numpy.number", "numpy.bool"),
}


def preview(value: Any, limit: int = 120) -> str:
    """Show a value much as `repr` would, in at most `limit` characters. It never raises."""
    cls = type(value)
    try:
        if cls is str:
            shown = repr(value[:limit])
        elif (cls is int and value.bit_length() < 1000) or cls in _SHORT_SCALARS:
            shown = repr(value)
        else:
            return clip(_show(value, limit), limit)
    except Exception:
        return clip(f"<{cls.__name__}>", limit)
    return shown if len(shown) <= limit else clip(shown, limit)


def preview_error(error: BaseException) -> str:
    """Show an error as the last line of a traceback does. It never raises."""
    name, message = type(error).__name__, error_text(error)[:_ERROR_LIMIT]
    return clip(f"{name}: {message}" if message else name, _ERROR_LIMIT)


def error_text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return ""


def clip(shown: str, limit: int) -> str:
    """Make a text fit for any database: no longer than `limit`, with no NUL or lone surrogate."""
    if not shown.isprintable():
        shown = shown.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    return shown if len(shown) <= limit else (shown[: max(limit - 3, 0)] + "...")[:limit]


def _show(value: Any, room: int) -> str:
    """Show a value, and stop soon after `room` characters, which also ends any cycle."""
    cls = type(value)
    if room <= 0:
        return "..."
    if cls in _SHORT_SCALARS:
        return repr(value)
    if cls is int:
        bits = value.bit_length()
        return repr(value) if bits < 1000 else f"<int of {bits} bits>"
    if cls is str or cls is bytes or cls is bytearray:
        return repr(value[:room])
    if cls is dict:
        return _listed("{", ((key, ": ", item) for key, item in value.items()), "}", room)
    if cls in _BRACKETS:
        opening, closing = _BRACKETS[cls]
        if not value:
            return repr(value)
        closing = ",)" if cls is tuple and len(value) == 1 else closing
        return _listed(opening, ((MISSING, "", item) for item in value), closing, room)
    return _show_object(value, room)


def _show_object(value: Any, room: int) -> str:
    cls = type(value)
    name = cls.__name__
    if issubclass(cls, enum.Enum):
        return f"{name}.{value.name}"
    if issubclass(cls, BaseException):
        return f"{name}({error_text(value)[:room]!r})"
    if (fields := fields_of(cls)) is not None:
        held = value._asdict() if issubclass(cls, tuple) else getattr(value, "__dict__", None)
        entries = (
            (MISSING, f"{field.name}=", item)
            for field in fields
            if field.shown
            for item in [held.get(field.name, MISSING) if held else getattr(value, field.name)]
            if item is not MISSING
        )
        return _listed(f"{name}(", entries, ")", room)
    bases = set(lineage(cls))
    if bases & _SHORT_REPRS:
        return repr(value)
    if bases & {"builtins.type", "builtins.function", "builtins.method"}:
        return str(value.__qualname__)
    if issubclass(cls, dict):
        return _listed(name + "({", ((key, ": ", item) for key, item in value.items()), "})", room)
    if issubclass(cls, list | tuple | set | frozenset):
        return _listed(name + "([", ((MISSING, "", item) for item in value), "])", room)
    if issubclass(cls, str):
        return repr(str.__getitem__(value, slice(room)))
    if bases & {"numpy.ndarray", "pandas.NDFrame", "polars.DataFrame", "pyarrow.Table"}:
        return f"<{name} of shape {value.shape}>"
    return f"<{name}>"


def _listed(opening: str, entries: Iterable[tuple[Any, str, Any]], closing: str, room: int) -> str:
    shown, separator = opening, ""
    for key, joint, item in entries:
        shown += separator
        if key is not MISSING:
            shown += _show(key, room - len(shown))
        shown += joint
        shown += _show(item, room - len(shown))
        if len(shown) > room:
            return shown
        separator = ", "
    return shown + closing
