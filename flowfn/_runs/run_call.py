"""A run's own call, and whether a stored run is of that call."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from flowfn._codec.calls import Binder, Call
from flowfn._codec.identity.pins import Pins
from flowfn._codec.identity.rules import Format2Rules
from flowfn._engine.doubts import warn
from flowfn._engine.journal import DIGEST_SIZE
from flowfn._model.records import Run

_FIRST = "format 1"  # Among the pins: the digest by format 1's rules, which see less of objects.


class RunCall:
    """The fingerprint of a flow's call. Its arguments count by their content alone."""

    def __init__(self, binder: Binder, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._binder, self._args, self._kwargs = binder, args, kwargs
        pins = Pins()
        self.call = self._under(pins)
        if self.call.reader is not None and self.call.reader.found_object:
            pins.pin(_FIRST, binder.call(args, kwargs).digest.hex())
        self._pins = pins.values
        self.defaults = json.dumps(pins.values) if pins.values else None

    def _under(self, pins: Pins) -> Call:
        rules = Format2Rules(pins)
        rules.pin_defaults(None, self._binder.defaults)
        return self._binder.call(self._args, self._kwargs, rules)

    def as_seen_by(self, run: Run) -> Call:
        """The call by that run's rules and pins."""
        if run.format == 1:
            return self._binder.call(self._args, self._kwargs)
        if run.defaults == self.defaults:
            return self.call
        return self._under(Pins(json.loads(run.defaults or "{}")))

    def is_of(self, run: Run) -> bool:
        return self.as_seen_by(run).digest == run.call[:DIGEST_SIZE]

    def may_be_of(self, run: Run) -> bool:
        """Also true if only a handle, a closure, a file or the like tells them apart."""
        first = self._pins.get(_FIRST)
        return self.is_of(run) or bool(
            first and first == json.loads(run.defaults or "{}").get(_FIRST)
        )

    def differing(self, run: Run) -> str:
        parts = self.as_seen_by(run).differing_parts(run.call[DIGEST_SIZE:])
        return ", ".join(f"`{part}`" for part in parts) or "an argument"

    def warn_unless_of(self, run: Run) -> None:
        if _FIRST in self._pins and not self.is_of(run):
            warn(
                f"Thread {run.thread!r} began with other arguments than run() is given now: they "
                f"differ in {self.differing(run)}. It is taken as the same call. For a new run, "
                "use start() or another thread id."
            )
