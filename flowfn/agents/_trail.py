"""The way that a run has come. Replay follows it, whatever was edited since.

If it followed the code, a hook that is gone would take its rejections and summaries with it, and
one that is new would act on turns that are over.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

from flowfn._engine.journal import Entry
from flowfn._engine.spec import BUILT_IN
from flowfn._lowlevel.steps import flow_scope
from flowfn._model import records
from flowfn._model.errors import UsageError
from flowfn.agents._model import MODEL
from flowfn.agents._tools import TOOLS
from flowfn.agents.middleware._base import Hook


def finished_in_order(entries: Iterable[Entry]) -> list[Entry]:
    """As the loop merges them: one after another, but a turn's tool calls as they were asked."""
    done = sorted(filter(_is_done, entries), key=lambda each: each.end.seq if each.end else 0)
    stages = (stage for _, stage in groupby(done, key=_name))
    return [each for stage in stages for each in sorted(stage, key=lambda each: each.began)]


class Trail:
    """Make it in the agent's own scope, before the loop's first step."""

    def __init__(self) -> None:
        scope = flow_scope("An agent")
        self._unclaimed = scope.claims.unclaimed
        with scope.attempt.lock:
            entries = list(self._unclaimed.values())
            done = finished_in_order(entries)
            newest = max((each.began for each in done), default=0)
            inner = {
                each: list(scope.attempt.journal.under(each.first.step))
                for each in entries
                if each.began > newest
            }
        self._asking = [each for each in inner if any(map(_is_question, inner[each]))]
        under_way = [each for each in inner if any(map(_counts, inner[each]))]
        self._ahead = deque([*done, *sorted(under_way, key=lambda each: each.began)])

    def next_name(self) -> str | None:
        """The name of the next step to replay."""
        while self._ahead and self._ahead[0].first.step not in self._unclaimed:
            self._ahead.popleft()
        return _name(self._ahead[0]) if self._ahead else None

    def enter_model(self) -> None:
        if self.next_name() != MODEL:  # The run is on new ground, where every hook must run.
            self._ahead.clear()

    def hooks(self, kind: str, listed: Mapping[str, Hook]) -> Iterator[tuple[str, Hook | None]]:
        """The hooks that ran here, and then the others if the run got no further.

        One that is no longer listed is None, and only replays.
        """
        left, seen = dict(listed), set()
        while (name := self.next_name()) and name.endswith(f".{kind}") and name not in seen:
            seen.add(name)
            entry, hook = self._ahead[0], left.pop(name, None)
            if hook is None and entry in self._asking:
                raise UsageError(
                    f"{name} asked a question, and the agent no longer has that middleware, so "
                    "the answer would be ignored. Put it back and continue the run with "
                    "invoke(None, config), or send a new message."
                )
            if hook is not None or _is_done(entry):
                yield name, hook
            if self._ahead and self._ahead[0] is entry:
                self._ahead.popleft()
        if name is None:
            yield from left.items()

    def went_on(self) -> bool | None:
        """Whether the model was called after the tools that have just replayed, if it is known."""
        name = self.next_name()
        return None if name in (None, TOOLS) else not str(name).endswith(".after_agent")


def _name(entry: Entry) -> str:
    return entry.first.name or ""


def _is_done(entry: Entry) -> bool:
    return entry.end is not None and entry.end.kind == records.DONE


def _is_question(entry: Entry) -> bool:
    return _name(entry) == BUILT_IN + "interrupt"


def _counts(entry: Entry) -> bool:
    """A step with only failures inside has not begun, so a new hook may still mend its input."""
    return _is_done(entry) or _is_question(entry) or entry.armed is not None
