"""How format 2 binds a call: which arguments are left out as defaults, and who reads the rest."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from flowfn._codec.calls import Reader, Rules
from flowfn._codec.encoding import SCALARS
from flowfn._codec.identity.pins import Pins


class Format2Rules(Rules):
    """The rules of format 2: arguments count by content, and a default is what `pins` first saw.

    So a new parameter changes no fingerprint, and an argument that moves with its default does.
    """

    def __init__(self, pins: Pins) -> None:
        self.pins = pins

    def pin_defaults(self, caller: Any, defaults: Mapping[str, Any]) -> None:
        for name, default in defaults.items():
            if scalar := SCALARS.get(type(default)):
                self.pins.default(self._place(caller, name), scalar(default))

    def is_default(self, caller: Any, name: str, value: Any, default: Any) -> bool:
        place = self._place(caller, name)
        if scalar := SCALARS.get(type(value)):
            return scalar(value) == self.pins.default(place, None)
        from flowfn._codec.identity.content import omits_default  # Plain calls never load it.

        return omits_default(self.pins, place, value, default)

    def reader(self, caller: Any) -> Reader:
        from flowfn._codec.identity.content import ContentReader

        return ContentReader(self.pins)

    def _place(self, caller: Any, name: str) -> str:
        return f"default ({name})"
