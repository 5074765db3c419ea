"""How a scope identifies arguments that are not data: rows, clients, a method's `self`."""

from __future__ import annotations

import logging
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING

from flowfn._model.errors import ReplayMismatch

if TYPE_CHECKING:
    from flowfn._engine.scope import Scope

_log = logging.getLogger("flowfn")


class Objects:
    """An object counts by the state that it had when the scope first passed it."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._seen: dict[int, tuple[object, bytes]] = {}
        # Two states of a type are enough to know that there is more than one object.
        self._states: dict[str, list[bytes]] = defaultdict(list)
        self._passed: set[str] = set()
        self._drifted: set[str] = set()
        self._news: list[tuple[str, str]] = []
        recorded = scope.attempt.journal.objects.get(scope.key, ())
        for kind, state in dict.fromkeys(map(tuple, recorded)):
            self._states[kind].append(bytes.fromhex(state))

    def resolve(
        self, obj: object, kind: str, read_state: Callable[[], bytes], *, may_drift: bool = True
    ) -> bytes:
        if seen := self._seen.get(id(obj)):
            return seen[1]
        state, known = read_state(), self._states[kind]
        if may_drift and len(known) == 1 and kind not in self._passed and state not in known:
            state = known[0]
            self._drifted.add(kind)
            _log.warning(
                "%s: a %s is passed in another state than was recorded, and is taken as the same "
                "object. If its state does not matter, say so with @task(ignore=[...]). If it "
                "does, give the class a __flowfn_key__() method.",
                self._scope.attempt.about,
                kind,
            )
        elif kind in self._drifted and state == known[0]:
            self._scope.halt(self._mistaken(kind))
        elif len(known) < 2 and state not in known:
            known.append(state)
            self._news.append((kind, state.hex()))
        self._passed.add(kind)
        self._seen[id(obj)] = self._keep(obj), state
        return state

    def forget(self, obj: object) -> None:
        """Count it by its present state when it is next passed."""
        self._seen.pop(id(obj), None)

    def take_news(self) -> list[tuple[str, str]]:
        """The states that the next new record must carry."""
        news, self._news = self._news, []
        return news

    def _keep(self, obj: object) -> object:
        """Make sure that no other object gets this one's id while it is remembered."""
        seen, identity = self._seen, id(obj)
        try:
            return weakref.ref(obj, lambda _: seen.pop(identity, None))
        except TypeError:
            return obj

    def _mistaken(self, kind: str) -> ReplayMismatch:
        return ReplayMismatch(
            f"{self._scope.attempt.about} recorded one {kind}. Another was passed first this time "
            "and taken for it, and now the recorded one is passed too. The run is unharmed. Give "
            f"{kind} a __flowfn_key__() method, or the task a key=, so that they can be told apart."
        )
