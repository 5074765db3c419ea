"""How a scope tells its calls apart in a run that began under storage format 1.

Such a run keeps these rules to its end, so they cannot change.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from flowfn._codec.calls import Call, Reader, Rules
from flowfn._codec.format1.arguments import Format1Reader
from flowfn._codec.format1.fingerprint import fingerprint
from flowfn._engine.host import Ending
from flowfn._engine.scope import Scope
from flowfn._engine.step import Step
from flowfn._model.errors import ReplayMismatch
from flowfn._model.log import log


class Objects(Rules):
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

    def identify(self, step: Step) -> Call:
        return step.spec.binder.call(step.args, step.kwargs, self, step)

    def reader(self, caller: Any) -> Reader:
        return Format1Reader(self._resolve_locked, unwatched=caller.spec.changes)

    def expect_item(self, item: object, *, is_repeat: bool) -> None:
        """Items come and go, so another row is never taken for a recorded one that has drifted."""
        with self._scope.attempt.lock:
            if is_repeat:  # A cursor may fill one row again and again.
                self._seen.pop(id(item), None)
            fingerprint(item, partial(self._resolve, may_drift=False))

    def annotate(self, step: Step) -> None:
        if self._news:
            step.note("objects", self._news)
            self._news = []

    def review(self, step: Step, ending: Ending) -> None:
        """Format 1 does not look for changes to objects."""

    def _resolve_locked(self, obj: object, kind: str, read_state: Callable[[], bytes]) -> bytes:
        with self._scope.attempt.lock:
            return self._resolve(obj, kind, read_state)

    def _resolve(
        self, obj: object, kind: str, read_state: Callable[[], bytes], *, may_drift: bool = True
    ) -> bytes:
        if seen := self._seen.get(id(obj)):
            return seen[1]
        state, known = read_state(), self._states[kind]
        if may_drift and len(known) == 1 and kind not in self._passed and state not in known:
            state = known[0]
            self._drifted.add(kind)
            log.warning(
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
