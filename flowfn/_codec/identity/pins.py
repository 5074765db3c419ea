"""What a scope first saw of the user's definitions, so that later edits keep its fingerprints.

A default, a function's module and the name of an enum's member may all change while a run waits.
Each is pinned when it is first met, and stored with the scope's next record. A fingerprint then
says only how a call departs from the pins.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from flowfn._codec.modules import Fate, fate_of, is_same_module
from flowfn._concurrency import locks


class Pins:
    """The pins of one scope, by their places. Any thread may use them."""

    def __init__(
        self,
        recorded: Mapping[str, Any] | None = None,
        on_unsure: Callable[[str, str, str], None] | None = None,
    ) -> None:
        """`on_unsure(name, recorded module, module)` hears of a move that may be none."""
        self.values: dict[str, Any] = dict(recorded or ())
        self.known: dict[Any, Any] = {}  # What was worked out from them, in this attempt.
        self._news: dict[str, Any] = {}
        self._lock = locks.Lock()
        self._on_unsure = on_unsure

    def pin(self, place: str, value: Any) -> Any:
        """What is pinned at a place. If nothing is, `value` is from now on."""
        with self._lock:
            if place not in self.values:
                self.values[place] = self._news[place] = value
            return self.values[place]

    def take_news(self) -> dict[str, Any]:
        """The pins that the next new record must carry."""
        if not self._news:
            return {}
        with self._lock:
            news, self._news = self._news, {}
        return news

    def default(self, place: str, encoded: bytes | None) -> bytes | None:
        """The encoding that is left out at a place. `encoded` is that of today's default."""
        if encoded is not None:
            self.pin(place, encoded.decode("latin-1"))
        pinned: str | None = self.values.get(place)
        return None if pinned is None else pinned.encode("latin-1")

    def qualified(self, name: str, module: str, first: str | None = None) -> str:
        """The name, with its module only if the scope met a namesake from another one first."""
        if (found := self.known.get((name, module))) is None:
            first = first or self.pin(f"module {name}", module)
            is_first = is_same_module(first, module) or self._has_moved(name, first, module)
            # Only one can be the first, though `a.sync` and `b.sync` may both look like `sync`.
            is_first = is_first and self.known.setdefault(("first", name), module) == module
            found = self.known[name, module] = name if is_first else f"{module}:{name}"
        return str(found)

    def _has_moved(self, name: str, first: str, module: str) -> bool:
        fate = fate_of(name, first)
        if fate is Fate.UNKNOWN and self._on_unsure is not None:
            self._on_unsure(name, first, module)
        return fate is not Fate.STAYED
