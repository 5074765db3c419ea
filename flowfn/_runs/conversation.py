"""An agent's conversation, read from the JSON views that its steps keep of their messages.

A step's detail has only the messages that the step wrote, so a conversation is put together from
its run's steps and those of the runs before. `graph/_transcript.py` writes the views.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from flowfn._model import records
from flowfn._model.records import MESSAGES, Run
from flowfn._runs import timeline
from flowfn._runs.timeline import END, Timeline
from flowfn._savers.tables import Tables

_MOST_STEPS, _MOST_RUNS = 200, 20

Message = dict[str, Any]


class Conversation(NamedTuple):
    messages: list[Message]
    """Oldest first. A call has its `result`, and one that left the state is marked `dropped`."""
    earlier: tuple[str, int] | None
    """If there is more: the id of the run to read next, and its `before`."""
    has_gap: bool
    """Whether it goes on from a run that has no view, as one that was pruned, edited or forked."""


async def read(tables: Tables, steps: Timeline, before: int = END) -> Conversation:
    """The end of the conversation as this run left it, or as it was at a place in its journal."""
    written: list[list[Message]] = []  # Newest first.
    room, earlier, has_gap = _MOST_STEPS, None, False
    for count in range(1, _MOST_RUNS + 1):
        run = steps.run
        rows = await steps.reader.details(min(before, END), room + 1) if steps.has_details else []
        own, inner = _views(steps, rows[:room])
        # Only an agent that is the flow itself keeps its conversation from run to run.
        written += own or (inner if count == 1 else [])
        if len(rows) > room:
            earlier = run.uid, rows[room][0] + 1
            break
        if not own and (steps.count or count > 1):  # A run that is yet to begin has said nothing.
            has_gap = count > 1
            break
        if (previous := await _previous(tables, run)) is None:
            has_gap = run.parent is not None
            break
        room, before = room - len(rows), END
        if count == _MOST_RUNS:
            earlier = previous.uid, END
        else:
            steps = await timeline.read(tables, previous)
    return Conversation(_paired(_folded(written[::-1])), earlier if written else None, has_gap)


def _views(
    steps: Timeline, rows: list[tuple[int, bytes, bytes, str]]
) -> tuple[list[list[Message]], list[list[Message]]]:
    """Those of the flow's own steps, and those of agents that it calls."""
    own: list[list[Message]] = []
    inner: list[list[Message]] = []
    for seq, key, scope, detail in rows:
        if seq > steps.voided.get(key, 0) and (view := json.loads(detail).get(MESSAGES)):
            (own if scope == records.ROOT else inner).append(view)
    return own, inner


async def _previous(tables: Tables, run: Run) -> Run | None:
    return None if run.parent is None else await tables.run(run.parent)


def _folded(written: list[list[Message]]) -> list[Message]:
    """As `add_messages` does, but what is removed stays, since it was said."""
    by_id: dict[object, Message] = {}
    for message in (message for view in written for message in view):
        id = message.get("id")
        if message["role"] != "remove":
            by_id[id or len(by_id)] = message
        elif id is None or id in by_id:
            for each in by_id.values() if id is None else [by_id[id]]:
                each["dropped"] = True
    return list(by_id.values())


def _paired(messages: list[Message]) -> list[Message]:
    """Move each tool's result into the call that it answers, if that is among the messages."""
    rest: list[Message] = []
    open_calls: dict[str, dict[str, Any]] = {}
    for message in messages:
        open_calls |= {call["id"]: call for call in message.get("calls", ())}
        if "answers" in message and (call := open_calls.pop(message["answers"], None)):
            call["result"] = message
        else:
            rest.append(message)
    return rest
