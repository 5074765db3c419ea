"""The conversation of a run that has not finished, read from its journal."""

from __future__ import annotations

from collections.abc import Callable
from itertools import dropwhile
from typing import Any

from flowfn._adapter.request import Config
from flowfn._adapter.state import checkpoints
from flowfn._adapter.state.checkpoints import origin_of, result_before, saved_in
from flowfn._adapter.state.configs import wanted_checkpoint
from flowfn._api.operations import Records
from flowfn._lowlevel import Journal
from flowfn._model import records
from flowfn._model.records import Run
from flowfn._runs.execution import INPUT
from flowfn._savers.tables import Tables
from flowfn.agents._loop import updates_in
from flowfn.agents._recorded import finished_in_order
from flowfn.agents._state import (
    STRUCTURED,
    Schema,
    State,
    Update,
    feedback,
    last_turn,
    open_calls,
    with_ids,
)

OPENING = "input"
"""The name of a run's first step, whose result is a list of updates."""

_NO_RESULT = (
    "This call has no result, as a new message came first. It was not approved, or it was cut "
    "off. Check before you take it as done."
)
_UNREADABLE = "This call did not run, as its arguments were not valid JSON."

# Loading runs users' code, so it is left until the transaction is over.
Loader = Callable[[State], list[Update]]


def opening(state: State, left_over: list[Update], given: Any) -> list[Update]:
    """What a superseded run had done, a result for each call that it left open, and the input."""
    new = state.schema.to_input(given)
    before, left_over = state.trying(left_over) if left_over else (state, [])
    # A run that ends before the model has answered must not show the last run's response.
    stale = [{STRUCTURED: None}] if before.read().get(STRUCTURED) is not None else []
    return [*left_over, *stale, *closing(before, new), _with_unreadable_answered(before, new)]


def _with_unreadable_answered(state: State, new: Update) -> Update:
    """A supplied history may have calls that cannot run, and providers want each answered."""
    given = new.get("messages")
    if not (isinstance(given, list) and any(getattr(m, "invalid_tool_calls", 0) for m in given)):
        return new
    answered = {getattr(each, "tool_call_id", None) for each in (*state.messages, *given)} | {None}
    messages = []
    for each in given:
        calls = () if state.has_message(each.id) else getattr(each, "invalid_tool_calls", ())
        messages += [each, *(feedback(c, _UNREADABLE) for c in calls if c["id"] not in answered)]
    return with_ids({**new, "messages": messages})


def closing(state: State, new: Update) -> list[Update]:
    """A result for each open call that the update would neither answer nor remove."""
    calls, (asked, _) = open_calls(state.messages), last_turn(state.messages)
    if not (calls and asked):
        return []
    after = state.trying([new])[0].messages
    since = list(dropwhile(lambda message: message.id != asked.id, after))
    calls = open_calls(since[:1] + [each for each in since if each.type == "tool"])
    return [with_ids({"messages": [feedback(c, _NO_RESULT) for c in calls]})] if calls else []


async def left_over_for(tables: Tables, do: Records, run: Run) -> Loader:
    """The updates of the unfinished run that this one has replaced, if there is one."""
    for before in [] if origin_of(run) else await tables.runs_before(run, 1):
        if before.status == "cancelled" and before.parent == run.parent:
            return await _updates_of(tables, do, before)
    return lambda state: []


async def _updates_of(tables: Tables, do: Records, run: Run) -> Loader:
    codec = do.checkpointer._codec
    journal = Journal(run.uid, await tables.records_to_replay(run.id))
    entries = finished_in_order(journal.scopes.get(records.ROOT, {}).values())
    done = [each.done for each in entries if each.done]
    if done:
        return lambda state: [
            update for end in done for update in updates_in(codec.load(end.value or b"", end.step))
        ]
    left_over, stored = await left_over_for(tables, do, run), await tables.input(run.id)

    def unopened(state: State) -> list[Update]:
        args = codec.load(stored, INPUT)[0] if stored else ()
        try:
            return opening(state, left_over(state), args[0] if args else {})
        except Exception:  # An input that the run itself has refused must not block the thread.
            return left_over(state)

    return unopened


async def values_of(tables: Tables, do: Records, run: Run, schema: Schema) -> Callable[[], Update]:
    """The state as far as the run has come."""
    if run.status == "done":
        result = await tables.result(run.id)
        return lambda: State(schema, saved_in(do, result)).read()
    before, updates = await result_before(tables, run), await _updates_of(tables, do, run)

    def load() -> Update:
        state = State(schema, saved_in(do, before))
        return state.trying(updates(state))[0].read()

    return load


async def values_at(
    tables: Tables, do: Records, config: Config, schema: Schema
) -> Callable[[], Update]:
    """The state at the config's checkpoint, or at the thread's newest."""
    current = await tables.current_run(do.address.thread)
    wanted = wanted_checkpoint(config)
    found = current and await checkpoints.find(tables, do, checkpoints.of_flow, current, wanted)
    if not found:
        return dict
    if found.cut is None or found.run.status != "done":
        return await values_of(tables, do, found.run, schema)
    before = await result_before(tables, found.run)
    return lambda: saved_in(do, before) or {}
