"""The steps that a run has recorded. Replay follows them, whatever was edited since.

If it followed the code, a hook that is gone would take its rejections and summaries with it, and
one that is new would act on turns that are over.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby

from flowfn._lowlevel import BUILT_IN, Entry, step_in_flow
from flowfn._model.errors import UsageError
from flowfn.agents._model import MODEL
from flowfn.agents._tools import TOOLS
from flowfn.agents.middleware._base import Hook


def finished_in_order(entries: Iterable[Entry]) -> list[Entry]:
    """As the loop merges them: one after another, but a turn's tool calls as they were asked."""
    done = sorted(
        (each for each in entries if each.done), key=lambda e: e.done.seq if e.done else 0
    )
    stages = (stage for _, stage in groupby(done, key=_name))
    return [each for stage in stages for each in sorted(stage, key=lambda each: each.began)]


class RecordedSteps:
    """The steps that the loop has yet to replay, in order. Make it before the loop's first step."""

    def __init__(self) -> None:
        step = step_in_flow("An agent")
        self._unclaimed, entries = step.unclaimed(), step.yet_to_replay()
        if step.attempt.revision is not None:  # A backtest is there to follow the code.
            entries = []
        done = finished_in_order(entries)
        newest = max((each.began for each in done), default=0)
        later = (each for each in entries if each.began > newest)
        inner = {each: step.attempt.recorded_under(each.first.step) for each in later}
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
            if hook is not None or entry.done:
                yield name, hook
            if self._ahead and self._ahead[0] is entry:
                self._ahead.popleft()
        if name is None:
            yield from left.items()

    def went_on(self) -> bool | None:
        """Whether the model was called after the tools that have just replayed, if it is known."""
        name = self.next_name()
        return None if name in (None, TOOLS) else not str(name).endswith(".after_agent")


def has_begun(tool: str) -> bool:
    """Whether the records that a tool call has yet to replay show that this tool is under way.

    With wrappers, a tool has a step in its name. Without, the call's steps are the tool's own.
    """
    step = step_in_flow("An agent")
    entries, under = list(step.yet_to_replay()), step.attempt.recorded_under
    if any(_name(each).startswith(f"{TOOLS}.") for each in entries):
        entries = [each for each in entries if _name(each) == f"{TOOLS}.{tool}"]
    return any(_counts(each) or any(map(_counts, under(each.first.step))) for each in entries)


def _name(entry: Entry) -> str:
    return entry.first.name or ""


def _is_question(entry: Entry) -> bool:
    return _name(entry) == BUILT_IN + "interrupt"


def _counts(entry: Entry) -> bool:
    """Whether it shows that its caller has begun. A failure does not: a new hook may mend that."""
    return entry.done is not None or _is_question(entry) or entry.armed is not None
