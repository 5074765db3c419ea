"""Reading arguments by their content alone: those of a run, and a question."""

from __future__ import annotations

from contextlib import suppress
from itertools import islice
from typing import Any

from flowfn._codec.calls import Reader, is_default
from flowfn._codec.classes import Receiver, fields_of
from flowfn._codec.encoding import SCALARS, Steps, each, text
from flowfn._codec.format1.kinds import OTHER, kind_of
from flowfn._codec.identity.entries import Row
from flowfn._codec.identity.parts import WHOLE, readable_parts
from flowfn._codec.identity.pins import Pins
from flowfn._codec.identity.walk import StrictWalk, entry_for

_MOST_HINTS = 24
_MOST_PARTS = 64
_ENDS = 500


class QuestionWalk(StrictWalk):
    """The walk of a question. Whoever answers has seen a row's columns, so they count."""

    __slots__ = ()

    def _row(self, value: Any, entry: Row, key: object) -> Steps:
        # A commit expires a row's columns, and replay skips the commits of finished tasks.
        for name in list(getattr(vars(value).get("_sa_instance_state"), "expired_attributes", ())):
            with suppress(Exception):  # It is detached, or its session is async.
                getattr(value, name)
        return each(b"w", [key, dict(entry.columns(value))])


class ContentReader(Reader):
    def __init__(self, pins: Pins, walk: type[StrictWalk] = StrictWalk) -> None:
        super().__init__()
        self._pins, self._walk = pins, walk

    def encode(self, name: str, value: Any, *, watch: bool) -> bytes:
        walk = self._walk(self._pins)
        encoded = walk.encode(value)
        self.found_object |= walk.found_object
        self.hint_at_parts(name, value, walk, encoded)
        return encoded

    def hint_at_parts(self, name: str, value: Any, walk: StrictWalk, encoded: bytes) -> None:
        """Note the parts of a value that a preview may not show whole, nearest first."""
        value = value.obj if type(value) is Receiver else value
        if encoded[1:2] != b"#" and type(value) in (list, tuple, dict):
            return
        queue = [(name.lstrip("*"), value)]
        for path, whole in queue:
            for step, part in _steps_into(whole):
                if len(self.parts) >= _MOST_HINTS:
                    return
                if (found := _hint_for(part, walk)) is not None:
                    self.parts[path + step] = found
                    if type(part) not in SCALARS and all(part is not met for _, met in queue):
                        queue.append((path + step, part))


def _steps_into(value: Any) -> list[tuple[str, Any]]:
    cls = type(value)
    if cls in (dict, list, tuple):
        if len(value) > _MOST_PARTS:
            return []
        if cls is not dict:
            return [(f"[{index}]", part) for index, part in enumerate(value[:8])]
        keys = sorted((key for key in value if type(key) in (str, int)), key=repr)
        return [(f"[{key!r:.40}]", value[key]) for key in keys]
    entry = None if cls in SCALARS else entry_for(value)
    if entry is not None and not isinstance(entry, Row):
        return []  # Its view is made anew each time, and may be costly.
    if isinstance(entry, Row) or fields_of(cls) or kind_of(value).nature is OTHER:
        parts = value._asdict() if issubclass(cls, tuple) else readable_parts(value, entry)
        named = islice(parts.items(), _MOST_PARTS)
        return [(f".{name}", part) for name, part in named if name != WHOLE]
    return []


def _hint_for(part: Any, walk: StrictWalk) -> bytes | None:
    if type(part) in (str, bytes) and len(part) > 2 * _ENDS:
        return text(f"{len(part)}{part[:_ENDS]!r}{part[-_ENDS:]!r}")
    scalar = SCALARS.get(type(part))
    return scalar(part) if scalar else walk.recall(part)


def omits_default(pins: Pins, place: str, value: Any, default: Any) -> bool:
    """Whether a value that is no scalar is the default, as the scope first saw that."""
    is_same = is_default(value, default)
    if not is_same and place not in pins.values:
        return False
    # A default that is not data is passed only as that very object, whatever its state.
    encoded = StrictWalk(pins, lambda obj, label: b"%d" % is_same).encode(value)
    return encoded == pins.default(place, encoded if is_same else None)
