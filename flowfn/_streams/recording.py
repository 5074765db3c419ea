"""Store the chunks of one try of a flow, as JSON."""

from __future__ import annotations

import json
from functools import partial
from typing import Any

from flowfn._codec.views import view
from flowfn._lowlevel import AttemptHandle
from flowfn._streams import table

CHARACTERS_PER_CHUNK = 64_000
MOST_CHARACTERS = 64 * 2**20
"""What one attempt may store."""


class Recorder:
    """An attempt's own. Any thread may add to it, under the engine's lock too."""

    def __init__(self, attempt: AttemptHandle) -> None:
        assert attempt.held_run is not None
        self._add = partial(attempt.commit_in_batch, partial(table.add, attempt.held_run.id))
        self._room = MOST_CHARACTERS

    def mark(self, kind: str) -> None:
        self._add(json.dumps([kind, {}]))

    def add(self, kind: str, data: Any, **about: Any) -> None:
        """Take a view of `data` now, as its owner may change it."""
        if self._room < 0:
            return
        value, is_whole = view(data, CHARACTERS_PER_CHUNK)
        text = json.dumps([kind, {**about, "data": value, "data_is_whole": is_whole}])
        self._room -= len(text)
        if self._room < 0:
            self.mark("overflow")
        else:
            self._add(text)
